"""A pass through a padded graph or a tape gives the logits and the KV of the same pass without.

On a GPU these are real XPU or CUDA graphs, and on a CPU a stand-in that replays their launches.
"""

from random import Random
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pytest
import torch

from srt.backends.layout import PADDING_SLOT
from srt.backends.random_batch import random_tensor
from srt.model_executor.batch import Nodes, Segment, assemble, build_batch, lay_out
from srt.model_executor.device import open_device
from srt.model_executor.graphs import GraphCache, GraphPolicy
from srt.model_executor.kv_pool import allocate_caches
from srt.model_executor.round_graphs import Example, RoundGraphs, buckets
from srt.model_executor.staging import stage
from srt.models.config import load_model_config
from srt.models.decoder import Decoder
from support.as_on_a_gpu import BACKEND, act_as_a_gpu
from support.backends import load_backend
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.oracle import assert_rows_close, on_host
from support.tiny_models import write_model

register_cpu_ci(est_time=20, suite="base-c-test-cpu")
register_xpu_ci(est_time=120, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=90, suite="base-b-test-1-gpu-small")

SLOTS, TREE_DEPTH = 600, 3
# Each is (new tokens of each request, nodes of each tree). The first fills a graph, and leaves
# stale rows behind for the second.
SAME_GRAPH = {
    "decode": [([1, 1, 1, 1], 0), ([1, 1, 1], 0)],
    "verify": [([1, 1, 1, 1], 7), ([1, 1, 1], 5)],
    "extend": [([4, 3, 4, 2], 0), ([1, 4, 4], 0)],
}


class Size(NamedTuple):
    requests: int

    def holds(self, other):
        return self.requests >= other.requests


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return load_model_config(str(write_model(tmp_path_factory.mktemp("model"), head_dim=64)))


class Twins:
    """One model on two equal KV pools: one for plain passes and one for graphs."""

    def __init__(self, config, name):
        self.device, self.rng = open_device(TEST_DEVICE), Random(0)
        self.backend = load_backend(name, torch.float32, deterministic=True)
        self.model = Decoder(config, self.backend, SLOTS)
        self.pools = [allocate_caches(self.device, config, torch.float32, SLOTS) for _ in range(2)]
        self.fill_pools()

    def fill_pools(self):
        for plain, graphed in zip(*map(_tensors, self.pools), strict=True):
            graphed.copy_(plain.copy_(random_tensor(self.rng, *plain.shape)))

    def batch(self, token_counts, nodes):
        """Random tokens and trees, on prefixes of random length in scattered slots."""
        rng = self.rng
        free = rng.sample(range(1, SLOTS + 1), SLOTS)
        segments = []
        for count in token_counts:
            trunk = np.array([free.pop() for _ in range(rng.randint(1, 90) + count)])
            segments.append(Segment(trunk, self._tokens(count), 1))
        if not nodes:
            return segments, None
        trees = []
        for _ in token_counts:
            paths = [[]]
            for _ in range(nodes):
                paths.append([*rng.choice([p for p in paths if len(p) < TREE_DEPTH]), free.pop()])
            trees.append(paths[1:])
        columns = (
            [self._tokens(nodes) for _ in trees],
            [[path[-1] for path in tree] for tree in trees],
            [[len(path) for path in tree] for tree in trees],
            [[path + [0] * (TREE_DEPTH - len(path)) for path in tree] for tree in trees],
        )
        return segments, tuple(map(np.array, columns))

    def built(self, segments, nodes):
        return build_batch(self.device, segments, nodes and Nodes(*stage(self.device, nodes)))

    def assert_same_pass(self, batch, logits):
        expected = on_host(self.model.forward(self.built(*batch), self.pools[0]).logits)
        assert_rows_close(logits[: len(expected)], expected, torch.float32)
        real = slice(PADDING_SLOT + 1, None)
        for wanted, actual in zip(*map(_tensors, self.pools), strict=True):
            assert_rows_close(actual[:, real], on_host(wanted[:, real]), torch.float32)

    def _tokens(self, count):
        return self.rng.choices(range(self.model.config.vocab_size), k=count)


def _tensors(pool):
    return [tensor for layer in pool for tensor in layer]


