"""`alula train`, from flags to a head that a server uses."""

import json
import random
import shutil
import signal
import string
import subprocess
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from srt.cli import main
from srt.sampling.params import LogprobOptions, SamplingParams
from srt.training import graft_trainer, lora
from srt.training.data_generator import DataGenerator
from srt.training.eagle_trainer import EagleTrainer
from srt.training.examples import ANSWER_WEIGHT, ExampleFolder
from srt.training.graft_trainer import GraftTrainer
from srt.training.optimizer import Optimizer
from support.ci_register import TEST_DEVICE, register_cpu_ci, register_xpu_ci, run_file
from support.in_process import InProcess, tokenizer_of, tree_args
from support.plain_graft import streams
from support.server import wait_for
from support.tiny_models import GRANITE, load_reference, write_blurred_copy, write_model

register_cpu_ci(est_time=45, suite="base-a-test-cpu")
register_xpu_ci(est_time=120, suite="nightly-xpu-1-gpu", nightly=True)

CHATS = [
    [{"role": "user", "content": "two plus two"}, {"role": "assistant", "content": "four"}],
    [{"role": "user", "content": "unanswered"}],
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), num_hidden_layers=4, head_dim=64)


@pytest.fixture(autouse=True)
def _own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def flags(target, output, *more):
    common = ["--model-path", target, "--output", output, "--device", TEST_DEVICE]
    return ["train", *map(str, [*common, *more])]


def examples_in(output):
    folder = ExampleFolder(output / "work/examples")
    return [*folder.load(folder.numbers())]


def progress_of(output):
    path = output / "work/progress.json"
    return json.loads(path.read_text()) if path.exists() else {"examples_learned": 0}


def serve(target, **settings):
    """The answers to some prompts, and the tokens that a round gave."""
    engine = InProcess(target, dtype="float32", max_total_tokens=2048, **settings)
    greedy = SamplingParams(temperature=0, max_new_tokens=40)
    answers = engine.generate(*(([1, 5, 6, 7 + i], greedy) for i in range(8)))
    rounds = sum(answer.stats.rounds for answer in answers)
    return [answer.token_ids for answer in answers], 8 * 39 / rounds


@pytest.mark.parametrize("kind", ["eagle", pytest.param("eagle3", marks=pytest.mark.slow), "graft"])
def test_a_trained_head_is_chosen_and_beats_a_barely_trained_one(
    tmp_path, monkeypatch, capsys, kind
):
    for trainer in (EagleTrainer, GraftTrainer):  # more steps from few examples
        monkeypatch.setattr(trainer, "loss_tokens_a_step", 1)
    for module, rate in [  # for a far worse sibling
        *((lora, rate) for rate in ("_UP_RATE", "DOWN_RATE")),
        *((graft_trainer, rate) for rate in ("_PROJECTION_RATE", "DOWN_RATE")),
    ]:
        monkeypatch.setattr(module, rate, 15 * getattr(module, rate))
    target = write_model(tmp_path / "target", vocab_size=28, head_dim=64, eos_token_id=None)
    letters = random.Random(0).choices(string.ascii_lowercase, k=40 * 100)
    rows = [{"text": "".join(letters[start::40])} for start in range(40)]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    how = ["--kind", kind, "--data", data]
    if kind == "graft":
        how += ["--sibling", write_blurred_copy(target, tmp_path / "sibling", blur=1.0)]
    eagle = {"speculative_algorithm": "EAGLE", **tree_args(2, 2, 5)}

    assert main(flags(target, tmp_path / "barely", *how, "--examples", 2, "--epochs", 1)) == 0
    _, before = serve(target, **eagle)
    assert main(flags(target, tmp_path / "head", *how, "--epochs", 3)) == 0
    texts, after = serve(target, **eagle)

    assert texts == serve(target)[0]
    assert after > before + 0.04
    assert "held-out acceptance by depth" in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "head").iterdir()) == [
        *("config.json", "model.safetensors", "work")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "graft"])
