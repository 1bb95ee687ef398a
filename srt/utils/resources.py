"""The CPUs and memory that this process may use: the machine's, within its cgroups' limits.

A limit binds from the process's own cgroup or from any above it. Version 1 has a hierarchy for each
controller, version 2 has one for all, and a machine may mount both.
"""

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")


def usable_cpus() -> int:
    """A quota is rounded down: one thread too many gets all of them throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min([allowed or 1, *_cpu_quotas()]), 1)


def omp_threads() -> int | None:
    """What OMP_NUM_THREADS asks for. It may list a number for each level of nesting."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) or None if outermost.isdecimal() else None


def thread_pool_variables(asked: int | None = None) -> dict[str, str]:
    """Sizes the pools of NumPy and tokenizers, if set before they load."""
    default = str(omp_threads() or usable_cpus())
    names = ("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
    return {name: str(asked or os.environ.get(name, default)) for name in names}


def memory_limit() -> int | None:
    """The tightest limit, in bytes, if one is below the machine's memory."""
    tightest = min((limit for limit, _ in _memory_limits()), default=None)
    return tightest if tightest is not None and tightest < psutil.virtual_memory().total else None


def total_memory() -> int:
    return memory_limit() or psutil.virtual_memory().total


def available_memory() -> int:
    rooms = [max(limit - used, 0) for limit, used in _memory_limits()]
    return min([psutil.virtual_memory().available, *rooms])


def is_in_memory(path: Path) -> bool:
    """Whether files there, unlike cached pages, take memory that cannot be reclaimed."""
    try:
        kinds = {Path(it.mountpoint): it.fstype for it in psutil.disk_partitions(all=True)}
    except OSError:
        return False
    real = Path(os.path.realpath(path))
    return next((kinds[it] for it in (real, *real.parents) if it in kinds), "") == "tmpfs"


def _cpu_quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdecimal():  # else it is "max" or -1
                yield int(quota) // int(period)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, with the bytes under it that the kernel cannot reclaim."""
    for group in _cgroups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        if usage := _words(group / "memory.usage_in_bytes"):  # version 1
            limits = _words(group / "memory.limit_in_bytes")
            limits += [stat.get("hierarchical_memory_limit", "")]  # of groups above the mount too
            caches = ["total_active_file", "total_inactive_file"]
        else:
            usage = _words(group / "memory.current")
            # Above memory.high, a process is throttled until it all but stands still.
            limits = _words(group / "memory.max") + _words(group / "memory.high")
            caches = ["active_file", "inactive_file", "slab_reclaimable"]
        used = sum(map(int, usage)) - sum(int(stat.get(name, 0)) for name in caches)
        yield from ((int(limit), max(used, 0)) for limit in limits if limit.isdecimal())


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup, and of those above it that are mounted."""
    own = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_PROCESS / "mountinfo").split("\n")[:-1]:
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container's mount has the container's own cgroup as its root.
        root, folder = map(_unescape, mount.split(" ")[3:5])
        if own[kind].is_relative_to(root) and ".." not in own[kind].parts:
            below = own[kind].relative_to(root)
            yield from (Path(folder, group) for group in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """Empty if the system, or this version of cgroups, has no such file."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.machine()
