"""Heads are trained for targets with recurrent layers or experts, by command and while serving."""

import json
import random
import re
import string
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from srt.cli import main
from srt.errors import LaunchError
from srt.model_executor.device import open_device
from srt.models.config import load_model_config
from srt.models.heads.catalog import choose_head
from srt.models.heads.folder import read_head_config
from srt.sampling.params import SamplingParams
from srt.training import online, online_trainer
from srt.training.data_generator import DataGenerator
from srt.training.mtp_trainer import MtpTrainer
from srt.training.optimizer import Optimizer
from srt.training.starts import Starts
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.mtp_reference import ReferenceHead, write_mtp_target
from support.plain_eagle import PlainHead
from support.plain_graft import streams
from support.tiny_models import (
    GEMMA4,
    GEMMA4_SMALL,
    GPT_OSS,
    GRANITE_MOE,
    QWEN3_MOE,
    QWEN35,
    QWEN35_MOE,
    edit_json,
    edit_tensors,
    load_reference,
    write_model,
)
from support.watched_head import WatchedHead, request

register_cpu_ci(est_time=40, suite="nightly-cpu", nightly=True)

SMALL = {"vocab_size": 28, "eos_token_id": None}  # letters alone
PROMPT = [3, 9, 4, 12, 7, 7]
GREEDY = SamplingParams(temperature=0, max_new_tokens=24)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    letters = random.Random(1).choices
    rows = ({"text": "".join(letters(string.ascii_lowercase, k=100))} for _ in range(21))
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, rows)))


def train(flags):
    usual = "--model-path target --device cpu --data texts.jsonl --output head --epochs 1"
    return main(f"train {usual} {flags}".split())


def scores(output):
    return {who: float(it) for it, who in re.findall(r"(\d\.\d+)  the (\S+) head", output)}


def answers(*requests, **settings):
    engine = InProcess("target", dtype="float32", max_total_tokens=2048, **settings)
    return engine.generate(*requests)


def test_examples_hold_the_targets_features_and_choices(monkeypatch):
    """Each answer goes on from its prompt's cached state, and no text is read again."""
    monkeypatch.setattr("srt.backends.cpu.ops.CpuOps.quantizations", ())
    target = load_model_config(str(write_model(Path("target"), **QWEN35)))
    starts, reference = Starts(target, None), load_reference("target")
    generator = DataGenerator(target, (1, 3), open_device("cpu"))
    monkeypatch.setattr(generator, "_submit", submit := Mock(wraps=generator._submit))
    examples = dict(generator.generate(zip(range(3), starts, strict=False), opening=starts.opening))
    assert (len(examples), submit.call_count) == (3, 6)
    for example in examples.values():
        expected = streams(reference, example.token_ids.tolist(), (1, 3))
        assert torch.cosine_similarity(example.features.float(), expected).min() > 0.98
        best = reference(example.token_ids[None]).logits[0].argmax(1)
        assert (example.next_ids[:, 0] == best).float().mean() > 0.9


def test_an_answer_ends_at_a_token_that_only_the_tokenizer_names():
    target = load_model_config(str(write_model(Path("target"), eos_token_id=5)))
    assert sorted(Starts(target, None).end_token_ids) == [0, 5]


@pytest.mark.parametrize(
    ("settings", "flags", "kind"),
    [
        (QWEN35_MOE | {"head_dim": 256}, "", "eagle3"),
        (GRANITE_MOE, "--kind eagle", "eagle"),
        (QWEN35, "--sibling sibling", "graft"),
        (GEMMA4_SMALL, "", "eagle3"),
        (GEMMA4, "--kind eagle", "eagle"),
        (GPT_OSS, "", "eagle3"),
    ],
    ids=["eagle3", "eagle", "graft", "Gemma 4, eagle3", "Gemma 4, eagle", "gpt-oss"],
)
def test_other_kinds_are_trained_and_served(settings, flags, kind):
    target = write_model(Path("target"), **settings | SMALL)
    write_model(Path("sibling"), **SMALL)
    assert train(f"--examples 2 {flags}") == 0
    head, model = read_head_config(Path("head"), load_model_config(str(target)))
    assert (head.kind, model.attentions[0].rope.fraction) == (kind, 1)
    [drafted] = answers((PROMPT, GREEDY), speculative_algorithm="EAGLE", **tree_args(2, 4, 12))
    assert drafted.token_ids == answers((PROMPT, GREEDY))[0].token_ids
    assert drafted.stats.accepted_drafts


@pytest.mark.parametrize("settings", [GEMMA4_SMALL, GPT_OSS], ids=["Gemma 4", "gpt-oss"])
def test_a_head_learns_from_texts_that_are_longer_than_the_window(monkeypatch, settings):
    monkeypatch.setattr(online, "_LOSS_TOKENS_A_STEP", 48)
    monkeypatch.setattr(online, "_MIN_HELD_BACK_LOSS_TOKENS", 48)
    target = write_model(Path("target"), **settings | SMALL | {"sliding_window": 8})
    PlainHead(target, feature_layers=(0, 1)).write(Path("head"))
    flags = {**draft_args("head", "EAGLE3"), **tree_args(2, 2, 5)}
    flags |= {"speculative_online_learning": "learned"}
    requests = [([2, 3, token], GREEDY) for token in range(2, 14)]

    engine = InProcess("target", dtype="float32", max_total_tokens=2048, **flags)
    before = engine.generate(*requests)
    for _ in range(3):  # after one, the gain may be too small to adopt
        engine.worker.use_idle_time(lambda: False)
        after = engine.generate(*requests)
    engine.worker.learner._saver.shutdown()
    engine.worker.learner._folder.close()
    assert [it.token_ids for it in after] == [it.token_ids for it in before]
    assert sum(it.stats.rounds for it in after) < 0.9 * sum(it.stats.rounds for it in before)


