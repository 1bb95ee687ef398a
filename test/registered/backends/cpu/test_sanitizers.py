"""The C++ kernels' suite under AddressSanitizer and UBSan, for each instruction set."""

import sys
from pathlib import Path

import pytest

from srt.backends import cpu
from support.ci_register import register_cpu_ci, run_file
from support.kernel_build import compile_target, configure, output_of, run_on_build

register_cpu_ci(est_time=600, suite="nightly-cpu", nightly=True)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's libasan")

FLAGS = "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return configure(
        tmp_path_factory.mktemp("sanitized"),
        CMAKE_CXX_COMPILER="g++",
        CMAKE_CXX_FLAGS=FLAGS,
        CMAKE_BUILD_TYPE="Debug",
        CMAKE_CXX_FLAGS_DEBUG="-D_GLIBCXX_ASSERTIONS",  # checks the bounds of spans
    )


def run_sanitized(build, isa, *arguments):
    # Python does not link libstdc++, which libasan must find at start-up to follow exceptions.
    libraries = [output_of("g++", f"-print-file-name={n}.so") for n in ("libasan", "libstdc++")]
    variables = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and PyTorch never free their own state
    }
    return run_on_build("support.sanitized", build, isa, *arguments, **variables)


@pytest.mark.parametrize("isa", cpu.supported_instruction_sets())
def test_the_suite_passes_and_an_overrun_is_caught(build, isa):
    compile_target(build, f"_{isa}")
    assert "heap-buffer-overflow" in run_sanitized(build, isa).stderr
    files = [*sorted(HERE.glob("test_cpu_*.py")), HERE / "test_draft_ops.py"]
    done = run_sanitized(build, isa, "-q", "-s", "-k", "not fastest_instruction_set", *files)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
