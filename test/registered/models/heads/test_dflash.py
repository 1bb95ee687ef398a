"""DFlash's blocks against transformers' own model of it, and the trees that are built from them."""

import json
from itertools import product

import pytest
import torch

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.backends.reference import Ops
from srt.errors import LaunchError
from srt.layers.rope import Rope
from srt.models.config import load_model_config
from srt.models.heads.folder import read_head_config
from srt.speculative.drafters.block.paths import likeliest_paths
from srt.training.trainers import trainer_class
from srt.weights.quantizers import SCHEMES
from support.ci_register import register_cpu_ci, register_cuda_ci, register_xpu_ci, run_file
from support.dflash_heads import (
    BLOCK,
    MASK,
    SECOND,
    SLIDING,
    WatchedBlocks,
    muse_outputs,
    write_dflash,
)
from support.tiny_models import edit_json, edit_tensors, load_reference
from support.watched_head import VOCAB_SIZE, request, write_target
from support.weight_cache import counting_packed

register_cpu_ci(est_time=8, suite="base-b-test-cpu")
register_xpu_ci(est_time=60, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=60, suite="base-b-test-1-gpu-small")

PROMPTS = ([3, 9, 4, 12, 7, 7, 14, 2, 8, 5, 11, 6], [5])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return write_target(folder, num_hidden_layers=4, head_dim=64, eos_token_id=None)


@pytest.fixture(scope="module")
def reference(target):
    return load_reference(target)


def serve(target, head, **settings):
    """A batch, and then a prompt that is partly cached."""
    server = WatchedBlocks(target, head, **settings)
    first, _ = server.generate(*map(request, PROMPTS))
    [again] = server.generate(request([*PROMPTS[0], *first.token_ids[:5], 1, 2], tokens=3))
    assert again.stats.cached_tokens >= len(PROMPTS[0])
    return server.blocks


@pytest.mark.parametrize(
    ("layout", "layers", "own"),
    [
        ("z-lab", {}, {}),
        ("speculators", {}, {"sample_from_anchor": True}),
        ("muse", SLIDING, {}),
        ("z-lab", SLIDING, {"causal": False, "swa_window_size": SLIDING["sliding_window"] + 1}),
    ],
    ids=["z-lab", "speculators", "muse", "z-lab with windows"],
)
def test_every_row_agrees_with_transformers(tmp_path, target, reference, layout, layers, own):
    head = write_dflash(tmp_path / "head", target, layout, layers, **own)
    first = 0 if own.get("sample_from_anchor") else 1
    for block in serve(target, head, shape=(BLOCK - first, 3, 12)):
        outputs = muse_outputs(head, reference, block.token_ids, layers)[first:]
        torch.testing.assert_close(block.logits, reference.lm_head(outputs), rtol=0, atol=2e-4)


def test_own_tables_scales_and_a_shorter_block(tmp_path, target, reference):
    scales = {"input_embedding_scale": 3.0, "output_multiplier": 1.7, "final_logit_softcapping": 4}
    head = write_dflash(tmp_path / "head", target, draft_vocab_size=8, **scales)
    embedding = reference.get_input_embeddings().weight.clone()
    embedding[MASK] = embedding[MASK].flip(0)
    lm_head, drafted = reference.lm_head.weight[:8], torch.arange(1, VOCAB_SIZE, 2)
    tables = {"embed_tokens.weight": embedding, "lm_head.weight": lm_head}
    edit_tensors(head, tables | {"d2t": drafted - torch.arange(8)})
    for block in serve(target, head, shape=(3, 1, 4)):
        given = {"rows": 4, "embed": lambda ids: 3 * embedding[ids]}
        outputs = muse_outputs(head, reference, block.token_ids, **given)[1:]
        expected = 4 * torch.tanh(1.7 * outputs @ lm_head.T / 4)
        torch.testing.assert_close(block.logits, expected, rtol=0, atol=2e-4)
        assert set(block.paths[-1]) <= set(drafted.tolist())


