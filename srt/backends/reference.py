"""Every op in plain PyTorch: the definition that kernels are tested against, and their base class.

Activations are contiguous and have `activation_dtype`. Sums inside an op are taken in float32.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from srt.backends import int8_kv
from srt.backends.activation import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from srt.backends.expert_variant import PLAIN_EXPERTS, ExpertVariant
from srt.backends.gated_delta import GatedDeltaCache, GatedDeltaWeights, gated_delta
from srt.backends.growth_ops import GrowthOps
from srt.backends.int8_kv import KV
from srt.backends.layout import TreeLayout
from srt.backends.matrix_ops import MatrixOps
from srt.backends.matrix_ops import Weight as Weight
from srt.backends.noise import gumbel_noise
from srt.backends.tree_ops import TreeOps

_MAX_SCORES = 1 << 25  # of attention, at a time


class Ops(MatrixOps, GrowthOps, TreeOps):
    """Subclasses override the ops that they have a kernel for."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.kv_dtype = dtype  # of the pools that are made for these ops; may be set to int8

    def fall_back(self, op: str) -> bool:
        """Have the method named `op` do without the matrix engines from now on, on the weights
        that are already packed. Returns whether that changed anything."""
        return False

    def add_bias(self, x: Tensor, bias: Tensor) -> Tensor:
        """bias: [columns], in `activation_dtype`"""
        return x + bias

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns (norm(x + residual), x + residual), both [rows, hidden]. Inputs stay intact.

        weight: float32 [hidden]
        """
        total = x if residual is None else x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed * weight).to(x.dtype), total

    def norm_heads(
        self,
        qkv: Tensor,
        query_weight: Tensor,
        key_weight: Tensor,
        kv_heads: int,
        eps: float,
        norms_values: bool = False,
    ) -> Tensor:
        """RMSNorm on each head of the queries and of the keys. Weights are float32 [head_size].

        kv_heads: 0 for queries alone
        norms_values: those too, with no weight
        """
        size = len(query_weight)
        keys_width = kv_heads * size
        parts = qkv.split([qkv.shape[1] - 2 * keys_width, keys_width, keys_width], dim=1)
        weights = (query_weight, key_weight, torch.ones_like(key_weight))[: 2 + norms_values]
        normed = [
            self.add_rms_norm(part.contiguous().view(-1, size), None, weight, eps)[0].view_as(part)
            for part, weight in zip(parts, weights, strict=False)
        ]
        return torch.cat([*normed, *parts[len(normed) :]], dim=1)

    def glu(self, gate_up: Tensor, activation: Activation = Activation.SILU) -> Tensor:
        """[rows, 2 * n], gates first, to [rows, n]."""
        gate, up = gate_up.float().chunk(2, dim=-1)
        return _gated(gate, up, activation).to(gate_up.dtype)

    def gelu_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        """`glu` with GELU, on two tensors of one shape."""
        return _gated(gates.float(), x.float(), Activation.GELU).to(x.dtype)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """float32 [rows, any width]"""
        return cap * torch.tanh(logits / cap)

    def sigmoid_mul(self, x: Tensor, gates: Tensor) -> Tensor:
        """gates: [rows, columns] or [rows, 1]"""
        return (x.float() * gates.float().sigmoid()).to(x.dtype)

    def split_gates(self, qkv: Tensor, heads: int, head_size: int) -> tuple[Tensor, Tensor]:
        """Takes out the gates [rows, heads * head_size], of which a head's follow its query."""
        width = 2 * heads * head_size
        queries, gates = qkv[:, :width].unflatten(1, (heads, 2, head_size)).unbind(2)
        return torch.cat([queries.flatten(1), qkv[:, width:]], dim=1), gates.flatten(1).contiguous()

    def block_conv(self, x: Tensor, base: Tensor, taps: Tensor, side: int, block: int) -> Tensor:
        """A causal convolution within each run of `block` rows of x [rows, hidden].

        base: float32 [sides, K, hidden]; tap k weighs the row k before
        taps: [rows, sides * K * groups], which each row adds to the base. A group is a run of
            adjacent channels
        """
        sides, count, _ = base.shape
        own = taps.unflatten(1, (sides, count, -1))[:, side, :, :, None]
        weights = (own + base[side].unflatten(1, (own.shape[2], -1))).flatten(2)
        total = weights[:, 0] * x
        for k in range(1, min(count, len(x))):
            is_inside = torch.arange(k, len(x), device=x.device) % block >= k
            total[k:] += (weights[k:, k] * x[:-k]).where(is_inside[:, None], 0)
        return total.to(x.dtype)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        gate_up: Weight,
        down: Weight,
        top_k: int,
        rescale: bool,
        variant: ExpertVariant = PLAIN_EXPERTS,
    ) -> Tensor:
        """Each row's weighted sum of the outputs of its `top_k` best experts.

        scores: the router's logits [rows, experts]; among equals the first is the better
        rescale: the weights are the softmax of the best scores alone, and else that of all
        """
        ranked, chosen = scores.float().sort(dim=-1, descending=True, stable=True)
        weights = ranked[:, : top_k if rescale else None].softmax(-1)[:, :top_k]
        chosen, total = chosen[:, :top_k], torch.zeros_like(x, dtype=torch.float32)
        if variant.scales is not None:
            weights = weights * variant.scales[chosen]

        def product(x: Tensor, matrices: Weight, biases: Tensor | None, expert: int) -> Tensor:
            result = self.linear(x, matrices[expert])
            return result if biases is None else (result + biases[expert]).to(x.dtype)

        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            wide = product(x[rows], gate_up, variant.gate_up_bias, expert)
            output = product(self.glu(wide, variant.activation), down, variant.down_bias, expert)
            total[rows] += weights[rows, ranks, None] * output
        return total.to(x.dtype)

    def gated_delta(
        self,
        qkvz: Tensor,
        ba: Tensor,
        weights: GatedDeltaWeights,
        eps: float,
        cache: GatedDeltaCache,
        layout: TreeLayout,
    ) -> Tensor:
        """A Gated DeltaNet between its projections: convolution, recurrence and gated norm.

        qkvz: [rows, C + Nv * Dv], and ba: [rows, 2 * Nv], with sizes as in gated_delta.py
        Keeps inputs and saves states as `layout.states` says. Returns [rows, Nv * Dv], with zeros
        for padding.
        """
        return gated_delta(qkvz, ba, weights, eps, cache, layout)

    def rope_store(
        self, qkv: Tensor, rotations: Tensor, keys: KV, values: KV, layout: TreeLayout
    ) -> Tensor:
        """Rotate queries and keys, store keys and values at the rows' slots, return the queries.

        qkv: [rows, (heads + 2 * kv_heads) * head_size]
        rotations: float32 [positions, r], cosines then sines; element i of a head is paired with
            element i + r / 2, and those from r on stay as they are
        keys, values: contiguous [kv_heads, slots, head_size], both in `dtype` or both in 8 bits
        Returns [rows, heads, head_size].
        """
        kv_heads, _, head_size = keys.shape
        heads = qkv.unflatten(1, (-1, head_size))
        rotated = _rotated(heads[:, :-kv_heads], rotations[layout.positions])
        int8_kv.store(keys, layout.slots, rotated[:, -kv_heads:].transpose(0, 1))
        int8_kv.store(values, layout.slots, heads[:, -kv_heads:].transpose(0, 1))
        return rotated[:, :-kv_heads].to(qkv.dtype).contiguous()

    def rope(self, queries: Tensor, rotations: Tensor, positions: Tensor) -> Tensor:
        """`rope_store` for a layer that reads another's KV. queries: [rows, heads, head_size]"""
        return _rotated(queries, rotations[positions]).to(queries.dtype)

    def attend(
        self, queries: Tensor, keys: KV, values: KV, layout: TreeLayout, sinks: Tensor | None = None
    ) -> Tensor:
        """Softmax attention, scaled by head_size ** -0.5, over the keys that `layout` gives a row.

        queries and the result: [rows, heads, head_size], in `ops.activation_dtype`
        keys, values: [kv_heads, slots, head_size]; the rows' own are already stored, and
            slots that no row sees may hold anything, NaN included
        sinks: float32 [heads], a score that joins each softmax as it is, and has no value
        """
        result = torch.zeros_like(queries)
        row_spans = pairwise(layout.row_starts.tolist())
        trunk_spans = pairwise(layout.trunk_starts.tolist())
        for (first, last), (start, end) in zip(row_spans, trunk_spans, strict=True):
            if first == last:
                continue
            rows = slice(first, last)
            slots, visible = _visible_keys(layout.trunk_slots[start:end], layout, rows)
            seen = int8_kv.load(keys, slots), int8_kv.load(values, slots)
            result[rows] = _masked_attention(queries[rows].float(), *seen, visible, sinks)
        return result

    def best_token(self, logits: Tensor) -> Tensor:
        """Each row's first likeliest token, or -1 where the logits give no distribution."""
        return torch.where(logits.amax(-1).isfinite(), logits.argmax(-1), -1)

    def sample(self, logits: Tensor, filters: Tensor, counters: Tensor) -> Tensor:
        """Draw one token a row by Gumbel-max, or -1 where the logits give no distribution.

        logits: float32 [rows, vocabulary]
        filters: float32 [rows, 4]: temperature (0 for `best_token`), top_k, top_p, min_p
        counters: int64 [rows, 2]: the request's seed, the token's index in the answer

        A token stays in the draw if fewer than top_k tokens are strictly likelier, if those hold
        less than top_p of the probability, and if it is at least min_p as likely as the best.
        """
        temperature, top_k, top_p, min_p = filters[:, :, None].unbind(1)
        scores = (logits - logits.amax(-1, keepdim=True)) / temperature
        ranked = scores.sort(dim=-1, descending=True).values
        probs = ranked.softmax(-1)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        in_nucleus = (probs.cumsum(-1) - probs < top_p) | (top_p >= 1)
        kept = (ranks < top_k) & in_nucleus & (ranked.exp() >= min_p)
        floor = ranked.masked_fill(~kept, 0).amin(-1, keepdim=True)
        noisy = scores + gumbel_noise(counters, logits.shape[1])
        drawn = noisy.masked_fill(scores < floor, -torch.inf).argmax(-1)
        best = self.best_token(logits)
        return torch.where((temperature[:, 0] > 0) & (best >= 0), drawn, best)


