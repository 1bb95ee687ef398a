"""The default backend on a CPU: C++ kernels, always row-invariant."""

from collections.abc import Callable

import torch

from srt.backends.base import AttentionBackend
from srt.backends.cpu.ops import CpuOps
from srt.backends.device_graphs import Replay, Result
from srt.errors import LaunchError


class CpuBackend(AttentionBackend):
    ops: CpuOps
    replayable = True

    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        if device.type != "cpu":
            raise LaunchError(f"--attention-backend cpu needs --device cpu, not {device.type}.")
        self.ops = CpuOps(device, dtype)

    def check_heads(self, num_heads: int, num_kv_heads: int, head_size: int) -> None:
        if head_size % (multiple := self.ops.native.HEAD_SIZE_MULTIPLE):
            raise LaunchError(
                f"The cpu backend needs a head size that is a multiple of {multiple}, and this "
                f"model's is {head_size}. Use --attention-backend torch_native."
            )

    def record(self, run: Callable[[], Result]) -> Replay[Result]:
        return self.ops.record(run)
