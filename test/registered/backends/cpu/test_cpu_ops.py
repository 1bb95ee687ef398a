"""Every build of the C++ kernels against float64 arithmetic."""

from random import Random

import pytest
import torch
import torch.nn.functional as F

from srt.backends.random_batch import HeadShape, RequestShape, random_attention_case
from srt.backends.reference import Ops
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import CPU, PRODUCTS, assert_product, cpu_ops, every_dtype, every_isa, normal
from support.oracle import assert_rows_close, naive_attention

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

pytestmark = every_isa


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@every_dtype
def test_linear(isa, dtype):
    ops = cpu_ops(isa, dtype)
    rounds_inputs = isa in ("amx", "avx512_bf16") and dtype == torch.bfloat16
    for rows, inputs, outputs in PRODUCTS:
        x, weight = normal(rows, inputs), normal(outputs, inputs, seed=1)
        actual = ops.linear(x, ops.pack_weight(weight))
        assert_product(actual, x.bfloat16() if rounds_inputs else x, weight.to(dtype))


@every_dtype
def test_embed_gives_back_the_rows_that_were_packed(isa, dtype):
    ops = cpu_ops(isa, dtype)
    for tokens, hidden in [(1, 1), (33, 67), (100, 300)]:
        table, ids = normal(tokens, hidden), torch.arange(tokens).flip(0).repeat(2)
        assert_identical(ops.embed(ids, ops.pack_weight(table)), table.to(dtype).float()[ids])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_widened_exactly(isa, dtype):
    ops, table = cpu_ops(isa, dtype), every_value(dtype).view(256, 256)
    assert_identical(ops.embed(torch.arange(256), ops.pack_weight(table)), table.float())


@pytest.mark.parametrize(("rows", "block", "group"), [(1, 1, 1), (12, 4, 16), (7, 5, 21)])
def test_block_conv(isa, rows, block, group):
    x, base, taps = normal(rows, 2 * group), normal(2, 3, 2 * group, seed=1), normal(rows, 12)
    own = taps.double().view(rows, 2, 3, 2).repeat_interleave(group, 3)
    for side in (0, 1):
        expected = [
            sum(
                (base[side, k] + own[row, side, k]) * x[row - k] for k in range(row % block + 1)[:3]
            )
            for row in range(rows)
        ]
        for ops in (cpu_ops(isa), Ops(CPU, torch.float32)):
            actual = ops.block_conv(x, base, taps, side, block)
            torch.testing.assert_close(actual, torch.stack(expected).float())
    with pytest.raises(ValueError, match="a column for each side, tap and group"):
        cpu_ops(isa).block_conv(x, base, normal(rows, 11), 0, block)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 17), (70, 576), (5, 4099)])
def test_small_ops(isa, rows, columns):
    ops, x, y = cpu_ops(isa), normal(rows, columns), normal(rows, columns, seed=1)
    norm_weight, order = normal(columns), torch.arange(rows).flip(0).repeat(2)
    assert_identical(ops.add(x, y), x + y)
    assert_identical(ops.add_bias(x, norm_weight), x + norm_weight)
    assert_identical(ops.scale(x, 0.22), x * 0.22)
    assert_identical(ops.take_rows(x, order), x[order])
    for residual, expected in [(None, x), (y, x + y)]:
        normed, total = ops.add_rms_norm(x, residual, norm_weight, 0.1)
        assert_identical(total, expected)
        exact = F.rms_norm(expected.double(), (columns,), norm_weight.double(), 0.1)
        torch.testing.assert_close(normed.double(), exact, rtol=2e-6, atol=0)
    for gate in (x, 50 * x):
        actual = ops.glu(torch.cat([gate, y], 1))
        exact = F.silu(gate.double()) * y
        torch.testing.assert_close(actual.double(), exact, rtol=2e-6, atol=1e-20)


@every_dtype
@pytest.mark.parametrize(
    ("heads", "rotated"),
    [
        (HeadShape(1, 1, 32), 32),
        (HeadShape(9, 3, 64), 64),
        (HeadShape(4, 2, 96), 96),
        (HeadShape(2, 2, 64), 38),
    ],
)
def test_rope_store(isa, dtype, heads, rotated):
    ops, requests = cpu_ops(isa, dtype), [RequestShape(40, 70), RequestShape(3, 1, 9)]
    case = random_attention_case(Random(0), ops, heads, requests)
    qkv = normal(80, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size)
    rotations = normal(110, rotated)
    keys, values = case.keys.clone(), case.values.clone()
    expected = Ops(CPU, dtype).rope_store(qkv, rotations, keys, values, case.layout)
    assert_identical(ops.rope_store(qkv, rotations, case.keys, case.values, case.layout), expected)
    assert_identical(case.keys, keys)
    assert_identical(case.values, values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_kv_is_rounded_to_nearest_even(isa, dtype):
    """Every value of the type, every tie between two of them, and the floats next to each tie."""
    exact = every_value(dtype).double()
    ties = ((exact + exact.roll(1)) / 2).float()
    ties[:6] = torch.tensor([65519.996, 65520, 65536, 1e30, 3.4e38, -3.4e38])
    beside = [ties.nextafter(torch.tensor(way)) for way in (-torch.inf, torch.inf)]
    numbers = torch.cat([exact.float(), ties, *beside]).view(-1, 128)

    ops, rows = cpu_ops(isa, dtype), len(numbers)
    case = random_attention_case(Random(0), ops, HeadShape(1, 1, 128), [RequestShape(0, rows)])
    ops.rope_store(numbers.repeat(1, 3), normal(rows, 128), case.keys, case.values, case.layout)
    assert_identical(case.values[0, case.layout.slots], numbers.to(dtype))


@every_dtype
@pytest.mark.parametrize(
    "heads", [HeadShape(2, 2, 32), HeadShape(9, 3, 64), HeadShape(7, 1, 160), HeadShape(4, 1, 256)]
)
def test_attention(isa, dtype, heads):
    requests = [
        RequestShape(0, 1),
        RequestShape(0, 70),
        RequestShape(5),
        RequestShape(0, 0, 6),
        RequestShape(61, 1, 40),
        RequestShape(2100, 1, 2),
    ]
    ops = cpu_ops(isa, dtype)
    case = random_attention_case(Random(0), ops, heads, requests, padding_rows=2)
    actual = ops.attend(case.queries, case.keys, case.values, case.layout)
    assert_rows_close(actual, naive_attention(case), torch.float32)


@pytest.mark.parametrize(
    ("vocab_size", "count"), [(1, 1), (5, 5), (1003, 1), (1003, 64), (1003, 100), (49152, 10)]
)
def test_top_tokens(isa, vocab_size, count):
    logits = 3 * normal(4, vocab_size)
    probs, token_ids = cpu_ops(isa).top_tokens(logits, count, 0.6)
    expected = (logits.double() / 0.6).softmax(-1).topk(count)
    assert torch.equal(token_ids, expected.indices)
    torch.testing.assert_close(probs.double(), expected.values, rtol=1e-4, atol=0)


def test_top_tokens_of_unusable_logits_are_still_distinct_ids(isa):
    logits = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]]).repeat(1, 201)
    for token_ids in cpu_ops(isa).top_tokens(logits, 4, 1.0)[1].tolist():
        assert len(set(token_ids) & set(range(201))) == 4


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
