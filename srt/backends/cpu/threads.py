"""Who has the cores: the kernels' pool or PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch

from srt.utils import cores, resources


@cache
def take_over_threads() -> int:
    """Move PyTorch's thread count to our pool: two spinning pools would halve each other."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    return count


def start_pool(native: ModuleType) -> None:
    """Threads keep to a NUMA node, and not to a core, which the other processes may need."""
    count = take_over_threads()
    affinities = [node.cpus for node in cores.nodes_of_threads(count)]
    native.set_num_threads(count, resources.usable_cpus(), affinities)


def thread_count() -> int:
    """The threads of our pool, or PyTorch's if it still has them."""
    has_pool = take_over_threads.cache_info().currsize
    return take_over_threads() if has_pool else torch.get_num_threads()


@contextmanager
def threads_for_pytorch() -> Iterator[None]:
    """Lends the threads back, for work that runs on PyTorch alone."""
    before = torch.get_num_threads()
    torch.set_num_threads(thread_count())
    try:
        yield
    finally:
        torch.set_num_threads(before)
