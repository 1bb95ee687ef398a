"""A block drafter leaves the text alone on any target, however the server is set up.

The heads are random, and are right by chance among so few tokens.
"""

import logging

import pytest
import torch
from msgspec.structs import replace

from srt.errors import LaunchError
from srt.managers.worker import speculation_builder
from srt.sampling.grammar import translate
from srt.sampling.params import SamplingParams
from srt.speculative.origin import Origin
from srt.speculative.planner.constants import KNOT_ROWS
from srt.speculative.planner.cost import Measurement
from support.ci_register import register_cpu_ci, run_file
from support.dflash_heads import (
    BLOCK,
    SECOND,
    SLIDING,
    WatchedBlocks,
    muse_outputs,
    write_dflash,
)
from support.in_process import InProcess, draft_args, tree_args
from support.logits import INT8_STEP
from support.tiny_models import GEMMA4, GPT_OSS, QWEN35, load_reference
from support.watched_head import request, write_target
from support.weight_cache import cache, counting_packed  # noqa: F401

register_cpu_ci(est_time=30, suite="nightly-cpu", nightly=True)

TARGETS = {
    "dense": {"num_hidden_layers": 3},
    "hybrid": QWEN35,
    "gemma": GEMMA4,
    "gpt-oss": GPT_OSS | {"num_hidden_layers": 3},
}
PROMPT = [(token * token + token // 3) % 15 for token in range(40)]
REQUESTS = [
    request(PROMPT, 40, temperature=1.3),
    request(PROMPT[:33], 25, temperature=0, frequency_penalty=1.0),
    request([2], 50, temperature=2.0),
]
TREE = tree_args(BLOCK - 1, 6, 16)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("models"), {}
    for name, config in TARGETS.items():
        target = write_target(folder / name, **config | {"eos_token_id": None})
        made[name] = target, write_dflash(folder / f"{name} head", target, layers=SLIDING, **SECOND)
    return made


def assert_same_text(target, head, drafting, requests=REQUESTS, **settings):
    settings = {"max_total_tokens": 1024} | settings
    plain = [it.token_ids for it in InProcess(target, **settings).generate(*requests)]
    server = InProcess(target, **settings | draft_args(head, "DFLASH") | drafting)
    for _ in range(2):  # the second time from the cache
        answers = server.generate(*requests)
        assert [it.token_ids for it in answers] == plain
        assert sum(it.stats.accepted_drafts for it in answers)
    assert not server.worker.step_runner.faults.count
    return server, answers


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"chunked_prefill_size": 16}) for kind in TARGETS),
        ("dense", {"kv_cache_dtype": "int8", "quantization": "sym_int4"}),
        ("dense", {"max_total_tokens": 84}),  # so blocks are cut short, and requests retracted
        ("dense", {"context_length": 80, "disable_cuda_graph": True}),
    ],
    ids=str,
)
def test_same_text(models, kind, settings):
    assert_same_text(*models[kind], TREE, **settings)


def test_a_block_never_sees_a_stale_entry(tmp_path, models):
    """In a small pool, slots pass between requests, the cache, blocks and trees."""
    target, _ = models["dense"]
    head, reference = write_dflash(tmp_path / "head", target), load_reference(target)
    # The last of transformers' streams is normed, and the head reads the one before that norm.
    reference.model.norm = torch.nn.Identity()
    server = WatchedBlocks(target, head, max_total_tokens=84)
    server.generate(*REQUESTS)
    server.generate(request([*PROMPT[:20], 1, 1]), request(PROMPT[::-1]))
    assert len({len(block.logits) for block in server.blocks}) > 1
    for block in server.blocks:
        outputs = muse_outputs(head, reference, block.token_ids, rows=1 + len(block.logits))
        torch.testing.assert_close(block.logits, reference.lm_head(outputs[1:]), rtol=0, atol=2e-4)


