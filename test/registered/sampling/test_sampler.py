"""Drawn tokens follow the distribution that the settings ask for, in PyTorch and in C++."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from srt.backends.cpu import supported_instruction_sets
from srt.backends.reference import Ops
from srt.model_executor.device import open_device
from srt.sampling.history import adjust_logits, needs_adjusting
from srt.sampling.params import SamplingParams
from srt.sampling.sampler import NO_TOKEN, Draws, Sampler
from support.chi_square import SIGNIFICANCE, fit
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import CPU, TESTED_SETS, cpu_ops, every_isa, normal
from support.sampling import random_draws, unusable_logits

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

DEVICE = open_device("cpu")
DRAWS = 10_000
LOGITS = 1.5 * normal(37)
WARPERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}


def make_sampler(kind):
    return Sampler(Ops(CPU, torch.float32) if kind == "reference" else cpu_ops(kind), DEVICE)


@pytest.fixture(params=["reference", supported_instruction_sets()[0]])
def sampler(request):
    return make_sampler(request.param)


def draw(sampler, logits, seeds, indices=None, **settings):
    params = [SamplingParams(seed=seed, **settings) for seed in seeds]
    return sampler.draw_all(logits.repeat(len(params), 1), params, indices or [0] * len(params))


def probs_by_transformers(temperature=1.0, **filters):
    """As in SGLang, each filter looks at the whole distribution, not at what another has left."""
    scores = TemperatureLogitsWarper(temperature)(None, LOGITS[None])
    probs = scores.softmax(-1)
    for name, value in filters.items():
        probs *= WARPERS[name](value)(None, scores).isfinite()
    return probs[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.0},
        {"top_k": 2},
        {"top_k": 12},
        {"top_p": 0.6},
        {"top_p": 0.9, "temperature": 1.5},
        {"min_p": 0.1},
        {"min_p": 0.3, "temperature": 3.0},
        {"top_k": 8, "top_p": 0.7, "min_p": 0.05, "temperature": 1.3},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(sampler, settings):
    drawn = draw(sampler, LOGITS, range(DRAWS), **settings)
    assert fit(drawn, probs_by_transformers(**settings)) > SIGNIFICANCE
    warmer = {**settings, "temperature": 1.5 * settings.get("temperature", 1)}
    assert fit(drawn, probs_by_transformers(**warmer)) < SIGNIFICANCE


@pytest.mark.parametrize(
    ("seed_step", "index_step"),
    [(0, 1), (1, 0), (1, -1), (2**32, 0)],
    ids=["next token", "next seed", "one for the other", "high bits of the seed"],
)
def test_neighbouring_draws_are_independent(sampler, seed_step, index_step):
    logits, steps = LOGITS[:6], range(2 * DRAWS)
    seeds = [42 + seed_step * step for step in steps]
    drawn = draw(sampler, logits, seeds, [2 * DRAWS + index_step * step for step in steps])
    probs = logits.softmax(-1)
    assert fit(6 * drawn[::2] + drawn[1::2], probs.outer(probs).flatten()) > SIGNIFICANCE


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = torch.zeros(49152)
    logits[0] = torch.tensor(49151.0).log()
    drawn = draw(make_sampler(supported_instruction_sets()[0]), logits, range(1000))
    assert fit((drawn + 4095) // 4096, [12] + [1] * 12) > SIGNIFICANCE


@every_isa
@pytest.mark.parametrize(("vocab_size", "rows"), [(1, 5), (19, 500), (1003, 200), (49152, 8)])
def test_the_native_sampler_draws_the_same_tokens_as_the_reference(isa, vocab_size, rows):
    arguments = random_draws(rows, vocab_size)
    native, reference = (make_sampler(kind).draw_all(*arguments) for kind in (isa, "reference"))
    assert torch.equal(native, reference)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"top_k": 1},
        {"top_p": 1e-9},
        {"temperature": 2, "min_p": 1},
    ],
    ids=str,
)
def test_settings_that_leave_only_the_best_token(sampler, settings):
    assert (draw(sampler, LOGITS, range(200), **settings) == LOGITS.argmax()).all()


@pytest.mark.parametrize("kind", ["reference", *TESTED_SETS])
@pytest.mark.parametrize("temperature", [0, 1])
def test_unusable_logits_give_no_token_and_spare_their_neighbours(kind, temperature):
    logits = unusable_logits(37)
    drawn = make_sampler(kind).draw_all(
        logits, [SamplingParams(temperature=temperature)] * 5, [0] * 5
    )
    assert drawn.tolist() == [NO_TOKEN] * 4 + [20]


def test_greedy_takes_the_first_of_equals(sampler):
    assert draw(sampler, torch.tensor([0.0, 2, 1, 2]), [0], temperature=0).item() == 1


def test_a_node_draws_as_it_would_that_much_later_in_the_answer(sampler):
    logits, params = LOGITS.repeat(50, 1), [SamplingParams(seed=7)] * 50
    draws = Draws(*map(torch.from_numpy, Draws.of(params, [10] * 50)))
    in_tree = sampler.draw_staged(logits, draws, depths=torch.arange(50)).tolist()
    assert in_tree == [sampler.draw_after(LOGITS, params[0], [0] * n) for n in range(10, 60)]
    assert len(set(in_tree)) > 5


def adjusted(logits, answer, **settings):
    params, given = SamplingParams(**settings), torch.as_tensor(logits).clone()
    result = adjust_logits(given, params, answer, DEVICE)
    assert torch.equal(given, torch.as_tensor(logits))
    assert needs_adjusting(params, len(answer)) == (not torch.equal(result, given))
    return result.tolist()


@pytest.mark.parametrize("penalty", [0.5, 1.3])
def test_repetition_penalty_equals_that_of_transformers(penalty):
    answer = [*range(0, 37, 2), 4, 4]
    expected = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([answer]), LOGITS[None])
    assert adjusted(LOGITS, answer, repetition_penalty=penalty) == expected[0].tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4, -2, 1, 0]),
        ({"frequency_penalty": 0.5}, [2.5, -2.5, 1, 0]),
        ({"presence_penalty": -0.5}, [4.5, -1.5, 1, 0]),
        ({"logit_bias": {3: 7, 0: -100}}, [-96, -2, 1, 7]),
        (
            {"repetition_penalty": 2, "frequency_penalty": 1, "logit_bias": {0: 10}},
            [9, -5, 1, 0],
        ),
        ({"min_new_tokens": 4, "stop_token_ids": (2,)}, [4, -2, 1, 0]),
        (
            {"min_new_tokens": 5, "stop_token_ids": (2, 3), "logit_bias": {2: 100}},
            [4, -2, -torch.inf, -torch.inf],
        ),
    ],
    ids=str,
)
def test_penalties_bias_and_minimum_length(settings, expected):
    assert adjusted([4.0, -2, 1, 0], [0, 1, 0, 0], **settings) == expected


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
