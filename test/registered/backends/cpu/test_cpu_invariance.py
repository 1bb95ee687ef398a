"""A row's bits depend on nothing but the row, in every build of the C++ kernels."""

from dataclasses import replace
from random import Random

import pytest
import torch

from srt.backends.int8_kv import Int8KV, load
from srt.backends.layout import TreeLayout
from srt.backends.random_batch import HeadShape, RequestShape, random_attention_case
from srt.weights.quantizers import SCHEMES
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import cpu_ops, every_dtype, every_isa, normal
from support.oracle import assert_rows_close, naive_attention, visible_slots

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

pytestmark = every_isa

HEADS = HeadShape(6, 2, 64)
REQUESTS = [RequestShape(0, 90), RequestShape(59, 1, 40), RequestShape(250, 3, 12)]


def chain_layout(length, rows, window=None):
    """The last `rows` tokens of one sequence that fills slots 0 to length - 1."""
    own = torch.arange(length - rows, length)
    starts = torch.tensor([0, rows]), torch.tensor([0, length])
    branches = own.new_zeros(rows, 1)
    return TreeLayout(own, own, branches, *starts, torch.arange(length), rows, window)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", *SCHEMES])
@pytest.mark.parametrize("inputs", [67, 4131])
def test_linear_ignores_the_number_of_rows(isa, kind, inputs):
    """The number of rows sets the tiles, and whether a long input is summed in pieces."""
    ops = cpu_ops(isa, torch.float32 if kind in SCHEMES else getattr(torch, kind))
    weight = ops.pack_weight(normal(37, inputs), kind if kind in SCHEMES else None)
    x = normal(131, inputs)
    alone = torch.cat([ops.linear(row, weight) for row in x.split(1)])
    for rows in [*range(2, 17), 29, 31, 60, 61, 66, 131]:
        assert torch.equal(ops.linear(x[-rows:], weight), alone[-rows:]), rows


def test_long_rows_are_cut_without_a_seam(isa):
    ops, (x, y) = cpu_ops(isa), normal(2, 2, 25_003)
    for op in (ops.add, ops.gelu_mul, ops.sigmoid_mul, lambda *xy: ops.glu(torch.cat(xy, 1))):
        pieces = zip(x.split(999, 1), y.split(999, 1), strict=True)
        apart = [op(a.contiguous(), b.contiguous()) for a, b in pieces]
        assert torch.equal(op(x, y), torch.cat(apart, 1))


def test_small_ops_ignore_the_number_of_rows(isa):
    ops, x, norm_weight = cpu_ops(isa), normal(70, 1154), normal(1154)
    for op in (ops.glu, lambda rows: ops.add_rms_norm(rows, rows, norm_weight, 1e-5)[0]):
        assert torch.equal(op(x), torch.cat([op(row) for row in x.split(1)]))


@every_dtype
def test_a_row_of_a_chunk_or_tree_attends_as_if_decoded_alone_in_other_slots(isa, dtype):
    ops = cpu_ops(isa, dtype)
    case = random_attention_case(Random(0), ops, HEADS, REQUESTS)
    together = ops.attend(case.queries, case.keys, case.values, case.layout)
    for row, slots in enumerate(visible_slots(case.layout)):
        kv = (pool.index_select(1, torch.tensor(slots)) for pool in (case.keys, case.values))
        alone = ops.attend(case.queries[row, None], *kv, chain_layout(len(slots), 1))
        assert torch.equal(alone[0], together[row]), row


@every_dtype
@pytest.mark.parametrize("head_size", [64, 256])
def test_attention_ignores_where_a_prompt_is_cut(isa, dtype, head_size):
    ops, queries = cpu_ops(isa, dtype), normal(200, 6, head_size)
    keys, values = normal(2, 2, 200, head_size).to(dtype)
    whole = ops.attend(queries, keys, values, chain_layout(200, 200))
    for start, end in [(0, 1), (0, 63), (15, 65), (64, 128), (127, 200), (199, 200)]:
        chunk = ops.attend(queries[start:end], keys, values, chain_layout(end, end - start))
        assert torch.equal(chunk, whole[start:end])


def decoded_alone(ops, case, row, slots, sinks=None):
    """In other slots, which are in a row. Those before a window hold NaN."""
    window, taken = case.layout.window, torch.tensor(slots)
    kv = [
        Int8KV(*(part[:, taken] for part in pool)) if isinstance(pool, Int8KV) else pool[:, taken]
        for pool in (case.keys, case.values)
    ]
    for pool in kv if window else ():
        (pool.scales if isinstance(pool, Int8KV) else pool)[:, :-window] = torch.nan
    return ops.attend(case.queries[row, None], *kv, chain_layout(len(slots), 1, window), sinks)[0]


@pytest.mark.parametrize("window", [1, 3, 50, 70])
def test_a_row_in_a_window_attends_as_if_decoded_alone(isa, window):
    ops = cpu_ops(isa)
    case = random_attention_case(Random(0), ops, HEADS, REQUESTS, window=window)
    together = ops.attend(case.queries, case.keys, case.values, case.layout)
    for row, slots in enumerate(visible_slots(case.layout)):
        assert torch.equal(decoded_alone(ops, case, row, slots), together[row]), row


