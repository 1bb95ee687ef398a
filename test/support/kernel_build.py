"""Builds of the C++ kernels that lie outside the package, and tests that run on them.

python -m support.kernel_build BUILD_FOLDER ISA [pytest arguments]
"""

import os
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from srt.backends import cpu
from support.paths import ROOT


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def configure(folder, **settings):
    settings |= {
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": output_of(sys.executable, "-m", "nanobind", "--cmake_dir"),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    output_of("cmake", "-S", Path(cpu.__file__).with_name("csrc"), "-B", folder, *options)
    return folder


def compile_target(folder, target):
    output_of("cmake", "--build", folder, "--target", target, "--parallel", "2")


def run_on_build(runner, folder, isa, *arguments, **variables):
    """runner: this module, or one with the same arguments"""
    variables |= {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "test", ROOT))),
        cpu.ISA_VARIABLE: isa,
    }
    command = [sys.executable, "-m", runner, folder, isa, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def use_build(folder, isa):
    (path,) = Path(folder).glob(f"_{isa}.*.so")
    spec = spec_from_file_location(f"{cpu.__name__}._{isa}", path)
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    cpu.supported_instruction_sets = lambda: [isa]


if __name__ == "__main__":
    use_build(*sys.argv[1:3])
    raise SystemExit(pytest.main(sys.argv[3:]))
