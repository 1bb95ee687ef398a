"""Calls into the C++ kernels, made at once or recorded on a tape."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from srt.backends.cpu import load_native_module
from srt.backends.cpu.memory import TapeMemory
from srt.backends.cpu.threads import start_pool
from srt.backends.device_graphs import Replay, Result
from srt.backends.reference import Ops


@dataclass(frozen=True)
class TapeReplay(Replay[Result]):
    tape: object  # which a kernel can replay too
    kept_alive: object


class NativeOps(Ops):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = torch.float32
        self._use(load_native_module())
        self._tape_chunks: list[Tensor] = []
        self._tape_memory: TapeMemory | None = None

    def _use(self, native: ModuleType) -> None:
        self.native, self._kernels = native, native.Kernels()
        start_pool(native)

    def record(self, run: Callable[[], Result]) -> Replay[Result]:
        """Record the kernel calls of `run` without running them. It may do no other work."""
        memory = self._tape_memory = TapeMemory(self._tape_chunks)
        self._kernels.start_recording()
        try:
            result = run()
        finally:
            tape = self._kernels.stop_recording()
            self._tape_memory = None
        return TapeReplay([tape.replay], result, tape, (memory, run))

    def _run(self, kernel: Callable[..., None], shape: tuple[int, ...], *inputs: Any) -> Tensor:
        """New activations of this shape, which the kernel takes last and fills."""
        out = self._new_activations(shape)
        call(kernel, *inputs, out)
        return out

    def _new_activations(self, shape: tuple[int, ...]) -> Tensor:
        tape = self._tape_memory
        return torch.empty(*shape) if tape is None else tape.allocate(*shape)


def call(kernel: Callable[..., Any], *arguments: Any) -> Any:
    return kernel(*map(_for_kernels, arguments))


def _for_kernels(value: Any) -> Any:
    # A capsule costs a microsecond; letting nanobind ask the tensor for one costs ten times that.
    if isinstance(value, Tensor):
        return to_dlpack(value)
    if isinstance(value, tuple):
        return (*map(_for_kernels, value),)
    return value.tape if isinstance(value, TapeReplay) else value
