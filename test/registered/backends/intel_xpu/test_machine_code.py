"""The gate on machine code: that it can fail, and its verdict on a few central kernels."""

import pytest

from estimate_products import seconds
from sgl_kernel_xpu.cards import CARDS
from sgl_kernel_xpu.machine_code import Loop, MachineCode, compile_for
from support import machine_code
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=25, suite="base-c-test-cpu")

A770, B580 = CARDS[:2]
NESTED_LOOPS = """L0:
(W)     mov (16|M0)  r1.0<1>:ud  0x0:ud
L16:
        add (16|M0)  r2.0<1>:d  r2.0<1;1,0>:d  1:w
L32:
        dpas.8x8 (16|M0)  r4:f  r4:f  r8:hf  r12.0:hf
(~f0.1) goto (16|M0)  L64  L64
// a comment
L64:
(W&f0.0) jmpi  L32
(f0.0)  while (16|M0)  L16
"""


@pytest.fixture
def ocloc():
    machine_code.require_ocloc()


@pytest.mark.parametrize(
    ("facts", "assembly", "budget", "expected"),
    [
        ("", NESTED_LOOPS, 3, []),
        ("", NESTED_LOOPS, 2, ["a loop of 3, for 2"]),
        ("", NESTED_LOOPS, None, ["has no budget"]),
        ("", NESTED_LOOPS.replace("dpas.8x8", "mad"), 3, ["has 0 DPAS"]),
        ("  spill_size: 640\n  private_size: 64\n", NESTED_LOOPS, 3, ["spills 704 bytes"]),
    ],
)
def test_the_gate_finds_each_fault(facts, assembly, budget, expected, tmp_path, monkeypatch):
    (listing := tmp_path / "listing").write_text(f"{facts}\f{assembly}")
    code = MachineCode.read(listing)
    assert code.inner_loops == (Loop(3, code.dpas),)
    monkeypatch.setattr(machine_code, "compile_for", lambda *_: code)
    monkeypatch.setattr(machine_code, "budget_of", lambda *_: budget)
    found = machine_code.faults("linear_f16_m8_xmx16", [B580])
    assert found == [f"B580: {it}" for it in expected]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "limit"), [("int4g32", 80), ("int4g32z", 200), ("q4k", 90)])
def test_instructions_for_512_weights_at_16_rows(format, limit, ocloc):
    loop = compile_for(f"linear_{format}_m16_xmx16", B580).hot_loop
    weights = loop.dpas // 2 * 512  # a DPAS takes 8 rows by 32 inputs by 16 outputs
    assert loop.instructions * 512 <= limit * weights


@pytest.mark.parametrize(
    "kernel", ["linear_int4g32_m16", "linear_q6k_m32", "attend_bulk_128_by_64_bf16"]
)
def test_central_kernels_pass_the_gate(kernel, ocloc):
    for card in (A770, B580):
        assert machine_code.faults(f"{kernel}_xmx{card.lanes}", [card]) == []


def test_the_estimate_is_the_longer_of_reading_and_issuing(ocloc):
    gigabytes = 8 * 4.5 / 8
    assert seconds(B580, "int4g32", 8e9, 16, 1) == pytest.approx(gigabytes / 456)
    assert 0 < seconds(B580, "int4g32", 8e9, 16, bandwidth_share=1e6) < gigabytes / 456


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
