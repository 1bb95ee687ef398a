"""One seeded suite for every registered backend, against float64 oracles that share no code."""

from functools import cache
from itertools import product
from random import Random
from unittest.mock import Mock

import pytest
import torch

from srt.backends import BACKENDS
from srt.backends.layout import PADDING_SLOT, TreeLayout
from srt.backends.random_batch import (
    HeadShape,
    RequestShape,
    move_layout,
    random_attention_case,
    random_tensor,
)
from srt.weights.quantized import QuantizedMatrix
from support.backends import GPU_BACKENDS, load_backend
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.low_bit import FORMS, every_form, random_matrix
from support.oracle import assert_rows_close, naive_attention, on_host, visible_slots

register_cpu_ci(est_time=90, suite="base-c-test-cpu")
register_xpu_ci(est_time=240, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=180, suite="base-b-test-1-gpu-small")

ON_CPU = TEST_DEVICE == "cpu"  # where the GPU kernels are only emulated, and slowly
DTYPES = ["float32", "bfloat16", "float16"]
INVARIANT_BACKENDS = [name for name in BACKENDS if name != "torch_native"]
HEAD_SHAPES = [HeadShape(6, 2, 64), HeadShape(2, 2, 128)]
BATCHES = {
    "prefill": [RequestShape(0, 131), RequestShape(77, 35)],
    "decode": [RequestShape(cached, 1) for cached in (0, 15, 63, 64, 256)],
    "trees": [RequestShape(60, 1, 63), RequestShape(0, 0, 9), RequestShape(128, 0, 5)],
    "long trunk": [RequestShape(2100, 1, 7)],
    "idle requests": [RequestShape(9), RequestShape(3, 2), RequestShape(0), RequestShape(4)],
    "only padding": [RequestShape(0)],
}

cached_backend = cache(load_backend)


def random_requests(rng, count, max_cached):
    """A ragged mix of chunks, decoded tokens, trees and requests with no rows."""
    requests = []
    for _ in range(count):
        cached = rng.choice([0, rng.randint(1, 70), rng.randint(1, max_cached)])
        chain, nodes = rng.choice(
            [
                (0, 0),
                (1, 0),
                (rng.randint(2, 80), 0),
                (0, rng.randint(1, 16)),
                (1, rng.randint(1, 63)),
            ]
        )
        requests.append(RequestShape(cached, chain, nodes))
    return requests


def with_heads(*shapes):
    return pytest.mark.parametrize("heads", shapes, ids=lambda heads: "x".join(map(str, heads)))


def in_each_dtype(names):
    """Each type of a GPU's kernels is compiled or interpreted anew."""
    return [
        pytest.param(
            (name, getattr(torch, dtype)),
            id=f"{name}-{dtype}",
            marks=[pytest.mark.slow] * (name in GPU_BACKENDS and dtype != "float16"),
        )
        for name, dtype in product(names, DTYPES)
    ]


@pytest.fixture(params=in_each_dtype(BACKENDS))
def backend(request):
    return cached_backend(*request.param, deterministic=True)


@pytest.fixture(params=in_each_dtype(INVARIANT_BACKENDS))
def invariant_backend(request):
    return cached_backend(*request.param, deterministic=True)


@pytest.fixture
def rng(request):
    """Seeded by the test's name and parameters, so that each of them draws other cases."""
    return Random(request.node.name)


def activations(rng, ops, *shape, scale=1.0):
    return (scale * random_tensor(rng, *shape)).to(ops.device, ops.activation_dtype)


def check_attention(backend, case):
    result = backend.attend(case.queries, case.keys, case.values, case.layout)
    assert result.dtype == backend.ops.activation_dtype
    assert_rows_close(result, naive_attention(case), backend.ops.dtype)
    return result


@with_heads(*HEAD_SHAPES)
@pytest.mark.parametrize("batch", BATCHES)
def test_attention(backend, rng, heads, batch):
    case = random_attention_case(rng, backend.ops, heads, BATCHES[batch], padding_rows=3)
    check_attention(backend, case)