@pytest.mark.parametrize(
    ("heads", "window", "kv_dtype"),
    [
        (HeadShape(1, 1, 64), None, torch.bfloat16),
        (HeadShape(3, 1, 96), 600, torch.int8),
        (HeadShape(1, 1, 288), 5, torch.float16),
    ],
    ids=str,
)
def test_attention_ignores_how_threads_split_the_keys(isa, heads, window, kv_dtype):
    """Chunks, trees and windows that cross multiples of 256, where keys may be split."""
    ops, sinks = cpu_ops(isa), 3 * normal(heads.num_heads)
    requests = [RequestShape(760, 17), RequestShape(1277, 1, 10), RequestShape(511, 1)]
    case = random_attention_case(Random(0), ops, heads, requests, 1, window, kv_dtype)
    results = []
    for threads in (64, 7, 2, 1):
        ops.native.set_num_threads(threads)
        results.append(ops.attend(case.queries, case.keys, case.values, case.layout, sinks))
    assert all(torch.equal(result, results[0]) for result in results)
    for row, slots in enumerate(visible_slots(case.layout)):
        assert torch.equal(decoded_alone(ops, case, row, slots, sinks), results[0][row]), row
    plain = replace(case, keys=load(case.keys), values=load(case.values))
    assert_rows_close(results[0], naive_attention(plain, sinks), torch.float32)


def test_nan_reaches_only_the_rows_whose_window_holds_it(isa):
    ops, queries, (keys, values) = cpu_ops(isa), normal(50, 6, 64), normal(2, 2, 50, 64)
    keys[:, 20] = values[:, 20] = torch.nan
    spoiled = ops.attend(queries, keys, values, chain_layout(50, 50, window=10)).isnan()
    assert spoiled.flatten(1).any(1).nonzero().flatten().tolist() == list(range(20, 30))


def test_nan_in_a_chunk_spares_the_rows_before_it(isa):
    ops, queries, (keys, values) = cpu_ops(isa), normal(50, 6, 64), normal(2, 2, 50, 64)
    clean = ops.attend(queries, keys, values, chain_layout(50, 50))
    keys[:, 20] = values[:, 20] = torch.nan
    spoiled = ops.attend(queries, keys, values, chain_layout(50, 50))
    assert torch.equal(spoiled[:20], clean[:20])
    assert spoiled[20:].isnan().all()


def make_layer(ops):
    """A function that calls every op that a model records."""
    table = ops.pack_weight(normal(500, 384))
    qkv = ops.pack_weight(normal(640, 384) / 20, "asym_int4")
    wide = ops.pack_weight(normal(768, 384) / 20, "sym_int8")
    norm_weight, rotations, bias, head_norms = (
        normal(384),
        normal(400, 64),
        normal(640),
        normal(2, 64),
    )

    def layer(token_ids, case):
        normed, total = ops.add_rms_norm(ops.embed(token_ids, table), None, norm_weight, 1e-5)
        kv = case.keys, case.values
        for _ in range(2):  # so that a tape hands out buffers again
            heads = ops.add_bias(ops.linear(normed, qkv), bias)
            heads = ops.norm_heads(heads, *head_norms, HEADS.num_kv_heads, 1e-5)
            queries = ops.rope_store(heads, rotations, *kv, case.layout)
            attended = ops.attend(queries, *kv, case.layout).flatten(1)
            normed, total = ops.add_rms_norm(attended, total, norm_weight, 1e-5)
            normed = ops.glu(ops.linear(normed, wide))
        return ops.linear(ops.take_rows(ops.add(normed, total), token_ids[:7]), table)

    return layer


def random_inputs(ops, seed):
    rng = Random(seed)
    case = random_attention_case(rng, ops, HEADS, REQUESTS)
    branches = case.layout.branch_slots
    branches = torch.nn.functional.pad(branches, (0, 41 - branches.shape[1]))  # one shape for all
    token_ids = torch.tensor(rng.sample(range(len(branches)), len(branches)))
    return token_ids, replace(case, layout=replace(case.layout, branch_slots=branches))


def tensors_of(token_ids, case):
    layout = [value for value in vars(case.layout).values() if torch.is_tensor(value)]
    return [token_ids, case.keys, case.values, *layout]


@every_dtype
def test_the_number_of_threads_changes_nothing(isa, dtype):
    ops = cpu_ops(isa, dtype)
    layer, results = make_layer(ops), []
    for threads in (5, 1, 2):
        ops.native.set_num_threads(threads)
        results.append(layer(*random_inputs(ops, seed=0)))
    assert all(torch.equal(result, results[0]) for result in results)


@every_dtype
def test_a_tape_equals_direct_calls_on_new_inputs(isa, dtype):
    ops = cpu_ops(isa, dtype)
    layer, static = make_layer(ops), random_inputs(ops, seed=0)
    replay = ops.record(lambda: layer(*static))
    for seed in (1, 2):
        fresh = random_inputs(ops, seed)
        for buffer, values in zip(tensors_of(*static), tensors_of(*fresh), strict=True):
            buffer.copy_(values)
        assert torch.equal(replay(), layer(*fresh))
        assert torch.equal(static[1].keys.nan_to_num(), fresh[1].keys.nan_to_num())


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