def test_wide_windows_over_prefixes_that_longer_requests_left(tmp_path, models):
    """The long prompt makes no early entries. Its windows span segments of the CPU's attention."""
    target, _ = models["dense"]
    layers = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 253}
    head, reference = (
        write_dflash(tmp_path / "head", target, "muse", layers),
        load_reference(target),
    )
    reference.model.norm = torch.nn.Identity()
    server = WatchedBlocks(target, head)
    prompt = torch.randint(15, (394,), generator=torch.Generator().manual_seed(0)).tolist()
    server.generate(request(prompt, 6))
    answers = server.generate(*(request(prompt[:length], 6) for length in (30, 251, 300)))
    assert all(it.stats.cached_tokens for it in answers)
    for block in server.blocks:
        outputs = muse_outputs(head, reference, block.token_ids, layers)
        torch.testing.assert_close(block.logits, reference.lm_head(outputs[1:]), rtol=0, atol=2e-4)


def test_gemmas_embeddings_are_scaled_as_its_module_does(tmp_path, models):
    target, _ = models["gemma"]
    head, reference = write_dflash(tmp_path / "head", target), load_reference(target)
    reference.model.norm = torch.nn.Identity()
    server = WatchedBlocks(target, head)
    server.generate(request(PROMPT[:9], 3))
    outputs = muse_outputs(head, reference, (block := server.blocks[0]).token_ids)[1:]
    torch.testing.assert_close(block.logits, reference.lm_head(outputs), rtol=0, atol=2e-4)


def test_a_grammars_drafts_join_the_tree(tmp_path):
    target = write_target(tmp_path / "target", num_hidden_layers=3, vocab_size=258)
    head = write_dflash(tmp_path / "head", target)
    grammar = translate("regex", "[ab]{2}forced text[cd]{3}")
    sampling = SamplingParams(max_new_tokens=30, seed=1, grammar=grammar)
    _, [answer] = assert_same_text(target, head, TREE, [(PROMPT, sampling)])
    assert all(answer.stats.proposed_by_origin[it] for it in (Origin.MODEL, Origin.GRAMMAR))


def test_the_planner_gets_its_costs_and_it_learns(models, monkeypatch):
    """On a machine where a block costs little beside the target's pass."""
    times = iter([1.0, 0.001])
    monkeypatch.setattr(
        speculation_builder, "measure", lambda _: Measurement(KNOT_ROWS, [next(times)] * 8, 0, 0)
    )
    monkeypatch.setattr(speculation_builder, "perf_counter", lambda: 0)
    long = [(prompt, replace(sampling, max_new_tokens=80)) for prompt, sampling in REQUESTS]
    server, answers = assert_same_text(*models["dense"], {}, long)
    for origin in (Origin.MODEL, Origin.NGRAM):
        assert sum(it.stats.proposed_by_origin[origin] for it in answers)
    drafter = server.worker.step_runner.speculation.drafters[0]
    assert drafter.model.learned.tokens > 50
    # A random head's best guess is right far less often than its scores say.
    sampled = drafter._acceptance[True]
    assert sampled.is_tried
    assert sampled.expected[0, -1, 1] < 0.7 * drafter.model.new_acceptance().expected[0, -1, 1]


@pytest.mark.usefixtures("cache")
def test_a_low_bit_head_is_converted_once(models):
    launches = []
    for quantization in ("unquant", "sym_int8", "sym_int8"):
        with counting_packed() as packed:
            server = WatchedBlocks(
                *models["dense"], speculative_draft_model_quantization=quantization
            )
        server.generate(request(PROMPT, 3))
        converted = [it for it in packed.call_args_list if it.args[2]]
        launches.append((len(converted), server.blocks[0]))
    (_, exact), (first, converted), (second, cached) = launches
    assert (bool(first), second) == (True, 0)
    assert torch.equal(cached.logits, converted.logits)
    assert cached.probs == converted.probs
    assert 0 < (converted.logits - exact.logits).abs().max() < 0.2 * INT8_STEP * exact.logits.std()


def test_a_longer_block_than_it_was_trained_with_is_pointed_out(models, caplog):
    with caplog.at_level(logging.WARNING):
        assert_same_text(*models["dense"], tree_args(BLOCK + 2, 1, BLOCK + 3))
    assert f"trained to draft {BLOCK - 1} tokens" in caplog.text


def test_it_does_not_learn_while_serving(models, tmp_path):
    target, head = models["dense"]
    with pytest.raises(LaunchError, match="dflash can be served, but not trained"):
        InProcess(target, **draft_args(head, "DFLASH"), speculative_online_learning=str(tmp_path))


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