@with_heads(HeadShape(7, 1, 64), HeadShape(4, 1, 128), HeadShape(1, 1, 64))
def test_attention_on_random_batches(backend, rng, heads):
    requests = random_requests(rng, count=4, max_cached=400)
    padding_rows = rng.choice([0, 5]) if any(r.chain + r.nodes for r in requests) else 1
    check_attention(backend, random_attention_case(rng, backend.ops, heads, requests, padding_rows))


@pytest.mark.parametrize(
    ("window", "requests"),
    [
        (1, [RequestShape(0, 5), RequestShape(20, 1, 6)]),
        (3, [RequestShape(70, 1, 20)]),
        (45, [RequestShape(30, 40), RequestShape(200, 1, 9), RequestShape(3, 1)]),
        (600, [RequestShape(1000, 1, 3)]),
    ],
)
def test_attention_in_a_window(backend, rng, window, requests):
    case = random_attention_case(rng, backend.ops, HEAD_SHAPES[0], requests, 1, window)
    check_attention(backend, case)


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS)
def test_every_backend_serves_heads_of_256(name, rng):
    backend, heads = load_backend(name, torch.bfloat16, deterministic=True), HeadShape(6, 2, 256)
    backend.replayable = True  # as on a GPU
    backend.check_heads(*heads)
    assert backend.replayable
    requests = [RequestShape(250, 1, 9), RequestShape(0, 12)]
    case = random_attention_case(rng, backend.ops, heads, requests, 1)
    together, seen = check_attention(backend, case), visible_slots(case.layout)[9]
    if backend.row_invariant:
        assert torch.equal(attend_alone(backend, case, 9, seen, len(seen)), together[9])


def test_the_references_attention_takes_a_long_prompt_in_runs(rng, monkeypatch):
    backend, heads = cached_backend("torch_native", torch.float32, False), HeadShape(6, 2, 64)
    attention = Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    monkeypatch.setattr("srt.backends.reference._MAX_SCORES", 4000)
    requests = [RequestShape(30, 41), RequestShape(50, 1, 20)]
    check_attention(backend, random_attention_case(rng, backend.ops, heads, requests, 1))
    for queries, keys, *_ in (call.args for call in attention.call_args_list):
        assert queries.shape[1] == keys.shape[1] == 2
        assert queries.shape[:3].numel() * keys.shape[2] <= 4000


def test_attention_survives_scores_that_overflow_exp(backend, rng):
    case = random_attention_case(rng, backend.ops, HEAD_SHAPES[0], [RequestShape(600, 1, 3)])
    # An offset that all of a row's keys share: +128 for even heads and -128 for odd ones.
    case.keys[..., 0] = 32
    case.queries[:, 0::2, 0], case.queries[:, 1::2, 0] = 32, -32
    result = backend.attend(case.queries, case.keys, case.values, case.layout)
    assert_rows_close(result, naive_attention(case), torch.bfloat16)  # large scores round coarsely


