"""The ops on the C++ kernels. Activations are float32 whatever the type of weights and KV."""

import torch
from torch import Tensor

from srt.backends.activation import Activation
from srt.backends.cpu.calls import call
from srt.backends.cpu.draft_ops import NativeDraftOps
from srt.backends.cpu.products import PackedExperts, ProductOps
from srt.backends.expert_variant import PLAIN_EXPERTS, ExpertVariant
from srt.backends.gated_delta import GatedDeltaCache, GatedDeltaWeights
from srt.backends.int8_kv import KV, parts_of
from srt.backends.layout import TreeLayout


class CpuOps(ProductOps, NativeDraftOps):
    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        return self._run(self._kernels.add_bias, x.shape, x, bias)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._run(self._kernels.add, x.shape, x, y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._run(self._kernels.scale, x.shape, x, factor)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._run(self._kernels.take_rows, (rows.shape[0], x.shape[1]), x, rows)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self._run(self._kernels.rms_norm, x.shape, x, weight, eps), x
        total = self._new_activations(x.shape)
        inputs = (x, residual, weight, eps, total)
        return self._run(self._kernels.add_rms_norm, x.shape, *inputs), total

    def norm_heads(
        self,
        qkv: Tensor,
        query_weight: Tensor,
        key_weight: Tensor,
        kv_heads: int,
        eps: float,
        norms_values: bool = False,
    ) -> Tensor:
        inputs = (qkv, query_weight, key_weight, kv_heads, eps, norms_values)
        return self._run(self._kernels.norm_heads, qkv.shape, *inputs)

    def glu(self, gate_up: Tensor, activation: Activation = Activation.SILU) -> Tensor:
        shape = (gate_up.shape[0], gate_up.shape[1] // 2)
        return self._run(self._kernels.glu, shape, gate_up, activation)

    def gelu_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._run(self._kernels.gelu_mul, x.shape, x, gates)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return self._run(self._kernels.soft_cap, logits.shape, logits, cap)

    def sigmoid_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._run(self._kernels.sigmoid_mul, x.shape, x, gates)

    def split_gates(self, qkv: Tensor, heads: int, head_size: int) -> tuple[Tensor, Tensor]:
        gates = self._new_activations((qkv.shape[0], heads * head_size))
        shape = (qkv.shape[0], max(qkv.shape[1] - heads * head_size, 0))
        return self._run(self._kernels.split_gates, shape, qkv, head_size, gates), gates

    def block_conv(self, x: Tensor, base: Tensor, taps: Tensor, side: int, block: int) -> Tensor:
        return self._run(self._kernels.block_conv, x.shape, x, base, taps, side, block)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: PackedExperts,
        down: PackedExperts,
        top_k: int,
        rescale: bool,
        variant: ExpertVariant = PLAIN_EXPERTS,
    ) -> Tensor:
        inputs = (x, scores, *map(self._table_of, (gate_up, down)), top_k, rescale, *variant)
        return self._run(self._kernels.experts, x.shape, *inputs)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        eps: float,
        cache: GatedDeltaCache,
        layout: TreeLayout,
    ) -> Tensor:
        states = layout.states
        assert states is not None
        shape = (qkvz.shape[0], len(weights.decay) * len(weights.norm))
        places = (layout.slots, states.slots, states.lengths, states.saves, states.input_rows)
        inputs = (qkvz, ba, *weights, eps, *cache, *_tree(layout), *places)
        return self._run(self._kernels.gated_delta, shape, *inputs)

    def rope(self, queries: Tensor, rotations: Tensor, positions: Tensor) -> Tensor:
        flat = queries.flatten(1)
        inputs = (flat, rotations, positions, queries.shape[2])
        return self._run(self._kernels.rope, flat.shape, *inputs).view_as(queries)

    def rope_store(
        self, qkv: Tensor, rotations: Tensor, keys: KV, values: KV, layout: TreeLayout
    ) -> Tensor:
        kv_heads, _, head_size = keys.shape
        shape = (qkv.shape[0], qkv.shape[1] - 2 * kv_heads * head_size)
        inputs = (
            qkv,
            rotations,
            layout.positions,
            layout.slots,
            *parts_of(keys),
            *parts_of(values),
        )
        return self._run(self._kernels.rope_store, shape, *inputs).unflatten(1, (-1, head_size))

    def attend(
        self,
        queries: Tensor,
        keys: KV,
        values: KV,
        layout: TreeLayout,
        sinks: Tensor | None = None,
    ) -> Tensor:
        flat = queries.flatten(1)
        inputs = (flat, *parts_of(keys), *parts_of(values), *_tree(layout), layout.window, sinks)
        return self._run(self._kernels.attend, flat.shape, *inputs).view_as(queries)

    def top_tokens(self, logits: Tensor, count: int, temperature: float) -> tuple[Tensor, Tensor]:
        probs = torch.empty(logits.shape[0], count)
        token_ids = torch.empty_like(probs, dtype=torch.int64)
        call(self._kernels.top_tokens, logits, temperature, probs, token_ids)
        return probs, token_ids

    def best_token(self, logits: Tensor) -> Tensor:
        token_ids = torch.empty(logits.shape[0], dtype=torch.int64)
        call(self._kernels.best_token, logits, token_ids)
        return token_ids

    def sample(self, logits: Tensor, filters: Tensor, counters: Tensor) -> Tensor:
        token_ids = torch.empty(logits.shape[0], dtype=torch.int64)
        call(self._kernels.sample, logits, filters, counters, token_ids)
        return token_ids


def _tree(layout: TreeLayout) -> tuple[Tensor, ...]:
    rows = (layout.positions, layout.branch_slots, layout.row_starts)
    return (*rows, layout.trunk_starts, layout.trunk_slots)
