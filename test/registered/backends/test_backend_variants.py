"""Every backend's ops as Gemma 4, gpt-oss and 8-bit KV use them, against float64."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch

from srt.backends import BACKENDS
from srt.backends.activation import Activation
from srt.backends.expert_variant import ExpertVariant
from srt.backends.layout import PADDING_SLOT, TreeLayout
from srt.backends.random_batch import (
    HeadShape,
    RequestShape,
    move_layout,
    random_attention_case,
    random_tensor,
)
from support.backends import load_backend
from support.ci_register import register_cpu_ci, register_cuda_ci, register_xpu_ci, run_file
from support.oracle import assert_rows_close, naive_attention, on_host, visible_slots

register_cpu_ci(est_time=45, suite="nightly-cpu", nightly=True)
register_xpu_ci(est_time=60, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=60, suite="base-b-test-1-gpu-small")

cached_backend = cache(load_backend)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return cached_backend(request.param, torch.float16, deterministic=True)


@pytest.fixture
def rng(request):
    return Random(request.node.name)


def activations(rng, ops, *shape, scale=1.0):
    return (scale * random_tensor(rng, *shape)).to(ops.device, ops.activation_dtype)


def gated(gate, up, activation):
    if activation == Activation.GELU:
        inner = (2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)
        return gate * (1 + inner.tanh()) / 2 * up
    gate = gate.minimum(torch.tensor(7.0))
    return gate / (1 + (-1.702 * gate).exp()) * (up.clip(-7, 7) + 1)


every_activation = pytest.mark.parametrize(
    "activation", [Activation.GELU, Activation.CLAMPED_SWIGLU], ids=lambda it: it.name
)


@every_activation
def test_glu(backend, rng, activation):
    ops = backend.ops
    gate_up = activations(rng, ops, 5, 2 * 200, scale=torch.logspace(-1, 1.3, 5)[:, None])
    result = ops.glu(gate_up, activation)
    assert_rows_close(result, gated(*on_host(gate_up).chunk(2, dim=1), activation), ops.dtype)
    if activation == Activation.GELU:
        gates, x = (half.contiguous() for half in gate_up.chunk(2, dim=1))
        assert torch.equal(ops.gelu_mul(x, gates), result)


def test_soft_cap(backend, rng):
    """From rows that are all but unchanged to rows that are flat."""
    logits = torch.logspace(-3, 4, 15)[:, None] * random_tensor(rng, 15, 203)
    capped = backend.ops.soft_cap(logits.to(backend.ops.device), 30.0)
    assert capped.dtype == torch.float32
    assert_rows_close(capped, 30 * (logits.double() / 30).tanh(), torch.float32)


@pytest.mark.parametrize("kv_heads", [0, 2])
def test_norms_of_values_and_of_queries_alone(backend, rng, kv_heads):
    ops, eps = backend.ops, 1e-2
    qkv = activations(rng, ops, 5, (4 + 2 * kv_heads) * 64, scale=3)
    query_weight, key_weight = random_tensor(rng, 2, 64).to(ops.device)
    heads = on_host(qkv).view(5, -1, 64)
    expected = heads / (heads.square().mean(-1, keepdim=True) + eps).sqrt()
    expected[:, :4] *= on_host(query_weight)
    expected[:, 4 : 4 + kv_heads] *= on_host(key_weight)
    normed = ops.norm_heads(qkv, query_weight, key_weight, kv_heads, eps, norms_values=True)
    assert_rows_close(normed, expected.flatten(1), ops.dtype)


@every_activation
def test_experts_with_biases_and_scales(backend, rng, activation):
    ops, experts, hidden, width, top_k = backend.ops, 5, 96, 64, 2
    gate_up = (0.5 * random_tensor(rng, experts, 2 * width, hidden)).to(ops.dtype)
    down = (0.1 * random_tensor(rng, experts, hidden, width)).to(ops.dtype)
    extras = [random_tensor(rng, experts, *size) for size in ([2 * width], [hidden], [])]
    x, scores = activations(rng, ops, 9, hidden), activations(rng, ops, 9, experts)
    packed = ops.pack_experts(iter(gate_up)), ops.pack_experts(iter(down))
    variant = ExpertVariant(activation, *(it.to(ops.device) for it in extras))

    result = ops.experts(x, scores, *packed, top_k, True, variant)

    wide = torch.einsum("rh,ewh->rew", on_host(x), gate_up.double()) + extras[0]
    inner = gated(*wide.chunk(2, dim=-1), activation)
    outputs = torch.einsum("rew,ehw->reh", inner, down.double()) + extras[1]
    best = on_host(scores).topk(top_k)
    shares = torch.zeros(9, experts).double().scatter(1, best.indices, best.values.softmax(-1))
    assert_rows_close(result, torch.einsum("re,reh->rh", shares * extras[2], outputs), ops.dtype)
    alone = ops.experts(x[4:5].clone(), scores[4:5].clone(), *packed, top_k, True, variant)
    assert not backend.row_invariant or torch.equal(alone, result[4:5])


def widened(pool):
    if torch.is_tensor(pool):
        return on_host(pool)
    return on_host(pool.codes) * on_host(pool.scales).repeat_interleave(32, dim=-1)


def check_attention(backend, case, sinks=None):
    result = backend.attend(case.queries, case.keys, case.values, case.layout, sinks)
    plain = replace(case, keys=widened(case.keys), values=widened(case.values))
    assert_rows_close(result, naive_attention(plain, sinks), backend.ops.dtype)
    return result


def decoded(case, row, slots):
    """The layout of one row as plain decoding has it."""
    columns = ([len(slots) - 1], [slots[-1]], [[PADDING_SLOT]], [0, 1], [0, len(slots)], slots)
    layout = TreeLayout(*map(torch.tensor, columns), max_rows=1, window=case.layout.window)
    return move_layout(layout, case.queries.device)


@pytest.mark.parametrize(
    ("heads", "window", "kv_dtype", "has_sinks"),
    [
        (HeadShape(4, 2, 64), 21, None, True),
        (HeadShape(4, 2, 64), None, torch.int8, True),
        (HeadShape(2, 1, 128), 45, torch.int8, False),
        (HeadShape(2, 1, 512), None, None, False),
    ],
    ids=str,
)
def test_attention(backend, rng, heads, window, kv_dtype, has_sinks):
    ops, requests = backend.ops, [RequestShape(0, 9), RequestShape(150, 1, 6)]
    case = random_attention_case(rng, ops, heads, requests, 1, window, kv_dtype)
    sinks = torch.tensor([-30, 0.5, 4, 6]).to(ops.device) if has_sinks else None
    together, seen = check_attention(backend, case, sinks), visible_slots(case.layout)
    for row in (0, 8, 15) if backend.row_invariant else ():
        layout = decoded(case, row, seen[row])
        alone = backend.attend(case.queries[row, None], case.keys, case.values, layout, sinks)
        assert torch.equal(alone[0], together[row]), f"row {row}"


@pytest.mark.parametrize("head_size", [32, 96])
def test_8_bit_heads_that_end_within_a_cpus_vector(rng, head_size):
    backend = cached_backend("cpu", torch.float16, deterministic=True)
    heads, requests = HeadShape(4, 2, head_size), [RequestShape(0, 9), RequestShape(150, 1, 6)]
    case = random_attention_case(rng, backend.ops, heads, requests, kv_dtype=torch.int8)
    check_attention(backend, case)


def test_many_rows_may_share_the_trunks_last_position(backend, rng):
    """As an assistant's do, which store nothing."""
    requests = [RequestShape(2, 1, 6), RequestShape(70, 1, 3)]
    case = random_attention_case(rng, backend.ops, HeadShape(2, 1, 64), requests, 0, 30)
    positions = torch.tensor([2] * 7 + [70] * 4, device=backend.ops.device)
    check_attention(backend, replace(case, layout=replace(case.layout, positions=positions)))