def test_a_tree_has_the_best_paths_by_summed_log_probabilities(tmp_path, target):
    server = WatchedBlocks(target, write_dflash(tmp_path / "head", target), shape=(3, 10, 11))
    server.generate(request(PROMPTS[0], temperature=0))
    for block in server.blocks:
        rows = (block.logits / SCORE_TEMPERATURE).log_softmax(1).tolist()
        every = (it for depth in (1, 2, 3) for it in product(range(VOCAB_SIZE), repeat=depth))
        sums = {path: sum(rows[depth][it] for depth, it in enumerate(path)) for path in every}
        assert block.paths == sorted(sums, key=sums.get, reverse=True)[:10]
        expected = torch.tensor([sums[path] for path in block.paths]).exp()
        assert block.probs == pytest.approx(expected.tolist(), rel=1e-3)


def test_a_sampled_chain_is_what_the_target_would_draw_from_each_row(tmp_path, target):
    server = WatchedBlocks(target, write_dflash(tmp_path / "head", target), shape=(4, 1, 5))
    server.generate(request(PROMPTS[0], temperature=1.4))
    ops, filters = Ops(torch.device("cpu"), torch.float32), torch.tensor([[1.4, VOCAB_SIZE, 1, 0]])
    for block in server.blocks:
        first = len(block.token_ids) - len(PROMPTS[0])
        counters = torch.tensor([[3, first + depth] for depth in range(4)])
        assert [*block.paths[-1]] == ops.sample(block.logits, filters, counters).tolist()
    assert any([*it.paths[-1]] != it.logits.argmax(1).tolist() for it in server.blocks)


def test_a_path_takes_its_steps_from_the_state_that_its_last_one_left():
    generator = torch.Generator().manual_seed(0)
    steps = torch.rand(2, 4, 5, 3, generator=generator)
    leads_to = torch.randint(5, steps.shape, generator=generator)
    for own, states, *path in zip(steps, leads_to, *likeliest_paths(steps, leads_to), strict=True):
        choices, parents, depths, probs = (it.tolist() for it in path)
        left = [0, *states.flatten()[choices].tolist()]
        for node, choice in enumerate(choices, 1):
            parent, rank = parents[node], choice % 3
            assert depths[node] == depths[parent] + 1
            step = float(own[depths[parent], left[parent], rank])
            assert probs[node] == pytest.approx(probs[parent] * step)


def test_no_entry_is_made_twice_or_beyond_every_window(tmp_path, target, monkeypatch):
    layers = SLIDING | {"layer_types": ["sliding_attention"] * 2}
    head = write_dflash(tmp_path / "head", target, layers=layers, **SECOND)
    server, stored = WatchedBlocks(target, head), []
    store, prompt = server.model.head.store_context, PROMPTS[0] * 4

    def watched(features, layout, kv):
        stored.extend(layout.positions.tolist())
        store(features, layout, kv)

    monkeypatch.setattr(server.model.head, "store_context", watched)
    server.generate(request(prompt))
    assert stored == [*range(len(prompt) - 8, len(server.blocks[-1].token_ids) - 1)]
    before, server.blocks[:], stored[:] = server.blocks[0], [], []
    server.generate(request(prompt, tokens=2))
    assert stored == [len(prompt) - 1]  # which the target computes again
    assert torch.equal(server.blocks[0].logits, before.logits)


