"""Tensor parallelism with a real model and its head, and with low-bit weights."""

import pytest

from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.server import SMALL_MODEL, running_server, starting_server
from support.split_models import answers_of, one_rank_answers, write_target

register_cpu_ci(est_time=90, suite="nightly-cpu", nightly=True)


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


@pytest.mark.parametrize("quantization", ["sym_int8", "asym_int4"])
def test_low_bit_ranks_give_one_ranks_text(quantization, tmp_path):
    target = write_target(tmp_path)
    flags = ("--tp", 2, "--dtype", "float32", "--quantization", quantization)
    with running_server(*flags, model=target) as server:
        assert answers_of(server) == one_rank_answers(target, quantization=quantization)


def test_a_size_that_does_not_divide_is_refused_with_those_that_do():
    with starting_server("--tp", 2) as server:
        assert server.process.wait(600) == 1
        assert server.log().endswith("9 attention heads and 3 KV heads. These do: 1, 3, 9.\n")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