@pytest.mark.parametrize(
    "family",
    [GRANITE, {"family": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": None}],
    ids=["Granite", "SmolLM3"],
)
def test_other_families_train_and_serve(tmp_path, family, kind):
    target = write_model(tmp_path / "target", vocab_size=28, eos_token_id=None, **family)
    rows = [{"text": string.ascii_lowercase[start:] * 4} for start in range(4)]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    how = ["--sibling", target] if kind == "graft" else ["--kind", kind]
    assert main(flags(target, tmp_path / "head", *how, "--data", data, "--epochs", 2)) == 0

    texts, tokens_a_round = serve(target, speculative_algorithm="EAGLE", **tree_args(2, 8, 16))
    assert texts == serve(target)[0]
    assert tokens_a_round > (2.5 if kind == "graft" else 1)  # a graft starts as the target itself


def test_the_target_makes_the_examples_in_the_named_precision(target, tmp_path, capsys):
    (data := tmp_path / "data.json").write_text(json.dumps([{"text": "abc def " * 9}] * 2))
    command = flags(target, tmp_path / "head", "--data", data, "--epochs", 1)
    assert main([*command, "--quantization", "sym_int4"]) == 0
    example = examples_in(tmp_path / "head")[0]

    def gap_to_a_server_in(quantization):
        engine = InProcess(target, quantization=quantization, max_total_tokens=256)
        asked = SamplingParams(temperature=0, max_new_tokens=1, logprobs=LogprobOptions())
        [answer] = engine.generate((example.token_ids.tolist(), asked))
        return abs(answer.logprobs[0].logprob - float(example.next_probs[-1, 0].log()))

    assert gap_to_a_server_in("sym_int4") < 0.002 < gap_to_a_server_in("sym_int8")
    assert main(command) == 1
    assert "had another --quantization" in capsys.readouterr().err


def test_examples_hold_what_transformers_computes(target, tmp_path):
    data = tmp_path / "chats.jsonl"
    rows = [{"messages": chat} for chat in CHATS] + [{"text": "abc def " * 40}]
    data.write_text("\n".join(map(json.dumps, rows)))
    assert main(flags(target, tmp_path / "head", "--data", data, "--epochs", 1)) == 0

    answered, unanswered, plain = examples = examples_in(tmp_path / "head")
    decode, reference = tokenizer_of(str(target)).decode, load_reference(target)
    in_answer = answered.token_ids[1:][answered.weights[:-1] == ANSWER_WEIGHT]
    assert decode(in_answer.tolist(), skip_special_tokens=False) == "four<|end|>"
    prompt = unanswered.token_ids[: int(unanswered.weights.argmax()) + 1]
    assert decode(prompt.tolist()) == "user\nunansweredassistant\n"
    assert len(unanswered) > len(prompt)
    assert decode(plain.token_ids.tolist()) == ("abc def " * 40).strip()

    for example in examples:  # the target that wrote them may have been quantized
        features = streams(reference, example.token_ids.tolist(), (2, 2, 1))
        assert torch.cosine_similarity(example.features.float(), features).mean() > 0.98
        best = reference(example.token_ids[None]).logits[0].argmax(1)
        assert (example.next_ids[:, :2] == best[:, None]).any(1).float().mean() > 0.85


@pytest.mark.slow
def test_a_killed_run_goes_on_where_it_was(target, tmp_path, capsys):
    output = tmp_path / "head"
    command = flags(target, output, "--examples", 41, "--epochs", 1)
    with subprocess.Popen([sys.executable, "-m", "srt.cli", *command]) as process:
        wait_for(lambda: len([*output.glob("work/examples/*.safetensors")]) > 1, 300)
        process.send_signal(signal.SIGSTOP)
        assert main(command) == 1
        assert "Another `alula train` is at work" in capsys.readouterr().err
        process.kill()
    written = {path: path.stat().st_mtime_ns for path in output.glob("work/examples/[0-9]*")}
    assert 0 < len(written) < 41
    assert not (output / "config.json").exists()

    assert main(command) == 0
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert len(examples_in(output)) == 41
    assert progress_of(output)["examples_learned"] == 38

    first = load_file(output / "model.safetensors")["fc.weight"].float()
    assert main([*command, "--epochs", "2"]) == 0
    assert progress_of(output)["examples_learned"] == 76
    second = load_file(output / "model.safetensors")["fc.weight"].float()
    assert 0.5 < torch.cosine_similarity(first.flatten(), second.flatten(), dim=0) < 0.9999

    assert main([*command, "--kind", "eagle"]) == 1
    assert "had another --kind" in capsys.readouterr().err


def test_the_minutes_end_both_writing_and_learning(target, tmp_path, monkeypatch):
    monkeypatch.setattr(EagleTrainer, "loss_tokens_a_step", 1)
    work = Counter()

    def takes_a_second(owner, method):
        run = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args: (work.update([owner]), run(*args))[1])

    takes_a_second(DataGenerator, "_step")
    takes_a_second(Optimizer, "step")
    monkeypatch.setattr("srt.training.stopwatch.monotonic", work.total)
    assert main(flags(target, tmp_path / "head", "--minutes", 0.5, "--epochs", 10**6)) == 0
    assert work[DataGenerator] > 10 < work[Optimizer]
    assert 28 <= work.total() <= 30


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--kind", "graft"], "needs --sibling"),
        (["--kind", "eagle", "--sibling", "x"], "--sibling is for --kind graft"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--examples", "1"], "too few examples"),
        (["--data", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_flags_are_named(target, tmp_path, capsys, more, message):
    assert main(flags(target, tmp_path / "head", *more)) == 1
    assert message in capsys.readouterr().err


def test_a_base_model_writes_plain_text(target, tmp_path):
    base = shutil.copytree(target, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    assert main(flags(base, tmp_path / "head", "--examples", 1)) == 1  # which binds nothing
    assert main(flags(base, tmp_path / "head", "--examples", 3, "--kind", "eagle")) == 0
    assert (
        tokenizer_of(str(base)).decode(examples_in(tmp_path / "head")[1].token_ids[:4].tolist())
        == "What"
    )


def test_a_graft_learns_from_the_shortest_texts(target, tmp_path):
    (data := tmp_path / "d.json").write_text(json.dumps([{"text": "ab"}, {"text": "cd"}]))
    assert main(flags(target, tmp_path / "head", "--sibling", target, "--data", data)) == 0
    assert progress_of(tmp_path / "head")["examples_learned"] == 3


def test_a_bad_row_is_named_before_any_work(target, tmp_path, capsys):
    (data := tmp_path / "d.jsonl").write_text(json.dumps({"messages": CHATS[0]}) + "\n\n{oops\n")
    assert main(flags(target, tmp_path / "head", "--data", data)) == 1
    assert "line 3" in capsys.readouterr().err
    assert not (tmp_path / "head").exists()


def test_a_models_folder_is_not_overwritten(target, capsys):
    assert main(flags(target, target)) == 1
    assert "already holds a model" in capsys.readouterr().err


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
