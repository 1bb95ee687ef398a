"""What a backend provides: one attention call, and the kernels that go with it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from srt.backends.device_graphs import DeviceGraphs, Replay, Result
from srt.backends.int8_kv import KV
from srt.backends.layout import TreeLayout
from srt.backends.reference import Ops
from srt.weights.quantized import HostMatrix


class AttentionBackend(ABC):
    """A constructor raises LaunchError, naming the cure, for a setting that it cannot honour."""

    ops: Ops
    # Whether a pass can be recorded and replayed: on a GPU, no op reads a tensor on the host.
    replayable: bool = False
    # Whether a row has the same bits alone, batched, chunked and in a tree, if `deterministic`.
    row_invariant: bool = True
    # A loader tells it of each matrix, the `quantization` to pack it in and whether it is an
    # expert's, so that the kernels for a format can be checked before their first use.
    before_packing: Callable[[HostMatrix, str | None, bool], None] | None = None

    @abstractmethod
    def __init__(self, device: torch.device, dtype: torch.dtype, deterministic: bool) -> None:
        """Unless `deterministic`, a GPU backend leaves products of over 32 rows to PyTorch."""

    @abstractmethod
    def check_heads(self, num_heads: int, num_kv_heads: int, head_size: int) -> None:
        """Raise LaunchError if there is no kernel for a model of this shape."""

    def attend(
        self, queries: Tensor, keys: KV, values: KV, layout: TreeLayout, sinks: Tensor | None = None
    ) -> Tensor:
        return self.ops.attend(queries, keys, values, layout, sinks)

    def record(self, run: Callable[[], Result]) -> Replay[Result]:
        """Returns a call that repeats the work of `run` on whatever its inputs hold by then.

        Each replay gives the same result tensors, valid until this backend's next replay.
        Raises GraphError if the device cannot record this work.
        """
        return self.device_graphs.record(run)

    @cached_property
    def device_graphs(self) -> DeviceGraphs:
        return DeviceGraphs(self.ops.device)
