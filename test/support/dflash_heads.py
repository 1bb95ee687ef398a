"""Random DFlash heads in each layout, and a server whose blocks can be looked at."""

import json
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel
from transformers.cache_utils import DFlashCache

from support.ci_register import TEST_DEVICE
from support.in_process import InProcess, draft_args, tree_args

BLOCK, MASK, LAYER_IDS = 6, 15, [2, 0]  # not in order, which must be kept
LAYERS = {
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "layer_types": ["full_attention"] * 2,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 32, "selector_top_k": 5}
MUSE_NAMES = {"fc": "encoder.fc", "hidden_norm": "encoder.output_norm_enc"}


def write_dflash(folder, target, layout="z-lab", layers=None, **own):
    """`layers` changes LAYERS. `own` are the drafter's keys: with SECOND's it is DFlash 2."""
    of_target = json.loads((target / "config.json").read_text())
    hidden, vocab_size = of_target["hidden_size"], of_target["vocab_size"]
    layers = LAYERS | {"hidden_size": hidden} | (layers or {})
    own = {"block_size": BLOCK, "mask_token_id": MASK} | own
    version = "2" if "selector_rank" in own else ""
    tensors = _random_tensors(layers, vocab_size, own)
    qwen = {"model_type": "qwen3", "vocab_size": vocab_size, **layers}
    qwen["use_sliding_window"] = "sliding_window" in layers
    settings = {"architectures": [f"DFlash{version}DraftModel"]}
    if layout == "z-lab":
        settings |= qwen | {"num_target_layers": of_target["num_hidden_layers"]}
        settings["dflash_config"] = own | {"target_layer_ids": LAYER_IDS}
    elif layout == "speculators":
        settings |= own | {"speculators_model_type": f"dflash{version}"}
        settings["aux_hidden_state_layer_ids"] = [index + 1 for index in LAYER_IDS]
        settings["transformer_layer_config"] = qwen
    else:
        settings = MuseGlimmerAssistantConfig(**layers, **own, target_layer_ids=LAYER_IDS).to_dict()
        tensors = _as_muse(tensors)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors")
    return folder


def _muse(layers):
    return MuseGlimmerAssistantModel(
        MuseGlimmerAssistantConfig(**layers, target_layer_ids=LAYER_IDS)
    )


def _as_muse(tensors):
    parts = {name: name.partition(".") for name in tensors}
    return {f"{MUSE_NAMES.get(a, a)}.{c}": tensors[name] for name, (a, _, c) in parts.items()}


def _random_tensors(layers, vocab_size, own):
    shapes = {name: it.shape for name, it in _muse(layers).state_dict().items()}
    for name, in_muse in MUSE_NAMES.items():
        shapes[f"{name}.weight"] = shapes.pop(f"{in_muse}.weight")
    hidden = layers["hidden_size"]
    if rank := own.get("selector_rank"):
        taps, groups = own["conv_kernel_size"], hidden // own["conv_group_size"]
        for index in range(layers["num_hidden_layers"]):
            for module in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
                shapes[f"{module}.base_kernel"] = (2, taps, hidden)
                shapes[f"{module}.kernel_projection.weight"] = (2 * taps * groups, hidden)
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        for side in ("predecessor", "successor"):
            shapes[f"candidate_selector.{side}_codebook"] = (vocab_size, rank)
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        is_matrix = len(shape) == 2 and "codebook" not in name
        tensors[name] = noise / shape[1] ** 0.5 if is_matrix else (len(shape) == 1) + 0.4 * noise
    return tensors


@torch.no_grad()
def muse_outputs(folder, target_model, token_ids, layers=None, rows=BLOCK, embed=None):
    """By transformers: the normed outputs of the block whose root is the last of `token_ids`."""
    model = _muse(LAYERS | {"hidden_size": target_model.config.hidden_size} | (layers or {}))
    tensors = _as_muse(
        {k: v for k, v in load_file(folder / "model.safetensors").items() if "." in k}
    )
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    streams = target_model(torch.tensor([token_ids[:-1]]), output_hidden_states=True).hidden_states
    features = torch.cat([streams[index + 1] for index in LAYER_IDS], 2)
    block = torch.tensor([[token_ids[-1], *[MASK] * (rows - 1)]])
    embedded = (embed or target_model.get_input_embeddings())(block)
    cache = DFlashCache(config=model.config)  # which tells the masks where the block is
    cache.set_previous_accepted_tokens(len(token_ids) - 1)
    return model(embedded, features, cache=cache).last_hidden_state[0]


class Block(NamedTuple):
    token_ids: list  # up to its root
    logits: torch.Tensor  # [drafts, vocabulary]
    paths: list  # of its tree, likeliest first
    probs: list


class WatchedBlocks(InProcess):
    """`blocks` gains one for each request in each round."""

    def __init__(self, target, head, shape=(BLOCK - 1, 3, 12), **settings):
        exact = {"dtype": "float32", "speculative_draft_model_quantization": "unquant"}
        exact["max_total_tokens"] = 1024
        if TEST_DEVICE != "cpu":  # a graph's passes cannot be watched
            exact["disable_cuda_graph"] = True
        draft = draft_args(head, "EAGLE") | tree_args(*shape)
        super().__init__(target, **(exact | draft | settings))
        self.blocks = []
        self.model = model = self.worker.step_runner.speculation.drafters[0].model
        expand, forward = model.expand, model.runner.forward

        def watched_expand(jobs, *rest):
            logits = []

            def watched_forward(batch):
                output = forward(batch)
                logits.extend(output.logits.to("cpu", copy=True).chunk(len(jobs)))
                return output

            with patch.object(model.runner, "forward", watched_forward):
                expansion = expand(jobs, *rest)
            for index, job in enumerate(jobs):
                tokens, parents = expansion.tree.indices[:2, index].tolist()
                paths = [()]
                for token, parent in zip(tokens[1:], parents[1:], strict=True):
                    paths.append((*paths[parent], token))
                probs = expansion.tree.probs[index, 1:].tolist()
                self.blocks.append(Block([*job.request.token_ids], logits[index], paths[1:], probs))
            return expansion

        model.expand = watched_expand

    def generate(self, *requests):
        answers = super().generate(*requests)
        assert not self.worker.step_runner.faults.count
        return answers
