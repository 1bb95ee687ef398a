"""Corrects a draft by what the target thought would follow the drafts that it rejected.

A rejected branch often comes back a word later. The target has already said what follows its
tokens, and where the draft differed from it then, the draft is likely to differ again.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from srt.backends.correction_ops import Followers, Noted, Rejected
from srt.backends.reference import Ops
from srt.managers.worker.requests import Job, Request
from srt.model_executor.device import Device
from srt.speculative.drafters.model.memory import Rows
from srt.speculative.drafters.model.vocabulary import Columns
from srt.speculative.verifier import Outcomes

FOLLOWERS = 8  # of each node, by either model; more gain nothing
_MAX_NODES = 64  # of a tree's rejected nodes, and of its expanded ones: the first so many count


class Rejections:
    """A round uses what the last one left, and leaves its own."""

    def __init__(self, device: Device, ops: Ops, max_requests: int, max_width: int) -> None:
        self._ops, self._count, zeros = ops, min(FOLLOWERS, max_width), device.zeros

        def followers(*nodes: int) -> Followers:
            shape = (*nodes, self._count)
            return Followers(zeros(shape, torch.float32), zeros(shape, torch.int64))

        # The draft's, of the leaves that it expanded: a token and a depth, and the followers.
        shape = (1 + max_requests, _MAX_NODES)
        self._leaves = zeros((*shape, 2), torch.int64)
        self._own = followers(*shape)
        self._target = followers(max_requests * _MAX_NODES)  # by row of its pass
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
        self._max_rows = min(len(jobs) * nodes, len(self._target.probs))
        return rejected, rows

    def begin(self, rejected: Tensor, rows: Tensor, columns: Columns) -> Rejected:
        found = self._ops.weigh_rejected(rejected, self._target, rows, self._leaves, self._own)
        columns.find(found.followers[:, :, : self._count])
        return found

    def room_to_note(self, requests: int, first_depth: int) -> Noted:
        """After `begin`, which reads the last round's."""
        own = slice(1, 1 + requests)
        followers = Followers(*(it[own] for it in self._own))
        return Noted(first_depth, self._leaves[own].zero_(), followers)

    def inspect(self, logits: Tensor) -> Followers | None:
        """Keeps the target's followers of the trees' nodes, and gives them."""
        end = self._max_rows = min(self._max_rows, len(logits))
        if not end:
            return None
        probs, token_ids = self._target.probs[:end], self._target.token_ids[:end]
        probs[:], token_ids[:] = self._ops.top_tokens(logits[:end], self._count, 1)
        return Followers(probs, token_ids)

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
