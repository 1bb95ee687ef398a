"""These families with drafts, in few bits and over two ranks, past their windows."""

import pytest

from srt.sampling.params import LogprobOptions, SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.logits import INT8_STEP, TOKENS, error_of, logits_of
from support.server import running_server
from support.split_models import answers_of, one_rank_answers
from support.tiny_models import (
    GEMMA4_MOE,
    GEMMA4_SMALL,
    GPT_OSS,
    load_reference,
    write_blurred_copy,
    write_model,
)

register_cpu_ci(est_time=70, suite="nightly-cpu", nightly=True)

FAMILIES = {"experts": GEMMA4_MOE, "small": GEMMA4_SMALL, "gpt-oss": GPT_OSS}
PROMPT, LENGTH, STEPS = 3 * TOKENS[:20], 41, 3


@pytest.fixture(scope="module", params=FAMILIES)
def target(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), **FAMILIES[request.param])


def answers(target, **flags):
    """A greedy one and a sampled one, from a prompt that is prefilled in chunks, and then the
    greedy one again from the cache."""
    engine = InProcess(
        target, dtype="float32", max_total_tokens=512, chunked_prefill_size=13, **flags
    )
    greedy, sampled = (
        (PROMPT, SamplingParams(max_new_tokens=LENGTH, logprobs=LogprobOptions(), **it))
        for it in ({"temperature": 0}, {"temperature": 0.3, "seed": 1})
    )
    return engine.generate(greedy, sampled) + engine.generate(greedy)


def bits_of(answers):
    return [(it.token_ids, it.logprobs) for it in answers]


def test_drafts_and_the_cache_change_no_bit(target, tmp_path):
    first, _, again = plain = answers(target)
    expected = logits_of(load_reference(target), PROMPT + first.token_ids).argmax(-1)
    assert first.token_ids == expected[len(PROMPT) - 1 : -1].tolist()
    assert len(first.logprobs) == LENGTH
    assert again.stats.cached_tokens == len(PROMPT) - 1
    assert bits_of([again]) == bits_of([first])

    draft = write_blurred_copy(target, tmp_path / "draft", blur=0.03)
    drafted = answers(target, **draft_args(draft), **tree_args(STEPS, 3, 8))
    assert bits_of(drafted) == bits_of(plain)
    assert 0 < drafted[0].stats.accepted_drafts < STEPS * (drafted[0].stats.rounds - 1)

    looked_up = answers(target, speculative_algorithm="NGRAM", speculative_num_draft_tokens=6)
    assert bits_of(looked_up) == bits_of(plain)
    assert looked_up[-1].stats.accepted_drafts


def test_a_target_that_drafts_for_itself_is_always_right(target):
    exact = {"speculative_draft_model_quantization": "unquant"}
    greedy, *_ = answers(target, **draft_args(target), **tree_args(STEPS, 1, STEPS + 1), **exact)
    assert greedy.stats.accepted_drafts == STEPS * greedy.stats.rounds


@pytest.mark.parametrize(
    ("quantization", "allowed"), [("sym_int8", 0.19 * INT8_STEP), ("asym_int4", 0.7)]
)
def test_quantized_logits_stay_close(target, quantization, allowed):
    """Unrelated logits would give 1.4."""
    expected = logits_of(load_reference(target), TOKENS)
    assert error_of(target, expected, "cpu", quantization=quantization) < allowed


def test_two_ranks_give_one_ranks_text(target):
    with running_server("--tp", 2, "--dtype", "float32", model=target) as server:
        assert answers_of(server) == one_rank_answers(target)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
