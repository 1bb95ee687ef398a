"""Arm's quantized products under qemu-user, against float64 arithmetic."""

import shutil
import struct
import subprocess
from dataclasses import replace

import pytest
import torch

from srt.weights.layouts import Levels
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import assert_product, exact_inputs, normal
from support.kernel_build import compile_target, configure
from support.low_bit import FORMS, LAYOUTS, random_matrix
from support.paths import ROOT

register_cpu_ci(est_time=120, suite="nightly-cpu", nightly=True)

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)

# The oldest emulated core with each set, fastest first. It faults on a later set's instructions.
CORES = {"arm_i8mm": "max", "arm_dotprod": "neoverse-n1", "portable": "cortex-a72"}
INTEGER_FORMS = [*FORMS.values(), *(it for it in LAYOUTS.values() if it.levels != Levels.FP8)]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return configure(
        tmp_path_factory.mktemp("arm"),
        CMAKE_BUILD_TYPE="Release",
        CMAKE_CXX_COMPILER=COMPILER,
        CMAKE_PROJECT_INCLUDE=ROOT / "test/support/emulation/arm.cmake",
    )


@pytest.fixture(scope="module", params=CORES)
def isa(request, build):
    compile_target(build, f"products_{request.param}")
    return request.param


def serve(build, isa, requests=b""):
    """The sets that support/emulation/products.cpp finds, and its replies."""
    command = [EMULATOR, "-cpu", CORES[isa], build / f"products_{isa}"]
    found, _, replies = subprocess.check_output(command, input=requests).partition(b"\n")
    return found.decode().split(), replies


def product(build, isa, x, matrix):
    """Checks on the way that a row has the same bits among any number of rows."""
    bits, group_size, has_zeros, levels, is_nested = layout = matrix.layout
    codes, scales, zeros, minimums, multiples = matrix.stored_parts()
    format = (bits, group_size, has_zeros, [*Levels].index(levels), is_nested)
    request = struct.pack("8q", *format, len(x), *matrix.shape)
    for part in codes, scales, minimums if layout.is_nested else zeros, multiples, matrix.order, x:
        data = b"" if part is None else part.numpy().tobytes()
        request += struct.pack("q", len(data)) + data
    replies = torch.frombuffer(bytearray(serve(build, isa, request)[1]), dtype=torch.float32)
    *leading, whole = replies.view(-1, matrix.shape[0]).split([*range(1, len(x) + 1)])
    for rows in leading:
        assert torch.equal(rows, whole[: len(rows)]), len(rows)
    return whole


def test_the_sets_of_each_core_are_found(build, isa):
    assert serve(build, isa)[0] == [*CORES][[*CORES].index(isa) :]


@pytest.mark.parametrize("form", [*INTEGER_FORMS, LAYOUTS["FP8"]], ids=str)
def test_codes_are_multiplied_exactly(build, isa, form):
    matrix, weights = random_matrix(form, 19, 333)
    x = exact_inputs(18, 333, matrix.order)
    errors = (product(build, isa, x, matrix) - x.double() @ weights.double().T).abs()
    assert (errors <= 4e-7 * weights.abs().max() * x.abs().sum(1, keepdim=True)).all()


@pytest.mark.parametrize("form", INTEGER_FORMS, ids=str)
def test_extreme_codes_and_inputs_do_not_saturate(build, isa, form):
    matrix, _ = random_matrix(form, 8, 768)
    codes = torch.tensor([[0], [2**form.bits - 1]], dtype=torch.uint8).expand(2, 768).repeat(4, 1)
    matrix = replace(matrix, codes=codes, order=None)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 768)
    assert_product(product(build, isa, x, matrix), x, matrix.dequantize())


def test_rounded_rows_stay_close(build, isa):
    (matrix, weights), x = random_matrix(LAYOUTS["Q4_K"], 8, 256), normal(70, 256)
    expected = x @ weights.T
    assert (product(build, isa, x, matrix) - expected).norm() < 0.01 * expected.norm()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
