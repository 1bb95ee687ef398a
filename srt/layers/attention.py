"""Softmax attention with grouped KV heads."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from srt.layers.rope import Rope
from srt.weights.spec import INPUTS, OUTPUTS, Split, StoredAs, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor

    from srt.backends.layout import TreeLayout
    from srt.layers.loaded import Loaded

OF_THE_TARGET = -1  # as a `kv_source`, in a draft that has no KV of its own


class KVCache(NamedTuple):
    """What a layer keeps of each token: a key and a value, each [num_heads, head_size]."""

    num_heads: int
    head_size: int
    window: int | None


class SharedKV(NamedTuple):
    """A layer that keeps nothing, and is given the cache of an earlier one."""

    layer: int


class Attention(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope | None
    scale: float | None = None  # on the scores; None for head_size ** -0.5
    window: int | None = None  # how many positions a row sees, its own included
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float | None = None  # of an RMS norm on each head of queries and keys, before RoPE
    qk_norm_stored_as: StoredAs = "w"
    has_gate: bool = False  # on the output, by a sigmoid. A head's rows follow those of its query
    has_sinks: bool = False  # a learned score for each head, which joins its softmax
    norms_values: bool = False  # like the keys, but with no weight
    values_from_keys: bool = False  # one projection gives both, before their norms
    kv_source: int | None = None  # the layer whose KV it reads. It then makes queries alone

    @property
    def cache(self) -> KVCache | SharedKV:
        if self.kv_source is not None:
            return SharedKV(self.kv_source)
        return KVCache(self.num_kv_heads, self.head_size, self.window)

    def weights(self) -> list[TensorSpec]:
        hidden, size = self.hidden_size, self.head_size
        queries, keys = self.num_heads * size, self.num_kv_heads * size
        by_rows, by_columns = Split(OUTPUTS, size), Split(INPUTS, size)
        head = size * (1 + self.has_gate)
        shape = (self.num_heads * head, hidden)
        qkv = [TensorSpec("qkv", "self_attn.q_proj", "attn_q", shape, Split(OUTPUTS, head), size)]
        norms = ["q_norm"]
        if self.kv_source is None:
            key = TensorSpec("qkv", "self_attn.k_proj", "attn_k", (keys, hidden), by_rows, size)
            value = TensorSpec("qkv", "self_attn.v_proj", "attn_v", (keys, hidden), by_rows)
            qkv += [key, key if self.values_from_keys else value]
            norms.append("k_norm")
        out = TensorSpec("out", "self_attn.o_proj", "attn_output", (hidden, queries), by_columns)
        specs = [*qkv, out]
        if self.qkv_bias:
            specs += [matrix.bias() for matrix in qkv]
        if self.out_bias:
            specs.append(out.bias())
        if self.qk_norm_eps is not None:
            stored_as = self.qk_norm_stored_as
            specs += [
                TensorSpec(norm, f"self_attn.{norm}", f"attn_{norm}", (size,), stored_as=stored_as)
                for norm in norms
            ]
        if self.has_sinks:
            names, by_head = ("self_attn.sinks", "attn_sinks.weight"), Split(OUTPUTS, 1)
            specs.append(TensorSpec("sinks", *names, (self.num_heads,), by_head, suffix=""))
        return specs

    def divides_among(self, size: int) -> bool:
        kv_heads = self.num_kv_heads
        return self.num_heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

    def share(self, rank: int, size: int) -> Attention:
        return msgspec.structs.replace(
            self, num_heads=self.num_heads // size, num_kv_heads=max(self.num_kv_heads // size, 1)
        )

    def forward(
        self,
        loaded: Loaded,
        x: Tensor,
        layout: TreeLayout,
        kv: tuple[Tensor, ...],
        seen: TreeLayout | None = None,
    ) -> Tensor:
        """seen: which keys the rows see, if that does not follow from `layout` and the window"""
        return self.attend(loaded, loaded.linear(x, "qkv"), layout, kv, seen)

    def attend(
        self,
        loaded: Loaded,
        qkv: Tensor,
        layout: TreeLayout,
        kv: tuple[Tensor, ...],
        seen: TreeLayout | None = None,
    ) -> Tensor:
        """From the bare product `qkv` on. Draft heads make that in other ways."""
        ops, weights, (keys, values) = loaded.backend.ops, loaded.weights, kv
        if self.qkv_bias:
            qkv = ops.add_bias(qkv, weights["qkv.bias"])
        if self.has_gate:
            qkv, gates = ops.split_gates(qkv, self.num_heads, self.head_size)
        qkv = self.norm_heads(loaded, qkv)
        if self.window:
            layout = layout.within(self.window)
        rotations = loaded.rotations.of(self)  # which also apply `scale`
        placed = layout.for_rope()
        if self.kv_source is None:
            queries = ops.rope_store(qkv, rotations, keys, values, placed)
        else:
            queries = ops.rope(qkv.unflatten(1, (-1, self.head_size)), rotations, placed.positions)
        sinks = weights.get("sinks")
        attended = loaded.backend.attend(queries, keys, values, seen or layout, sinks).flatten(1)
        if self.has_gate:
            attended = ops.sigmoid_mul(attended, gates)
        output = loaded.all_reduce(loaded.linear(attended, "out"))
        return ops.add_bias(output, weights["out.bias"]) if self.out_bias else output

    def norm_heads(self, loaded: Loaded, qkv: Tensor) -> Tensor:
        if (eps := self.qk_norm_eps) is None:
            return qkv
        ops, of_queries = loaded.backend.ops, loaded.weights["q_norm"]
        if self.kv_source is not None:
            return ops.norm_heads(qkv, of_queries, of_queries, 0, eps)
        of_keys = loaded.weights["k_norm"]
        return ops.norm_heads(qkv, of_queries, of_keys, self.num_kv_heads, eps, self.norms_values)
