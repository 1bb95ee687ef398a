"""A GPU backend scores DFlash's blocks as the reference does, and serves the same bits with them.

With --device cpu, intel_xpu runs on SYCL's CPU device and triton under its interpreter.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from srt.backends.tolerances import row_error
from support.backends import GPU_BACKENDS, require_backend
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.dflash_heads import SECOND, WatchedBlocks, write_dflash
from support.server import running_server
from support.tiny_models import QWEN35
from support.watched_head import request, write_target

register_cpu_ci(est_time=300, suite="nightly-cpu", nightly=True)
register_xpu_ci(est_time=300, suite="nightly-xpu-1-gpu", nightly=True)
register_cuda_ci(est_time=200, suite="nightly-1-gpu", nightly=True)

IS_SLOW = TEST_DEVICE == "cpu"
LAYERS = {"head_dim": 64, "layer_types": ["sliding_attention", "full_attention"]}
LAYERS |= {"sliding_window": 20 if IS_SLOW else 70}
HEADS = {  # the layout and the keys. Between them they have every kind of window
    "dflash": ("speculators", {}),
    "dflash2": ("z-lab", SECOND | {"causal": False}),
    "causal": ("z-lab", {"sample_from_anchor": True}),
}
PROMPT = [(token * token + token // 3) % 15 for token in range(30 if IS_SLOW else 300)]
TREE = ("--speculative-num-steps", 5, "--speculative-eagle-topk", 6)
TREE += ("--speculative-num-draft-tokens", 14)


@pytest.mark.parametrize(
    ("kind", "dtype", "quantization", "tolerance"),
    [
        ("dflash", "float16", "unquant", 0.02),
        ("dflash2", "float32", "unquant", 1e-3),
        ("dflash2", "float16", "unquant", 0.1),  # its random convolutions magnify any rounding
        ("causal", "float16", "sym_int4", 0.1),
    ],
)
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_blocks_are_the_references(tmp_path, backend, kind, dtype, quantization, tolerance):
    require_backend(backend)
    target = write_target(tmp_path / "target", head_dim=64, num_hidden_layers=3, eos_token_id=None)
    layout, own = HEADS[kind]
    head = write_dflash(tmp_path / "head", target, layout, LAYERS, **own)
    by_text = []
    for settings in (
        {"attention_backend": backend, "dtype": dtype},
        {"attention_backend": "torch_native", "dtype": "float32"},
    ):
        settings["speculative_draft_model_quantization"] = quantization
        server = WatchedBlocks(target, head, **settings)
        server.generate(*(request(it, 3, logit_bias={4: 100.0}) for it in (PROMPT, PROMPT[7:10])))
        by_text.append({tuple(block.token_ids): block.logits for block in server.blocks})
    actual, expected = by_text
    assert len(texts := actual.keys() & expected.keys()) >= 2
    assert max(row_error(actual[text], expected[text]) for text in texts) < tolerance


def answer(server, prompt, sampling):
    sampling = sampling | {"max_new_tokens": 10 if IS_SLOW else 96}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
    return server.json("/generate", body)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_hybrid_gives_the_bits_of_plain_decoding(tmp_path, backend):
    """The head is random, and is right by chance among so few tokens."""
    require_backend(backend)
    target = write_target(tmp_path / "target", **QWEN35, head_dim=64, eos_token_id=None)
    head = write_dflash(tmp_path / "head", target, "z-lab", LAYERS, **HEADS["dflash2"][1])
    common = ("--attention-backend", backend, "--dtype", "bfloat16", "--max-total-tokens", 2048)
    common += ("--max-running-requests", 4)
    requests = [
        (PROMPT, {"temperature": 0, "frequency_penalty": 1.0}),
        (PROMPT[:20] + PROMPT[:9], {"temperature": 1.5, "sampling_seed": 1}),
        (PROMPT[3:5], {"temperature": 1.0, "sampling_seed": 2}),
    ]
    with running_server(*common, "--disable-radix-cache", model=target) as server:
        plain = [answer(server, *it)["meta_info"]["output_token_logprobs"] for it in requests]

    drafting = ("--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", head)
    for tree in (TREE,) if IS_SLOW else (TREE, ()):
        flags = (*common, *drafting, *tree, "--chunked-prefill-size", 37)
        with running_server(*flags, model=target) as server, ThreadPoolExecutor() as pool:
            replies = [*pool.map(lambda it, server=server: answer(server, *it), requests)]
            replies.append(answer(server, *requests[0]))
            server.assert_no_slot_leaks()
            log = server.log()
        assert "Going on without" not in log
        assert "A drafter failed" not in log
        assert IS_SLOW or "graphs for drafting" in log
        assert [it["meta_info"]["output_token_logprobs"] for it in replies] == [*plain, plain[0]]
        assert not tree or sum(it["meta_info"]["spec_num_correct_drafts"] for it in replies)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
