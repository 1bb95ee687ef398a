"""The C++ kernels in the builds that this CPU runs."""

import os
from unittest import mock

import pytest
import torch

from srt.backends.cpu import ISA_VARIABLE, supported_instruction_sets
from srt.backends.cpu.ops import CpuOps

CPU = torch.device("cpu")

# The base suites take the fastest set and the narrower widths, and test_other_sets.py the rest.
TESTED_ISA_VARIABLE = "ALULA_TEST_ISA"
_FASTEST, *_SLOWER = supported_instruction_sets()
BASE_SETS = [_FASTEST, *(name for name in _SLOWER if name in ("avx2", "portable"))]
TESTED_SETS = os.environ.get(TESTED_ISA_VARIABLE, "").split() or BASE_SETS

every_isa = pytest.mark.parametrize("isa", TESTED_SETS)
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["float32", "bfloat16", "float16"]
)

# (rows, inputs, outputs): every height of tile, and both sides of each edge of a panel or block.
PRODUCTS = [
    *((rows, 67, 35) for rows in range(1, 34)),
    *((3, inputs, 9) for inputs in (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129)),
    *((2, 40, outputs) for outputs in (1, 7, 8, 15, 16, 17, 31, 32, 33, 2111)),
    *((rows, 2049, 37) for rows in (1, 30, 31, 60, 61, 65)),
    (59, 4096, 33),
    (60, 4099, 70),
    (131, 8231, 5),
    (7, 40001, 3),
]


def assert_product(actual, x, weight):
    """Float32 rounding is allowed, and is far less than any one term."""
    x, weight = x.double(), weight.double()
    assert actual.shape == (len(x), len(weight))
    assert ((actual - x @ weight.T).abs() <= 1e-6 * (x.abs() @ weight.abs().T)).all(), x.shape


def cpu_ops(isa, dtype=torch.float32):
    with mock.patch.dict(os.environ, {ISA_VARIABLE: isa}):
        ops = CpuOps(CPU, dtype)
    assert ops.native.__name__.endswith(f"._{isa}")
    return ops


def normal(*shape, seed=0):
    """The same numbers for the same shape and seed, and unrelated ones for any other."""
    generator = torch.Generator().manual_seed(hash((shape, seed)) % 2**32)
    return torch.randn(shape, generator=generator)


def exact_inputs(rows, inputs, order=None):
    """Inputs that int8 holds exactly, with their own scale in each 64 of a weight's columns."""
    columns = inputs if order is None else len(order)
    whole = (60 * normal(rows, columns)).round().clamp(-127, 127)
    whole[:, ::32] = whole[:, 31::32] = 127
    exponents = (2 * normal(rows, columns // 64 + 1, seed=2)).round()
    x = whole * 2 ** exponents.repeat_interleave(64, 1)[:, :columns]
    return x if order is None else x[:, order.argsort()[-inputs:]]
