"""The kernels between a draft's passes give what their PyTorch definitions give."""

import pytest
import torch
from torch.testing import assert_close

from srt.backends.draft_ops import Candidates, DraftOps, Followers
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import cpu_ops, every_isa

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

pytestmark = every_isa

REFERENCE = DraftOps()
REQUESTS = 3


@pytest.fixture
def ops(isa):
    torch.manual_seed(0)
    return cpu_ops(isa)


def recall_inputs(width):
    """The requests take over each other's rows, and the last one has none."""
    last, remembered = 4 * torch.randn(5, width + 3), torch.rand(5, 2, width + 3) ** 8
    last[0] = remembered[0] = 0
    rows = torch.tensor([[4, 1, 0], [2, 1, 3]])
    return [4 * torch.randn(REQUESTS, width), last, remembered, rows, torch.randn(5, 2)]


def followers(*nodes, vocab_size):
    return Followers(torch.rand(*nodes, 3), torch.randint(vocab_size, (*nodes, 3)))


def rejection_inputs(width):
    """So few tokens and depths that nodes share them. Some followers are beyond the draft's ids."""
    nodes = torch.randint(3, (REQUESTS, 6, 3))
    target = followers(3, vocab_size=width + 2)
    target.probs[0, 0] = torch.nan
    leaves = torch.randint(3, (5, 4, 2))
    return [nodes, target, torch.tensor([4, 0, 1]), leaves, followers(5, 4, vocab_size=width)]


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("width", [5, 64, 2085])
def test_recall(ops, width, has_gaps):
    given = recall_inputs(width)
    if has_gaps:
        given[0][:, ::3] = given[1][1:, ::2] = -torch.inf
    copies = [it.clone() for it in given]
    expected = REFERENCE.recall(*copies, has_gaps)
    assert all(it.isfinite().all() for it in expected)
    assert_close(ops.recall(*given, has_gaps), expected, rtol=1e-5, atol=2e-5)
    assert_close(given, copies)


@pytest.mark.parametrize("width", [5, 2085])
def test_correction(ops, width):
    given = rejection_inputs(width)
    rejected = ops.weigh_rejected(*given)
    assert_close(rejected, REFERENCE.weigh_rejected(*given))
    assert (rejected.changes < 0).any()

    logits, leaf_ids = torch.randn(REQUESTS * 4, width), torch.randint(4, (REQUESTS, 4))
    logits[1, 2] = -torch.inf
    hindsight = torch.randn(REQUESTS, 2, width), torch.randn(2), torch.randn(REQUESTS, width)
    rest = (*hindsight, rejected, leaf_ids, torch.tensor([0.7]))
    expected = REFERENCE.correct_logits(logits, *rest)
    assert_close(ops.correct_logits(logits, *rest), expected)


def grow(ops, topk, band_probs, steps=4):
    """Scores take few values, so that leaves tie and some lie on a bound."""
    torch.manual_seed(topk)
    shape, end, seen = (REQUESTS, 1 + topk + (steps - 1) * topk**2), 1, []
    tree = Candidates(torch.zeros(4, *shape, dtype=torch.int64), torch.ones(shape))
    columns, paths = (torch.zeros(REQUESTS, 1, *it, dtype=torch.int64) for it in ((), (steps,)))
    slots, bounds = torch.randint(999, (REQUESTS, steps * topk)), torch.tensor([0.25, 0.6])
    for depth in range(1, steps + 1):
        scores = torch.randint(5, (columns.numel(), topk)) / 4
        scores[0, -1] = torch.nan
        children = Followers(scores, torch.randint(99, scores.shape))
        first, end = end, end + columns.shape[1] * topk
        ops.add_children(tree, first, columns, children, bounds, band_probs)
        seen.append(leaves := ops.choose_leaves(tree, first, topk, paths, slots, depth))
        columns, paths = leaves.columns, leaves.paths
    return tree, seen


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("topk", [1, 4])
def test_growth(ops, topk, is_calibrated):
    band_probs = torch.rand(REQUESTS, 3) if is_calibrated else None
    assert_close(grow(ops, topk, band_probs), grow(REFERENCE, topk, band_probs), rtol=0, atol=0)


def test_indices_out_of_range_are_refused(ops):
    given = recall_inputs(8)
    given[3][1, 0] = 5
    with pytest.raises(IndexError, match="row 5"):
        ops.recall(*given, False)

    given = rejection_inputs(8)
    given[0][2, 5, 2] = 3
    with pytest.raises(IndexError, match="row 3"):
        ops.weigh_rejected(*given)

    tree, [*_, leaves] = grow(ops, 1, None)
    children = Followers(torch.rand(REQUESTS, 1), leaves.token_ids)
    with pytest.raises(IndexError, match="parent 4"):
        ops.add_children(tree, 2, leaves.columns, children, torch.ones(1), None)
    with pytest.raises(ValueError, match="within the tree"):
        ops.add_children(tree, 5, leaves.columns, children, torch.ones(1), None)
    with pytest.raises(ValueError, match="this depth"):
        ops.choose_leaves(tree, 4, 1, leaves.paths, leaves.slots, 2)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
