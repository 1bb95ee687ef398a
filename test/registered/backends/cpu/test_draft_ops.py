"""The kernels of drafting give what their PyTorch definitions give."""

from copy import deepcopy
from random import Random

import pytest
import torch
from torch.testing import assert_close

from srt.backends.correction_ops import Correction, Followers, Noted
from srt.backends.draft_sampler import Noise
from srt.backends.growth_ops import CarriedFeatures, GrowthPlan, RecordedLevel, StopRule
from srt.backends.reference import Ops
from srt.backends.tree_ops import ABSENT, Trees
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import CPU, cpu_ops, every_isa

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

pytestmark = every_isa

REFERENCE = Ops(CPU, torch.float32)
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
    # By depth 4 there is no room left to note a leaf.
    for depth, first_depth in ((1, 1), (1, 2), (2, 2), (3, 1), (4, 1)):
        own = correction(width, rejected, first_depth)
        theirs, leaves = deepcopy(own), 1 if depth == 1 else 4
        given = logits[: REQUESTS * leaves], leaf_ids[:, :leaves]
        expected = REFERENCE.correct_logits(given[0], theirs, given[1], depth)
        assert_close(ops.correct_logits(given[0].clone(), own, given[1], depth), expected)
        assert_close(own.noted, theirs.noted)
        assert own.noted.followers.probs.any() == (first_depth <= depth < 4)


def correction(width, rejected, first_depth=1):
    room = Followers(torch.zeros(REQUESTS, 7, 3), torch.zeros(REQUESTS, 7, 3, dtype=torch.int64))
    noted = Noted(first_depth, torch.zeros(REQUESTS, 7, 2, dtype=torch.int64), room)
    hindsight = torch.randn(REQUESTS, 2, width), torch.randn(3, 2) / 4, torch.randn(REQUESTS, width)
    return Correction(*hindsight, rejected, torch.tensor([0.7]), noted)


class ToyDraft:
    """Its logits depend on all that a leaf is given: a token, a slot, a position and features."""

    WIDTH, VOCAB = 8, 80

    def __init__(self, ops, plan):
        torch.manual_seed(1)
        self.ops, self.plan, self.rows = ops, plan, REQUESTS * plan.topk
        self.table, self.output = torch.randn(999, self.WIDTH), torch.randn(self.VOCAB, self.WIDTH)
        self.features, self.leaf_rows = torch.randn(9, self.WIDTH), torch.tensor([[2], [3], [8]])
        self.input_rows = torch.randint(999, plan.slots.shape)

    def forward(self, indices, features, output):
        for it in indices:
            features = self.ops.add(features, self.ops.take_rows(self.table, it))
        features = self.ops.scale(features, 0.4)
        return features, self.ops.linear(features, output)

    def run(self, leaves, depth):
        self.paths = leaves.paths.flatten(0, 1)[:, :depth]
        input_rows = self.input_rows.unflatten(1, (-1, self.plan.topk))[:, depth - 1]
        given = leaves.token_ids, leaves.slots, input_rows, torch.arange(self.rows) + depth
        features = self.features[self.leaf_rows.gather(1, leaves.parents).flatten()]
        self.features, logits = self.forward([it.flatten() for it in given], features, self.output)
        self.leaf_rows = torch.arange(self.rows).view(REQUESTS, -1)
        return logits

    def recorded(self):
        token_ids, slots, input_rows, positions = torch.arange(self.rows).repeat(4, 1)
        self.paths = torch.zeros(self.rows, 5, dtype=torch.int64)
        features, output = torch.zeros(self.rows, self.WIDTH), self.ops.pack_weight(self.output)
        given = token_ids, slots, input_rows, positions
        replay = self.ops.record(lambda: self.forward(given, features, output))
        carried = CarriedFeatures(self.features, self.leaf_rows[:, 0], features, replay.result[0])
        inputs = token_ids, slots, self.paths, (positions,), (self.input_rows, input_rows)
        return RecordedLevel(replay, *inputs, carried, replay.result[1])