def rope_inputs(rng, ops, heads, requests, rotated=None):
    case = random_attention_case(rng, ops, heads, requests, padding_rows=2)
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_size
    angles = 3 * random_tensor(rng, max(map(sum, requests)), (rotated or heads.head_size) // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(ops.device)
    return activations(rng, ops, len(case.queries), width), rotations, case


@pytest.mark.parametrize(
    ("heads", "rotated"),
    [(HEAD_SHAPES[0], 64), (HEAD_SHAPES[1], 128), (HEAD_SHAPES[0], 6), (HeadShape(3, 1, 256), 64)],
    ids=str,
)
def test_rope_store(backend, rng, heads, rotated):
    ops, real_rows = backend.ops, 1 + 6 + 20
    qkv, rotations, case = rope_inputs(
        rng, ops, heads, [RequestShape(300, 1, 6), RequestShape(0, 20)], rotated
    )
    keys, values = case.keys.fill_(7), case.values.fill_(7)
    before = on_host(qkv)

    queries = ops.rope_store(qkv, rotations, keys, values, case.layout)

    layout = move_layout(case.layout, "cpu")
    query, key, value = before.view(len(qkv), -1, heads.head_size).split(
        [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], dim=1
    )
    turns = torch.complex(*on_host(rotations)[layout.positions, None].chunk(2, dim=-1))

    def rotate(x):
        turned = torch.complex(*x[..., :rotated].chunk(2, dim=-1)) * turns
        return torch.cat([turned.real, turned.imag, x[..., rotated:]], dim=-1)

    assert queries.dtype == ops.activation_dtype
    assert_rows_close(queries, rotate(query), ops.dtype)
    slots = layout.slots[:real_rows]
    assert_rows_close(on_host(keys)[:, slots], rotate(key)[:real_rows].transpose(0, 1), ops.dtype)
    assert torch.equal(values.cpu()[:, slots], value[:real_rows].transpose(0, 1).to(ops.dtype))
    others = sorted(set(range(keys.shape[1])) - {PADDING_SLOT, *slots.tolist()})
    assert (keys[:, others] == 7).all()
    assert (values[:, others] == 7).all()
    assert torch.equal(on_host(qkv), before)


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_gpu_kernels_stay_inside_the_pool(name, rng):
    """They cannot raise, as the cpu backend does, without making the host wait."""
    backend = cached_backend(name, torch.float32, deterministic=False)
    qkv, rotations, case = rope_inputs(rng, backend.ops, HEAD_SHAPES[0], [RequestShape(2, 1, 3)])
    arena = case.keys.new_full((5, *case.keys.shape), torch.nan)  # each pool between two guards
    keys, values, layout = arena[1].zero_(), arena[3].zero_(), case.layout
    for indices in (layout.slots, layout.trunk_slots, layout.branch_slots):
        indices[::2], indices[1::2] = -1, keys.shape[1]
    queries = backend.ops.rope_store(qkv, rotations[:1], keys, values, layout)
    assert arena[::2].isnan().all()
    assert not arena[1::2].any()
    assert backend.attend(queries, keys, values, layout).eq(0).all()


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize(("rows", "hidden"), [(1, 4096), (37, 576)])
def test_add_rms_norm(backend, rng, rows, hidden, with_residual):
    ops, eps = backend.ops, 1e-5
    # From rows that eps dominates to rows whose squares overflow float16.
    scale = torch.logspace(3, -3, rows)[:, None]
    x = activations(rng, ops, rows, hidden, scale=scale)
    residual = activations(rng, ops, rows, hidden, scale=scale) if with_residual else None
    norm_weight = activations(rng, ops, hidden)
    inputs = [x, residual] if with_residual else [x]
    before = [on_host(tensor) for tensor in inputs]

    normed, total = ops.add_rms_norm(x, residual, norm_weight, eps)

    expected = sum(before)
    assert normed.dtype == total.dtype == ops.activation_dtype
    assert_rows_close(total, expected, ops.dtype)
    root = (expected.square().mean(1, keepdim=True) + eps).sqrt()
    assert_rows_close(normed, expected / root * on_host(norm_weight), ops.dtype)
    assert all(map(torch.equal, map(on_host, inputs), before))


@pytest.mark.parametrize(("rows", "width", "scale"), [(1, 8192, 1), (19, 1536, 3), (3, 96, 40)])
def test_glu(backend, rng, rows, width, scale):
    gate_up = activations(rng, backend.ops, rows, 2 * width, scale=scale)
    gate, up = on_host(gate_up).chunk(2, dim=1)
    result = backend.ops.glu(gate_up)
    assert result.dtype == backend.ops.activation_dtype
    assert_rows_close(result, gate / (1 + (-gate).exp()) * up, backend.ops.dtype)


def test_gates(backend, rng):
    ops = backend.ops
    qkv = activations(rng, ops, 5, 2 * 3 * 24 + 16, scale=8)
    rest, gates = ops.split_gates(qkv, 3, 24)
    is_gate = torch.tensor([column < 144 and column % 48 >= 24 for column in range(160)])
    assert torch.equal(rest.cpu(), qkv.cpu()[:, ~is_gate])
    assert torch.equal(gates.cpu(), qkv.cpu()[:, is_gate])
    x = activations(rng, ops, 5, 72)
    for by in (gates, activations(rng, ops, 5, 1)):
        assert_rows_close(
            ops.sigmoid_mul(x, by), on_host(x) / (1 + (-on_host(by)).exp()), ops.dtype
        )


def check_linear(rng, ops, rows, inputs, outputs):
    x = activations(rng, ops, rows, inputs)
    weight = random_tensor(rng, outputs, inputs).to(ops.dtype)
    packed = ops.pack_weight(weight)
    result = ops.linear(x, packed)
    assert result.dtype == ops.activation_dtype
    assert_rows_close(result, on_host(x) @ on_host(weight).T, ops.dtype)
    return x, packed, result


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 960), (13, 64, 99), (70, 96, 48)])
def test_linear(backend, rng, rows, inputs, outputs):
    check_linear(rng, backend.ops, rows, inputs, outputs)


