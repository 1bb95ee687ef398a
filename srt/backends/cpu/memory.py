"""Where the CPU kernels' tensors live."""

import math
import mmap
import sys
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from srt.backends.cpu import numa
from srt.backends.cpu.threads import thread_count
from srt.utils import cores
from srt.weights.layouts import Layout, Levels

_CACHE_LINE = 64


def anonymous_memory(size: int, huge_pages: bool) -> Tensor:
    """`size` zero bytes, which take up no memory until they are touched."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel built without transparent huge pages
            memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    if nodes := cores.nodes_of_threads(thread_count()):
        numa.interleave(tensor.data_ptr(), size, {node.number for node in nodes})
    return tensor


def held_bytes(layout: Layout, outputs: int, inputs: int) -> int:
    """What a quantized matrix takes, but for the few outputs that fill its last panel."""
    block_bytes = layout.block_bytes - (layout.levels == Levels.FP4)  # whose scale is one byte
    return outputs * math.ceil(inputs / layout.block_size) * block_bytes


class WeightArena:
    """Lays weights end to end in huge pages, which a small matrix alone would not fill."""

    _CHUNK = 256 << 20
    _MAX_PLACED = 8192  # each placed run is a mapping, of which a process may have 65,530

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)
        self._nodes = [node.number for node in cores.nodes_of_threads(thread_count())]
        self._placed = 0

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._unused):
            chunk = anonymous_memory(max(size, self._CHUNK) + numa.HUGE_PAGE, huge_pages=True)
            self._unused = chunk[-chunk.data_ptr() % numa.HUGE_PAGE :]
        taken, self._unused = self._unused[:size], self._unused[size + -size % _CACHE_LINE :]
        if self._placed < self._MAX_PLACED:
            self._placed += numa.place_by_thread(taken.data_ptr(), size, self._nodes)
        return taken.view(dtype).view(shape)


class TapeMemory:
    """Activations of a recorded pass. Their addresses stay valid for as long as this object lives.

    A buffer is handed out again once its tensor has died, so that all layers share a few buffers
    and those stay in cache. All tapes lay their buffers over the same `chunks`, so together they
    take what the largest does, and a result lasts only until any of them is replayed.
    """

    _CHUNK = 64 << 20

    def __init__(self, chunks: list[Tensor]) -> None:
        self._chunks, self._chunks_used = chunks, 0
        self._unused = torch.empty(0, dtype=torch.uint8)
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def allocate(self, rows: int, columns: int) -> Tensor:
        count = rows * columns
        free = self._free[count]
        buffer = free.pop() if free else self._take(4 * count).view(torch.float32).numpy()
        view = buffer.reshape(rows, columns)  # lives as long as any tensor that shares its storage
        weakref.finalize(view, free.append, buffer).atexit = False
        return torch.from_numpy(view)

    def _take(self, size: int) -> Tensor:
        while size > len(self._unused):
            if self._chunks_used == len(self._chunks):
                self._chunks.append(anonymous_memory(max(size, self._CHUNK), huge_pages=True))
            self._unused = self._chunks[self._chunks_used]
            self._chunks_used += 1
        taken, self._unused = self._unused[:size], self._unused[size + -size % _CACHE_LINE :]
        return taken
