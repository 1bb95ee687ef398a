"""The 4-bit and 8-bit kernels of every build, against float64 arithmetic."""

from dataclasses import replace

import pytest
import torch

from srt.weights import quantized
from srt.weights.quantized import MixedMatrix, QuantizedMatrix
from srt.weights.quantizers import SCHEMES, quantize
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import (
    PRODUCTS,
    assert_product,
    cpu_ops,
    every_dtype,
    every_isa,
    exact_inputs,
    normal,
)
from support.low_bit import (
    FORMS,
    LAYOUTS,
    every_form_and_layout,
    every_layout,
    random_matrix,
    random_mixed_matrix,
)

register_cpu_ci(est_time=8, suite="base-a-test-cpu")

pytestmark = every_isa
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def stored(ops, packed):
    return ops.embed(torch.arange(packed.outputs), packed)


@every_form_and_layout
def test_codes_are_kept_and_multiplied_exactly(isa, form):
    ops = cpu_ops(isa)
    for rows, inputs, outputs in PRODUCTS:
        matrix, weights = random_matrix(form, outputs, inputs)
        packed, x = ops.pack_weight(matrix), exact_inputs(rows, inputs, matrix.order)
        assert torch.equal(stored(ops, packed), weights)
        # A zero far from the middle is a second term, which rounds on its own.
        errors = (ops.linear(x, packed) - x.double() @ weights.double().T).abs()
        largest = 2 * float(weights.abs().max())
        assert (errors <= 2e-7 * largest * x.abs().sum(1, keepdim=True)).all()


@every_form_and_layout
def test_a_shard_that_cuts_through_groups(isa, form):
    ops, (matrix, weights) = cpu_ops(isa), random_matrix(form, 40, 640)
    shard, weights = matrix.input_range(70, 333), weights[:, 70:333]
    packed, x = ops.pack_weight(shard), exact_inputs(5, 263, shard.order)
    assert torch.equal(stored(ops, packed), weights)
    assert_product(ops.linear(x, packed), x, weights)


@every_form_and_layout
def test_a_row_ignores_the_other_rows(isa, form):
    ops, x = cpu_ops(isa), normal(16, 288)
    packed = ops.pack_weight(random_matrix(form, 40, 288)[0])
    together = ops.linear(x, packed)
    for rows in range(1, 16):
        assert torch.equal(ops.linear(x[-rows:], packed), together[-rows:])


def test_the_runs_of_a_mixed_matrix_fill_their_own_columns(isa):
    forms = [LAYOUTS["Q4_K"], LAYOUTS["FP8"], LAYOUTS["Q6_K"]]
    matrix, weights = random_mixed_matrix(forms, [37, 5, 64], 300)
    plain = normal(21, 300).bfloat16().float()
    ops, x = cpu_ops(isa), exact_inputs(70, 300)
    packed = ops.pack_weight(MixedMatrix((plain, *matrix.runs)))
    assert_product(ops.record(lambda: ops.linear(x, packed))(), x, torch.cat([plain, weights]))