@pytest.mark.parametrize("kind", SAME_GRAPH)
@pytest.mark.parametrize(
    "name", ["cpu", "intel_xpu", pytest.param("triton", marks=pytest.mark.slow)]
)
@torch.inference_mode()
def test_one_padded_graph_serves_batches_of_several_sizes(config, monkeypatch, name, kind):
    twins = Twins(config, name)
    if (name, TEST_DEVICE) == ("triton", "cpu"):  # the interpreter reads tensors on the host
        twins.backend.record = lambda run: run
    else:
        act_as_a_gpu(monkeypatch, name)

    def work(size, inputs, trunks):
        rows, nodes = inputs
        batch = assemble(rows, trunks, 8, nodes and Nodes(*nodes))
        return [twins.model.forward(batch, twins.pools[1]).logits]

    def example(segments, nodes):
        rows, trunks, _ = lay_out(segments, [nodes[0].shape[1]] * len(segments) if nodes else ())
        return Example((rows, nodes), trunks)

    graphs = RoundGraphs("a test", work, twins.device, twins.backend)
    full = example(*twins.batch(*SAME_GRAPH[kind][0]))
    assert graphs.capture([Size(4)], lambda _: full, 100, perf_counter)
    twins.fill_pools()
    batch = twins.batch(*SAME_GRAPH[kind][1])
    [logits] = graphs.run(Size(3), *example(*batch))
    assert len(logits) == len(full.inputs[0].output_rows)
    twins.assert_same_pass(batch, logits)


def test_passes_of_exact_sizes_take_turns_and_come_back_after_eviction(config):
    twins = Twins(config, BACKEND)
    graphs = GraphCache(
        lambda batch: twins.model.forward(batch, twins.pools[1]),
        twins.backend,
        GraphPolicy(max_requests=4, max_rows=64, max_graphs=3, pad=False),
        twins.device.zeros((SLOTS,), torch.int64),
    )
    too_large = [([1] * 5, 0), ([40, 40], 0)]
    shapes = [shape for shapes in SAME_GRAPH.values() for shape in shapes]
    for index, shape in enumerate(too_large + twins.rng.choices(shapes, k=15)):
        batch = twins.batch(*shape)
        twins.assert_same_pass(batch, graphs.forward(twins.built(*batch)).logits)
        assert bool(len(graphs)) == (index >= len(too_large))
    assert (len(graphs), graphs.failure) == (3, None)


@pytest.fixture
def doubling(monkeypatch):
    """Captures some work at three sizes. Gives its graphs, which should double their input."""
    act_as_a_gpu(monkeypatch)
    device, backend = open_device(TEST_DEVICE), load_backend(BACKEND, torch.float32, True)

    def capture(work, record=backend.record):
        backend.record = record
        graphs = RoundGraphs("doubling", lambda size, x, _: [work(size, x)], device, backend)
        trunks = np.zeros(1, np.int64)
        graphs.capture(
            [Size(1), Size(2), Size(4)],
            lambda size: Example(np.arange(1, 1 + size.requests), trunks),
            *(1, perf_counter),
        )
        with torch.inference_mode():
            for count in range(1, 6):
                [doubled] = graphs.run(Size(count), np.full(count, 7), trunks)
                assert doubled[:count].tolist() == [14] * count
        return graphs

    return capture


def test_a_replay_runs_no_python(doubling):
    calls = []
    graphs = doubling(lambda size, x: calls.append(size) or 2 * x)
    assert len(graphs.sizes) == 3
    assert Size(3) not in calls
    assert len(calls) < 3 * 3 + 2


def test_a_graph_that_silently_holds_no_work_is_found_out(doubling, caplog):
    def run_and_record_nothing(run):
        run()
        return lambda: None

    assert not doubling(lambda _, x: 2 * x, run_and_record_nothing).sizes
    assert caplog.text.count("without 3 of the 3 graphs for doubling") == 1
    assert "results differ" in caplog.text


def test_a_size_that_runs_out_of_memory_leaves_the_others(doubling, caplog):
    sizes = []

    def work(size, x):
        if sizes.append(size) or len(sizes) == 1:
            raise torch.OutOfMemoryError("no room")
        return 2 * x

    assert doubling(work).sizes == [Size(1), Size(2)]
    assert "without 1 of the 3 graphs" in caplog.text


def test_buckets_are_few_and_waste_under_half():
    sizes = buckets(256)
    assert all(next(it for it in sizes if it >= count) < 2 * count for count in range(1, 257))
    assert len(sizes) == 13
    assert (buckets(1), buckets(20)) == ([1], [1, 2, 4, 8, 16, 20])


def test_work_that_reads_the_device_is_not_captured(doubling, caplog):
    """Last, since a real capture that fails may leave the device's allocator in a poor state."""
    graphs = doubling(lambda size, x: 2 * x + (0 * int(x[0]) if size.requests == 2 else 0))
    assert graphs.sizes == [Size(1), Size(4)]
    assert "capture failed" in caplog.text


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
