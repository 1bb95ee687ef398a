"""After `alula train`, the target's default is the head that does best on the held-out texts."""

import json
import random
import re
import shlex
import shutil
import string
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from srt.backends.cpu.ops import CpuOps
from srt.errors import LaunchError
from srt.models.config import load_model_config
from srt.models.heads import catalog
from srt.models.heads.catalog import choose_head, remember_head
from srt.training import siblings, trainer
from srt.training.eagle_trainer import EagleTrainer
from srt.training.optimizer import Optimizer
from srt.weights.pinned import Pin
from support.ci_register import register_cpu_ci, run_file
from support.mock_hub import COMMIT, cache_by_hand
from support.plain_graft import PlainGraft
from support.released_files import enter_a_copy, plant, train
from support.tiny_models import edit_tensors

register_cpu_ci(est_time=12, suite="base-a-test-cpu")

BARELY, WELL = "--examples 2 --epochs 1", "--examples 21 --epochs 2"


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    enter_a_copy(tmp_path, monkeypatch)
    monkeypatch.setattr(catalog, "SHIPPED_HEADS", Path("shipped").absolute())
    monkeypatch.setattr(catalog.Lineage, "is_copy_of", lambda _, name: name == "target")
    monkeypatch.setattr(EagleTrainer, "loss_tokens_a_step", 1)  # more steps from few examples
    letters = random.Random(1).choices
    rows = ({"text": "".join(letters(string.ascii_lowercase, k=100))} for _ in range(21))
    plant("texts.jsonl", "\n".join(map(json.dumps, rows)))


def default():
    return choose_head(load_model_config("target")).resolve().relative_to(Path.cwd()).as_posix()


def scores(output):
    found = re.findall(r"(\d\.\d+)  the (\w+) (?:head|model)", output)
    return {origin: float(score) for score, origin in found}


def draft_path_to_serve(output, origin):
    [command] = re.findall(rf"serves with the {origin} head: (.*)", output)
    words = shlex.split(command)
    return dict(zip(words[1::2], words[2::2], strict=True)).get("--speculative-draft-model-path")


def weights_of(folder):
    return Path(folder, "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("shipped", "flags"),
    [
        ("eagle3-1", "--kind eagle3"),
        ("eagle-1", "--kind eagle3"),
        ("graft-2", "--kind eagle3"),
        ("eagle3-1", "--sibling sibling"),
    ],
)
def test_a_barely_trained_head_does_not_replace_a_shipped_one(capsys, shipped, flags):
    shutil.copytree(shipped, "shipped/head")
    assert train(f"--output head {BARELY} {flags}") == 0
    assert default() == "shipped/head"
    output = capsys.readouterr().out
    assert "The shipped head stays the default" in output
    assert scores(output)["shipped"] > scores(output)["new"]
    assert draft_path_to_serve(output, "shipped") is None
    assert Path(draft_path_to_serve(output, "new")).samefile("head")


def test_a_better_head_replaces_a_shipped_one(capsys):
    shutil.copytree("eagle3-1", "shipped/head")
    edit_tensors(Path("shipped/head"), {"norm.weight": -torch.ones(32)})
    assert train(f"--output head {WELL}") == 0
    assert default() == "head"
    output = capsys.readouterr().out
    assert "The new head becomes the default" in output
    assert Path(draft_path_to_serve(output, "shipped")).samefile("shipped/head")


def test_a_score_does_not_depend_on_the_kind_that_was_trained(capsys):
    """The rival reads other layers than the examples hold, but for one run."""
    shutil.copytree("eagle-1", "shipped/head")
    found = []
    for number, flags in enumerate(("--kind eagle", "--kind eagle3", "--sibling sibling")):
        assert train(f"--output head{number} {BARELY} {flags}") == 0
        found.append(scores(capsys.readouterr().out)["shipped"])
    assert found[0] > 1.2
    assert found == pytest.approx([found[0]] * 3, abs=0.02)


def test_a_head_that_is_the_target_itself_gets_every_draft(monkeypatch, capsys):
    monkeypatch.setattr(CpuOps, "quantizations", ())  # rounding upsets so narrow a model
    monkeypatch.setattr(trainer, "compute_dtype", lambda _: torch.float32)
    graft = PlainGraft(Path("target"), Path("target"))
    graft.tensors.update({name: 0 * tensor for name, tensor in graft.tensors.items()})
    Path("shipped/head").mkdir(parents=True)
    graft.write(Path("shipped/head"))
    assert train(f"--output head {BARELY}") == 0
    assert scores(capsys.readouterr().out)["shipped"] == pytest.approx(5, abs=0.3)  # KV is 16-bit


def test_the_users_better_head_stays_and_a_worse_one_gives_way(capsys):
    remember_head(load_model_config("target"), Path("eagle-1"))
    assert train(f"--output barely {BARELY}") == 0
    assert default() == "eagle-1"
    assert "The earlier head stays the default" in capsys.readouterr().out

    remember_head(load_model_config("target"), Path("barely"))
    shutil.copytree("eagle-1", "shipped/head")
    assert train(f"--output again {BARELY} --epochs 2") == 0
    assert default() == "shipped/head"


