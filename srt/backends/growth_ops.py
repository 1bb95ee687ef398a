"""Growing a draft's trees, in plain PyTorch: each of its passes expands the likeliest leaves.

A GPU replays all that as one graph. A CPU has it as one kernel, which replays the pass's tape.
That takes the fields of these tuples by position (cpu/csrc/draft_bindings.cpp).
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from srt.backends.correction_ops import Correction, CorrectionOps, Followers
from srt.backends.device_graphs import Replay
from srt.backends.draft_sampler import DraftSampler, Noise
from srt.backends.tree_ops import Trees, num_candidates


class StopRule(NamedTuple):
    """A further pass must add children that are, in all, `min_gain` likelier than `min_prob`.

    It reads the device, and so is for one where that costs nothing.
    """

    probs: Tensor  # [bands], what a score in each is worth
    counts: Tensor  # [bands], how many of a leaf's children are to be expected in each
    min_prob: float
    min_gain: float

    def goes_on(self, leaf_probs: Tensor) -> bool:
        gains = (leaf_probs[..., None] * self.probs - self.min_prob).clamp(min=0)
        return float((gains * self.counts).sum()) > self.min_gain


class GrowthPlan(NamedTuple):
    steps: int
    topk: int
    slots: Tensor  # [requests, (steps - 1) * topk], for the leaves of one depth after another
    bounds: Tensor  # ascending, between the bands of scores
    band_probs: Tensor | None  # [requests, bands], what a score in each is worth, if not itself
    token_map: Tensor | None  # as in DraftSampler, like the next
    noise_ids: Tensor | None
    max_token_id: int  # it stands in for any higher one in a pass
    correction: Correction | None
    noise: Noise | None
    stop: StopRule | None

    def columns(self, depth: int) -> int:
        """Of a tree that has grown so deep."""
        return 1 + num_candidates(depth, self.topk)


class Leaves(NamedTuple):
    """The nodes that a pass expands. The first five are [requests, leaves]."""

    columns: Tensor
    token_ids: Tensor
    parents: Tensor  # among the last pass's leaves
    slots: Tensor
    probs: Tensor
    paths: Tensor  # [requests, leaves, width]: the slots from depth 1 down to each


class CarriedFeatures(NamedTuple):
    """A head's leaf takes as its features what its parent's row gave."""

    of_roots: Tensor  # [any, width]
    root_rows: Tensor  # [requests], in those
    inputs: Tensor  # [rows, width], like the next
    outputs: Tensor


class RecordedLevel(NamedTuple):
    """The pass over any depth's leaves, a row for each, with the tensors that it reads."""

    replay: Replay[Any]  # from the backend's `record`
    token_ids: Tensor
    slots: Tensor
    paths: Tensor  # [rows, at least steps - 1]
    positions: tuple[Tensor, ...]  # the roots' at first. Each rises by one for each pass
    input_rows: tuple[Tensor, Tensor] | None  # all, in the form of the plan's slots; and the pass's
    features: CarriedFeatures | None
    logits: Tensor  # that it writes


class Levels(Protocol):
    """A draft's passes after its first."""

    def run(self, leaves: Leaves, depth: int) -> Tensor:
        """The logits [requests * leaves, width] after these leaves, which are at that depth."""

    def recorded(self) -> RecordedLevel | None:
        """In place of `run`, if the pass can be recorded."""


class GrowthOps(CorrectionOps):
    def grow_trees(
        self, plan: GrowthPlan, logits: Tensor, root_ids: Tensor, levels: Levels
    ) -> tuple[Trees, int]:
        """The trees, depth by depth and labelled with their scores' bands, and their depth.

        logits: [requests, width], after the tokens `root_ids` [requests, 1]. May be overwritten
        """
        requests, sampler = (
            len(logits),
            DraftSampler(self, plan.token_map, plan.noise, plan.noise_ids),
        )
        shape, end = (requests, plan.columns(plan.steps)), 1
        trees = Trees(root_ids.new_zeros(4, *shape), plan.bounds.new_ones(shape))
        columns, token_ids = torch.zeros_like(root_ids), root_ids
        paths = root_ids.new_zeros(requests, 1, max(plan.steps - 1, 1))
        for depth in range(1, plan.steps + 1):
            if plan.correction:
                logits = self.correct_logits(logits, plan.correction, token_ids, depth)
            first, end = end, plan.columns(depth)
            children = Followers(*sampler.best(logits, plan.topk, depth))
            _add_children(plan, trees, first, columns, children)
            if depth == plan.steps:
                break
            leaves = _choose_leaves(plan, trees, first, paths, depth)
            if plan.stop and not plan.stop.goes_on(leaves.probs):
                break
            columns, token_ids, paths = leaves.columns, leaves.token_ids, leaves.paths
            logits = levels.run(leaves, depth)
        return trees.leading(end), depth


def _add_children(
    plan: GrowthPlan, trees: Trees, first: int, parents: Tensor, children: Followers
) -> None:
    """Writes the columns from `first` on.

    parents: [requests, leaves], columns of `trees`
    children: [requests * leaves, topk], with the draft's scores
    """
    scores, token_ids = (it.view(len(parents), -1) for it in children)
    scores = scores.nan_to_num(0)
    bands = torch.bucketize(scores, plan.bounds)
    probs = scores if plan.band_probs is None else plan.band_probs.gather(1, bands)
    each = parents[:, :, None].expand(-1, -1, plan.topk).flatten(1)
    depths, own = trees.indices[2].gather(1, each) + 1, slice(first, first + each.shape[1])
    trees.indices[:, :, own] = torch.stack([token_ids, each, depths, bands])
    trees.probs[:, own] = probs * trees.probs.gather(1, each)


def _choose_leaves(plan: GrowthPlan, trees: Trees, first: int, paths: Tensor, depth: int) -> Leaves:
    """The likeliest of the last leaves' children. Ties go to the earlier column.

    first, depth: of those children
    paths: of the last leaves
    """
    topk = plan.topk
    children = trees.probs[:, first : first + paths.shape[1] * topk]
    probs, best = (it[:, :topk] for it in children.sort(dim=1, descending=True, stable=True))
    columns, parents = best + first, best // topk
    slots = plan.slots.narrow_copy(1, (depth - 1) * topk, topk)
    paths = paths.take_along_dim(parents[:, :, None], 1)
    paths[:, :, depth - 1] = slots
    token_ids = trees.indices[0].gather(1, columns).clamp_(max=plan.max_token_id)
    return Leaves(columns, token_ids, parents, slots, probs, paths)
