"""`alula train` and online learning, on a sibling with another tokenizer than the target."""

import json
import random
import re
import subprocess
import sys

import pytest
import torch

from srt.cli import main
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.translation.respelling import Respeller
from srt.training import graft_trainer, lora, online, online_trainer
from support.ci_register import TEST_DEVICE, register_cpu_ci, register_xpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.server import running_server, wait_for
from support.sibling_models import (
    TARGET_PIECES,
    write_sibling,
    write_target,
    write_texts,
)
from support.tiny_models import write_blurred_copy

register_cpu_ci(est_time=60, suite="nightly-cpu", nightly=True)
register_xpu_ci(est_time=120, suite="nightly-xpu-1-gpu", nightly=True)

GREEDY = SamplingParams(temperature=0, max_new_tokens=32)
TREE = tree_args(3, 2, 7)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"), head_dim=64)


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    return write_sibling(tmp_path_factory.mktemp("sibling"))


@pytest.fixture(autouse=True)
def _own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    random.seed(0)
    torch.manual_seed(0)


def train(target, sibling, output, *more):
    flags = ["--model-path", target, "--sibling", sibling, "--output", output, *more]
    return ["train", "--device", TEST_DEVICE, *map(str, flags)]


def start(target, **settings):
    return InProcess(target, dtype="float32", max_total_tokens=2048, **settings)


def requests(count, seed):
    rng = random.Random(seed)
    return [(rng.choices(range(2, len(TARGET_PIECES)), k=6), GREEDY) for _ in range(count)]


def served(engine):
    """The answers to held-out prompts, and the tokens that a round gave."""
    answers = engine.generate(*requests(16, seed=1))
    rounds = sum(answer.stats.rounds for answer in answers)
    return [answer.token_ids for answer in answers], 16 * 31 / rounds


def test_a_trained_graft_beats_its_untrained_sibling(target, sibling, tmp_path, monkeypatch):
    monkeypatch.setattr(graft_trainer.GraftTrainer, "loss_tokens_a_step", 1)
    for module, rate in [  # for a sibling that knows nothing
        *((lora, rate) for rate in ("_UP_RATE", "DOWN_RATE")),
        *((graft_trainer, rate) for rate in ("_PROJECTION_RATE", "DOWN_RATE")),
    ]:
        monkeypatch.setattr(module, rate, 15 * getattr(module, rate))
    data = write_texts(tmp_path / "texts.jsonl", count=40, length=80)
    assert main(train(target, sibling, tmp_path / "head", "--data", data)) == 0

    plain, _ = served(start(target))
    untrained, before = served(start(target, **draft_args(sibling), **TREE))
    trained, after = served(start(target, speculative_algorithm="EAGLE", **TREE))
    assert trained == untrained == plain
    assert after > before + 0.1


def test_a_killed_run_goes_on_and_its_head_is_served(target, sibling, tmp_path, capsys):
    output, progress = tmp_path / "head", tmp_path / "head/work/progress.json"
    data = write_texts(tmp_path / "texts.jsonl", count=21, length=40)
    command = train(target, sibling, output, "--data", data)
    saving_often = "from srt.training import fit; fit._SECONDS_BETWEEN_SAVES = 0"
    program = f"{saving_often}; import sys; from srt.cli import main; main(sys.argv[1:])"

    def learned():
        return json.loads(progress.read_text())["examples_learned"] if progress.exists() else 0

    with subprocess.Popen([sys.executable, "-c", program, *command, "--epochs", "9999"]) as process:
        try:
            wait_for(learned, 300)
        finally:
            process.kill()
    assert not (output / "config.json").exists()
    written = {path: path.stat().st_mtime_ns for path in output.glob("work/examples/[0-9]*")}

    epochs = learned() // 19 + 1
    assert main([*command, "--epochs", str(epochs)]) == 0
    assert learned() == 19 * epochs
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert re.search(r"acceptance by depth .* \([1-9]\d+ tokens\)", capsys.readouterr().out)

    expected = start(target).generate(*requests(4, seed=0))
    flags = ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", output]
    flags += [it for name, value in TREE.items() for it in (f"--{name.replace('_', '-')}", value)]
    with running_server(*flags, "--dtype", "float32", model=target) as server:
        for (prompt, _), plain in zip(requests(4, seed=0), expected, strict=True):
            reply = server.generate(prompt, temperature=0, max_new_tokens=32, ignore_eos=True)
            assert reply["output_ids"] == plain.token_ids
        server.assert_no_slot_leaks()


@pytest.mark.parametrize("tokenizer", ["the same", "another"])
def test_a_plain_small_model_learns_while_serving(
    target, sibling, tmp_path, monkeypatch, tokenizer
):
    monkeypatch.setattr(online, "_LOSS_TOKENS_A_STEP", 64)
    monkeypatch.setattr(online_trainer, "_RATE_SCALE", 10)  # for a sibling that knows little
    monkeypatch.setattr(Respeller, "learn", lambda *_: None)  # so that only the weights change
    if tokenizer == "the same":
        sibling = write_blurred_copy(target, tmp_path / "sibling", blur=1.0)
    draft = draft_args(sibling) | TREE | {"speculative_draft_model_quantization": "unquant"}
    learning = draft | {"speculative_online_learning": str(tmp_path / "learned")}
    plain, before = served(start(target, **draft))
    engine = start(target, **learning)
    assert served(engine) == (plain, before)  # the graft changes nothing yet

    engine = _restarted(engine, target, learning)  # which has then not seen the held-out prompts
    engine.generate(*requests(50, seed=0))
    engine.worker.use_idle_time(lambda: False)
    assert engine.worker.learner.adoptions
    texts, after = served(engine)
    assert texts == plain == served(start(target))[0]
    assert after > before + 0.1
    assert served(_restarted(engine, target, learning)) == (plain, after)


def _restarted(engine, target, settings):
    engine.worker.learner._saver.shutdown()
    engine.worker.learner._folder.close()
    return start(target, **settings)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