def test_logits_never_pass_through_16_bits(backend, rng):
    """Small integers and a scale of one, so that every product and sum is exact in float32."""
    ops, x = backend.ops, random_tensor(rng, 3, 1088).sign()
    codes = (64 * random_tensor(rng, 70, 1088)).round().clamp(-127, 127)
    expected = x @ codes.T
    assert not torch.equal(expected.half().float(), expected)
    quantized = QuantizedMatrix((codes + 128).byte(), torch.ones(70, 34), None, 8, 32)
    for matrix in (codes, quantized):
        result = ops.logits(x.to(ops.device, ops.activation_dtype), ops.pack_weight(matrix))
        assert result.dtype == torch.float32
        assert_rows_close(result, expected.double(), torch.float32)


def check_low_bit_linear(rng, ops, form, rows):
    matrix, weights = random_matrix(form, 70, 328)
    x, packed = activations(rng, ops, rows, 328), ops.pack_weight(matrix)
    # Signs alone, since the cpu backend rounds other inputs to int8.
    result = ops.linear(x.sign(), packed)
    assert result.dtype == ops.activation_dtype
    assert_rows_close(result, on_host(x).sign() @ weights.double().T, ops.dtype)
    return x, packed, weights


@every_form
def test_low_bit_linear_and_embed(backend, rng, form):
    ops, token_ids = backend.ops, torch.tensor([69, 0, 33, 33])
    for rows in (3, 70):  # few and many take different paths on a GPU
        _, packed, weights = check_low_bit_linear(rng, ops, form, rows)
    embedded = ops.embed(token_ids.to(ops.device), packed)
    assert torch.equal(embedded.cpu(), weights[token_ids].to(ops.activation_dtype))


def test_a_run_of_outputs(backend, rng):
    ops = backend.ops
    x = activations(rng, ops, 3, 128)
    for matrix in (random_tensor(rng, 70, 128), random_matrix(FORMS["AWQ"], 70, 128)[0]):
        packed = ops.pack_weight(matrix)
        whole = on_host(ops.linear(x, packed))
        for rows in (slice(0, 32), slice(32, 70)):
            assert_rows_close(
                ops.linear(x, ops.output_run(packed, rows)), whole[:, rows], ops.dtype
            )


