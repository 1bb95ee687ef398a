"""The ops between a draft's passes, on the C++ kernels. None is recorded on a tape."""

import torch
from torch import Tensor

from srt.backends.cpu.calls import NativeOps, call
from srt.backends.draft_ops import Candidates, Followers, Leaves, Rejected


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
        self,
        logits: Tensor,
        pairs: Tensor,
        factors: Tensor,
        recalled: Tensor,
        rejected: Rejected,
        leaf_ids: Tensor,
        share: Tensor,
    ) -> Tensor:
        inputs = (pairs, factors, recalled, *rejected, leaf_ids.contiguous(), share)
        call(self.native.correct_logits, logits := logits.contiguous(), *inputs)
        return logits

    def add_children(
        self,
        tree: Candidates,
        first: int,
        parents: Tensor,
        children: Followers,
        bounds: Tensor,
        band_probs: Tensor | None,
    ) -> None:
        call(self.native.add_children, *tree, first, parents, *children, bounds, band_probs)

    def choose_leaves(
        self, tree: Candidates, first: int, topk: int, paths: Tensor, slots: Tensor, depth: int
    ) -> Leaves:
        requests, _, width = paths.shape
        indices, probs = paths.new_empty(4, requests, topk), torch.empty(requests, topk)
        new_paths = paths.new_empty(requests, topk, width)
        call(
            self.native.choose_leaves, *tree, first, paths, slots, depth, indices, probs, new_paths
        )
        columns, token_ids, parents, own_slots = indices.unbind()
        return Leaves(columns, token_ids, parents, own_slots, probs, new_paths)