def test_rope_rounds_into_8_bits_and_turns_queries_alone(backend, rng):
    ops, heads, requests = backend.ops, HeadShape(4, 2, 64), [RequestShape(3, 4, 3)]
    exact, rounded = (
        random_attention_case(Random(0), ops, heads, requests, kv_dtype=kv_dtype)
        for kv_dtype in (None, torch.int8)
    )
    # Groups of very different sizes, one of them all zeros.
    sizes = torch.logspace(-1, 2, 16).index_fill(0, torch.tensor(15), 0).repeat_interleave(32)
    qkv = activations(rng, ops, 7, 8 * 64, scale=sizes)
    angles = 3 * random_tensor(rng, 10, 32)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(ops.device)
    layout, before = exact.layout, widened(rounded.keys)

    queries = ops.rope_store(qkv, rotations, exact.keys, exact.values, layout)
    assert ops.rope_store(qkv, rotations, rounded.keys, rounded.values, layout).equal(queries)
    unturned = qkv[:, : 4 * 64].contiguous().view(7, 4, 64)
    assert ops.rope(unturned, rotations, layout.positions).equal(queries)

    slots = layout.slots.cpu()
    for pool, expected in ((rounded.keys, exact.keys), (rounded.values, exact.values)):
        groups, wanted = (widened(it)[:, slots].unflatten(-1, (-1, 32)) for it in (pool, expected))
        step = wanted.abs().amax(-1, keepdim=True) / 127
        assert ((groups - wanted).abs() <= 0.65 * step).all()  # half a step, and float16's share
    untouched = layout.trunk_slots[:3].cpu()
    assert widened(rounded.keys)[:, untouched].equal(before[:, untouched])


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
