"""The suites of the products on emulated AMX and AVX-VNNI (support/emulation/x86.h)."""

from pathlib import Path

import pytest

from srt.backends.cpu import supported_instruction_sets
from support.ci_register import register_cpu_ci, run_file
from support.kernel_build import compile_target, configure, run_on_build
from support.paths import ROOT

register_cpu_ci(est_time=240, suite="nightly-cpu", nightly=True)

HERE = Path(__file__).parent
TESTS = [
    *(HERE / f"test_cpu_{name}.py" for name in ("ops", "low_bit", "invariance", "experts")),
    HERE.parent / "test_backend_conformance.py",
    f"{HERE.parents[1]}/models/test_decoder.py::test_every_instruction_set",
    HERE.parents[1] / "model_executor/test_product_checks.py",
    HERE.parents[1] / "weights/test_weight_cache.py",
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return configure(
        tmp_path_factory.mktemp("emulated"),
        CMAKE_BUILD_TYPE="Release",
        CMAKE_PROJECT_INCLUDE=ROOT / "test/support/emulation/x86.cmake",
    )


@pytest.mark.parametrize(("isa", "host"), [("amx", "avx512_vnni"), ("avx_vnni", "avx2")])
def test_the_suites_pass(build, isa, host):
    if host not in supported_instruction_sets():
        pytest.skip(f"the rest of its code needs {host}")
    compile_target(build, f"_{isa}")
    done = run_on_build("support.kernel_build", build, isa, "-q", *TESTS)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
