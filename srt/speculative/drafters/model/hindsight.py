"""Corrects a draft by how it differed from the target at the last token, and in earlier rounds.

What the target rated higher than the draft did tends to come up in the next few tokens, even when
neither chose it. That is a fact about single tokens, and it does not survive a projection into a
small model's stream, so it is added to the logits.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.backends.reference import Ops
from srt.managers.worker.requests import Job
from srt.model_executor.device import Device
from srt.model_executor.staging import indices
from srt.speculative.drafters.model.memory import Rows
from srt.speculative.drafters.model.vocabulary import Columns
from srt.speculative.verifier import Outcomes


class Past(NamedTuple):
    """What a round knows of each request. See `Ops.recall`."""

    logits: Tensor  # [requests, 2, vocabulary], like the next
    remembered: Tensor
    recalled: Tensor  # [requests, vocabulary]


class Hindsight:
    def __init__(
        self, device: Device, ops: Ops, max_requests: int, max_width: int, has_gaps: bool
    ) -> None:
        """has_gaps: either model may give no score for some of the draft's tokens"""
        self._device, self._ops, self._has_gaps = device, ops, has_gaps
        # The target's, that each request's last token was drawn from; and see `recall_terms`.
        self._last_logits = device.zeros((1 + max_requests, max_width), torch.float32)
        self._remembered = device.zeros((1 + max_requests, 2, max_width), torch.float32)
        self.reset()

    def reset(self) -> None:
        self._last_rows, self._remembered_rows = Rows(), Rows()

    def prepare(self, jobs: Sequence[Job]) -> np.ndarray:
        """For `begin`, which has to follow. After a retraction or a spell without drafts, a request
        has no logits."""
        rows = np.stack([self._last_rows.of(jobs), self._remembered_rows.of(jobs)])
        self._remembered_rows.give_to(jobs)
        return rows

    def begin(self, rows: Tensor, own_logits: Tensor, factors: Tensor) -> Past:
        """own_logits: [requests, vocabulary], the draft's for the token that is now the root."""
        kept = self._last_logits, self._remembered
        pairs, recalled = self._ops.recall(own_logits, *kept, rows, factors, self._has_gaps)
        requests, width = recalled.shape
        return Past(pairs, self._remembered[1 : 1 + requests, :, :width], recalled)

    def observe(self, outcomes: Outcomes, logits: Tensor | None, columns: Columns) -> None:
        """logits: the round's, or None to keep none"""
        with_logits = (it for it in outcomes.items() if it[1].logits is not None)
        drawn = dict(islice(with_logits, len(self._last_logits) - 1))  # those that draft come first
        if logits is None or not drawn:
            self._last_rows.give_to(())
            return
        rows = indices([it.first_row + (it.path[-1] if it.path else 0) for it in drawn.values()])
        kept = self._last_logits[1 : 1 + len(rows), : columns.width]
        columns.gather(logits, self._device.upload(rows), kept)
        self._last_rows.give_to([*drawn])