@every_scheme
def test_weights_rounded_here_are_multiplied_exactly(isa, scheme):
    ops = cpu_ops(isa)
    for rows, inputs, outputs in [product for product in PRODUCTS if product[1] > 2]:
        packed = ops.pack_weight(normal(outputs, inputs, seed=1), scheme)
        x = exact_inputs(rows, inputs)
        assert_product(ops.linear(x, packed), x, stored(ops, packed))


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_extreme_codes_and_inputs_do_not_saturate(isa, bits, group_size):
    ops, x = cpu_ops(isa), torch.tensor([[127.0], [-127.0], [0.0]]).repeat(1, 256)
    codes = torch.tensor([[0], [2**bits - 1]], dtype=torch.uint8).repeat(20, 256)
    matrix = QuantizedMatrix(codes, torch.ones(40, 256 // group_size), None, bits, group_size)
    assert_product(ops.linear(x, ops.pack_weight(matrix)), x, codes.float() - 2 ** (bits - 1))
    packed = ops.pack_weight(x, "sym_int8")
    assert_product(ops.linear(x, packed), x, stored(ops, packed))


@every_layout
def test_nor_do_those_of_other_layouts(isa, layout):
    ops, x = cpu_ops(isa), torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    codes = [it for it in range(2**layout.bits) if it % 128 != 127]  # which is FP8's NaN
    matrix, _ = random_matrix(layout, len(codes), 256)
    matrix = replace(matrix, codes=torch.tensor(codes).byte()[:, None].repeat(1, 256))
    assert_product(ops.linear(x, ops.pack_weight(matrix)), x, matrix.dequantize())


@every_dtype
def test_int8_weights_are_within_half_a_step(isa, dtype):
    ops = cpu_ops(isa)
    table = (normal(37, 256) * torch.logspace(-3, 3, 256)).to(dtype)
    table[5] = 0
    errors = stored(ops, ops.pack_weight(table, "sym_int8")) - table.float()
    peaks = table.float().abs().unflatten(1, (-1, 64)).amax(-1).repeat_interleave(64, 1)
    levels = 63 if isa in ("avx512", "avx2", "portable") else 127
    assert (errors.abs() <= peaks / levels * 0.505).all()


@pytest.mark.parametrize("scheme", ["sym_int4", "asym_int4"])
def test_the_search_finds_grids_as_good_as_the_reference(isa, scheme):
    table = normal(70, 333) * torch.logspace(-2, 2, 70)[:, None]
    table[3], table[4], table[5] = 0, 1.5, table[5].abs()
    found, expected = (
        (matrix.dequantize() - table).norm(dim=1)
        for matrix in (cpu_ops(isa).quantize(table, scheme), quantize(table, scheme))
    )
    assert (found <= 1.01 * expected + 1e-3 * table.norm(dim=1)).all()


@pytest.mark.parametrize("scheme", ["sym_int4", "asym_int4"])
def test_important_columns_are_rounded_more_closely(isa, scheme):
    table, importance = normal(70, 333), torch.ones(333)
    importance[5::32] = 200
    plain, native, reference = (
        (matrix.dequantize() - table)[:, 5::32].norm().item()
        for matrix in (
            quantize(table, scheme),
            cpu_ops(isa).quantize(table, scheme, importance),
            quantize(table, scheme, importance),
        )
    )
    assert native == pytest.approx(reference, rel=0.05)
    assert native < 0.6 * plain


@every_scheme
def test_slabs_join_up(isa, scheme, monkeypatch):
    ops, table = cpu_ops(isa), normal(101, 96)
    whole = ops.quantize(table, scheme)
    monkeypatch.setattr(quantized, "_SLAB_WEIGHTS", 1)
    for packed in (ops.pack_weight(table, scheme), ops.pack_weight(whole)):
        assert torch.equal(stored(ops, packed), whole.dequantize())


@every_scheme
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_weight_that_no_scale_can_hold_is_refused(isa, scheme, value):
    table = normal(3, 100)
    table[1, 70] = value
    with pytest.raises(ValueError, match="NaN, or too large"):
        cpu_ops(isa).pack_weight(table, scheme)


@every_scheme
def test_small_inputs_survive_beside_a_huge_one(isa, scheme):
    ops, x, weight = cpu_ops(isa), normal(9, 576), normal(100, 576, seed=1)
    x[:, 3], weight[:, :64] = 1e4, 0
    packed = ops.pack_weight(weight, scheme)
    expected = x @ stored(ops, packed).T
    assert (ops.linear(x, packed) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_input_spoils_its_own_row_and_no_other(isa, value):
    ops, x = cpu_ops(isa), normal(3, 100)
    x[1, 40] = value
    result = ops.linear(x, ops.pack_weight(random_matrix(FORMS["Q4_0"], 9, 100)[0]))
    assert result.isfinite().sum(1).tolist() == [9, 0, 9]


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
