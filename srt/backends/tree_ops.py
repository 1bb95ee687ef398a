"""The ops on draft trees, in plain PyTorch. None reads the device."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

ABSENT = -1.0  # the probability of a column that holds no node
_OVERRULED = 0.3  # on the probability of a token that the first drafter looked at and passed over


class Trees(NamedTuple):
    """One for each request. Column 0 is the root, and parents come before their children."""

    indices: Tensor  # [4, requests, size]: token ids, parents, depths and labels
    probs: Tensor  # [requests, size], of each node's whole path

    @property
    def size(self) -> int:
        return self.probs.shape[1]

    def leading(self, size: int) -> "Trees":
        return Trees(self.indices[:, :, :size], self.probs[:, :size])


def num_candidates(steps: int, topk: int) -> int:
    """That a draft has proposed after so many passes."""
    return topk + (steps - 1) * topk**2 if steps else 0


def branch_width(max_depth: int) -> int:
    """A power of two, since few widths make few graphs."""
    return 1 << max(max_depth - 1, 0).bit_length()


def tape_branch_width(max_depth: int) -> int:
    """Coarser, and so fewer tapes: a branch's padding costs a CPU next to nothing."""
    return 16 * (1 + max(max_depth - 1, 0) // 16)


class TreeOps:
    def merge_trees(
        self,
        first: Trees,
        second: Trees,
        depths: tuple[int, int],
        first_claiming: int,
        forced_label: int,
    ) -> Trees:
        """Every path of either, once. `second`'s columns follow, absent where `first` has the node.

        A node that both have takes the better probability given its parent, and the nodes below
        it rise with it.

        depths: that neither exceeds
        first_claiming: from this label on, `second`'s is kept for a node that both have
        forced_label: such a node keeps its probability, and `first`'s children there share the rest
        """
        added = (0, second.size - 1)
        _, first_parents, _, first_labels = first.indices
        _, second_parents, _, second_labels = second.indices
        # These are [requests, second.size - 1].
        columns = _columns_after_merging(first, second, min(depths))
        parents = pad(columns, (1, 0)).gather(1, second_parents[:, 1:])
        steps, labels = _given_parent(second)[:, 1:], second_labels[:, 1:]
        is_new, is_forced = columns >= first.size, labels == forced_label

        merged_parents = torch.cat([first_parents, parents], 1)
        merged_steps, forced = pad(_given_parent(first), added), steps * is_forced
        zeros = torch.zeros_like(merged_steps)
        children = zeros.scatter_add(1, first_parents[:, 1:], (first.probs[:, 1:] >= 0).float())
        is_overruled = is_new & ~is_forced & (children.gather(1, parents) > 0)
        merged_steps *= 1 - zeros.scatter_add(1, parents, forced).gather(1, merged_parents)
        merged_steps.scatter_add_(1, columns, forced)
        merged_steps.scatter_reduce_(
            1, columns, steps.where(~is_overruled, _OVERRULED * steps), "amax"
        )
        merged_steps.clamp_(0, 1)[:, 0] = 1

        probs = _along_paths(merged_steps, merged_parents, max(depths))
        is_present = torch.cat([first.probs >= 0, is_new & (second.probs[:, 1:] >= 0)], 1)
        claims = labels * (is_new | (labels >= first_claiming))
        indices = torch.cat([first.indices, second.indices[:, :, 1:]], 2)
        indices[1] = merged_parents
        indices[3] = pad(first_labels, added).scatter_reduce_(1, columns, claims, "amax")
        return Trees(indices, probs.where(is_present, ABSENT))

    def best_nodes(self, trees: Trees, size: int) -> Trees:
        """The `size` likeliest, likeliest first. No child is likelier than its parent and ties go
        to the earlier column, so they form a tree, and so does any leading part."""
        probs, order = trees.probs.sort(dim=1, descending=True, stable=True)
        kept = order[:, :size]
        new_columns = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
        column_of = torch.zeros_like(order).scatter_(1, kept, new_columns)
        indices = trees.indices.gather(2, kept.expand(4, -1, -1))
        indices[1] = column_of.gather(1, indices[1])
        return Trees(indices, probs[:, :size])

    def node_paths(self, indices: Tensor, max_depth: int, slots: Tensor) -> Tensor:
        """[requests, drafts, at least max_depth]: the slots from depth 1 to each draft, then 0.

        indices: as in Trees
        slots: [requests, drafts], of the columns from 1 on
        """
        (_, parents, depths, _), (requests, drafts) = indices, slots.shape
        width = branch_width(max_depth)
        # [requests, steps up * drafts]. Each turn doubles the steps, and how far `parents` reach.
        above = torch.arange(1, 1 + drafts, device=slots.device).expand_as(slots)
        while above.shape[1] < width * drafts:
            above = torch.cat([above, parents.gather(1, above)], 1)
            parents = parents.gather(1, parents)
        by_column = depths, pad(slots, (1, 0))
        at, values = (it.gather(1, above).view(requests, width, drafts).mT for it in by_column)
        return slots.new_zeros(requests, drafts, 1 + width).scatter_(2, at, values)[:, :, 1:]


def _along_paths(steps: Tensor, parents: Tensor, max_depth: int) -> Tensor:
    """The product of the steps down to each node. Each turn doubles the stretch that is covered."""
    jumps = [parents]
    while 1 << len(jumps) < max_depth:
        jumps.append(jumps[-1].gather(1, jumps[-1]))
    for above in jumps:
        steps = steps * steps.gather(1, above)
    for above in jumps:  # or rounding could make a child likelier than its parent
        steps = steps.minimum(steps.gather(1, above))
    return steps


def _columns_after_merging(first: Trees, second: Trees, max_depth: int) -> Tensor:
    """For each draft of `second`: the node of `first` with the same path, or else a new column."""
    first_ids, first_parents, first_depths, _ = first.indices
    second_ids, second_parents, second_depths, _ = second.indices
    own = torch.arange(first.size, first.size + second.size - 1, device=first_ids.device)
    columns = own.expand(len(first_ids), -1)
    # [requests, second.size - 1, first.size]. The root and absent columns have depth 0.
    is_alike = second_ids[:, 1:, None] == first_ids[:, None]
    is_alike &= (second_depths[:, 1:, None] > 0) & ((first_depths > 0) & (first.probs >= 0))[
        :, None
    ]
    for _ in range(max_depth):  # each turn settles one more depth
        parents = pad(columns, (1, 0)).gather(1, second_parents[:, 1:])
        is_found, twins = (is_alike & (parents[:, :, None] == first_parents[:, None])).max(2)
        columns = twins.where(is_found, own)
    return columns


def _given_parent(tree: Trees) -> Tensor:
    """Each node's probability if its parent is accepted, and 0 for an absent one."""
    probs = tree.probs.clamp(min=0)
    return (probs / probs.gather(1, tree.indices[1])).nan_to_num(0).clamp(max=1)
