"""Corrects a draft by what the target thought would follow the drafts that it rejected.

A rejected branch often comes back a word later. The target has already said what follows its
tokens, and where the draft differed from it then, the draft is likely to differ again.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from srt.backends.reference import Ops
from srt.managers.worker.requests import Job, Request
from srt.model_executor.device import Device
from srt.speculative.drafters.model.memory import Rows
from srt.speculative.drafters.model.vocabulary import NO_COUNTERPART, Columns
from srt.speculative.verifier import Outcomes

FOLLOWERS = 8  # of each node, by either model; more gain nothing
_FLOOR = 1e-2  # a probability far below it counts as none
_MAX_NODES = 64  # of a tree's rejected nodes, and of its expanded ones: the first so many count


class Rejected(NamedTuple):
    """The nodes that each request had rejected, and how the target would change what follows."""

    token_ids: Tensor  # [requests, nodes], -1 for none
    followers: Tensor  # [requests, nodes, followers]
    changes: Tensor  # to the logits of the followers

    def correct(self, logits: Tensor, leaf_ids: Tensor, share: Tensor) -> None:
        """In place, for leaves [requests, leaves]."""
        added = (self._changes_for(leaf_ids) * share).to(logits.dtype)
        columns = self.followers.flatten(1)[:, None].expand_as(added)
        logits.unflatten(0, leaf_ids.shape).scatter_add_(2, columns, added)

    def changes_at(self, leaf_ids: Tensor, columns: Tensor) -> Tensor:
        """What a whole share would add in these columns [requests, leaves, any]."""
        is_there = columns[:, :, :, None] == self.followers.flatten(1)[:, None, None]
        return (is_there * self._changes_for(leaf_ids)[:, :, None]).sum(3)

    def _changes_for(self, leaf_ids: Tensor) -> Tensor:
        """[requests, leaves, nodes * followers]: the mean over the nodes with a leaf's token."""
        is_same = leaf_ids[:, :, None] == self.token_ids[:, None]  # [requests, leaves, nodes]
        weights = is_same / is_same.sum(2, keepdim=True).clamp_(min=1)
        return (weights[:, :, :, None] * self.changes[:, None]).flatten(2)


class Rejections:
    """A round uses what the last one left, and leaves its own."""

    def __init__(self, device: Device, ops: Ops, max_requests: int, max_width: int) -> None:
        self._ops, self._count, zeros = ops, min(FOLLOWERS, max_width), device.zeros
        # The draft's, of the leaves that it expanded: a token and a depth, and the followers.
        shape = (1 + max_requests, _MAX_NODES)
        self._leaves = zeros((*shape, 2), torch.int64)
        self._own_ids = zeros((*shape, self._count), torch.int64)
        self._own_probs = zeros((*shape, self._count), torch.float32)
        # The target's, by row of its pass.
        self._target_ids = zeros((max_requests * _MAX_NODES, self._count), torch.int64)
        self._target_probs = zeros((max_requests * _MAX_NODES, self._count), torch.float32)
        self.reset()

    def reset(self) -> None:
        self._leaf_rows = Rows()
        self._drafted: Sequence[Job] = ()  # in the round under way
        self._max_rows = 0  # of their trees, which come first in the target's pass
        self._rejected: WeakKeyDictionary[Request, list[tuple[int, int, int]]] = WeakKeyDictionary()

    def prepare(self, jobs: Sequence[Job], nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """For `begin`, which has to follow. Up to `nodes` count of each request."""
        rejected = np.zeros((len(jobs), min(nodes, _MAX_NODES), 3), np.int64)
        for row, job in zip(rejected, jobs, strict=True):
            if own := self._rejected.get(job.request, [])[: len(row)]:
                row[: len(own)] = own
        rows, self._drafted = self._leaf_rows.of(jobs), jobs
        self._leaf_rows.give_to(jobs)
        self._max_rows = min(len(jobs) * nodes, len(self._target_ids))
        return rejected, rows

    def begin(self, rejected: Tensor, rows: Tensor, columns: Columns) -> Rejected:
        token_ids, depths, at = rejected.unbind(2)  # depth 0 is no node
        target_ids = columns.find(self._target_ids[at])
        target_lifts = _lifts(self._target_probs[at])
        target_lifts *= target_ids != NO_COUNTERPART
        # The draft has an opinion only of the nodes that it expanded.
        is_same = (rejected[:, :, None, :2] == self._leaves[rows, None]).all(3)
        was_expanded, leaf = is_same.float().max(2)
        own = rows[:, None], leaf
        own_changes = -was_expanded[:, :, None] * _lifts(self._own_probs[own])
        self._leaves[1 : 1 + len(rows)].zero_()
        return Rejected(
            token_ids.where(depths > 0, -1),
            torch.cat([target_ids.clamp_(min=0), self._own_ids[own]], 2),
            torch.cat([target_lifts, own_changes], 2),
        )

    def followers(self, logits: Tensor, requests: int) -> tuple[Tensor, Tensor]:
        """Columns and probabilities, [requests, leaves, followers], from the draft's own logits."""
        probs, columns = self._ops.top_tokens(logits.contiguous(), self._count, 1)
        return columns.view(requests, -1, self._count), probs.view(requests, -1, self._count)

    def note(self, leaf_ids: Tensor, depth: int, followers: Tensor, probs: Tensor) -> None:
        """For leaves [requests, leaves] at `depth`, from 1."""
        requests, leaves = leaf_ids.shape
        if depth * leaves > _MAX_NODES:
            return
        own = slice(1, 1 + requests), slice((depth - 1) * leaves, depth * leaves)
        self._own_ids[own], self._own_probs[own] = followers, probs
        self._leaves[*own, 0] = leaf_ids
        self._leaves[*own, 1].fill_(depth)

    def inspect(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps the target's followers of the trees' nodes, and gives their ids and probs."""
        end = self._max_rows = min(self._max_rows, len(logits))
        if end:
            probs, token_ids = self._ops.top_tokens(logits[:end], self._count, 1)
            self._target_probs[:end], self._target_ids[:end] = probs, token_ids
        return self._target_ids[:end], self._target_probs[:end]

    def observe(self, outcomes: Outcomes, columns: Columns) -> None:
        drafted, end, self._drafted, self._max_rows = self._drafted, self._max_rows, (), 0
        self._rejected.clear()
        for job in drafted:
            outcome, tree = outcomes[job], outcomes[job].tree
            nodes = [node for node in range(1, len(tree)) if node not in outcome.path]
            if nodes and outcome.first_row + len(tree) <= end:
                own_ids = columns.whole_ids(tree.token_ids)
                self._rejected[job.request] = [
                    (own_ids[it], tree.depths[it], outcome.first_row + it) for it in nodes
                ]


def _lifts(probs: Tensor) -> Tensor:
    """Log-probabilities above the floor."""
    return (probs.nan_to_num(0) / _FLOOR).log1p_()