@pytest.mark.parametrize(
    ("sibling", "flags", "message"),
    [
        (QWEN35, "--sibling sibling", "sibling has recurrent layers"),
        (QWEN3_MOE, "--sibling sibling", "sibling has experts"),
        (GEMMA4, "--sibling sibling", "sibling has Gemma's layers"),
        ({}, "--kind mtp", "target comes with no MTP head"),
    ],
)
def test_refused_before_any_work(capsys, sibling, flags, message):
    write_model(Path("target"), **SMALL)
    write_model(Path("sibling"), **sibling | SMALL)
    assert train(flags) == 1
    assert message in capsys.readouterr().err
    assert not Path("head").exists()


def test_the_built_in_head_is_improved_and_served_as_it_was_trained(monkeypatch, capsys):
    monkeypatch.setattr(MtpTrainer, "loss_tokens_a_step", 1)  # more steps from few examples
    target = load_model_config(str(write_mtp_target(Path("target"), **SMALL)))
    rows = ({"text": ("abcdefg" * 16)[start % 7 :]} for start in range(21))  # which can be learned
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert train("--epochs 6") == 0
    found = scores(capsys.readouterr().out)
    assert found["new"] > 2 * found["built-in"]
    assert choose_head(target).samefile("head")

    server = WatchedHead("target", "head")
    server.generate(request(PROMPT, 3))
    stored, factors = load_file("target/model.safetensors"), load_file("head/model.safetensors")
    modules = {
        "fc": ["fc"],
        "qkv": [f"layers.0.self_attn.{part}_proj" for part in "qkv"],
        "out": ["layers.0.self_attn.o_proj"],
        "gate_up": ["layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"],
        "down": ["layers.0.mlp.down_proj"],
    }
    for key, parts in modules.items():
        matrices = [stored[f"mtp.{part}.weight"] for part in parts]
        update = factors[f"{key}.up"].float() @ factors[f"{key}.down"].float()
        assert update.any()
        for matrix, rows in zip(matrices, update.split([*map(len, matrices)]), strict=True):
            matrix += rows
    edit_tensors(Path("target"), stored)
    first = server.proposals[0]
    expected = ReferenceHead(Path("target")).guesses(first.token_ids[0])
    torch.testing.assert_close(first.logits[0][0], expected, rtol=0, atol=1e-3)

    edit_json(Path("head/config.json"), format_version=2)
    with pytest.raises(LaunchError, match="format version 2"):
        answers(**draft_args("head", "EAGLE"))


def write_bigram_target(settings, silenced):
    """The layers whose names start with `silenced` add nothing, so the last token decides."""
    tensors = load_file(write_mtp_target(Path("target"), settings, **SMALL) / "model.safetensors")
    outputs = re.compile(rf"({silenced}).*\.(o|out|down)_proj")
    edit_tensors(
        Path("target"), {name: 0 * it for name, it in tensors.items() if outputs.match(name)}
    )
    return tensors


def test_the_built_in_head_stays_if_training_does_harm(monkeypatch, capsys):
    norm = write_bigram_target(QWEN35, "model|mtp")["model.norm.weight"]
    faultless = {
        "mtp.fc.weight": torch.eye(len(norm), 2 * len(norm)),
        "mtp.pre_fc_norm_embedding.weight": 0 * norm,
        "mtp.norm.weight": norm,
    }
    edit_tensors(Path("target"), faultless)
    target = load_model_config("target")
    step = Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, scale: step(self, -5000 * scale))  # uphill
    assert train("--examples 2") == 0
    output = capsys.readouterr().out
    assert scores(output)["built-in"] > 4.5 > scores(output)["new"]
    assert "The built-in head stays the default" in output
    assert choose_head(target).samefile("target")


def test_the_built_in_head_learns_while_serving(monkeypatch):
    monkeypatch.setattr(online, "_LOSS_TOKENS_A_STEP", 48)
    monkeypatch.setattr(online, "_MIN_HELD_BACK_LOSS_TOKENS", 48)
    monkeypatch.setattr(online, "_REPEATS", 1)
    monkeypatch.setattr(MtpTrainer, "depth", 2)
    monkeypatch.setattr(online_trainer, "_RATE_SCALE", 100)  # its rates suit a head that is good
    write_bigram_target(QWEN35_MOE | {"num_experts": 3, "num_experts_per_tok": 2}, "model")
    random.seed(0)
    requests = [([2, *random.choices(range(2, 28), k=3)], GREEDY) for _ in range(14)]
    served, new = requests[:10], requests[10:]
    drafting = {"speculative_algorithm": "EAGLE", **tree_args(2, 2, 5)}
    learning = drafting | {"speculative_online_learning": "learned"}

    engine = InProcess("target", dtype="float32", max_total_tokens=2048, **learning)
    engine.generate(*served)
    engine.worker.use_idle_time(lambda: False)
    after = engine.generate(*new)
    engine.worker.learner._saver.shutdown()
    engine.worker.learner._folder.close()
    runs = [answers(*new, **drafting), after, answers(*new, **learning)]
    assert len({str([answer.token_ids for answer in run]) for run in runs}) == 1
    before, learned, restarted = (sum(answer.stats.rounds for answer in run) for run in runs)
    assert restarted == learned < 0.95 * before


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
