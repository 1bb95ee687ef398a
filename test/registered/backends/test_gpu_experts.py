"""The GPU backends' mixture of experts, against float64."""

from functools import cache
from random import Random

import pytest
import torch
import torch.nn.functional as F

from srt.backends.random_batch import random_tensor
from srt.backends.tolerances import row_error
from support.backends import GPU_BACKENDS, load_backend
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.low_bit import FORMS, random_matrix
from support.oracle import assert_rows_close, on_host

register_cpu_ci(est_time=8, suite="base-c-test-cpu")
register_xpu_ci(est_time=60, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=90, suite="base-b-test-1-gpu-small")

EXPERTS, TOP_K = 7, 3
ROWS, HIDDEN, WIDTH = (70, 96, 72) if TEST_DEVICE == "cpu" else (400, 1056, 328)
KINDS = {"plain": [None], "int4": [FORMS["Q4_0"]], "mixed": [None, *FORMS.values()]}
CASES = [
    ("float16", "plain", True),
    pytest.param("bfloat16", "int4", True, marks=pytest.mark.slow),
    pytest.param("float32", "mixed", False, marks=pytest.mark.slow),
]
if TEST_DEVICE != "cpu":
    CASES += [("bfloat16", "mixed", False)]

cached_backend = cache(load_backend)
pytestmark = [
    pytest.mark.parametrize("name", GPU_BACKENDS),
    pytest.mark.usefixtures("dirty_scratch"),
]


def random_experts(rng, ops, forms, outputs, inputs):
    """The packed matrices, and their weights [experts, outputs, inputs]."""
    matrices, weights = [], []
    for index in range(EXPERTS):
        if form := forms[index % len(forms)]:
            matrix, weight = (it[-outputs:] for it in random_matrix(form, outputs + index, inputs))
        else:
            matrix = weight = (0.3 * random_tensor(rng, outputs, inputs)).to(ops.dtype)
        matrices.append(matrix)
        weights.append(weight.double())
    return ops.pack_experts(iter(matrices)), torch.stack(weights)


class Mixture:
    def __init__(self, name, dtype="float32", kind="plain"):
        ops, rng = cached_backend(name, getattr(torch, dtype), True).ops, Random(0)
        self.ops = ops
        self.gate_up, self.gate_up_weights = random_experts(
            rng, ops, KINDS[kind], 2 * WIDTH, HIDDEN
        )
        self.down, self.down_weights = random_experts(rng, ops, KINDS[kind], HIDDEN, WIDTH)
        self.x = random_tensor(rng, ROWS, HIDDEN).to(ops.device, ops.dtype)
        # Few values, so that experts often tie. Every row takes the second, and none the last.
        scores = random_tensor(rng, ROWS, EXPERTS).round().clamp(-2, 2)
        scores[:, 1], scores[:, -1] = 2.5, -3
        self.scores = scores.to(self.x)

    def run(self, rows=slice(None), rescale=True):
        x, scores = self.x[rows].clone(), self.scores[rows].clone()
        return self.ops.experts(x, scores, self.gate_up, self.down, TOP_K, rescale)

    def expected(self, rescale):
        gate, up = torch.einsum("rh,ewh->rew", on_host(self.x), self.gate_up_weights).chunk(
            2, dim=-1
        )
        outputs = torch.einsum("rew,ehw->reh", F.silu(gate) * up, self.down_weights)
        scores = on_host(self.scores)
        passed_over = (scores - 1e-3 * torch.arange(EXPERTS)).argsort()[:, :-TOP_K]
        shares = scores.softmax(-1).scatter(1, passed_over, 0)
        if rescale:
            shares /= shares.sum(-1, keepdim=True)
        return torch.einsum("re,reh->rh", shares, outputs)


@pytest.mark.parametrize(("dtype", "kind", "rescale"), CASES)
def test_rows_are_right_and_ignore_each_other(name, dtype, kind, rescale):
    mixture = Mixture(name, dtype, kind)
    together = mixture.run(rescale=rescale)
    assert together.dtype == mixture.ops.dtype
    if name == "intel_xpu" and kind != "plain":  # it rounds both products' inputs to int8
        assert row_error(together, mixture.expected(rescale)) < 0.04
    else:
        assert_rows_close(together, mixture.expected(rescale), together.dtype)
    for rows in (slice(ROWS - 1, ROWS), slice(3, 21)):
        assert torch.equal(mixture.run(rows, rescale), together[rows])


def test_nan_stays_in_its_row_and_an_idle_expert_is_not_read(name):
    mixture, rows = Mixture(name), slice(0, 5)
    clean = mixture.run(rows)
    mixture.gate_up_weights[-1] = torch.nan
    mixture.gate_up = mixture.ops.pack_experts(mixture.gate_up_weights.float())
    mixture.x[1, 5] = mixture.scores[2, 3] = mixture.scores[3] = torch.nan
    result = mixture.run(rows)
    assert torch.equal(result[::4], clean[::4])
    assert result[1:4].isnan().all()


def test_bad_shapes_are_refused(name):
    mixture = Mixture(name)
    ops, x, scores, gate_up, down = (
        getattr(mixture, it) for it in ("ops", "x", "scores", "gate_up", "down")
    )
    for arguments in [
        (x[:, :64].contiguous(), scores, gate_up, down, 1),
        (x, scores[:9], gate_up, down, 1),
        (x, scores[:, :5].contiguous(), gate_up, down, 1),
        (x, scores, gate_up, ops.pack_experts([torch.ones(HIDDEN, WIDTH)]), 1),
        (x, scores, gate_up, gate_up, 1),
        (x, scores, gate_up, down, 0),
        (x, scores, gate_up, down, EXPERTS + 1),
    ]:
        with pytest.raises(ValueError, match=r"x |scores|experts|gate_up|top_k"):
            ops.experts(*arguments, True)
    with pytest.raises(ValueError, match="one shape"):
        ops.pack_experts([torch.ones(32, 64), torch.ones(64, 32)])


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
