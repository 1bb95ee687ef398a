"""What the conformance suite cannot know about SYCL attention: its seams and its guards."""

import mmap
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
import torch

from sgl_kernel_xpu.runtime import Kernels
from srt.backends import int8_kv
from srt.backends.intel_xpu import attention
from srt.backends.intel_xpu.attention import SPREAD_BYTES, Splitting
from srt.backends.layout import TreeLayout
from srt.backends.random_batch import (
    HeadShape,
    RequestShape,
    random_attention_case,
    random_tensor,
)
from srt.backends.reference import Ops
from srt.errors import LaunchError
from support.ci_register import TEST_DEVICE, register_cpu_ci, register_xpu_ci, run_file
from support.oracle import assert_rows_close, naive_attention
from support.sycl import require_sycl
from support.sycl_attention import DEVICE, in_8_bits, int8_pool, load, one_request

register_cpu_ci(est_time=30, suite="base-c-test-cpu")
register_xpu_ci(est_time=60, suite="stage-a-test-1-gpu-xpu")

pytestmark = pytest.mark.usefixtures("dirty_scratch")

HEADS = HeadShape(6, 2, 64)
# Each head size, dtype and layout of lanes. float16 keeps the most bits in which to differ.
VARIANTS = pytest.mark.parametrize(
    ("heads", "dtype", "lanes"),
    [
        (HeadShape(3, 1, 64), torch.float16, 8),
        pytest.param(HeadShape(2, 2, 128), torch.float16, 16, marks=pytest.mark.slow),
        pytest.param(HeadShape(2, 1, 256), torch.bfloat16, 8, marks=pytest.mark.slow),
        pytest.param(HeadShape(1, 1, 64), torch.float32, 16, marks=pytest.mark.slow),
    ],
    ids=str,
)


@pytest.fixture(scope="module", autouse=True)
def _sycl():
    require_sycl()


@pytest.fixture
def rng(request):
    return Random(request.node.name)


@pytest.fixture
def four_splits(monkeypatch):
    """So that a split has a second run after 512 keys, and not after 4,096."""
    monkeypatch.setattr(attention, "_MAX_SPLITS", 4)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of every kernel launch, scratch tensors included."""
    calls, launch = [], Kernels.launch

    def record(*args):
        calls.append(args)
        launch(*args)

    monkeypatch.setattr(Kernels, "launch", record)
    return calls


def attend(backend, case):
    return backend.attend(case.queries, case.keys, case.values, case.layout)


def leave_room(monkeypatch, heads, rows):
    """For the parts of this many spread rows, with `four_splits`."""
    monkeypatch.setattr(attention, "SPREAD_BYTES", rows * heads.num_heads * 4 * heads.head_size * 4)


@VARIANTS
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.usefixtures("four_splits")
def test_a_ragged_batch_is_right_whoever_is_spread(rng, monkeypatch, heads, dtype, lanes, window):
    """Tiles end inside rows, and most splits find no key of the short trunks."""
    requests = [
        *(RequestShape(cached, 1) for cached in (0, 30, 31, 700)),
        *(RequestShape(7), RequestShape(110, 70), RequestShape(640, 1, 4), RequestShape(0, 0, 9)),
    ]
    backend = load(dtype, lanes)
    case = random_attention_case(rng, backend.ops, heads, requests, 3, window)
    result = attend(backend, case)
    assert_rows_close(result, naive_attention(case), dtype)
    for spread_rows in (0, 1, 5):
        leave_room(monkeypatch, heads, spread_rows * len(requests))
        assert Splitting.of(*heads, case.layout).spread_rows == spread_rows
        assert torch.equal(attend(backend, case), result), spread_rows


@VARIANTS
@pytest.mark.parametrize("window", [None, 530])
@pytest.mark.usefixtures("four_splits")
def test_same_bits_however_a_sequence_is_cut(rng, monkeypatch, heads, dtype, lanes, window):
    """Position 640 ends a step, a block and a run, and a row's bulk passes it 16 rows later."""
    backend, first, length = load(dtype, lanes), 620, 680
    leave_room(monkeypatch, heads, 40)
    requests = [RequestShape(first, length - first)]
    case = random_attention_case(rng, backend.ops, heads, requests, window=window)
    whole, slots = attend(backend, case), case.layout.trunk_slots.tolist()
    assert_rows_close(whole, naive_attention(case), dtype)

    def check(start, stop, trunk_length):
        layout = one_request(slots, range(start, stop), trunk_length, window)
        rows = slice(start - first, stop - first)
        part = backend.attend(case.queries[rows], case.keys, case.values, layout)
        assert torch.equal(part, whole[rows]), (start, stop, trunk_length)

    for start, stop in pairwise([first, 623, 640, 641, 675, length]):
        check(start, stop, trunk_length=stop)  # a chunk
    for position in (639, 640, 654, 655, 656, 657, 658, 670, 671):
        check(position, position + 1, trunk_length=position + 1)  # a decoded token
        check(position, position + 8, trunk_length=position)  # a drafted chain
    for trunk_length in (0, 511, 639, 640, 655, 656):
        check(length - 3, length, trunk_length)  # nodes so deep that their bulk leaves the trunk


