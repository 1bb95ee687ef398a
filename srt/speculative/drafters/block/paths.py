"""The likeliest paths through a block's rows.

A path takes one token from each row. All scores are known before the search starts, so it is a
few small ops for each depth, and no pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Paths(NamedTuple):
    """A tree's nodes, each [requests, nodes]. Column 0 is the root."""

    choices: Tensor  # of the drafts alone: indices into the flattened table of steps
    parents: Tensor
    depths: Tensor
    probs: Tensor


def likeliest_paths(steps: Tensor, leads_to: Tensor) -> Paths:
    """A beam search that keeps every node it meets. It expands `topk` nodes of each depth, so the
    first `topk` of any depth are exact if a row's steps do not depend on the row before.

    steps: [requests, depths, states, topk], the probability of each choice in each state
    leads_to: likewise, the state that it leaves for the next row. The root's is 0
    """
    requests, num_depths, states, topk = steps.shape
    ranks = torch.arange(topk, device=steps.device)
    next_depths = torch.arange(1, 1 + num_depths, device=steps.device)[:, None, None]
    first_choices = ((next_depths * states + leads_to) * topk).flatten(1)

    leaves, leaf_probs = ranks.new_zeros(requests, 1), steps.new_ones(requests, 1)
    choices, parents, probs = [], [], []
    starts, first_column, flat = leaves, 1, steps.flatten(1)
    for depth in range(1, 1 + num_depths):
        choices.append(own := (starts[:, :, None] + ranks).flatten(1))
        parents.append(leaves)
        by_leaf = flat.gather(1, own).view(requests, -1, topk) * leaf_probs[:, :, None]
        probs.append(by_leaf.flatten(1))
        if depth < num_depths:
            leaf_probs, best = probs[-1].topk(topk)
            starts, leaves = first_choices.gather(1, own.gather(1, best)), best + first_column
            first_column += own.shape[1]

    chosen = torch.cat(choices, 1)
    return Paths(
        chosen,
        pad(torch.cat(parents, 1)[:, :, None].expand(-1, -1, topk).flatten(1), (1, 0)),
        pad(chosen // (states * topk) + 1, (1, 0)),
        pad(torch.cat(probs, 1), (1, 0), value=1),
    )
