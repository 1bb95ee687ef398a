"""The one place that knows how cpu, xpu and cuda differ."""

import logging
import math
import re
from collections.abc import Callable

import numpy as np
import psutil
import torch
from torch import Tensor

from srt.backends import create_backend
from srt.backends.base import AttentionBackend
from srt.backends.cpu.memory import anonymous_memory
from srt.backends.cpu.threads import thread_count
from srt.backends.device_graphs import graph_class
from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.utils import cores, resources

logger = logging.getLogger(__name__)

GIB = 1 << 30
# A GPU's runtime holds this outside PyTorch's allocator, for code, queues and libraries. An owner
# of a B580 reports 530 MB with a model loaded.
DRIVER_RESERVE = 640 << 20


class Device:
    """A CUDA card. The other kinds override what differs."""

    backends: tuple[str, ...] = ("triton", "torch_native")  # defaults, best first
    prefill_chunk = 2048
    is_gpu = True
    kv_share = 1.0  # of the memory that the weights and the steps leave
    max_allocation: float = math.inf
    memory_limit: float = math.inf  # of PyTorch's allocator
    pads_graphs = True  # padding rows are nearly free, and capturing is not
    shares_memory = False  # whether the host can read a tensor without waiting
    collectives = "nccl"  # torch.distributed's backend
    sharers = 1  # the workers that have this device's memory between them

    def __init__(self, kind: str, index: int = 0) -> None:
        # The current card is a thread's own, so a device with no index is card 0 on a new thread.
        self.torch = torch.device(kind if kind == "cpu" else f"{kind}:{index}")
        self._api = torch.get_device_module(kind)
        self._api.set_device(index)

    def share_among(self, workers: int, place: int = 0) -> None:
        """Each worker has a card to itself."""

    @property
    def threads(self) -> int:
        """Those that compute on the host."""
        return thread_count()

    @property
    def has_graphs(self) -> bool:
        return graph_class(self.torch) is not None

    def total_memory(self) -> int:
        return int(self._api.get_device_properties().total_memory)

    def free_memory(self) -> int:
        """Bytes that can still be allocated, or a cautious guess if the driver will not say."""
        try:
            return int(min(self._ask_free_memory(), self.memory_limit - self.own_memory()))
        except RuntimeError as error:
            logger.warning(
                "The device does not report its free memory (%s). Assuming that other programs "
                "hold a quarter of it; --max-total-tokens sets the KV pool's size outright.",
                error,
            )
            return max(self.total_memory() * 3 // 4 - self.own_memory(), 0)

    def own_memory(self) -> int:
        return int(self._api.memory_reserved())

    def limit_memory(self) -> None:
        """Makes the allocator raise where the driver might overcommit, which can lose an Arc."""
        total = self.total_memory()
        try:
            reachable = self._ask_free_memory() + self.own_memory()
        except RuntimeError:
            reachable = total
        self.memory_limit = max(reachable - DRIVER_RESERVE, 0)
        if cap := vars(self._api).get("set_per_process_memory_fraction"):  # on XPU from 2.10
            cap(self.memory_limit / total)

    def release_memory(self) -> None:
        """What the allocator has cached."""
        self.synchronize()
        self._api.empty_cache()

    def peak_memory(self, run: Callable[[], None]) -> int:
        """The most that the allocator holds for `run`, with what it loses to fragmentation."""
        self.release_memory()
        self._api.reset_peak_memory_stats()
        before = self.own_memory()
        run()
        peak = int(self._api.max_memory_reserved())
        self.release_memory()
        return peak - before

    def _ask_free_memory(self) -> int:
        # Some Intel drivers leave this process's own allocations out of the answer.
        return min(self._api.mem_get_info()[0], self.total_memory() - self.own_memory())

    def zeros(
        self, shape: tuple[int, ...], dtype: torch.dtype, is_streamed: bool = False
    ) -> Tensor:
        """A large, long-lived tensor. `is_streamed` if it is used in runs of a megabyte or so."""
        return torch.zeros(shape, dtype=dtype, device=self.torch)

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for its queue."""
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def synchronize(self) -> None:
        # All work is on one stream. A device-wide wait after a graph has crashed on Battlemage.
        self._api.current_stream().synchronize()

    def open_backend(
        self, name: str | None, dtype: torch.dtype, deterministic: bool = True
    ) -> tuple[str, AttentionBackend]:
        """The named backend, or else the first of this device's defaults that works."""
        *preferred, last = [name] if name else self.backends
        for candidate in preferred:
            try:
                return candidate, create_backend(candidate, self.torch, dtype, deterministic)
            except LaunchError as reason:
                logger.warning("Passing over the %s backend: %s", candidate, reason)
        return last, create_backend(last, self.torch, dtype, deterministic)


class Xpu(Device):
    backends = ("intel_xpu", "triton")
    max_allocation = 4 * GIB - (32 << 20)  # the A770 refuses 4 GiB in one piece
    collectives = "xccl"

    def __init__(self, kind: str, index: int = 0) -> None:
        super().__init__(kind, index)
        gpu = self._api.get_device_properties()
        # Older releases of PyTorch do not say. Taking a card for integrated only shrinks the pool.
        named_like_a_card = re.search(r"\b[AB]\d{2,3}M?\b|Data Center", gpu.name)
        self._integrated = getattr(gpu, "is_integrated_gpu", not named_like_a_card)
        if self._integrated:
            self.kv_share = Cpu.kv_share

    def free_memory(self) -> int:
        """An integrated GPU reports most of the machine's RAM as its own, whoever is using it."""
        free = super().free_memory()
        return min(free, resources.available_memory()) if self._integrated else free


class Cpu(Device):
    backends = ("cpu",)
    is_gpu = False
    prefill_chunk = 240  # full speed already, and other requests wait seconds for each chunk
    kv_share = 0.5  # the rest of the machine needs memory too
    pads_graphs = False
    shares_memory = True
    collectives = "gloo"

    def share_among(self, workers: int, place: int = 0) -> None:
        self.sharers = workers
        cores.keep_to_own_nodes(workers, place, self.threads)

    @property
    def has_graphs(self) -> bool:
        return True

    def total_memory(self) -> int:
        return resources.total_memory() // self.sharers

    def own_memory(self) -> int:
        return psutil.Process().memory_info().rss

    def limit_memory(self) -> None:
        """Its `kv_share` leaves more than a step needs."""

    def release_memory(self) -> None:
        """Nothing is cached."""

    def _ask_free_memory(self) -> int:
        available = resources.available_memory() // self.sharers
        return min(available, self.total_memory() - self.own_memory())

    def zeros(
        self, shape: tuple[int, ...], dtype: torch.dtype, is_streamed: bool = False
    ) -> Tensor:
        # KV gets small pages: each head of a layer fills from its start, and would pin a huge one.
        memory = anonymous_memory(math.prod(shape) * dtype.itemsize, huge_pages=is_streamed)
        return memory.view(dtype).view(shape)

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def synchronize(self) -> None:
        """Every op has finished when it returns."""


def is_out_of_memory(error: Exception) -> bool:
    """Intel's runtime and PyTorch's allocator for the host raise a plain RuntimeError."""
    signs = ("OUT_OF_DEVICE_MEMORY", "DefaultCPUAllocator")
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def set_threads(asked: int | None = None, workers: int = 1) -> None:
    """Call once, before a backend is opened. By default the `workers` divide this machine."""
    count = min(cores.physical_cores(), resources.usable_cpus())
    torch.set_num_threads(asked or resources.omp_threads() or max(count // workers, 1))


def open_device(kind: str | None, cards: range = range(1), place: int = 0) -> Device:
    """The named device, or else a GPU if there is one. Of a GPU's `cards`, the one at `place`."""
    kinds: dict[str, type[Device]] = {"cuda": Device, "xpu": Xpu, "cpu": Cpu}
    if kind is None:
        kind = next(name for name in kinds if torch.get_device_module(name).is_available())
        if kind == "cpu" and (torch.version.xpu or torch.version.cuda):
            logger.warning(
                "PyTorch %s finds no GPU, so this runs on the CPU. If there is one, check its "
                "driver (see docs/hardware.md).",
                torch.__version__,
            )
    elif kind not in kinds:
        raise LaunchError(f"Unknown --device {kind}. Choose from {', '.join(kinds)}.")
    elif not torch.get_device_module(kind).is_available():
        raise LaunchError(
            f"--device {kind}: PyTorch {torch.__version__} finds no such device. Check the driver, "
            f"and that this is PyTorch's {kind} build (see docs/hardware.md), or use --device cpu."
        )
    if kind == "cpu":
        return Cpu(kind)
    if cards.stop > 1 and cards.stop > (count := torch.get_device_module(kind).device_count()):
        raise LaunchError(
            f"--tp-size, --dp-size and --base-gpu-id call for {cards.stop} {kind} devices on this "
            f"machine, and PyTorch finds {count}."
        )
    return kinds[kind](kind, cards[place])


def resolve_dtype(name: str, model: ModelConfig) -> torch.dtype:
    if name == "auto":  # SGLang's rule
        name = "bfloat16" if model.stored_dtype == "bfloat16" else "float16"
    return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[name]
