"""Where the kernels' threads run, and where their memory lies."""

import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch

from srt.backends.cpu import load_native_module, memory, numa, threads
from srt.utils import resources
from support.ci_register import register_cpu_ci, run_file
from support.topology import TWO_SOCKETS, mock_machine

register_cpu_ci(est_time=1, suite="base-a-test-cpu")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="others have no such calls")

MIB = 1 << 20


def test_the_pool_learns_of_nodes_and_of_a_quota(monkeypatch, tmp_path):
    mock_machine(monkeypatch, tmp_path, TWO_SOCKETS, range(2, 10))
    monkeypatch.setattr(threads, "take_over_threads", lambda: 4)
    monkeypatch.setattr(resources, "usable_cpus", lambda: 3)
    threads.start_pool(native := mock.Mock())
    native.set_num_threads.assert_called_once_with(4, 3, 2 * [[2, 3, 8, 9]] + 2 * [[4, 5, 6, 7]])


def test_helpers_keep_to_their_cpus_and_the_caller_stays_free():
    allowed, native = os.sched_getaffinity(0), load_native_module()
    before = set(os.listdir("/proc/self/task"))
    native.set_num_threads(3, 3, [[min(allowed)], [min(allowed)], [max(allowed)]])
    helpers = set(os.listdir("/proc/self/task")) - before

    def masks():
        return sorted(sorted(os.sched_getaffinity(int(helper))) for helper in helpers)

    expected, deadline = [[min(allowed)], [max(allowed)]], time.monotonic() + 30
    while masks() != expected and time.monotonic() < deadline:  # each moves itself
        time.sleep(0.01)
    assert masks() == expected
    assert os.sched_getaffinity(0) == allowed
    native.set_num_threads(1)


def test_a_weights_runs_lie_on_the_nodes_of_their_threads(monkeypatch, tmp_path):
    mock_machine(monkeypatch, tmp_path, TWO_SOCKETS, [0, 4, 5, 6])
    monkeypatch.setattr(memory, "thread_count", lambda: 4)
    calls = []
    monkeypatch.setattr(numa, "_set_policy", lambda *call: calls.append(call))
    arena = memory.WeightArena()
    arena.allocate((MIB // 2,), torch.uint8)
    assert [nodes for *_, nodes in calls] == [{0, 1}]  # a small one stays interleaved
    start = arena.allocate((40 * MIB,), torch.uint8).data_ptr() - MIB // 2
    runs = [(at - start, at - start + size, nodes) for at, size, _, nodes in calls[1:]]
    assert runs == [(2 * MIB, 10 * MIB, [0]), (10 * MIB, 40 * MIB, [1])]


def policy_at(address):
    lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return next(own[1] for own, after in pairwise(lines) if int(after[0], 16) > address)


def test_linux_takes_the_policies():
    held = memory.anonymous_memory(16 * MIB, huge_pages=False)
    middle, node = held.data_ptr() + 8 * MIB, 0
    status = Path("/proc/self/status").read_text()
    if not Path("/proc/self/numa_maps").exists() or "Seccomp:\t0" not in status:
        pytest.skip("this system has no NUMA, or may forbid its calls")
    if policy_at(id(status)) != "default" or "Mems_allowed_list:\t0" not in status:
        pytest.skip("the tests run under a policy of their own")
    numa.interleave(held.data_ptr(), len(held), [node])
    assert policy_at(middle) == "interleave:0"
    numa.place_by_thread(held.data_ptr(), len(held), [node, node])
    assert policy_at(middle) == "prefer:0"


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
