"""What the planner keeps for the next launch, and all that can be wrong with the file."""
# ruff: noqa: F811

import os
import shutil

import numpy as np
import pytest

from srt.errors import LaunchError
from srt.speculative.planner.cache import CACHE_VARIABLE, PlannerCache, planner_folder
from srt.speculative.planner.cost import CostModel, Measurement, Pass
from support.ci_register import register_cpu_ci, run_file
from support.simulated_machine import machine, models, requests  # noqa: F401
from support.tiny_models import write_blurred_copy

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

STATE = {"table": np.arange(6.0).reshape(2, 3), "count": np.array(7.0)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(CACHE_VARIABLE)
    return tmp_path / "cache" / "alula" / "planner"


def opened(identity="model", stamp=b"1"):
    return PlannerCache(planner_folder(), identity, stamp)


def test_a_state_comes_back_once_and_only_to_the_same_launch(folder):
    opened().write(STATE)
    np.testing.assert_equal((cache := opened()).read(like=STATE), STATE)
    assert cache.read(like=STATE) is None
    assert opened("another model").read(like=STATE) is None
    assert opened().read(like=STATE | {"table": np.zeros((3, 2))}) is None
    updated = opened(stamp=b"2")
    assert updated.read(like=STATE) is None
    updated.write(STATE)
    assert len(os.listdir(folder)) == 1


def test_a_damaged_file_is_passed_over_and_replaced(folder):
    opened().write(STATE)
    [path] = folder.iterdir()
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for content in (b"", good[:-1], good + b"\0", *flipped):
        path.write_bytes(content)
        assert opened().read(like=STATE) is None
    path.unlink()
    os.mkfifo(path)
    (folder / f".{path.name}.5.partial").touch()
    assert opened().read(like=STATE) is None
    opened().write(STATE)
    opened().write(STATE | {"count": np.array(np.nan)})
    assert [it.read_bytes() for it in folder.iterdir()] == [good]


def test_a_folder_that_cannot_be_made_is_named_once(folder, caplog):
    folder.parent.mkdir(parents=True)
    folder.touch()
    cache = opened()
    with caplog.at_level("INFO"):
        cache.write(STATE)
        cache.write(STATE)
    assert cache.read(like=STATE) is None
    assert caplog.text.count(str(folder)) == 1


def test_the_variable_turns_it_off(monkeypatch):
    assert planner_folder() is None  # as in every other test
    monkeypatch.setenv(CACHE_VARIABLE, "off")
    with pytest.raises(LaunchError, match=CACHE_VARIABLE):
        planner_folder()


def test_kept_costs_correct_the_next_launchs_timing_and_take_on_its_speed():
    def launch(speed):  # at which 8 rows seem free
        return CostModel(Measurement((1, 8, 16), [speed, speed, 2 * speed], 0, 0), None)

    first, second = launch(1), launch(3)
    for rows, seconds in [(1, 1), (8, 1.4)] * 200:
        first.learn([Pass(rows, 0)], [], seconds)
    second.load_state_dict(first.state_dict())
    one, eight = second.target(np.array([1, 8]), 0, 1)
    assert eight / one == pytest.approx(1.4, rel=0.05)
    assert one < 3 < eight

    for _ in range(12):  # launches that see no such pass again
        first, second = second, launch(3)
        second.load_state_dict(first.state_dict())
    assert second.target(8, 0, 1) == pytest.approx(3, rel=0.01)


def test_a_useless_draft_is_not_tried_again_until_its_weights_change(
    machine, models, folder, tmp_path
):
    machine.draft_share, draft = 0.12, tmp_path / "draft"
    machine.models = models | {"own": write_blurred_copy(models["useless"], draft, blur=0)}

    def reads_the_prompt(**settings):
        machine.run(machine.start("own", **settings), requests(1, answer=24, prompt=200))
        return sum(machine.rows("draft")) >= 200

    assert [reads_the_prompt(), reads_the_prompt()] == [True, False]
    assert reads_the_prompt(speculative_draft_model_quantization="sym_int4")
    shutil.rmtree(draft)
    write_blurred_copy(models["target"], draft, blur=0.04)
    assert reads_the_prompt()
    assert len(os.listdir(folder)) == 2


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
