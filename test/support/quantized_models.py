"""Quantized copies of a tiny checkpoint, each with a plain twin that holds the same weights."""

import json
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from support.tiny_models import write_model

SIZES = {"vocab_size": 264, "hidden_size": 128, "intermediate_size": 384}


@dataclass
class Rounded:
    """A weight is (code - zero) * scale. Codes and zeros are unsigned."""

    codes: torch.Tensor  # [outputs, inputs]
    scales: torch.Tensor  # [outputs, groups], like the zeros
    zeros: torch.Tensor
    groups: torch.Tensor  # of each input
    bits: int

    def weights(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()


def round_matrix(weight, bits, group_size, symmetric, order_seed):
    """With a seed, the inputs are dealt to the groups at random, as act-order does."""
    outputs, inputs = weight.shape
    size = inputs if group_size == -1 else group_size
    ranks = torch.arange(inputs)
    if order_seed is not None:
        ranks = torch.randperm(inputs, generator=torch.Generator().manual_seed(order_seed))
    groups, top, middle = ranks // size, 2**bits - 1, 2 ** (bits - 1)
    members = weight[:, ranks.argsort()].view(outputs, -1, size)
    if symmetric:
        scales = (members.abs().amax(-1) / (middle - 0.5)).half()
        zeros = torch.full(scales.shape, middle)
    else:
        scales = ((members.amax(-1) - members.amin(-1)) / top).half()
        zeros = (-members.amin(-1) / scales).round().clamp(1, top).long()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top).long()
    return Rounded(codes, scales, zeros, groups, bits)


def write_source(folder, **config):
    return write_model(folder, **{"family": "qwen2", **SIZES, **config})


def write_quantized_copy(source, folder, settings, pack):
    """Returns (quantized, twin). `pack(module, weight)` gives the module's tensors and its weights
    as they then are, or None to leave it in floating point."""
    tensors = load_file(source / "model.safetensors")
    plain = dict(tensors)
    for name, weight in list(tensors.items()):
        module = name.removesuffix(".weight")
        if name.endswith(("_proj.weight", "lm_head.weight")) and (packed := pack(module, weight)):
            del tensors[name]
            tensors |= {f"{module}.{key}": it.contiguous() for key, it in packed[0].items()}
            plain[name] = packed[1].contiguous()
    for name, held in (("quantized", tensors), ("twin", plain)):
        save_file(held, shutil.copytree(source, folder / name) / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "quantized" / "config.json").write_text(json.dumps(config))
    return folder / "quantized", folder / "twin"


def rounding_with(layout, bits=4, group_size=64, symmetric=False, act_order=False):
    """A `pack` for the layers' matrices, from `layout(Rounded)`."""

    def pack(module, weight):
        if module == "lm_head":
            return None
        seed = weight.shape[1] if act_order else None  # the same for matrices with one input
        rounded = round_matrix(weight, bits, group_size, symmetric, seed)
        return layout(rounded), rounded.weights()

    return pack
