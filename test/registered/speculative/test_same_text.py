"""However a request is run, it gets the tokens that it would get alone with everything off."""

from functools import cache
from random import Random

import pytest
import torch

from srt.managers.worker import speculation_builder
from srt.models.config import load_model_config
from srt.sampling.params import SamplingParams
from srt.speculative.planner.constants import KNOT_ROWS
from srt.speculative.planner.cost import Measurement
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tokenizer_of, tree_args
from support.tiny_models import SMOLLM, load_reference, write_blurred_copy, write_model

register_cpu_ci(est_time=60, suite="base-a-test-cpu")

ALL_OFF = {"disable_radix_cache": True, "disable_cuda_graph": True, "chunked_prefill_size": -1}
GREEDY = {"temperature": 0}
PENALTIES = {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.2}


def texts(answers):
    assert {answer.finish.reason for answer in answers} <= {"length", "stop"}
    return [(answer.token_ids, answer.finish) for answer in answers]


def one_by_one(engine, requests):
    return [engine.generate(request)[0] for request in requests]


def total(answers, counter):
    return sum(getattr(answer.stats, counter) for answer in answers)


def assert_drafts_were_right_and_wrong(answers, steps):
    # A request's last round may be cut short even though its drafts were right.
    most = steps * (total(answers, "rounds") - len(answers))
    assert 0 < total(answers, "accepted_drafts") < most


def by_transformers(folder, prompt, count, **settings):
    prompt = torch.tensor([prompt])
    output = load_reference(folder).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=count,
        do_sample=False,
        **{"eos_token_id": None, **settings},
    )
    return output[0, prompt.shape[1] :].tolist()


@cache
def smollm_requests():
    tokenizer = tokenizer_of(load_model_config(SMOLLM).folder)
    opening = "<|im_start|>user\nWrite a few lines about the "
    return [
        (
            tokenizer.encode(f"{opening}{topic}.<|im_end|>\n<|im_start|>assistant\n").ids,
            SamplingParams(max_new_tokens=length, **settings),
        )
        for topic, length, settings in [
            ("sea", 40, GREEDY),
            ("moon", 36, {"temperature": 0.9, "top_p": 0.95, "seed": 42}),
            ("sea at night", 16, {"temperature": 0.6, "seed": 7, **PENALTIES}),
        ]
    ]


@cache
def smollm_plain(dtype):
    engine = InProcess(SMOLLM, dtype=dtype, max_total_tokens=256, **ALL_OFF)
    return one_by_one(engine, smollm_requests())


def test_smollm_greedy_text_equals_that_of_transformers():
    (prompt, params), folder = smollm_requests()[0], load_model_config(SMOLLM).folder
    expected = by_transformers(folder, prompt, params.max_new_tokens)
    assert smollm_plain("float32")[0].token_ids == expected


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("bfloat16", None), ("bfloat16", (3, 1, 4)), ("bfloat16", (3, 3, 8)), ("float32", (3, 3, 8))],
    ids=["bfloat16 plain", "bfloat16 chain", "bfloat16 tree", "float32 tree"],
)
def test_smollm(dtype, shape):
    speculation = {"speculative_algorithm": "EAGLE", **tree_args(*shape)} if shape else {}
    engine = InProcess(
        SMOLLM, dtype=dtype, max_total_tokens=256, chunked_prefill_size=13, **speculation
    )
    requests, expected = smollm_requests(), texts(smollm_plain(dtype))
    batched = engine.generate(*requests)
    assert texts(batched) == expected
    alone = one_by_one(engine, requests)
    assert texts(alone) == expected
    assert [a.stats.cached_tokens for a in alone] == [len(prompt) - 1 for prompt, _ in requests]
    if shape:
        assert_drafts_were_right_and_wrong(batched, steps=shape[0])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("target"), max_position_embeddings=128)


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    return write_blurred_copy(target, tmp_path_factory.mktemp("draft") / "model")


def random_requests(rng):
    """Prompts that share prefixes, with every kind of setting. The first two fill the context."""
    stem, requests = rng.choices(range(258), k=60), []
    for _ in range(7):
        prompt = stem[: rng.choice([0, 20, 21, 60])] + rng.choices(range(258), k=rng.randint(1, 9))
        settings = {
            "max_new_tokens": rng.choice([1, 2, 7, 40, 55]),
            "seed": rng.getrandbits(63),
            **rng.choice([GREEDY, GREEDY, {}, {"temperature": 0.5, "top_k": 5}, {"top_p": 0.6}]),
            **rng.choice([{}, {}, PENALTIES, {"logit_bias": {5: 6.0, 6: -100.0}}, {"min_p": 0.3}]),
            **rng.choice(
                [{}, {}, {"stop": ("a",)}, {"stop_token_ids": (*range(25),), "min_new_tokens": 1}]
            ),
        }
        requests.append((prompt, SamplingParams(**settings)))
    long = [(stem[:n], SamplingParams(max_new_tokens=128 - n, **GREEDY)) for n in (3, 10)]
    return [*long, *requests]


