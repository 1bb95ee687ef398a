"""The cores and NUMA nodes that this process may run on, as Linux's sysfs describes them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_SYSTEM = Path("/sys/devices/system")


class NumaNode(NamedTuple):
    number: int
    cpus: list[int]  # those within the affinity mask


def physical_cores() -> int:
    """A core counts if the mask has any of its threads. So does a hybrid CPU's efficiency core:
    it takes fewer tasks."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return len({_first_sibling(cpu) for cpu in os.sched_getaffinity(0)})


def numa_nodes() -> list[NumaNode]:
    """Those with a CPU in the mask, in order. Empty if the system does not say."""
    numbers = _listed(_SYSTEM / "node" / "online")
    allowed = set(os.sched_getaffinity(0)) if numbers else set()
    nodes = [
        NumaNode(n, sorted(allowed.intersection(_listed(_SYSTEM / f"node/node{n}/cpulist"))))
        for n in numbers
    ]
    return [node for node in nodes if node.cpus]


def nodes_of_threads(count: int) -> list[NumaNode]:
    """Each thread's node: consecutive threads share one, and nodes get as many as they have cores
    for. Empty if there is nothing to choose."""
    nodes = numa_nodes()
    if len(nodes) < 2 or count < 2:
        return []
    by_core = [node for node in nodes for _ in {_first_sibling(cpu) for cpu in node.cpus}]
    return [by_core[(2 * thread + 1) * len(by_core) // (2 * count)] for thread in range(count)]


def keep_to_own_nodes(workers: int, place: int, threads: int) -> None:
    """Confines this thread, and those that it starts, to the nodes of the worker at `place`. Their
    memory is then local too. If the workers do not divide the nodes evenly, all use all."""
    nodes = nodes_of_threads(workers * threads)
    shares = [{node.number for node in nodes[i * threads :][:threads]} for i in range(workers)]
    is_even = all(a == b or a.isdisjoint(b) for a in shares for b in shares)
    cpus = {cpu for node in nodes if node.number in shares[place] for cpu in node.cpus}
    if workers > 1 and is_even and len(cpus) >= threads:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, cpus)


def _first_sibling(cpu: int) -> int:
    return min(_listed(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list"), default=cpu)


def _listed(file: Path) -> list[int]:
    """The numbers of a list such as 0-3,8. Empty if a sandbox hides the file, or fakes it badly."""
    try:
        ranges = [part.split("-") for part in file.read_text().strip().split(",")]
        return [n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)]
    except (OSError, ValueError):
        return []
