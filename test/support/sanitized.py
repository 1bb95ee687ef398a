"""Runs tests on a sanitized build of the C++ kernels.

    python -m support.sanitized BUILD_FOLDER ISA [pytest arguments]

With no pytest arguments it reads past the end of a tensor, which the sanitizer must report.
"""

import ctypes
import sys

import pytest
import torch

from srt.backends.cpu.memory import WeightArena
from srt.backends.cpu.ops import CpuOps
from support.kernel_build import use_build


def overrun():
    short = torch.zeros(64)
    claimed = (ctypes.c_float * 128).from_address(short.data_ptr())
    x = torch.frombuffer(claimed, dtype=torch.float32)[None]
    CpuOps(torch.device("cpu"), torch.float32).add(x, x)


if __name__ == "__main__":
    folder, isa, *arguments = sys.argv[1:]
    use_build(folder, isa)
    # The arena lays weights end to end in mapped memory, where an overrun would go unseen.
    WeightArena.allocate = lambda _, shape, dtype: torch.empty(shape, dtype=dtype)
    raise SystemExit(pytest.main(arguments) if arguments else overrun())
