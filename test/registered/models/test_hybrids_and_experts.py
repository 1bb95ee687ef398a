"""Models with recurrent layers or experts, against transformers, at every node of random trees."""

import random

import pytest
import torch

from srt.model_executor.batch import Nodes, Segment, StateUse, build_batch
from support.ci_register import register_cpu_ci, run_file
from support.logits import DEVICE, INT8_STEP, TOKENS, load, logits_of, run, split_logits, trunk
from support.tiny_models import (
    GRANITE_MOE,
    QWEN3_MOE,
    QWEN35,
    QWEN35_MOE,
    load_reference,
    write_model,
)

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "Qwen3.5": QWEN35,
    "Qwen3.5, tied, with YaRN and heads of 256": QWEN35
    | {
        "tie_word_embeddings": True,
        "head_dim": 256,
        "rope_parameters": QWEN35["rope_parameters"] | YARN,
    },
    "Qwen3.5 MoE": QWEN35_MOE,
    "Qwen3-MoE": QWEN3_MOE,
    "Qwen3-MoE with a dense layer, not rescaled": QWEN3_MOE
    | {"mlp_only_layers": [0], "num_experts": 40, "norm_topk_prob": False},
    "Granite MoE": GRANITE_MOE,
}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **VARIANTS[request.param])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


def random_paths(rng, count):
    """Of nodes 1 to `count`, parents first. Node n has the token 10 * n and the slot n."""
    paths = [[]]
    for node in range(1, count + 1):
        paths.append([*rng.choice(paths[-4:]), node])
    return paths[1:]


def nodes_of(paths):
    return Nodes(
        token_ids=torch.tensor([[10 * path[-1] for path in paths]]),
        slots=torch.tensor([[path[-1] for path in paths]]),
        depths=torch.tensor([[len(path) for path in paths]]),
        paths=torch.tensor([[path + [0] * (len(paths) - len(path)) for path in paths]]),
    )


@pytest.mark.parametrize("backend_name", ["cpu", "torch_native"])
def test_every_node_of_random_trees(model, backend_name):
    runner, reference = load(model, backend_name=backend_name), load_reference(model)
    assert_close(run(runner, TOKENS[:80]).logits, logits_of(reference, TOKENS[:80]))
    rng = random.Random(0)
    for length in (2, 63):
        prompt, paths = TOKENS[:length], random_paths(rng, 9)
        # The state is the one before the prompt's last token but one, which is folded in.
        first = StateUse(saves={length - 2: 1}, input_rows=[1])
        runner.forward(build_batch(DEVICE, [Segment(trunk(length)[:-1], prompt[:-1], 0, first)]))
        root = Segment(trunk(length), prompt[-1:], 1, StateUse(1, length - 2, {}, range(2, 12)))
        in_tree = runner.forward(build_batch(DEVICE, [root], nodes_of(paths))).logits.clone()
        for logits, path in zip(in_tree, [[], *paths], strict=True):
            token_ids = prompt + [10 * node for node in path]
            assert_close(logits, logits_of(reference, token_ids)[-1])
            if backend_name == "cpu":
                assert torch.equal(logits, run(runner, token_ids).logits[-1])


def test_a_norm_stored_as_an_offset_keeps_its_bits(tmp_path):
    folder = write_model(tmp_path, dtype=torch.bfloat16, **QWEN35)
    stored = load_reference(folder).model.layers[1]
    weights = load(folder, torch.bfloat16, "torch_native").model.layers[1].loaded.weights
    assert torch.equal(weights["mixer_norm"], 1 + stored.input_layernorm.weight)
    assert torch.equal(weights["q_norm"], 1 + stored.self_attn.q_norm.weight)


def test_two_ranks(model):
    assert_close(split_logits(model, 2), logits_of(load_reference(model), TOKENS)[-1])


@pytest.mark.parametrize(
    ("quantization", "allowed"), [("sym_int8", 0.15 * INT8_STEP), ("sym_int4", 0.6)]
)
def test_converted_while_loading(model, quantization, allowed):
    expected = logits_of(load_reference(model), TOKENS)
    errors = run(load(model, quantization=quantization), TOKENS).logits - expected
    # A token near a tie between experts may take another.
    assert 0 < (errors.norm(dim=1) / expected.norm(dim=1)).median() < allowed


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
