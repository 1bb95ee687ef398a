"""The ops of drafting, on the C++ kernels. None is recorded on a tape."""

import torch
from torch import Tensor

from srt.backends.correction_ops import Correction, Followers, Rejected
from srt.backends.cpu.calls import NativeOps, call
from srt.backends.growth_ops import GrowthPlan, Levels
from srt.backends.tree_ops import Trees, tape_branch_width


class NativeDraftOps(NativeOps):
    def recall(
        self,
        own_logits: Tensor,
        last_logits: Tensor,
        remembered: Tensor,
        rows: Tensor,
        factors: Tensor,
        has_gaps: bool,
    ) -> tuple[Tensor, Tensor]:
        requests, width = own_logits.shape
        pairs, recalled = torch.empty(requests, 2, width), torch.empty(requests, width)
        inputs = (own_logits.contiguous(), last_logits, remembered, rows, factors, has_gaps)
        call(self.native.recall, *inputs, pairs, recalled)
        return pairs, recalled

    def weigh_rejected(
        self, nodes: Tensor, target: Followers, rows: Tensor, leaves: Tensor, own: Followers
    ) -> Rejected:
        shape = (*nodes.shape[:2], 2 * own.probs.shape[2])
        rejected = Rejected(nodes.new_empty(shape[:2]), nodes.new_empty(shape), torch.empty(shape))
        call(self.native.weigh_rejected, nodes, *target, rows, leaves, *own, *rejected)
        return rejected

    def correct_logits(
        self, logits: Tensor, correction: Correction, leaf_ids: Tensor, depth: int
    ) -> Tensor:
        call(self.native.correct_logits, logits, correction, leaf_ids.contiguous(), depth)
        return logits

    def grow_trees(
        self, plan: GrowthPlan, logits: Tensor, root_ids: Tensor, levels: Levels
    ) -> tuple[Trees, int]:
        level = levels.recorded() if plan.steps > 1 else None
        if plan.steps > 1 and level is None:
            return super().grow_trees(plan, logits, root_ids, levels)
        trees = _new_trees(len(logits), plan.columns(plan.steps))
        depth = call(self.native.grow_trees, plan, logits, root_ids, level, trees)
        return trees.leading(plan.columns(depth)), depth

    def merge_trees(
        self,
        first: Trees,
        second: Trees,
        depths: tuple[int, int],
        first_claiming: int,
        forced_label: int,
    ) -> Trees:
        both = _new_trees(len(first.probs), first.size + second.size - 1)
        inputs = (_contiguous(first), _contiguous(second), int(first_claiming), int(forced_label))
        call(self.native.merge_trees, *inputs, both)
        return both

    def best_nodes(self, trees: Trees, size: int) -> Trees:
        best = _new_trees(len(trees.probs), min(size, trees.size))
        call(self.native.best_nodes, _contiguous(trees), best)
        return best

    def node_paths(self, indices: Tensor, max_depth: int, slots: Tensor) -> Tensor:
        paths = slots.new_empty(*slots.shape, tape_branch_width(max_depth))
        call(self.native.node_paths, indices.contiguous(), slots.contiguous(), paths)
        return paths


def _new_trees(requests: int, size: int) -> Trees:
    return Trees(torch.empty(4, requests, size, dtype=torch.int64), torch.empty(requests, size))


def _contiguous(trees: Trees) -> Trees:
    return Trees(trees.indices.contiguous(), trees.probs.contiguous())
