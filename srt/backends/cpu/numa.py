"""Which NUMA nodes hold memory that has not been touched yet.

All of it is advice. A full node passes pages on to another, and where a container forbids the
calls, pages lie on the node that first touches them. A policy from `numactl` is left alone.
"""

import ctypes
import platform
from collections.abc import Collection, Sequence
from itertools import groupby

HUGE_PAGE = 2 << 20

# The numbers of mbind and get_mempolicy, which the C library does not wrap.
_SYSTEM_CALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}
_DEFAULT, _PREFERRED, _INTERLEAVE = 0, 1, 3


def interleave(address: int, size: int, nodes: Collection[int]) -> None:
    """For what any thread may read. `address` is a page's."""
    _set_policy(address, size, _INTERLEAVE, nodes)


def place_by_thread(address: int, size: int, nodes: Sequence[int]) -> int:
    """Puts each run of a weight on the node of the thread that starts on it, to the nearest huge
    page. `nodes` has each thread's. Returns the number of runs: none for a small weight."""
    counts = [(node, len(list(threads))) for node, threads in groupby(nodes)]
    if size < 2 * HUGE_PAGE * len(counts):
        return 0
    start, threads_so_far = address + -address % HUGE_PAGE, 0
    last = (address + size) // HUGE_PAGE * HUGE_PAGE
    for node, count in counts:
        threads_so_far += count
        exact = address + size * threads_so_far // len(nodes)
        end = min(round(exact / HUGE_PAGE) * HUGE_PAGE, last)
        if end > start:
            _set_policy(start, end - start, _PREFERRED, [node])
            start = end
    return len(counts)


def _set_policy(address: int, size: int, policy: int, nodes: Collection[int]) -> None:
    if platform.machine() not in _SYSTEM_CALLS:
        return
    mbind, get_mempolicy = _SYSTEM_CALLS[platform.machine()]
    own_policy = ctypes.c_int(_DEFAULT)
    _system_call(get_mempolicy, ctypes.addressof(own_policy), 0, 0, 0, 0)
    if own_policy.value != _DEFAULT:
        return
    mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    bits = 64 * len(mask) + 1  # Linux reads one fewer
    _system_call(mbind, address, size, policy, ctypes.addressof(mask), bits, 0)


def _system_call(*words: int) -> None:
    ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, words))
