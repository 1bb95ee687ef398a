"""The decoder's logits against transformers'."""

import pytest
import torch

from srt.model_executor.batch import Nodes, Segment, build_batch
from srt.model_executor.graphs import GraphPolicy
from srt.models.config import load_model_config
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import every_isa
from support.in_process import tokenizer_of
from support.logits import DEVICE, POSITIONS, TOKENS, load, logits_of, run, split_logits, trunk
from support.tiny_models import (
    GEMMA4,
    GEMMA4_MOE,
    GEMMA4_SMALL,
    GEMMA4_WIDE_HEADS,
    GPT_OSS,
    GRANITE,
    SMOLLM,
    load_reference,
    write_model,
)

register_cpu_ci(est_time=25, suite="base-a-test-cpu")

TEXT = (
    "The lighthouse keeper climbed 114 steps each night, trimmed the wick and wrote in his log: "
    "'Wind north-west, sea rough.' In 1921 the lamp was made electric, and he took up painting."
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # some waves are kept, some blended, some slowed
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
SMOLLM3 = {"family": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}
SLIDING_NOPE = {"use_sliding_window": True, "sliding_window": 9, "no_rope_layers": [0, 1, 0, 1]}
VARIANTS = {
    "grouped heads, untied": {},
    "one KV head": {"num_key_value_heads": 1},
    "a KV head each": {"num_key_value_heads": 4},
    "tied": {"tie_word_embeddings": True},
    "llama3 RoPE": {"rope_parameters": LLAMA3_ROPE},
    "sharded": {"max_shard_size": "100KB"},
    "stored in bfloat16": {"dtype": torch.bfloat16},
    "odd sizes": {"hidden_size": 68, "intermediate_size": 77, "head_dim": 96, "rms_norm_eps": 0.01},
    "biases": {"attention_bias": True},
    "Mistral": {"family": "mistral", "sliding_window": None},
    "Mistral with a window": {"family": "mistral", "sliding_window": 9},
    "Mistral with a window on one layer": {
        "family": "mistral",
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "Qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "Qwen2 with a window on one layer": {"family": "qwen2", **SLIDING},
    "Qwen2 with YaRN": {"family": "qwen2", "rope_parameters": YARN},
    "Qwen3": {"family": "qwen3", "head_dim": 128, "rms_norm_eps": 0.01},
    "Qwen3 with everything": {
        "family": "qwen3",
        "attention_bias": True,
        "rope_parameters": YARN | {"attention_factor": 0.9, "beta_fast": 8.0, "truncate": False},
        **SLIDING,
    },
    "SmolLM3": SMOLLM3,
    "SmolLM3 with a window where it has no RoPE": SMOLLM3 | SLIDING_NOPE,
    "SmolLM3 with YaRN": SMOLLM3 | {"rope_parameters": YARN, "attention_bias": True},
    "Granite": GRANITE,
    "Granite, tied and with biases": GRANITE
    | {"tie_word_embeddings": True, "attention_bias": True},
    "Gemma 4": GEMMA4_WIDE_HEADS,
    "Gemma 4, unified and with biases": GEMMA4
    | {"family": "gemma4_unified_text", "attention_bias": True, "tie_word_embeddings": False},
    "Gemma 4 with experts": GEMMA4_MOE,
    "Gemma 4, small": GEMMA4_SMALL,
    "gpt-oss": GPT_OSS,
}
IN_EVERY_PASS = [
    "Gemma 4 with experts",
    "Gemma 4, small",
    "gpt-oss",
    "Granite, tied and with biases",
    "grouped heads, untied",
    "SmolLM3 with a window where it has no RoPE",
]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def smollm_logits():
    folder = load_model_config(SMOLLM).folder
    token_ids = tokenizer_of(folder).encode(TEXT).ids
    return token_ids, logits_of(load_reference(folder), token_ids)


def test_smollm_in_float32(smollm_logits):
    token_ids, expected = smollm_logits
    assert_close(run(load(SMOLLM), token_ids).logits, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_smollm_in_16_bits_errs_no_more_than_transformers_does(smollm_logits, dtype):
    token_ids, exact = smollm_logits
    ours = run(load(SMOLLM, dtype), token_ids).logits
    theirs = logits_of(load_reference(load_model_config(SMOLLM).folder, dtype), token_ids)
    assert (ours - exact).norm() <= (theirs - exact).norm()
    assert (ours - exact).abs().max() <= (theirs - exact).abs().max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_checkpoints(tmp_path, variant):
    folder = write_model(tmp_path, **VARIANTS[variant])
    assert (len([*folder.glob("*.safetensors")]) > 1) == (variant == "sharded")
    expected = logits_of(load_reference(folder), TOKENS)
    for backend_name in ("cpu", "torch_native"):
        assert_close(run(load(folder, backend_name=backend_name), TOKENS).logits, expected)


@every_isa
def test_every_instruction_set(tiny, isa, monkeypatch):
    monkeypatch.setenv("ALULA_CPU_ISA", isa)
    expected = logits_of(load_reference(tiny), TOKENS)
    for dtype, quantization, allowed in [
        (torch.float32, None, 1e-5),
        (torch.float16, None, 0.002),
        (torch.bfloat16, None, 0.02),
        (torch.float32, "sym_int8", 0.15),
    ]:
        actual = run(load(tiny, dtype, quantization=quantization), TOKENS).logits
        assert (actual - expected).norm() < allowed * expected.norm(), (dtype, quantization)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_logits_are_the_same_bits_whole_chunked_or_decoded(tiny, dtype):
    whole, runner = run(load(tiny, dtype), TOKENS).logits, load(tiny, dtype)
    for start, end in [(0, 1), (1, 65), (65, 66), (66, 67), (67, 150)]:
        assert torch.equal(run(runner, TOKENS[:end], start).logits, whole[start:end])


@pytest.mark.parametrize("backend_name", ["cpu", "torch_native"])
@pytest.mark.parametrize("variant", IN_EVERY_PASS)
def test_a_tree_node_has_the_logits_of_its_path(tmp_path, variant, backend_name):
    tiny = write_model(tmp_path, dtype=torch.bfloat16, **VARIANTS[variant])
    prompt = TOKENS[:62]  # so that paths cross the edge of a block of keys
    paths = [[1], [2], [1, 3], [1, 4], [2, 5], [1, 4, 6], [1, 4, 6, 7], [2, 5, 8]]
    nodes = Nodes(  # node n has the token 10 * n and the slot n
        token_ids=torch.tensor([[10 * path[-1] for path in paths]]),
        slots=torch.tensor([[path[-1] for path in paths]]),
        depths=torch.tensor([[len(path) for path in paths]]),
        paths=torch.tensor([[path + [0] * (4 - len(path)) for path in paths]]),
    )
    runner, reference = load(tiny, backend_name=backend_name), load_reference(tiny)
    run(runner, prompt[:-1])
    root = Segment(trunk(len(prompt)), prompt[-1:], wants_logits=True)
    in_tree = runner.forward(build_batch(DEVICE, [root], nodes)).logits
    for logits, path in zip(in_tree, [[], *paths], strict=True):
        token_ids = prompt + [10 * node for node in path]
        assert_close(logits, logits_of(reference, token_ids)[-1])
        if backend_name == "cpu":
            assert torch.equal(logits, run(runner, token_ids).logits[-1])


@pytest.mark.parametrize("variant", IN_EVERY_PASS)
def test_recorded_decoding_and_shards(tmp_path, variant):
    folder = write_model(tmp_path, **VARIANTS[variant])
    expected, runner = logits_of(load_reference(folder), TOKENS), load(folder)
    runner.enable_graphs(GraphPolicy(1, max_rows=1, max_graphs=1, pad=False), POSITIONS)
    run(runner, TOKENS[:-3])
    for length in range(len(TOKENS) - 2, len(TOKENS) + 1):
        segment = Segment(trunk(length), TOKENS[length - 1 : length], wants_logits=True)
        assert_close(runner.forward(build_batch(DEVICE, [segment])).logits[0], expected[length - 1])
    assert_close(split_logits(folder, 4), expected[-1])


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
