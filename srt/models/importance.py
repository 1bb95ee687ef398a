"""Learns which inputs of each matrix are large, so that 4-bit rounding can spare their weights.

A model has a few inputs that are far larger than the rest, whatever the text. So made-up tokens
find them: each layer is run on those just before it is built in 4 bits.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from srt.backends.expert_variant import ExpertVariant
from srt.backends.layout import StateLayout, TreeLayout
from srt.backends.reference import Ops, Weight
from srt.layers.attention import KVCache, SharedKV
from srt.layers.layer import Mixer
from srt.models.decoder_layer import Stream
from srt.models.interface import LayerCache
from srt.models.layer_loader import LayerLoader, LoRA
from srt.weights.checkpoint import Checkpoint
from srt.weights.quantized import HostMatrix
from srt.weights.quantizers import SCHEMES

_TOKENS = 128
_MAX_IMPORTANCE = 256
_MAX_EXPERTS = 32  # all would take a gigabyte, and double the time of a conversion


def needs_importances(loader: LayerLoader) -> bool:
    asked = loader.quantization
    return asked is not None and SCHEMES[asked].bits <= 4 and not loader.config.quantized


def input_importance(x: Tensor, group_size: int) -> Tensor:
    """[rows, inputs] to [inputs], on the host. Only ratios within a group matter."""
    energy = x.float().square().mean(0).cpu()[None]
    groups = F.pad(energy, (0, -x.shape[1] % group_size), mode="replicate").view(-1, group_size)
    # With so few tokens, an input that seems idle may not be. Hence the 1.
    importance = 1 + (groups / groups.median(1, keepdim=True).values).nan_to_num(nan=0)
    importance = importance.bfloat16().float()  # drops the bits that depend on the order of sums
    return importance.clamp(max=_MAX_IMPORTANCE).flatten()[: x.shape[1]]


def _watched(ops: Ops, watch: Callable[[Tensor, Weight], None]) -> Ops:
    """With few experts. It is a copy, since in a cycle `ops` would keep each layer's weights."""

    def linear(x: Tensor, weight: Weight) -> Tensor:
        watch(x, weight)
        return ops.linear(x, weight)

    def pack_experts(matrices: Iterable[HostMatrix], *settings: Any) -> Weight:
        return ops.pack_experts(islice(matrices, _MAX_EXPERTS), *settings)

    def experts(
        x: Tensor,
        scores: Tensor,
        up: Weight,
        down: Weight,
        k: int,
        rescale: bool,
        variant: ExpertVariant,
    ) -> Tensor:
        watch(x, up)  # all rows, since each expert sees too few to go by its own
        few = scores[:, :_MAX_EXPERTS].contiguous()
        theirs = (None if it is None else it[:_MAX_EXPERTS] for it in variant[1:])
        variant = ExpertVariant(variant.activation, *theirs)
        return ops.experts(x, few, up, down, min(k, _MAX_EXPERTS), rescale, variant)

    watched = copy(ops)
    vars(watched).update(linear=linear, pack_experts=pack_experts, experts=experts)
    return watched


class ImportanceProbe:
    """Carries the made-up tokens through the layers in order, holding one layer at a time."""

    def __init__(
        self, loader: LayerLoader, embed: Callable[[Tensor], Stream], vocab_size: int
    ) -> None:
        self._loader = loader
        config, ops = loader.config, loader.backend.ops
        self._checkpoint = Checkpoint(config.folder, config.quantized)
        count = min(_TOKENS, loader.rotations.positions)
        # Tokenizers number common tokens first, so ids are spread evenly on a log scale.
        spread = torch.rand(count, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        token_ids = (vocab_size**spread).long() - 1
        self._stream = embed(token_ids.to(ops.device))

        self._sources = {it.kv_source for it in config.attentions}
        self._shared: dict[int, LayerCache] = {}  # theirs, for the later layers that read them

        slots = torch.arange(count, device=ops.device)
        ends = torch.tensor([0, count]).to(ops.device)
        zeros = torch.zeros_like(slots)
        states = StateLayout(zeros[:1], zeros[:1], zeros, zeros)
        self._layout = TreeLayout(
            slots, slots, zeros[:, None], ends, ends, slots, count, states=states
        )

    def run_layer(self, index: int, lora: LoRA | None) -> dict[str, Tensor]:
        """By key, the importance of the inputs of each of the layer's matrices."""
        ops, seen = self._loader.backend.ops, {}
        group_size = SCHEMES[str(self._loader.quantization)].group_size

        def watch(x: Tensor, weight: Weight) -> None:
            seen[id(weight)] = input_importance(x, group_size)

        backend = copy(self._loader.backend)
        backend.ops = _watched(ops.for_passing_weights(), watch)
        # int8 saves memory, but its groups depend on where ranks cut a matrix, and float32 is for
        # comparing runs.
        quantization = None if ops.dtype == torch.float32 else "sym_int8"
        loader = replace(self._loader, backend=backend, quantization=quantization)
        layer = loader.layer(index, self._checkpoint.of_layer(index), lora=lora)

        cache = self._cache(layer.parts.mixer)
        if index in self._sources:
            self._shared[index] = cache
        self._stream, _ = layer.run(self._stream, self._layout, cache)
        weights = layer.loaded.weights
        found = {key: seen[id(weights[key])] for key in layer.parts.matrix_shapes()}
        if "router" in weights:
            found["experts.gate_up"] = seen[id(weights["experts.gate_up"])]
        return found

    def _cache(self, mixer: Mixer) -> LayerCache:
        ops, cache, slots = self._loader.backend.ops, mixer.cache, self._layout.slots
        if isinstance(cache, SharedKV):
            return self._shared[cache.layer]
        if isinstance(cache, KVCache):
            shape = (2, cache.num_heads, len(slots), cache.head_size)
            return torch.zeros(shape, dtype=ops.dtype, device=ops.device).unbind()
        shapes = (*cache.state_shapes, (cache.input_width,))
        return (*(torch.zeros(1, *it, device=ops.device) for it in shapes), torch.zeros_like(slots))
