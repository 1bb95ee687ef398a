"""A machine's cores and NUMA nodes, as a sysfs tree."""

import os

from srt.utils import cores

# Each node's cpulist, and each core's thread_siblings_list.
TWO_SOCKETS = (["0-3,8-11", "4-7,12-15"], [f"{n},{n + 8}" for n in range(8)])
FOUR_NODES = (["0-1", "2-3", "4-5", "6-7"], list("01234567"))
HYBRID = (["0-7"], ["0-1", "2-3", *"4567"])
WITH_A_MEMORY_NODE = (["0-1", "", "2-3"], list("0123"))


def mock_machine(monkeypatch, folder, machine, mask):
    """Returns a list, which gets each affinity mask that is set."""
    nodes, siblings = machine
    files = {"node/online": f"0-{len(nodes) - 1}"} if nodes else {}
    files |= {f"node/node{n}/cpulist": cpus for n, cpus in enumerate(nodes)}
    for core in siblings:
        for cpu in core.replace("-", ",").split(","):
            files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = core
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    masks = []
    monkeypatch.setattr(cores, "_SYSTEM", folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, it: masks.append(it), raising=False)
    return masks
