"""Tiny checkpoints in the layouts that Qwen and others publish."""

import json
import re
import shutil
from unittest.mock import patch

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from srt.backends.cpu.ops import CpuOps
from srt.backends.matrix_ops import MixedWeight
from srt.models.config import load_model_config
from srt.models.decoder import open_checkpoint
from srt.models.mtp_weights import MtpWeights
from srt.weights.checkpoint import widen
from srt.weights.settings_files import read_object
from support.logits import load
from support.tiny_models import edit_json, edit_tensors, load_reference, write_model

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}


def write_published(folder, stacked=False, **config):
    """Returns a Qwen3.5 checkpoint with a head, in the wrapper, and the flat one inside it."""
    flat = write_model(folder / "flat", **config)
    add_mtp_head(flat)
    wrapped = write_wrapped_copy(flat, folder / "wrapped")
    return write_stacked_copy(wrapped, folder / "stacked") if stacked else wrapped, flat


def read_mtp_head(model):
    """By name, each of the head's weights as it is loaded, with experts one by one."""
    config = load_model_config(str(model))
    checkpoint, specs = open_checkpoint(config), []
    for spec in MtpWeights(config).specs():
        specs += map(spec.of_expert, range(spec.experts.num_experts)) if spec.experts else [spec]
    return {spec.name: widen(checkpoint.take(spec)) for spec in specs}


def expected_mtp_head(folder):
    """Likewise from a checkpoint in floating point with single experts."""
    tensors = load_file(folder / "model.safetensors")
    return {name: it + (it.ndim == 1) for name, it in tensors.items() if name.startswith("mtp.")}


def rounded_as_gguf(reference, kind):
    """Returns transformers' model, with the weights that a GGUF file of this type holds."""
    kind = gguf.GGMLQuantizationType[kind]
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and not re.search(r"(\.|expert_)gate\.weight|router|conv1d", name):
            stored = gguf.quantize(weight.numpy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
    return reference


def held_bytes(model, **options):
    """Of the matrices that the CPU's kernels hold for it, less the rows that fill up a panel."""
    held, pack = [], CpuOps.pack_weight

    def counting(ops, *arguments):
        packed = pack(ops, *arguments)
        if not isinstance(packed, MixedWeight):  # whose runs are counted as they are packed
            held.append(packed.panels[0].nbytes * packed.outputs / ops.native.PANEL_WIDTH)
        return packed

    with patch.object(CpuOps, "pack_weight", counting):
        load(model, **options)
    return sum(held)


def add_mtp_head(folder, seed=0):
    """Gives a flat Qwen3.5 checkpoint a random head, and returns its tensors."""
    config = json.loads((folder / "config.json").read_text())
    hidden, generator = config["hidden_size"], torch.Generator().manual_seed(seed)
    layer = f"layers.{config['layer_types'].index('full_attention')}."
    tensors = load_file(folder / "model.safetensors")
    shapes = {
        f"layers.0.{name.partition(layer)[2]}": it.shape
        for name, it in tensors.items()
        if layer in name
    }
    shapes["fc.weight"] = (hidden, 2 * hidden)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"{norm}.weight"] = (hidden,)
    dtype = next(iter(tensors.values())).dtype
    head = {
        f"mtp.{name}": (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(dtype)
        for name, shape in shapes.items()
    }
    edit_tensors(folder, head)
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return head


def write_wrapped_copy(source, folder):
    """Returns `folder`: a flat Qwen3.5 checkpoint inside transformers' multimodal model."""
    text = load_reference(source, dtype="auto")
    config = AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict() | {"architectures": None},
        vision_config=VISION | {"out_hidden_size": text.config.hidden_size},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=text.dtype)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(shutil.copytree(source, folder))
    tensors = load_file(source / "model.safetensors")  # transformers drops the head
    edit_tensors(folder, {name: it for name, it in tensors.items() if name.startswith("mtp.")})
    return folder


def write_published_gemma(folder, **config):
    """Returns a Gemma 4 checkpoint as Google's are, and the flat one inside it. It is in the
    wrapper, with the keys of transformers 5.5, and with weights that text has no use for."""
    flat = write_model(folder / "flat", **config)
    published, text = shutil.copytree(flat, folder / "published"), read_object(flat / "config.json")
    for key in ("architectures", "per_layer_config"):
        del text[key]
    text |= {key: config[key] for key in ("global_head_dim", "num_global_key_value_heads")}
    wrapper = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text | {"use_bidirectional_attention": "vision"},
        "tie_word_embeddings": True,
    }
    (published / "config.json").write_text(json.dumps(wrapper))

    tensors = load_file(flat / "model.safetensors")
    layers = text["num_hidden_layers"]
    for index in range(layers - text["num_kv_shared_layers"], layers):
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.layers.{{}}.self_attn.{part}.weight"
            tensors[name.format(index)] = tensors[name.format(0)].clone()
    tensors = {
        name.replace("model.", "model.language_model.", 1): it for name, it in tensors.items()
    }
    tensors["model.embed_vision.embedding_projection.weight"] = torch.ones(4, 4)
    tensors["model.vision_tower.std_bias"] = torch.ones(4)
    save_file(tensors, published / "model.safetensors")
    return published, flat


def write_stacked_copy(source, folder, within=""):
    """Returns `folder`, where the single experts whose names start with `within` are stacked."""
    tensors = load_file(source / "model.safetensors")
    first = ".experts.0.down_proj.weight"
    blocks = [it.removesuffix(first) for it in tensors if it.startswith(within) and first in it]
    assert blocks
    for block in blocks:
        experts = [f"{block}.experts.{at}" for at in range(len(tensors[f"{block}.gate.weight"]))]
        for stack, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
            matrices = [
                [tensors.pop(f"{it}.{part}_proj.weight") for part in parts] for it in experts
            ]
            tensors[f"{block}.experts.{stack}_proj"] = torch.stack([*map(torch.cat, matrices)])
    save_file(tensors, shutil.copytree(source, folder) / "model.safetensors")
    return folder
