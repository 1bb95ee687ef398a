"""Published models' shapes keep many threads busy, by a count of their work, which -s prints."""

import heapq
from collections import deque
from contextlib import contextmanager
from functools import cache
from random import Random

import pytest
import torch

from srt.backends.cpu import chosen_instruction_set
from srt.backends.random_batch import HeadShape, RequestShape, random_layout
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import cpu_ops, normal
from support.gated_delta import Layer, Request, Row

register_cpu_ci(est_time=15, suite="nightly-cpu", nightly=True)

pytestmark = pytest.mark.parametrize("threads", [8, 16, 64])

HEADS = {
    "SmolLM2-1.7B": HeadShape(32, 32, 64),
    "SmolLM3-3B": HeadShape(16, 4, 128),
    "SmolLM2-135M": HeadShape(9, 3, 64),
    "Qwen3.5-35B-A3B": HeadShape(16, 2, 256),
}
PASSES = {
    "a token": [RequestShape(8000, 1)],
    "a tree": [RequestShape(3000, 1, 11)],
    "a chunk": [RequestShape(500, 256)],
    "a long request among short ones": [RequestShape(8000, 1, 3), *7 * [RequestShape(100, 1, 3)]],
}


@cache
def own_ops():
    return cpu_ops(chosen_instruction_set(), torch.bfloat16)


@contextmanager
def logged(threads):
    """Gives a list, which ends up with the sizes of each loop's tasks."""
    native, loops = own_ops().native, []
    native.set_num_threads(threads)
    native.start_task_log()
    try:
        yield loops
    finally:
        loops += native.stop_task_log()
        native.set_num_threads(1)


def busy_share(sizes, threads):
    """Of the threads' time, as the pool deals tasks: each has its own run, and then the next's."""
    starts = [-(-len(sizes) * thread // threads) for thread in range(threads + 1)]
    runs = [deque(sizes[starts[thread] : starts[thread + 1]]) for thread in range(threads)]
    clocks = [(0, thread) for thread in range(threads)]
    for _ in sizes:
        work, thread = clocks[0]
        run = next(run for run in runs[thread:] + runs[:thread] if run)
        heapq.heapreplace(clocks, (work + run.popleft(), thread))
    share = sum(sizes) / threads / max(clocks)[0]
    print(f" {len(sizes)} tasks of up to {max(sizes)}: {share:.0%}", end="")
    return share


@pytest.mark.parametrize("model", HEADS)
@pytest.mark.parametrize("kind", PASSES)
def test_attention(threads, model, kind):
    heads, requests = HEADS[model], PASSES[kind]
    slots = sum(map(sum, requests)) + 2
    layout, _ = random_layout(Random(0), requests, 0, slots)
    pool = torch.zeros(heads.num_kv_heads, slots, heads.head_size, dtype=torch.bfloat16)
    queries = torch.zeros(len(layout.positions), heads.num_heads, heads.head_size)
    with logged(threads) as loops:
        own_ops().attend(queries, pool, pool, layout)
    assert len(loops) <= 2
    assert busy_share(loops[0], threads) >= (0.6 if threads == 64 else 0.8)


@pytest.mark.parametrize("value_heads", [32, 48])  # of Qwen3.5's 9B and 27B
@pytest.mark.parametrize("rows", [1, 12])
def test_gated_delta_has_work_for_a_thread_a_head(threads, value_heads, rows):
    layer, history = recurrent_layer(value_heads), [*range(1, rows + 1)]
    layout = layer.layout([(Request(history), [Row(history[: i + 1]) for i in range(rows)])])
    with logged(threads) as loops:
        layer.run(layout)
    assert busy_share(loops[0], threads) == min(value_heads / threads, 1)


@cache
def recurrent_layer(value_heads):
    return Layer(own_ops(), (16, value_heads, 128, 128, 4))


@cache
def granites_experts():
    shapes = (1024, 1024), (1024, 512)
    return [own_ops().pack_experts(torch.zeros(32, *it, dtype=torch.bfloat16)) for it in shapes]


@pytest.mark.parametrize("rows", [1, 12, 256])
def test_experts(threads, rows):
    weights = granites_experts()
    with logged(threads) as loops:
        own_ops().experts(normal(rows, 1024), normal(rows, 32), *weights, 8, True)
    # After the routing, each wave fills and multiplies twice, and adds. The last may be a remnant.
    widen_fill, widen, narrow_fill, narrow, _ = loops[1:6]
    assert min(busy_share(sizes, threads) for sizes in (widen, narrow)) >= 0.85
    if rows == 256:
        assert min(busy_share(sizes, threads) for sizes in (widen_fill, narrow_fill)) >= 0.65


def test_row_wise_ops(threads):
    ops, hidden = own_ops(), normal(512, 2048)
    with logged(threads) as loops:
        ops.add_rms_norm(hidden, hidden, normal(2048), 1e-5)
        ops.glu(normal(64, 2 * 11008))
        ops.soft_cap(normal(2, 262_144), 30.0)
    assert [busy_share(sizes, threads) for sizes in loops] == [1, 1, 1]


@cache
def weight(outputs, inputs, quantization):
    return own_ops().pack_weight(normal(outputs, inputs).bfloat16(), quantization)


@pytest.mark.parametrize("quantization", [None, "sym_int4"])
@pytest.mark.parametrize("shape", [(2048, 2048), (3072, 576)], ids=str)
def test_products(threads, shape, quantization):
    packed = weight(*shape, quantization)
    with logged(threads) as loops:
        own_ops().linear(normal(12, shape[1]), packed)
    assert len(loops) <= 2
    assert busy_share(loops[-1], threads) >= 0.75


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
