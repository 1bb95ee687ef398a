"""Which instruction sets are found, and how a launch leaves one whose products are wrong."""

import platform
from pathlib import Path

import pytest
import torch

from srt.backends import cpu, create_backend
from srt.backends.cpu.ops import CpuOps
from srt.errors import LaunchError
from srt.model_executor.kernel_checks.launch import checked_loading
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import CPU, cpu_ops, every_isa, normal
from support.low_bit import FORMS, LAYOUTS, random_matrix

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

SUPPORTED = cpu.supported_instruction_sets()
AVX2, AVX512 = {"avx2", "fma"}, {"avx512bw", "avx512dq", "avx512vl"}
FLAGS = {
    "amx": AVX512 | {"avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16"},
    "avx512_bf16": AVX512 | {"avx512_vnni", "avx512_bf16"},
    "avx512_vnni": AVX512 | {"avx512_vnni"},
    "avx512": AVX512,
    "avx_vnni": AVX2 | {"avx_vnni"},
    "avx2": AVX2,
    "arm_i8mm": {"asimddp", "i8mm"},
    "arm_dotprod": {"asimddp"},
    "portable": set(),
}
LAST_OF_THEIR_WIDTH = ("avx512", "avx2", "portable")


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_the_sets_are_those_whose_flags_linux_shows():
    shown = {*Path("/proc/cpuinfo").read_text().split()}
    expected = {name for name, flags in FLAGS.items() if flags <= shown}
    # A sandbox may refuse AMX, and an older Linux has no name for AVX-VNNI.
    assert expected - {"amx", "avx_vnni"} <= {*SUPPORTED} <= expected | {"avx_vnni"}


def test_a_set_that_the_compiler_left_out_is_passed_over(monkeypatch):
    portable = cpu_ops("portable").native
    monkeypatch.setattr(portable, "supported_instruction_sets", lambda: ["unbuilt", "portable"])
    assert cpu.supported_instruction_sets() == ["portable"]


@every_isa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fall_back_keeps_the_packed_weights(isa, dtype):
    ops, x, scores = cpu_ops(isa, dtype), normal(20, 256), normal(20, 3)
    stored = (FORMS["Q8_0"], FORMS["AWQ"], LAYOUTS["IQ4_NL"], LAYOUTS["Q4_K"])
    weights = [ops.pack_weight(random_matrix(form, 40, 256)[0]) for form in stored]
    weights += [ops.pack_weight(normal(40, 256), scheme) for scheme in (None, "sym_int8")]
    stacks = [ops.pack_experts(normal(3, *shape) / 16) for shape in ((64, 256), (256, 32))]

    def results():
        return [ops.experts(x, scores, *stacks, 2, True), *(ops.linear(x, it) for it in weights)]

    first, variants = results(), [ops.packing_variant]
    assert not ops.fall_back("attend")
    while ops.fall_back("linear"):
        variants.append(ops.packing_variant)
        for actual, expected in zip(results(), first, strict=True):
            assert (actual - expected).norm() < 0.02 * expected.norm()
    assert len({*variants}) == len(variants)
    if dtype == torch.float32:
        assert cpu.instruction_set_of(ops.native) in LAST_OF_THEIR_WIDTH


@every_isa
def test_a_launch_leaves_a_set_whose_products_are_wrong(isa, monkeypatch, caplog):
    monkeypatch.setenv(cpu.ISA_VARIABLE, isa)
    backend, sound = create_backend("cpu", CPU, torch.float32), CpuOps.linear

    def linear(ops, x, weight):
        is_wrong = cpu.instruction_set_of(ops.native) == isa and hasattr(weight, "layout")
        return sound(ops, x, weight) + is_wrong

    def launch():
        with checked_loading("cpu", backend, [], 512):
            backend.before_packing(normal(32, 64), "sym_int4", False)

    monkeypatch.setattr(CpuOps, "linear", linear)
    if isa in LAST_OF_THEIR_WIDTH:
        with pytest.raises(LaunchError, match="linear kernel gave wrong results"):
            launch()
    else:
        launch()
        following = SUPPORTED[SUPPORTED.index(isa) + 1]
        assert cpu.instruction_set_of(backend.ops.native) == following
        assert f"Going on with its body for {following}" in caplog.text


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