def growth_plan(topk, kind, steps=5):
    torch.manual_seed(topk)
    width, slots = ToyDraft.VOCAB, torch.randint(999, (REQUESTS, (steps - 1) * topk))
    plan = GrowthPlan(steps, topk, slots, torch.tensor([0.25, 0.6]), *[None] * 3, 70, *[None] * 3)
    noise = Noise(
        torch.tensor([0.8, 0, 1.3]),
        torch.randint(2**62, (REQUESTS, 1)),
        torch.randint(99, (REQUESTS, steps)),
    )
    worth = torch.tensor([0.1, 0.5, 0.9])
    settings = {
        "plain": {},
        "ties": {"band_probs": torch.rand(REQUESTS, 3)},
        "corrected": {
            "correction": correction(width, REFERENCE.weigh_rejected(*rejection_inputs(width)))
        },
        "sampled": {"noise": noise, "token_map": torch.randperm(width) + 5},
        "foreign": {"noise": noise, "noise_ids": torch.randint(-1, 9, (width,))},
        "stopped": {
            "band_probs": worth.clamp(max=0.6).repeat(REQUESTS, 1),
            "stop": StopRule(worth, torch.tensor([2, 0.5, 0.5]), 0.05, 0.3),
        },
    }
    return plan._replace(**settings[kind])


@pytest.mark.parametrize("kind", ["plain", "ties", "corrected", "sampled", "foreign", "stopped"])
@pytest.mark.parametrize("topk", [1, 4])
def test_growth(ops, topk, kind):
    found = []
    for each in (ops, REFERENCE):
        draft = ToyDraft(each, plan := growth_plan(topk, kind))
        logits, root_ids = 2 * torch.randn(REQUESTS, draft.VOCAB), torch.tensor([[1], [2], [0]])
        trees, depth = each.grow_trees(plan, logits, root_ids, draft)
        assert 1 < depth < 5 if kind == "stopped" else depth == 5
        found.append((trees, draft.paths[:, : depth - 1], plan.correction or ()))
    assert_close(*found, rtol=1e-4, atol=1e-5)


def test_unusable_logits_give_children_of_no_worth(ops):
    plan, logits = growth_plan(2, "plain", steps=1), torch.randn(REQUESTS, ToyDraft.VOCAB)
    logits[0], logits[1, 50] = -torch.inf, torch.nan
    given = plan, logits, torch.zeros(REQUESTS, 1, dtype=torch.int64), None
    probs = ops.grow_trees(*given)[0].probs
    assert_close(probs, REFERENCE.grow_trees(*given)[0].probs)
    assert probs[:, 1:].any(1).tolist() == [False, False, True]


def random_trees(rng, size):
    """So few tokens that two trees share paths. Some end in absent columns."""
    indices, probs = torch.zeros(4, REQUESTS, size, dtype=torch.int64), torch.ones(REQUESTS, size)
    for row in range(REQUESTS):
        nodes, length = {(): 0}, rng.randint(1, size)
        while (column := len(nodes)) < length:
            path = rng.choice([*nodes])
            if (child := (*path, rng.randrange(3))) not in nodes:
                nodes[child] = column
                indices[:, row, column] = torch.tensor(
                    [child[-1], nodes[path], len(child), rng.randrange(4)]
                )
                probs[row, column] = probs[row, nodes[path]] * rng.choice([0, 0.25, 0.5, 0.5, 1])
        probs[row, length:] = ABSENT
    return Trees(indices, probs)


@pytest.mark.parametrize("seed", range(12))
def test_trees(ops, seed):
    rng = Random(seed)
    given = random_trees(rng, 9), random_trees(rng, 7), (8, 6), 2, 3
    assert_close(ops.merge_trees(*given), both := REFERENCE.merge_trees(*given))
    assert_close(ops.best_nodes(both, 10), best := REFERENCE.best_nodes(both, 10))
    slots = torch.randint(1, 99, (REQUESTS, 9))
    paths = ops.node_paths(best.indices, 8, slots)
    assert_close(paths[:, :, :8], REFERENCE.node_paths(best.indices, 8, slots))


def test_indices_out_of_range_are_refused(ops):
    given = recall_inputs(8)
    given[3][1, 0] = 5
    with pytest.raises(IndexError, match="row 5"):
        ops.recall(*given, False)

    given = rejection_inputs(8)
    given[0][2, 5, 2] = 3
    with pytest.raises(IndexError, match="row 3"):
        ops.weigh_rejected(*given)

    trees = random_trees(Random(0), 4)
    trees.indices[1, 2, 3] = 4
    with pytest.raises(IndexError, match="parent 4"):
        ops.best_nodes(trees, 2)
    with pytest.raises(IndexError, match="parent 4"):
        ops.node_paths(trees.indices, 3, trees.indices[0, :, 1:])

    draft = ToyDraft(ops, plan := growth_plan(1, "plain", steps=7))
    with pytest.raises(ValueError, match="reach the last leaves"):
        ops.grow_trees(plan, torch.zeros(REQUESTS, draft.VOCAB), draft.leaf_rows, draft)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
