"""The pools leave room for the largest step, and a step that still runs out loses no answer."""

import gc
from itertools import count

import pytest
import torch

from srt.errors import LaunchError
from srt.managers.worker import worker
from srt.sampling.grammar import translate
from srt.sampling.params import LogprobOptions, SamplingParams
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.in_process import InProcess, draft_args, tree_args
from support.small_card import SmallCard
from support.tiny_models import GPT_OSS, QWEN35, write_blurred_copy, write_model

register_cpu_ci(est_time=8, suite="base-a-test-cpu")
register_cuda_ci(est_time=60, suite="base-b-test-1-gpu-small")
register_xpu_ci(est_time=60, suite="nightly-xpu-1-gpu", nightly=True)

MIB = 1 << 20
GREEDY = SamplingParams(temperature=0, max_new_tokens=12, stop_token_ids=())


def prompt(length, seed=0):
    return [2 + (seed + index * index) % 250 for index in range(length)]


@pytest.fixture(scope="module", params=[{}, QWEN35, GPT_OSS], ids=["dense", "hybrid", "sliding"])
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **request.param | {"head_dim": 64})


@pytest.fixture
def card(monkeypatch):
    card = SmallCard(16 * MIB)
    card.prefill_chunk = 48
    monkeypatch.setattr(worker, "open_device", lambda _: card)
    with card.allocator:
        yield card


def test_the_pools_take_all_but_what_the_largest_step_needs(model, card, caplog):
    engine = InProcess(model, dtype="float32", disable_cuda_graph=True)
    assert card.allocator.cap == pytest.approx(16 * MIB)
    scored = SamplingParams(max_new_tokens=2, logprobs=LogprobOptions(prompt_start=0))
    answers = engine.generate((prompt(48), scored), *[(prompt(2, it), scored) for it in range(4)])
    assert all(len(answer.token_ids) for answer in answers)
    assert "out of memory" not in caplog.text
    assert card.allocator.used > 12 * MIB


def test_a_pool_that_leaves_no_room_for_a_step_is_refused(model, card):
    settings = {"dtype": "float32", "disable_cuda_graph": True, "max_mamba_cache_size": 4}
    info = InProcess(model, **settings).worker.info
    fitting = info.num_slots + info.num_window_slots  # which would make room, and are as large
    gc.collect()
    with pytest.raises(LaunchError, match=r"does not fit beside .* room for \d+ tokens"):
        InProcess(model, **settings, max_total_tokens=fitting + 100)


def run_out(engine, monkeypatch, when):
    """Fails a round for which `when(jobs)` holds at its very end, with all its writes done."""
    runner = engine.worker.step_runner
    run_round, failures = runner.run_round, []

    def failing(jobs):
        result = run_round(jobs)
        if when(jobs):
            failures.append(len(jobs))
            raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
        return result

    monkeypatch.setattr(runner, "run_round", failing)
    return failures


@pytest.mark.usefixtures("expected_faults")
def test_a_round_that_runs_out_is_repeated_with_the_same_answers(model, tmp_path, monkeypatch):
    draft = write_blurred_copy(model, tmp_path / "draft")
    settings = {"max_total_tokens": 1024, "chunked_prefill_size": 32, "disable_radix_cache": True}
    engine = InProcess(model, **settings, **draft_args(draft), **tree_args(3, 2, 6))
    requests = [
        (prompt(5), GREEDY),
        (prompt(70, 1), SamplingParams(seed=1, max_new_tokens=12)),
        (
            prompt(9, 2),
            SamplingParams(
                seed=2, max_new_tokens=12, grammar=translate("regex", "([a-f][0-9][x-z]){4}")
            ),
        ),
    ]
    expected = [answer.token_ids for answer in engine.generate(*requests)]

    rounds, ticks = count(), count(step=1000)
    engine.worker.step_runner.clock = lambda: next(ticks)  # so that drafting resumes at once
    failures = run_out(engine, monkeypatch, lambda jobs: len(jobs) > 1 and next(rounds) % 3 != 0)
    answers = engine.generate(*requests)
    assert {2, 3} <= set(failures)
    assert [answer.token_ids for answer in answers] == expected


def test_a_request_that_cannot_fit_fails_alone(model, monkeypatch):
    engine = InProcess(model, max_total_tokens=1024, disable_radix_cache=True)
    [expected] = engine.generate((prompt(5), GREEDY))
    run_out(engine, monkeypatch, lambda jobs: any(len(job.token_slots) > 50 for job in jobs))
    small, large = engine.generate((prompt(5), GREEDY), (prompt(60, 1), GREEDY))
    assert small.token_ids == expected.token_ids
    assert large.finish.reason == "error"
    assert "ran out of memory for 60 tokens" in large.finish.message
    assert engine.generate((prompt(5), GREEDY))[0].token_ids == expected.token_ids


def test_other_errors_are_not_retried(model, monkeypatch):
    engine = InProcess(model, max_total_tokens=64)
    run_out(engine, monkeypatch, lambda _: torch.zeros(2) + torch.zeros(3))
    with pytest.raises(RuntimeError, match="size"):
        engine.generate((prompt(5), GREEDY))


@pytest.mark.skipif(TEST_DEVICE == "cpu", reason="it is about a GPU's allocator")
def test_a_real_allocator_refuses_to_pass_its_cap(model):
    device = InProcess(model, max_total_tokens=64).worker.target.device
    held = []
    with pytest.raises(torch.OutOfMemoryError, match="allowed"):
        held.extend(torch.empty(256 * MIB, dtype=torch.uint8, device=device.torch) for _ in count())
    assert device.memory_limit - 512 * MIB < device.own_memory() <= device.memory_limit
    held.clear()
    device.release_memory()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