def test_a_deleted_default_does_not_pass_its_place_to_the_next_head_in_its_folder():
    remember_head(load_model_config("target"), Path("head"))
    shutil.copytree("eagle3-1", "shipped/head")
    assert train(f"--output head {BARELY}") == 0
    assert default() == "shipped/head"


def test_a_tie_leaves_the_default_where_it_is():
    for output in ("first", "second"):
        assert train(f"--output {output} {BARELY}") == 0
    assert default() == "first"


@pytest.mark.parametrize("is_reachable", [True, False])
def test_a_published_head_is_compared_if_it_can_be_had(monkeypatch, capsys, is_reachable):
    def fetch_head(name):
        if not is_reachable:
            raise LaunchError(f"{name} cannot be fetched.")
        return Path("eagle3-1")

    monkeypatch.setitem(catalog.PUBLISHED_HEADS, "target", "someone/head")
    monkeypatch.setattr(catalog, "fetch_head", fetch_head)
    assert train(f"--output head {BARELY}") == 0
    assert default() == ("eagle3-1" if is_reachable else "head")
    assert ("someone/head cannot be fetched" in capsys.readouterr().out) != is_reachable


@pytest.mark.parametrize("table", ["ASSISTANTS", "BLOCK_DRAFTERS"])
def test_a_head_that_cannot_be_scored_stays_the_default(monkeypatch, capsys, table):
    monkeypatch.setitem(getattr(catalog, table), "target", "someone/assistant")
    assert train(f"--output head {BARELY}") == 0
    assert catalog.trained_head(load_model_config("target")) is None
    output = capsys.readouterr().out
    assert "someone/assistant stays the default" in output
    assert Path(draft_path_to_serve(output, "new")).samefile("head")


@pytest.fixture
def small_model(monkeypatch):
    """Makes a folder the cached hub model that a server would draft with."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := Path("hub").absolute()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def choose(name):
        if (folder := Path(name)).exists():
            cache_by_hand(folder, cache, [it.name for it in folder.iterdir()])
        pin = Pin(f"owner/{name}", COMMIT, "MIT", megabytes=1, num_weights=1)
        monkeypatch.setattr(siblings, "small_models", lambda _: [pin])

    return choose


def test_with_no_kind_a_graft_is_trained_on_the_servers_small_model(small_model, capsys):
    small_model("sibling")
    assert train(f"--output head {BARELY}") == 0
    settings = json.loads(Path("head/config.json").read_text())
    assert (settings["sibling"], settings["sibling_revision"]) == ("owner/sibling", COMMIT)
    found = scores(capsys.readouterr().out)
    assert found["new"] == pytest.approx(found["small"], abs=0.03)


def test_a_head_that_is_worse_than_the_small_model_is_not_the_default(small_model, capsys):
    small_model("target")
    assert train(f"--output head {BARELY} --kind eagle3") == 0
    assert catalog.trained_head(load_model_config("target")) is None
    output = capsys.readouterr().out
    assert "The small model stays the default" in output
    assert "STANDALONE --speculative-draft-model-path owner/target" in output

    # The run goes on as it began, with or without its --kind.
    assert train(f"--output head {BARELY} --epochs 2") == 0
    assert "Going on with the run of --kind eagle3" in capsys.readouterr().out


def test_a_head_that_is_better_than_the_small_model_is_the_default(small_model, capsys):
    shutil.copytree("target", "small")
    edit_tensors(Path("small"), {"model.norm.weight": -torch.ones(32)})
    small_model("small")
    assert train(f"--output head {WELL} --kind eagle3") == 0
    assert default() == "head"
    assert scores(capsys.readouterr().out).keys() == {"new", "small"}


def test_a_small_model_that_cannot_be_had_is_passed_over(small_model, capsys):
    small_model("missing")
    assert train(f"--output head {BARELY}") == 0
    assert default() == "head"
    assert "The small model owner/missing is passed over" in capsys.readouterr().out


def test_more_training_replaces_a_head_only_with_a_better_one(monkeypatch, capsys):
    assert train(f"--output head {BARELY}") == 0
    barely = weights_of("head")
    assert train(f"--output head {WELL}") == 0
    good, improved = weights_of("head"), capsys.readouterr().out
    assert good != barely

    step = Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, scale: step(self, -5 * scale))  # uphill
    kept = weights_of("head/work/runner-up") if Path("head/work/runner-up").exists() else None
    assert train(f"--output head {WELL} --epochs 3") == 0
    assert weights_of("head") == good
    assert default() == "head"

    assert kept == barely
    assert draft_path_to_serve(improved, "earlier").endswith("runner-up")
    worse = Path(draft_path_to_serve(capsys.readouterr().out, "new"))
    learned = load_file("head/work/weights.safetensors")["fc.weight"]
    assert load_file(worse / "model.safetensors")["fc.weight"].equal(learned)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