@pytest.mark.parametrize("pool", [128, 2048])
@pytest.mark.parametrize("algorithm", ["STANDALONE", "NGRAM"])
def test_planned_trees_under_every_schedule(target, draft, monkeypatch, algorithm, pool):
    def measure(runner):  # a machine on which rows are free and drafting is cheap
        return Measurement(KNOT_ROWS, [100 if runner.config.folder == str(target) else 1] * 7, 0, 0)

    monkeypatch.setattr(speculation_builder, "measure", measure)
    monkeypatch.setattr(speculation_builder, "perf_counter", lambda: 0)
    requests = random_requests(Random(f"{algorithm} {pool}"))
    expected = texts(one_by_one(InProcess(target, max_total_tokens=128, **ALL_OFF), requests))
    flags = draft_args(draft) if algorithm == "STANDALONE" else {"speculative_algorithm": "NGRAM"}
    engine = InProcess(target, max_total_tokens=pool, chunked_prefill_size=13, **flags)
    for answers in (engine.generate(*requests), one_by_one(engine, requests)):
        assert texts(answers) == expected
        assert 0 < total(answers, "accepted_drafts") < total(answers, "proposed_drafts")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [None, (1, 1, 2), (4, 1, 5), (2, 4, 21), (5, 4, 12)], ids=str)
def test_tiny_model_under_every_schedule(target, draft, dtype, shape):
    speculation = {**draft_args(draft), **tree_args(*shape)} if shape else {}
    rng = Random(f"{dtype} {shape}")
    requests = random_requests(rng)
    plain = InProcess(target, dtype=dtype, max_total_tokens=128, **ALL_OFF)
    expected = texts(one_by_one(plain, requests))

    def check(**settings):
        engine = InProcess(target, dtype=dtype, **speculation, **settings)
        answers = engine.generate(*requests)
        assert texts(answers) == expected
        if shape:
            assert_drafts_were_right_and_wrong(answers, steps=shape[0])
        return engine, answers

    check(max_total_tokens=2048, **ALL_OFF)
    for settings in ({"disable_radix_cache": True}, {"disable_cuda_graph": True}):
        chunk = rng.randint(1, 30)
        _, answers = check(max_total_tokens=128, chunked_prefill_size=chunk, **settings)
        assert total(answers, "retractions") > 0

    engine, _ = check(max_total_tokens=2048, chunked_prefill_size=rng.randint(1, 30))
    alone = one_by_one(engine, requests)
    assert texts(alone) == expected
    assert total(alone, "cached_tokens") == sum(len(prompt) - 1 for prompt, _ in requests)
    assert len(engine.worker.target.graphs) > 0

    # A prompt that runs on into an earlier answer reads the KV of accepted drafts.
    (prompt, _), answer = requests[0], alone[0].token_ids
    [rest] = engine.generate((prompt + answer[:90], SamplingParams(max_new_tokens=35, **GREEDY)))
    assert (rest.token_ids, rest.stats.cached_tokens) == (answer[90:], len(prompt) + 89)


@pytest.mark.parametrize("backend", ["cpu", "torch_native"])
def test_tiny_greedy_text_with_bias_and_a_minimum_equals_that_of_transformers(
    target, draft, backend
):
    settings = {"dtype": "float32", "attention_backend": backend, "max_total_tokens": 256}
    engine = InProcess(target, **settings, **draft_args(draft), **tree_args(4, 3, 10))
    prompt = [3, 4, 5]
    [free] = engine.generate((prompt, SamplingParams(max_new_tokens=60, **GREEDY)))
    assert free.token_ids == by_transformers(target, prompt, 60)

    banned, stop = free.token_ids[2], 9
    bias = {banned: -100.0, stop: 100.0}
    params = SamplingParams(
        max_new_tokens=60, min_new_tokens=30, stop_token_ids=(stop,), logit_bias=bias, **GREEDY
    )
    [bound] = engine.generate((prompt, params))
    sequence_bias = [[[token], value] for token, value in bias.items()]
    assert bound.token_ids == by_transformers(
        target, prompt, 60, min_new_tokens=30, eos_token_id=stop, sequence_bias=sequence_bias
    )
    assert len(bound.token_ids) == 31
    assert_drafts_were_right_and_wrong([bound], steps=4)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