def _gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == Activation.CLAMPED_SWIGLU:
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)
    is_gelu = activation == Activation.GELU
    return (F.gelu(gate, approximate="tanh") if is_gelu else F.silu(gate)) * up


def _rotated(heads: Tensor, rotations: Tensor) -> Tensor:
    """heads: [rows, heads, head_size]; rotations: [rows, r]. The result is float32."""
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = heads.float().tensor_split([half, 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _masked_attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
) -> Tensor:
    """queries: [rows, heads, size]; keys, values: [kv_heads, keys, size]; visible: [rows, keys]

    On a GPU, PyTorch may copy the KV for each query head and hold every score, which is gigabytes
    for a long prompt. So a KV head's queries are passed as rows, and a few tokens' at a time.
    """
    heads, (kv_heads, num_keys, _) = queries.shape[1], keys.shape
    group, run, outputs = heads // kv_heads, max(_MAX_SCORES // (heads * num_keys), 1), []
    if sinks is not None:  # a key and a value of zeros, whose score comes from the mask
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
    for part, seen in zip(queries.split(run), visible.split(run), strict=True):
        mask = seen.repeat_interleave(group, dim=0)
        if sinks is not None:
            own = sinks.view(kv_heads, group, 1).repeat(1, len(part), 1)
            mask = torch.cat([mask.float().log().expand(kv_heads, -1, -1), own], dim=-1)[None]
        as_rows = part.unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
        [attended] = F.scaled_dot_product_attention(as_rows[None], keys[None], values[None], mask)
        outputs.append(attended.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2))
    return torch.cat(outputs)


def _visible_keys(trunk: Tensor, layout: TreeLayout, rows: slice) -> tuple[Tensor, Tensor]:
    """The slots [keys] that any of one request's rows sees, and who sees which [rows, keys]."""
    branches, positions = layout.branch_slots[rows], layout.positions[rows]
    num_rows, width = branches.shape
    key_positions = torch.arange(len(trunk) + width, device=trunk.device)
    in_reach = key_positions <= positions[:, None]
    if layout.window:
        in_reach &= key_positions > positions[:, None] - layout.window
    own_branch = torch.eye(num_rows, dtype=torch.bool, device=trunk.device)[:, :, None]
    sees_branch = (own_branch & in_reach[:, None, len(trunk) :]).flatten(1)
    visible = torch.cat([in_reach[:, : len(trunk)], sees_branch], dim=1)
    seen = visible.any(0)
    return torch.cat([trunk, branches.flatten()])[seen], visible[:, seen]
