"""Limits on CPUs and memory, read from trees like those that Linux shows under each manager."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from srt.model_executor.device import GIB, open_device, set_threads
from srt.utils import cores, resources
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

CORES, TOTAL, AVAILABLE = 16, 64 * GIB, 40 * GIB
V1_UNLIMITED = 9223372036854771712


def v2(root="/", folder="cg"):
    return f"30 23 0:26 {root} TREE/{folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def v1(controllers, root="/"):
    return f"35 25 0:30 {root} TREE/{controllers} ro master:9 - cgroup cgroup rw,{controllers}"


def stat(**sizes):
    return "".join(f"{name} {size * GIB}\n" for name, size in sizes.items())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(cgroup, mounts, files):
        mounts = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts]
        files |= {"self/cgroup": cgroup}
        files |= {"self/mountinfo": "\n".join(mounts).replace("TREE", str(tmp_path))}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    memory = SimpleNamespace(total=TOTAL, available=AVAILABLE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CORES), raising=False)
    monkeypatch.setattr(resources, "_PROCESS", tmp_path / "self")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return build


# name: (/proc/self/cgroup, mounts, files), and (CPUs, total GiB, available GiB)
MACHINES = {
    "a systemd service": (
        "0::/system.slice/alula.service",
        [v2()],
        {
            "cg/system.slice/cpu.max": "max 100000",
            "cg/system.slice/memory.max": "max",
            "cg/system.slice/alula.service/cpu.max": "250000 100000",
            "cg/system.slice/alula.service/memory.max": 8 * GIB,
            "cg/system.slice/alula.service/memory.high": "max",
            "cg/system.slice/alula.service/memory.current": GIB,
            "cg/system.slice/other.service/memory.max": GIB,
        },
        (2, 8, 7),
    ),
    "MemoryHigh below MemoryMax, and half a CPU": (
        "0::/a",
        [v2()],
        {"cg/a/memory.max": 8 * GIB, "cg/a/memory.high": 6 * GIB, "cg/a/cpu.max": "5000 10000"},
        (1, 6, 6),
    ),
    "a pod whose other containers leave less than this one's limit": (
        "0::/pod/x.slice:cri-containerd:1",
        [v2()],
        {
            "cg/pod/cpu.max": "300000 100000",
            "cg/pod/memory.max": 10 * GIB,
            "cg/pod/memory.current": 8 * GIB,
            "cg/pod/x.slice:cri-containerd:1/cpu.max": "800000 100000",
            "cg/pod/x.slice:cri-containerd:1/memory.max": 4 * GIB,
            "cg/pod/x.slice:cri-containerd:1/memory.current": GIB,
        },
        (3, 4, 2),
    ),
    "a container that is full of page cache, and has files in a tmpfs": (
        "0::/",
        [v2()],
        {
            "cg/memory.max": 8 * GIB,
            "cg/memory.current": 8 * GIB,
            "cg/memory.stat": stat(anon=1, file=7, shmem=2, active_file=2, inactive_file=3),
        },
        (CORES, 8, 5),
    ),
    "Docker on version 1, under a parent that it cannot see": (
        "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n1:name=systemd:/docker/1",
        [v1(name, root="/docker/1") for name in ("cpuset", "cpu,cpuacct", "memory")],
        {
            "cpu,cpuacct/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.usage_in_bytes": 5 * GIB,
            "memory/memory.stat": stat(hierarchical_memory_limit=6, total_inactive_file=3),
        },
        (4, 6, 4),
    ),
    "both versions, with a path for each controller": (
        "4:memory:/m/n\n1:cpu:/c/d\n0::/u",
        [v1("cpu"), v1("memory"), v2()],
        {
            "cpu/c/cpu.cfs_quota_us": 500000,
            "cpu/c/cpu.cfs_period_us": 100000,
            "cpu/c/d/cpu.cfs_quota_us": -1,
            "cpu/c/d/cpu.cfs_period_us": 100000,
            "memory/m/memory.limit_in_bytes": 3 * GIB,
            "memory/m/memory.usage_in_bytes": 4 * GIB,
            "memory/m/n/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/m/n/memory.usage_in_bytes": GIB,
        },
        (5, 3, 0),
    ),
    "names that mountinfo escapes": (
        r"0::/a\x2db.scope/c",
        [v2(root=r"/a\134x2db.scope", folder=r"my\040groups")],
        {"my groups/c/cpu.max": "600000 100000"},
        (6, 64, 40),
    ),
    "limits above the machine": (
        "0::/",
        [v2()],
        {"cg/cpu.max": "6400000 100000", "cg/memory.max": 100 * GIB},
        (CORES, 64, 40),
    ),
    "a mount of another's group": ("0::/a", [v2("/b")], {"cg/memory.max": GIB}, (CORES, 64, 40)),
    "outside the namespace": ("0::/../a", [v2()], {"cg/memory.max": GIB}, (CORES, 64, 40)),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_limits_hold(machine, name):
    *tree, (cpus, total, available) = MACHINES[name]
    machine(*tree)
    assert resources.usable_cpus() == cpus
    assert resources.total_memory() == total * GIB
    assert resources.available_memory() == available * GIB


@pytest.mark.usefixtures("machine")
def test_a_system_without_cgroups_has_the_whole_machine():
    assert (resources.usable_cpus(), resources.total_memory()) == (CORES, TOTAL)
    assert resources.available_memory() == AVAILABLE


def test_workers_divide_what_the_group_has_left(machine, monkeypatch):
    machine("0::/", [v2()], {"cg/memory.max": 12 * GIB, "cg/memory.current": 6 * GIB})
    device = open_device("cpu")
    monkeypatch.setattr(device, "own_memory", lambda: GIB)
    device.share_among(2)
    assert (device.total_memory(), device.free_memory()) == (6 * GIB, 3 * GIB)


@pytest.mark.parametrize(
    ("quota", "variable", "asked", "workers", "threads"),
    [
        (12, None, None, 1, 8),  # no more than the physical cores
        (6, None, None, 1, 6),
        (6, None, None, 2, 3),
        (1, None, None, 2, 1),
        (6, "7", None, 2, 7),
        (6, "4,2", None, 1, 4),
        (6, "", None, 2, 3),
        (6, "0", None, 1, 6),
        (6, "7", 5, 2, 5),
    ],
)
def test_the_threads_of_a_worker(machine, monkeypatch, quota, variable, asked, workers, threads):
    machine("0::/", [v2()], {"cg/cpu.max": f"{quota}00000 100000"})
    if variable is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    counts = []
    monkeypatch.setattr(cores, "physical_cores", lambda: CORES // 2)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    set_threads(asked, workers)
    assert counts[-1] == threads


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
