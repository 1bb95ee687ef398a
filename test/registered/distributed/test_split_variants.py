"""Tensor parallelism with a real model and its head, and with low-bit weights and checkpoints."""

import os
import re

import numpy as np
import pytest

from registered.weights.test_quantized_checkpoints import FORMATS
from srt.sampling.params import LogprobOptions, SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.quantized_models import write_quantized_copy
from support.server import SMALL_MODEL, running_server, starting_server
from support.split_models import (
    PROMPTS,
    answers_of,
    one_rank_answers,
    prompt_logprobs,
    replies_of,
    write_target,
)
from support.tiny_models import GPT_OSS, QWEN35, write_blurred_copy

register_cpu_ci(est_time=160, suite="nightly-cpu", nightly=True)


def test_three_ranks_and_an_eagle_head_give_one_ranks_text():
    one_rank = InProcess(SMALL_MODEL, dtype="float32", max_total_tokens=500)
    prompt = one_rank.tokenizer.encode(
        "<|im_start|>user\nWrite a Python function that adds two numbers.<|im_end|>\n"
        "<|im_start|>assistant\n"
    ).ids
    [expected] = one_rank.generate((prompt, SamplingParams(temperature=0, max_new_tokens=32)))
    flags = ("--speculative-algorithm", "EAGLE3", "--num-speculative-tokens", 3)
    with running_server("--tp", 3, "--dtype", "float32", *flags) as server:
        reply = server.generate(prompt, temperature=0, max_new_tokens=32, ignore_eos=True)
    assert reply["output_ids"] == expected.token_ids
    assert reply["meta_info"]["spec_accept_length"] > 1.2  # so the head got whole features


def test_int8_ranks_give_one_ranks_text_with_unrounded_activations(tmp_path):
    target = write_target(tmp_path)
    flags = ("--tp", 2, "--dtype", "float32", "--quantization", "sym_int8")
    expected = one_rank_answers(target, quantization="sym_int8", attention_backend="torch_native")
    with running_server(*flags, "--attention-backend", "torch_native", model=target) as server:
        assert answers_of(server) == expected


def logprobs_on_one_rank(target, quantization=None, **settings):
    scoring = SamplingParams(max_new_tokens=1, logprobs=LogprobOptions(prompt_start=0))
    engine = InProcess(
        target, dtype="float32", max_total_tokens=500, quantization=quantization, **settings
    )
    [answer] = engine.generate((PROMPTS[-1], scoring))
    return np.array([it.logprob for it in answer.prompt_logprobs[1:]])


def logprobs_of(server):
    return np.array(prompt_logprobs(server, PROMPTS[-1])[1:])


def logprobs_on_two_ranks(target, quantization):
    flags = ("--tp", 2, "--dtype", "float32", "--quantization", quantization)
    with running_server(*flags, model=target) as server:
        return logprobs_of(server)


def test_int8_ranks_differ_from_one_far_less_than_int8_from_floats(tmp_path):
    """An activation's last bit differs by size, and can move it to the next int8 step."""
    target = write_target(tmp_path)
    exact, one = (logprobs_on_one_rank(target, it) for it in (None, "sym_int8"))
    two = logprobs_on_two_ranks(target, "sym_int8")
    assert abs(two - one).mean() < 0.1 * abs(one - exact).mean()


def test_int4_ranks_are_as_accurate_as_one(tmp_path):
    """Rounding to 4 bits follows activations, whose last bits differ by size. So may the text."""
    target = write_target(tmp_path)
    exact, one = (logprobs_on_one_rank(target, it) for it in (None, "asym_int4"))
    two = logprobs_on_two_ranks(target, "asym_int4")
    assert abs(two - exact).mean() < 1.2 * abs(one - exact).mean()


# The cpu backend rounds activations by group, and act-order gives each rank other groups.
@pytest.mark.parametrize(
    ("name", "size", "backend"), [("AWQ", 4, "cpu"), ("GPTQ, act-order", 2, "torch_native")]
)
def test_a_quantized_qwen_keeps_its_accuracy_and_with_a_draft_its_text(
    name, size, backend, tmp_path
):
    source = write_target(tmp_path / "source", family="qwen2", hidden_size=256)
    target, twin = write_quantized_copy(source, tmp_path, *FORMATS[name])
    flags = ("--tp", size, "--dtype", "float32", "--attention-backend", backend)
    with running_server(*flags, model=target) as server:
        expected, split = answers_of(server), logprobs_of(server)
    if backend == "torch_native":  # with rounding, only the same size is sure of the same text
        assert expected == one_rank_answers(target, attention_backend=backend)
    exact = logprobs_on_one_rank(twin)
    one = logprobs_on_one_rank(target, attention_backend=backend)
    assert abs(split - exact).mean() < 1.2 * abs(one - exact).mean() + 1e-4

    draft = write_blurred_copy(twin, tmp_path / "draft", blur=0.02)
    flags += ("--speculative-draft-model-path", draft, "--num-speculative-tokens", 3)
    flags += ("--speculative-draft-model-quantization", "sym_int8")
    with running_server(*flags, model=target) as server:
        replies = replies_of(server)
    assert [reply["output_ids"] for reply in replies] == expected
    assert all(reply["meta_info"]["spec_accept_length"] > 1.2 for reply in replies)


@pytest.mark.parametrize("config", [{}, QWEN35], ids=["dense", "hybrid"])
def test_ranks_run_the_largest_step_together_as_gpus_do(config, tmp_path, monkeypatch):
    """Only rank 0 knows of the drafts, and all must agree on the rows of the collectives."""
    (tmp_path / "sitecustomize.py").write_text(
        "from srt.model_executor.device import Cpu\n"
        "Cpu.is_gpu, Cpu.peak_memory = True, lambda _, run: run() or 7 << 20"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    target = write_target(tmp_path / "target", **config)
    flags = ("--tp", 2, "--dtype", "float32", "--speculative-algorithm", "NGRAM")
    with running_server(*flags, "--max-running-requests", 3, model=target) as server:
        assert [reply["output_ids"] for reply in replies_of(server)] == one_rank_answers(target)
        assert len(re.findall(r"The largest step, of \d+ rows, takes 7 MiB", server.log())) == 2


def test_ranks_keep_their_windows_in_step(tmp_path):
    target = write_target(tmp_path / "target", **GPT_OSS)
    draft = write_blurred_copy(target, tmp_path / "draft", blur=0.02)
    flags = ("--tp", 2, "--dtype", "float32", "--speculative-draft-model-path", draft)
    flags += ("--num-speculative-tokens", 3, "--enable-metrics")
    expected = one_rank_answers(target, swa_full_tokens_ratio=1)
    with running_server(*flags, model=target) as server:
        for cached in (0, 299):
            replies = replies_of(server)
            assert [reply["output_ids"] for reply in replies] == expected
            assert all(reply["meta_info"]["spec_accept_length"] > 1.2 for reply in replies)
            assert replies[-1]["meta_info"]["cached_tokens"] == cached
        server.assert_no_slot_leaks()
        metrics = server.request("/metrics")[1]
        [evictable] = re.findall(r"^sglang:swa_evictable_tokens\S* (\S+)", metrics, re.MULTILINE)
        assert float(evictable) == server.state()["cached_window_slots"] > 0


def test_a_size_that_does_not_divide_is_refused_with_those_that_do():
    with starting_server("--tp", 2) as server:
        assert server.process.wait(600) == 1
        assert server.log().endswith("9 attention heads and 3 KV heads. These do: 1, 3, 9.\n")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
