"""A folder of --speculative-online-learning serves one server, and loses nothing that it holds."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from srt.errors import LaunchError
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.released_files import enter_a_copy, plant, snapshot, train
from support.server import LAUNCH_TIMEOUT, running_server, starting_server, wait_for
from support.tiny_models import edit_tensors

register_cpu_ci(est_time=15, suite="base-b-test-cpu")

LEARNED = Path("learned")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    enter_a_copy(tmp_path, monkeypatch)


def start(target="target", folder=LEARNED):
    draft = draft_args("eagle3-1", "EAGLE") | tree_args(2, 2, 5)
    engine = InProcess(
        target, max_total_tokens=64, speculative_online_learning=str(folder), **draft
    )
    return engine.worker.learner


def save(learner):
    learner._save(learner._served.read_weights())


def with_a_learned_head():
    plant(LEARNED / "learned-while-serving", "")
    shutil.copytree("graft-1", LEARNED, dirs_exist_ok=True)


@pytest.mark.slow
def test_a_second_server_is_refused_until_the_first_is_dead(capsys):
    flags = ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", "eagle3-1"]
    flags += ["--speculative-online-learning"]
    Path("alias").symlink_to(LEARNED)
    with running_server(*flags, LEARNED, model="target") as first:
        with starting_server(*flags, "alias", model="target") as second:
            wait_for(lambda: second.process.poll() or second.is_healthy(), LAUNCH_TIMEOUT)
            assert second.process.poll() == 1
            assert "--speculative-online-learning alias is in use by another" in second.log()
        assert train(f"--output {LEARNED}") == 1
        assert "--speculative-online-learning folder" in capsys.readouterr().err
        first.process.kill()

    def can_start():
        try:
            return start()
        except LaunchError:  # the worker dies a moment after its parent
            return False

    wait_for(can_start)


def test_a_training_runs_folder_is_refused():
    with pytest.raises(LaunchError, match="holds other files"):
        start(folder="unfinished-1")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_the_users_file_in_a_used_folder_is_refused(name):
    plant(LEARNED / "learned-while-serving", "")
    plant(LEARNED / name, Path("sibling", name))
    with pytest.raises(LaunchError, match=f"{name} that Alula did not make"):
        start()


def test_a_head_that_was_learned_for_other_weights_is_refused():
    with_a_learned_head()
    tuned = Path(shutil.copytree("target", "tuned"))
    tensors = load_file(tuned / "model.safetensors")
    edit_tensors(tuned, {"lm_head.weight": 2 * tensors["lm_head.weight"]})
    with pytest.raises(LaunchError, match="learned for other weights"):
        start(tuned)


def test_a_released_folder_goes_on_and_only_our_leftovers_are_removed():
    with_a_learned_head()
    for name in ("notes.partial", ".model.safetensors.41.partial"):
        plant(LEARNED / name)
    assert start()._served.head.sibling == "sibling"
    assert [path.name for path in LEARNED.glob("*.partial")] == ["notes.partial"]


def test_a_disk_that_fills_between_the_two_files_leaves_the_last_head_whole(monkeypatch, caplog):
    with_a_learned_head()
    learner, before, room = start(), snapshot(LEARNED), [None]

    def fsync(_):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    save(learner)
    assert "No space left" in caplog.text
    assert snapshot(LEARNED) == before


@pytest.mark.parametrize("change", ["another server", "the user's file"])
def test_what_comes_after_the_launch_is_not_overwritten(caplog, change):
    learner = start()
    if change == "another server":
        LEARNED.rename("moved")
        with_a_learned_head()
    else:
        plant(LEARNED / "config.json")
    before = snapshot(LEARNED)
    save(learner)
    assert snapshot(LEARNED) == before
    assert "was not saved" in caplog.text


def test_a_new_folder_is_its_owners_alone():
    save(start())
    assert (LEARNED / "config.json").exists()
    assert not LEARNED.stat().st_mode & 0o077


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
