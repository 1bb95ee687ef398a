"""Cores and NUMA nodes, on mock sysfs trees."""

import pytest

from srt.utils import cores
from support.ci_register import register_cpu_ci, run_file
from support.topology import FOUR_NODES, HYBRID, TWO_SOCKETS, WITH_A_MEMORY_NODE, mock_machine

register_cpu_ci(est_time=1, suite="base-a-test-cpu")


@pytest.mark.parametrize(
    ("machine", "mask", "count", "threads", "nodes"),
    [
        (TWO_SOCKETS, range(16), 8, 8, [0, 0, 0, 0, 1, 1, 1, 1]),
        (TWO_SOCKETS, range(16), 8, 2, [0, 1]),
        (TWO_SOCKETS, [0, 1, 8, 9], 2, 2, []),
        (TWO_SOCKETS, [0, 8, 4, 5, 14], 4, 4, [0, 1, 1, 1]),
        (HYBRID, range(8), 6, 6, []),
        (WITH_A_MEMORY_NODE, range(4), 4, 6, [0, 0, 0, 2, 2, 2]),
        (([], []), range(5), 5, 5, []),
        ((["0-1", "none"], []), range(4), 4, 4, []),
    ],
)
def test_cores_and_the_nodes_of_threads(
    monkeypatch, tmp_path, machine, mask, count, threads, nodes
):
    mock_machine(monkeypatch, tmp_path, machine, mask)
    assert cores.physical_cores() == count
    placed = cores.nodes_of_threads(threads)
    assert [node.number for node in placed] == nodes
    assert all(set(node.cpus) <= set(mask) for node in placed)


@pytest.mark.parametrize(
    ("workers", "threads", "masks"),
    [
        (2, 4, [{0, 1, 2, 3}, {4, 5, 6, 7}]),
        (8, 1, [{first, first + 1} for first in (0, 0, 2, 2, 4, 4, 6, 6)]),
        (1, 8, []),
        (3, 2, []),  # two of them would share a node
        (4, 3, []),  # more threads than a node has CPUs
    ],
)
def test_workers_keep_to_nodes_of_their_own(monkeypatch, tmp_path, workers, threads, masks):
    given = mock_machine(monkeypatch, tmp_path, FOUR_NODES, range(8))
    for place in range(workers):
        cores.keep_to_own_nodes(workers, place, threads)
    assert given == masks


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
