"""Loads the built library, and enqueues its kernels on one device's SYCL queue."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from sgl_kernel_xpu.build import BUILD_COMMAND, Build, current_builds, find_build
from sgl_kernel_xpu.toolchain import SetupError, release_name, torch_release

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of library.cpp's enum

_LAUNCH: list[type] = [c_void_p, c_int]  # queue, dtype
_SIGNATURES: dict[str, list[type]] = {
    "open_cpu_queue": [c_void_p],
    "check_queue": [c_void_p],
    "wait": [c_void_p],
    "tree_attention": [*_LAUNCH, *[c_void_p] * 11, c_int64, c_int64, *[c_int] * 9],
    "rope_store": [*_LAUNCH, *[c_void_p] * 7, c_int64, *[c_int] * 5],
    "add_rms_norm": [*_LAUNCH, *[c_void_p] * 5, c_int, c_int, c_float],
    "silu_mul": [*_LAUNCH, *[c_void_p] * 2, c_int, c_int],
    "invariant_linear": [*_LAUNCH, *[c_void_p] * 3, c_int, c_int, c_int],
    "low_bit_linear": [*_LAUNCH, *[c_void_p] * 5, *[c_int] * 5],
    "expand_weights": [*_LAUNCH, *[c_void_p] * 4, *[c_int] * 4],
}


class SyclError(RuntimeError):
    """An exception from the SYCL runtime."""


class Runtime:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("xpu", "cpu"):
            raise SetupError(f"The SYCL kernels run on xpu or cpu, not on {device.type}.")
        if device.type == "xpu" and not torch.xpu.is_available():
            raise SetupError("PyTorch sees no XPU. Install its XPU build and Intel's GPU driver.")
        build = _fitting_build()
        self.device = torch.empty(0, device=device).device  # as tensors spell it: xpu:0, cpu
        try:
            self._functions = _bind(build.library)
            self._cpu_queue = self._open_cpu_queue(build) if device.type == "cpu" else None
            self._call("check_queue", self._queue())
        except (OSError, SyclError) as error:
            raise SetupError(f"The SYCL kernels cannot run on {device}: {error}") from error

    def launch(self, kernel: str, dtype: torch.dtype, *args: Tensor | float | None) -> None:
        """On a GPU this only enqueues, in order with PyTorch's own work on the current stream."""
        raw = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
        self._call(kernel, self._queue(), DTYPES.index(dtype), *raw)
        if self._cpu_queue:  # PyTorch's CPU ops know nothing of this queue
            self._call("wait", self._cpu_queue)

    def _queue(self) -> int:
        # Asked for every time: graph capture switches to a stream of its own.
        return self._cpu_queue or torch.xpu.current_stream(self.device).sycl_queue

    def _call(self, name: str, *args: object) -> None:
        if (message := self._functions[name](*args)) is not None:
            raise SyclError(f"{name}: {message.decode(errors='replace')}")

    def _open_cpu_queue(self, build: Build) -> int | None:
        queue = c_void_p()
        with _cpu_driver_in_view(build.toolchain.root):
            self._call("open_cpu_queue", ctypes.byref(queue))
        return queue.value


def _fitting_build() -> Build:
    required = torch_release()
    if build := find_build(required):
        return build
    if required and (others := current_builds()):
        raise SetupError(
            f"The SYCL kernels were built with oneAPI {others[0].toolchain.version}, but this "
            f"PyTorch uses {release_name(required)}. Run `{BUILD_COMMAND}`."
        )
    raise SetupError(f"The SYCL kernels are not built, or are out of date. Run `{BUILD_COMMAND}`.")


def _bind(path: Path) -> dict[str, "ctypes._NamedFuncPointer"]:
    library = ctypes.CDLL(str(path))
    functions = {name: library[f"alula_{name}"] for name in _SIGNATURES}
    for name, function in functions.items():
        function.argtypes, function.restype = _SIGNATURES[name], ctypes.c_char_p
    return functions


@contextmanager
def _cpu_driver_in_view(root: Path) -> Iterator[None]:
    """Does for the toolchain's OpenCL CPU driver what setvars.sh or conda's activation would."""
    driver = next(root.glob("lib/**/libintelocl.so"), None)
    if driver is None:
        raise SetupError(f"{root} has no OpenCL CPU driver. Install intel-opencl-rt there.")
    # Intel's installer keeps these beside the compiler, where no rpath leads.
    for part, name in (("tcm", "libhwloc.so.15"), ("umf", "libumf.so.1"), ("tbb", "libtbb.so.12")):
        if (path := root / "../.." / part / "latest/lib" / name).exists():
            ctypes.CDLL(str(path))
    ctypes.CDLL(str(driver))  # OpenCL would hide the reason for a failure

    names = ("OCL_ICD_FILENAMES", "OCL_ICD_VENDORS")  # for Khronos's loader, and for ocl-icd
    saved = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, str(driver)))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(saved)