@pytest.mark.parametrize(
    ("changes", "own", "named"),
    [
        ({"architectures": ["Qwen3DSparkModel"]}, {}, "Qwen3DSparkModel"),
        ({"speculators_model_type": "dspark"}, {}, "speculators_model_type to 'dspark'"),
        ({"model_type": "gemma2"}, {}, "model_type to 'gemma2'"),
        ({"num_target_layers": 36}, {}, "num_target_layers is 36"),
        ({"vocab_size": 99}, {}, "vocab_size is 99"),
        ({"block_size": 16}, {}, "block_size twice"),
        ({"attn_logit_softcapping": 30}, {}, "attn_logit_softcapping"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({"partial_rotary_factor": 0.25}, {}, "partial_rotary_factor"),
        ({"layer_types": SLIDING["layer_types"]}, {}, "no sliding_window"),
        ({"aux_hidden_state_layer_ids": [2, 0]}, {}, "one greater"),
        ({}, {"attention_sink_bias": True}, "dflash_config.attention_sink_bias"),
        ({}, {"use_aux_hidden_state": False}, "dflash_config.use_aux_hidden_state"),
        ({}, {"use_swa": True, "swa_window_size": 3}, "less than its block_size"),
        ({}, {"mask_token_id": VOCAB_SIZE}, "mask_token_id"),
        ({}, {"mask_token_id": None}, "mask_token_id"),
        ({}, {"target_layer_ids": [2, 4]}, "has 4 layers"),
        ({}, {"target_layer_ids": None}, "no target_layer_ids"),
        ({}, {"causal": "no"}, "causal"),
        ({}, {"conv_group_size": 7}, "conv_group_size"),
        ({}, {"selector_top_k": 99}, "selector_top_k"),
        ({}, {"selector_rank": 0}, "has candidate_selector.* which it would not use"),
        ({}, {"conv_kernel_size": 2}, "base_kernel of shape"),
        ({}, {"draft_vocab_size": 8}, "has no d2t"),
    ],
)
def test_what_would_not_be_applied_is_refused_by_name(second, tmp_path, changes, own, named):
    settings, tensors, target = second
    (tmp_path / "model.safetensors").symlink_to(tensors)
    (config := tmp_path / "config.json").write_text(json.dumps(settings))
    edit_json(config, dflash_config=settings["dflash_config"] | own, **changes)
    with pytest.raises(LaunchError, match=named):
        read(tmp_path, target)


def read(folder, target):
    head, model = read_head_config(folder, target)
    return head.read_weights(folder, model)


@pytest.fixture(scope="module")
def second(tmp_path_factory, target):
    head = write_dflash(tmp_path_factory.mktemp("second") / "head", target, **SECOND)
    settings = json.loads((head / "config.json").read_text())
    return settings, head / "model.safetensors", load_model_config(str(target))


@pytest.mark.parametrize(
    ("layout", "own", "windows", "causal"),
    [
        ("z-lab", {"num_anchors": 4096, "loss_decay_gamma": 7.0}, [None, None], (False, False)),
        ("z-lab", {"use_swa": True, "swa_window_size": 9}, [9, 9], (False, False)),
        ("speculators", SLIDING, [10, None], (True, False)),
    ],
    ids=["a trainer's notes", "windows on full layers", "windows at the top level"],
)
def test_configs_mean_what_they_do_to_vllm(tmp_path, target, layout, own, windows, causal):
    folder = write_dflash(tmp_path / "head", target, layout, **own)
    head, model = read_head_config(folder, load_model_config(str(target)))
    assert ([it.window for it in model.attentions], head.causal_layers) == (windows, causal)


def test_a_rope_that_was_copied_from_a_model_of_images_is_plain_for_text(tmp_path, target):
    rope = {"rope_theta": 300.0, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
    folder = write_dflash(tmp_path / "head", target, "speculators")
    layer = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    edit_json(folder / "config.json", transformer_layer_config=layer | {"rope_parameters": rope})
    _, model = read_head_config(folder, load_model_config(str(target)))
    assert model.attentions[0].rope == Rope(theta=300.0)


@pytest.mark.parametrize("quantization", ["unquant", "sym_int4"])
@pytest.mark.parametrize("has_tables", [False, True])
def test_its_size_is_known_beforehand(tmp_path, target, reference, quantization, has_tables):
    folder = write_dflash(tmp_path / "head", target, **SECOND)
    if has_tables:
        embedding, lm_head = reference.get_input_embeddings().weight, reference.lm_head.weight
        edit_tensors(folder, {"embed_tokens.weight": 2 * embedding, "lm_head.weight": 2 * lm_head})
    with counting_packed() as packed:
        WatchedBlocks(target, folder, speculative_draft_model_quantization=quantization)
    head, model = read_head_config(folder, load_model_config(str(target)))
    held = sum(
        SCHEMES[scheme].matrix_bytes(*matrix.shape) if scheme else matrix.nbytes
        for loader, matrix, scheme, *_ in (call.args for call in packed.call_args_list)
        if loader.config.folder == model.folder
    )
    assert head.weight_bytes(model, 4, quantization) == held


def test_it_is_not_trained(second):
    _, tensors, target = second
    head, _ = read_head_config(tensors.parent, target)
    with pytest.raises(LaunchError, match="dflash can be served, but not trained"):
        trainer_class(head.kind)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