def test_a_window_gets_no_more_splits_than_it_can_meet():
    def splits(window):
        return Splitting.of(64, 8, 64, one_request(range(9), [8], 9, window)).splits

    assert [splits(it) for it in (128, 512, 1 << 20, None)] == [2, 8, 32, 32]


def test_deep_branches_that_differ_keep_to_their_own_keys(rng):
    backend, heads, trunk_length, depth = load(), HeadShape(3, 1, 64), 40, 60
    case = random_attention_case(
        rng, backend.ops, heads, [RequestShape(trunk_length + 2 * depth, 3)]
    )
    slots = case.layout.trunk_slots[: trunk_length + 3 * depth // 2 + 1]
    branches = slots[trunk_length:].unfold(0, depth, depth // 4).contiguous()
    layout = one_request(slots.tolist(), [99, 70, 85], trunk_length)
    case = replace(case, layout=replace(layout, branch_slots=branches))
    assert_rows_close(attend(backend, case), naive_attention(case), torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["keys", "values"])
@pytest.mark.parametrize(("trunk_length", "is_int8"), [(250, False), (300, False), (300, True)])
def test_nan_reaches_only_the_rows_that_see_it(rng, pool, trunk_length, is_int8):
    """The poisoned key goes through the edges and the bulk of rows that share a tile."""
    backend, window = load(), 50
    case = random_attention_case(rng, backend.ops, HeadShape(1, 1, 64), [RequestShape(236, 64)])
    slots = case.layout.trunk_slots.tolist()
    case = replace(case, layout=one_request(slots, range(236, 300), trunk_length, window))
    if is_int8:
        case = replace(case, keys=in_8_bits(rng, case.keys), values=in_8_bits(rng, case.values))
    clean = attend(backend, case)
    (vars(case)[pool].scales if is_int8 else vars(case)[pool])[:, slots[243]] = torch.nan
    poisoned = attend(backend, case)
    sees = (case.layout.positions >= 243) & (case.layout.positions < 243 + window)
    assert torch.equal(poisoned[~sees], clean[~sees])
    assert poisoned[sees].isnan().all()


@pytest.mark.parametrize(
    "heads", [(32, 8, 128), (32, 32, 64), (24, 4, 256), (16, 2, 256), (32, 4, 512)], ids=str
)
def test_scratch_is_bounded_and_one_tree_fills_a_card(heads):
    def split(requests, rows, max_rows):
        indices = [torch.empty(size, device="meta") for size in (rows, 0, 0, requests + 1, 0, 0)]
        return Splitting.of(*heads, TreeLayout(*indices, max_rows))

    num_heads, kv_heads, head_size = heads
    splits, spread_rows, _ = split(requests=4, rows=16, max_rows=48)  # as a graph pads it
    assert spread_rows == 16
    assert kv_heads * splits * head_size // 2 >= 8192
    for shape in ((1, 1, 1), (1, 8192, 8192), (9, 4104, 4096), (256, 512, 48)):
        assert split(*shape).splits == splits
        assert split(*shape).all_spread_rows * num_heads * splits * head_size * 4 <= SPREAD_BYTES
    assert split(9, 4104, 4096).spread_rows >= 1  # decoding beside a prefill


def test_a_recorded_launch_replays_with_other_lengths(rng, launches):
    backend = load()
    recorded, later = (
        random_attention_case(rng, backend.ops, HEADS, requests, padding_rows)
        for requests, padding_rows in (
            ([RequestShape(600, 0, 1), RequestShape(90, 11)], 0),
            ([RequestShape(3, 7), RequestShape(300, 2, 1)], 2),
        )
    )
    if TEST_DEVICE == "xpu":
        if torch.__version__ < "2.11":
            pytest.skip("this PyTorch has no XPU graphs")
        attend(backend, recorded)
        graph = torch.xpu.XPUGraph()
        with torch.xpu.graph(graph):
            result = attend(backend, recorded)
        replay = graph.replay
    else:
        result = attend(backend, recorded)

        def replay():
            for launch in launches[:2]:
                Kernels.launch(*launch)

    for old, new in ((recorded, later), (recorded.layout, later.layout)):
        for name, source in vars(new).items():
            if torch.is_tensor(source):
                source = source[:, :1] if name == "branch_slots" else source
                vars(old)[name][tuple(map(slice, source.shape))] = source
    replay()
    assert_rows_close(result, naive_attention(later), torch.float16)


def test_slots_outside_the_pool_are_not_written(rng):
    arena = torch.zeros(6, 2, 4, 64, device=DEVICE)  # each pool lies between two guards
    layout = one_request([-1, 4, 2, 2**32 + 1, -(2**40)], range(5), trunk_length=5)
    qkv, rotations = random_tensor(rng, 5, 6 * 64).to(DEVICE), torch.ones(5, 64, device=DEVICE)
    load(torch.float32).ops.rope_store(qkv, rotations, arena[1], arena[4], layout)
    written = (arena != 0).any(-1).nonzero().tolist()
    assert written == [[1, 0, 2], [1, 1, 2], [4, 0, 2], [4, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_8_bits_are_rounded_as_the_reference_does(rng, dtype):
    layout, qkv = one_request([3, 0, 5, 1], range(4), 4), random_tensor(rng, 4, 5, 64)
    qkv[0, 3:] = 0
    qkv[1, 3:] *= 1e-5  # float16 holds such a scale roughly, so codes are clamped
    qkv[2, 4, 40] = torch.nan
    qkv, rotations = qkv.flatten(1).to(DEVICE, dtype), random_tensor(rng, 4, 32).to(DEVICE)

    def run(ops):
        pools = int8_pool(1, 6, 64), int8_pool(1, 6, 64)
        queries = ops.rope_store(qkv, rotations, *pools, layout)
        return queries, [int8_kv.load(it) for it in pools]

    atol = 0 if TEST_DEVICE == "cpu" else 0.06  # a GPU's division may move a code by one
    actual, expected = run(load(dtype).ops), run(Ops(DEVICE, dtype))
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)


@pytest.mark.parametrize("rotated", [16, 8])
def test_queries_alone_are_rotated_as_beside_keys(rng, rotated):
    ops, layout = load().ops, one_request(range(9), [8, 2, 5], 9)
    qkv = random_tensor(rng, 3, 5, 64).to(DEVICE, ops.dtype)
    rotations = random_tensor(rng, 9, rotated).to(DEVICE)
    expected = ops.rope_store(qkv.flatten(1), rotations, *qkv.new_zeros(2, 1, 9, 64), layout)
    assert torch.equal(ops.rope(qkv[:, :3].contiguous(), rotations, layout.positions), expected)


@pytest.mark.skipif(TEST_DEVICE != "cpu", reason="needs address space with no memory behind it")
def test_a_pool_of_more_than_2_to_the_32_elements(rng):
    backend, num_slots = load(), 2**25 + 64
    no_reserve = 0x4000  # Linux's MAP_NORESERVE
    keys, values = (
        torch.frombuffer(
            mmap.mmap(-1, 2 * num_slots * 64 * 2, mmap.MAP_PRIVATE | no_reserve),
            dtype=torch.float16,
        ).view(2, num_slots, 64)
        for _ in range(2)
    )
    qkv, rotations = random_tensor(rng, 40, 10 * 64).half(), random_tensor(rng, 40, 64)

    def run(keys, values):
        layout = one_request(range(keys.shape[1] - 40, keys.shape[1]), range(40), trunk_length=38)
        queries = backend.ops.rope_store(qkv, rotations, keys, values, layout)
        return backend.attend(queries, keys, values, layout)

    small_keys, small_values = torch.zeros(2, 2, 40, 64, dtype=torch.float16)
    assert torch.equal(run(keys, values), run(small_keys, small_values))
    assert torch.equal(keys[:, -40:], small_keys)
    assert torch.equal(values[:, -40:], small_values)


@pytest.mark.parametrize(
    ("field", "spoil", "message"),
    [
        ("queries", lambda x: x.long(), "queries is torch.int64"),
        ("queries", lambda x: x[:, :5].contiguous(), "5 heads cannot share 2"),
        ("queries", lambda x: x[..., :32].contiguous(), "head size is 32"),
        ("queries", lambda x: x[0], r"queries has shape \[6, 64\]"),
        ("keys", lambda x: x.float(), "keys is torch.float32, not torch.float16"),
        ("keys", lambda x: x.to("meta"), "keys is on meta"),
        ("keys", lambda x: x[:, 1:], "keys is not contiguous"),
        ("keys", lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape), "keys .* not aligned"),
        ("values", lambda x: x[:1], "values has shape"),
        ("values", lambda x: int8_pool(*x.shape), "only one of keys and values is in 8 bits"),
        ("positions", lambda x: x.int(), "positions is torch.int32"),
        ("positions", lambda x: x[1:], "positions has shape"),
        ("branch_slots", lambda x: x[:, :0], "at least one entry"),
        ("trunk_starts", lambda x: x[1:], "trunk_starts has shape"),
    ],
)
def test_attention_refuses_a_bad_tensor(rng, launches, field, spoil, message):
    backend = load()
    case = random_attention_case(rng, backend.ops, HEADS, [RequestShape(3, 1, 2)])
    if field in vars(case):
        case = replace(case, **{field: spoil(vars(case)[field])})
    else:
        case = replace(
            case, layout=replace(case.layout, **{field: spoil(vars(case.layout)[field])})
        )
    with pytest.raises(ValueError, match=message):
        attend(backend, case)
    assert launches == []


def test_bad_scales_and_sinks_are_refused(rng, launches):
    backend = load()
    case = random_attention_case(rng, backend.ops, HEADS, [RequestShape(3, 1)])
    pool = int8_pool(*case.keys.shape)
    shifted = pool.scales.new_zeros(pool.scales.numel() + 1)[1:].view_as(pool.scales)
    for scales, message in ((pool.scales[:1], "values.scales has shape"), (shifted, "not aligned")):
        with pytest.raises(ValueError, match=message):
            backend.attend(case.queries, pool, pool._replace(scales=scales), case.layout)
    with pytest.raises(ValueError, match="sinks has shape"):
        backend.attend(case.queries, pool, pool, case.layout, torch.zeros(2, device=DEVICE))
    assert launches == []


def test_an_unknown_head_size_is_refused_at_launch():
    with pytest.raises(LaunchError, match="64, 128, 256, 512, and this model's is 80"):
        load().check_heads(32, 32, 80)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