def test_bias_and_head_norms(backend, rng):
    ops, eps = backend.ops, 1e-2
    qkv, bias = activations(rng, ops, 5, 7 * 64), activations(rng, ops, 7 * 64)
    norm_weights = [activations(rng, ops, 64) for _ in range(2)]
    assert_rows_close(ops.add_bias(qkv, bias), on_host(qkv) + on_host(bias), ops.dtype)
    expected = on_host(qkv).view(5, 7, 64)
    for heads, norm_weight in zip((expected[:, :3], expected[:, 3:5]), norm_weights, strict=True):
        heads *= on_host(norm_weight) / (heads.square().mean(-1, keepdim=True) + eps).sqrt()
    assert_rows_close(ops.norm_heads(qkv, *norm_weights, 2, eps), expected.flatten(1), ops.dtype)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_norms_weight_is_not_rounded_to_16_bits(name):
    """In bfloat16 this weight would be 1, and the results one step lower."""
    backend = cached_backend(name, torch.bfloat16, deterministic=True)
    ops, weight = backend.ops, torch.full((192,), 1.0035, device=backend.ops.device)
    x, eps = torch.tensor([[1, 0] * 96]).to(ops.device, ops.activation_dtype), 1e-9
    expected = (1.0035 * on_host(x) * 2**0.5).bfloat16()
    normed = ops.add_rms_norm(x, None, weight, eps)[0]
    heads = ops.norm_heads(x, weight[:64], weight[:64], 1, eps)[:, : 2 * 64]
    assert torch.equal(normed.cpu().bfloat16(), expected)
    assert torch.equal(heads.cpu().bfloat16(), expected[:, : 2 * 64])


def test_embed(backend, rng):
    ops = backend.ops
    weight = random_tensor(rng, 203, 96).to(ops.dtype)
    token_ids = torch.tensor([0, 202, 5, 5, *rng.sample(range(203), 20)])
    result = ops.embed(token_ids.to(ops.device), ops.pack_weight(weight))
    assert result.dtype == ops.activation_dtype
    assert torch.equal(on_host(result), on_host(weight)[token_ids])


def attend_alone(backend, case, row, slots, trunk_length):
    """One row in a batch and a pool of its own. Its keys from `trunk_length` on are a branch."""
    count, device = len(slots), backend.ops.device
    moved = torch.arange(1, count + 1)
    layout = TreeLayout(
        positions=torch.tensor([count - 1]),
        slots=torch.tensor([count]),
        branch_slots=torch.tensor([[*moved[trunk_length:], PADDING_SLOT]]),
        row_starts=torch.tensor([0, 1]),
        trunk_starts=torch.tensor([0, trunk_length]),
        trunk_slots=moved,
        max_rows=1,
        window=case.layout.window,
    )
    pools = [pool[:, [PADDING_SLOT, *slots]].contiguous() for pool in (case.keys, case.values)]
    return backend.attend(case.queries[row, None].clone(), *pools, move_layout(layout, device))[0]


@pytest.mark.parametrize(
    ("heads", "window"),
    [(HeadShape(3, 1, 64), None), (HeadShape(1, 1, 128), None), (HeadShape(3, 1, 64), 21)]
    + [(HeadShape(4, 2, 256), None)] * (not ON_CPU),
    ids=str,
)
def test_attention_is_row_invariant(invariant_backend, rng, heads, window):
    """A row of a chunk or of a tree, in a batch, gives the bits that plain decoding gives."""
    requests = [RequestShape(50, 30), RequestShape(60, 1, 14), RequestShape(1022, 1, 4)]
    case = random_attention_case(rng, invariant_backend.ops, heads, requests, 1, window)
    together = check_attention(invariant_backend, case)
    seen = visible_slots(case.layout)
    deepest = [max(rows, key=lambda row: len(seen[row])) for rows in (range(30, 45), range(45, 50))]
    for row in (0, 14, 29, 30, rng.randrange(31, 45), *deepest):
        decoded = attend_alone(invariant_backend, case, row, seen[row], len(seen[row]))
        assert torch.equal(decoded, together[row]), f"row {row}"
    as_branch = attend_alone(invariant_backend, case, 29, seen[29], trunk_length=41)
    assert torch.equal(as_branch, together[29])


ROW_SUBSETS = [slice(0, 1), slice(40, 41), slice(3, 8), slice(17, 36)]


PRODUCTS = [("float32", None), ("float16", None), ("bfloat16", "AWQ"), ("float16", "Q8_0")]
if not ON_CPU:
    PRODUCTS = [*product(DTYPES, [None, "Q4_0", "AWQ", "Q8_0"])]


@pytest.mark.parametrize(("dtype", "form"), PRODUCTS)
@pytest.mark.parametrize("name", INVARIANT_BACKENDS)
def test_products_are_row_invariant(name, dtype, rng, form):
    """Kernels choose their tiles by the rows, and split the inputs of a narrow matrix."""
    ops = cached_backend(name, getattr(torch, dtype), deterministic=True).ops
    count, outputs, inputs = (70, 99, 1100) if ON_CPU else (600, 1060, 4200)
    if form:
        matrix, weights = random_matrix(FORMS[form], outputs, inputs)
    else:
        matrix = weights = random_tensor(rng, outputs, inputs + 4).to(ops.dtype)
    x, packed = activations(rng, ops, count, weights.shape[1]), ops.pack_weight(matrix)
    # Signs alone, since the cpu backend rounds other inputs to int8.
    assert_rows_close(
        ops.linear(x.sign(), packed), on_host(x).sign() @ weights.double().T, ops.dtype
    )
    together = ops.logits(x, packed)  # whose float32 shows any change in the order of sums
    assert torch.equal(ops.linear(x[:2], packed), together[:2].to(ops.activation_dtype))
    for rows in (slice(40, 41), slice(17, 36), slice(1, 41), slice(66, 266)):
        assert torch.equal(ops.logits(x[rows].clone(), packed), together[rows]), rows


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_opting_out_changes_only_products_of_many_rows(name, rng):
    exact, loose = (cached_backend(name, torch.bfloat16, flag).ops for flag in (True, False))
    x, plain = activations(rng, exact, 33, 328), random_tensor(rng, 70, 328).bfloat16()
    for matrix, weights in [(plain, plain), *(random_matrix(it, 70, 328) for it in FORMS.values())]:
        packed = loose.pack_weight(matrix)
        assert_rows_close(loose.linear(x, packed), on_host(x) @ weights.double().T, loose.dtype)
        expected = exact.linear(x, exact.pack_weight(matrix))[:32]
        assert torch.equal(loose.linear(x[:32], packed), expected)


def test_small_ops_are_row_invariant(invariant_backend, rng):
    ops = invariant_backend.ops
    x, residual = activations(rng, ops, 41, 576), activations(rng, ops, 41, 576)
    norm_weight = activations(rng, ops, 576)
    head_weights = activations(rng, ops, 2, 64).unbind()
    for op in (
        lambda x, residual: ops.add_rms_norm(x, residual, norm_weight, 1e-5)[0],
        lambda x, _: ops.norm_heads(x, *head_weights, 2, 1e-5),
        lambda x, _: ops.glu(x),
        ops.sigmoid_mul,
        lambda x, gates: ops.sigmoid_mul(x, gates[:, :1].contiguous()),
    ):
        together = op(x, residual)
        for rows in ROW_SUBSETS:
            assert torch.equal(op(x[rows].clone(), residual[rows].clone()), together[rows])


def test_rope_store_is_row_invariant(invariant_backend, rng):
    ops = invariant_backend.ops
    qkv, rotations, case = rope_inputs(rng, ops, HEAD_SHAPES[0], [RequestShape(20, 41)])
    queries = ops.rope_store(qkv, rotations, case.keys, case.values, case.layout)
    for rows in ROW_SUBSETS:
        slots, count = case.layout.slots[rows].clone(), rows.stop - rows.start
        layout = TreeLayout(
            positions=case.layout.positions[rows].clone(),
            slots=slots,
            branch_slots=case.layout.branch_slots[rows].clone(),
            row_starts=torch.tensor([0, count], device=ops.device),
            trunk_starts=case.layout.trunk_starts,
            trunk_slots=case.layout.trunk_slots,
            max_rows=count,
        )
        keys, values = torch.zeros_like(case.keys), torch.zeros_like(case.values)
        alone = ops.rope_store(qkv[rows].clone(), rotations, keys, values, layout)
        assert torch.equal(alone, queries[rows])
        assert torch.equal(keys[:, slots], case.keys[:, slots])


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
