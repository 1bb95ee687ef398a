"""Corrects a draft by how it differed from the target at the last token, and in earlier rounds.

What the target rated higher than the draft did tends to come up in the next few tokens, even when
neither chose it. That is a fact about single tokens, and it does not survive a projection into a
small model's stream, so it is added to the logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.managers.worker.requests import Job
from srt.model_executor.device import Device
from srt.model_executor.staging import indices
from srt.speculative.drafters.model.memory import NOTHING, Rows
from srt.speculative.drafters.model.vocabulary import Columns
from srt.speculative.verifier import Outcomes

FADING = 0.8  # of remembered probabilities, in a round
_HIGH_FLOOR, _LOW_FLOOR = 1e-2, 1e-4  # a probability far below a floor counts as none
_RECALLED_AT_ONCE = 8  # requests, each with ten rows of logits. On a CPU, one stays in the cache


def paired_logits(target: Tensor, own: Tensor) -> Tensor:
    """[..., 2, tokens], where either may hold -inf for tokens that it does not score. There it
    takes the other's log-probability, so that the two do not differ."""
    pairs = torch.stack([target, own], -2).log_softmax(-1)
    return pairs.where(pairs > -torch.inf, pairs.flip(-2)).nan_to_num_(0, neginf=-100)


def recall_terms(logits: Tensor, probs: Tensor, remembered: Tensor) -> Tensor:
    """What the `recall` factors weigh: [..., 5, 2, tokens], from three times [..., 2, tokens].

    Each pair is the target's and the draft's. `logits` and `probs` are for the last token, and
    `remembered` is the fading sum of such probs over the answer's rounds.
    """
    floored = [it + floor for it in (probs, remembered) for floor in (_HIGH_FLOOR, _LOW_FLOOR)]
    return torch.stack([logits, *(it.log_() for it in floored)], -3)


class Past(NamedTuple):
    """What a round knows: the arguments of `recall_terms`, each [requests, 2, vocabulary]."""

    logits: Tensor
    probs: Tensor
    remembered: Tensor


class Hindsight:
    def __init__(self, device: Device, max_requests: int, max_width: int, has_gaps: bool) -> None:
        """has_gaps: either model may give no score for some of the draft's tokens"""
        self._device, self._has_gaps = device, has_gaps
        # The target's, that each request's last token was drawn from; and see `recall_terms`.
        self._last_logits = device.zeros((1 + max_requests, max_width), torch.float32)
        self._remembered = device.zeros((1 + max_requests, 2, max_width), torch.float32)
        self.reset()

    def reset(self) -> None:
        self._last_rows, self._remembered_rows = Rows(), Rows()

    def prepare(self, jobs: Sequence[Job]) -> np.ndarray:
        """For `begin`, which has to follow."""
        rows = np.stack([self._last_rows.of(jobs), self._remembered_rows.of(jobs)])
        self._remembered_rows.give_to(jobs)
        return rows

    def begin(self, rows: Tensor, own_logits: Tensor) -> Past:
        """own_logits: [requests, vocabulary], the draft's for the token that is now the root."""
        (last_rows, remembered_rows), width = rows, own_logits.shape[1]
        # The target's are missing after a retraction, or a spell without drafts.
        own = own_logits.float().where(last_rows[:, None] != NOTHING, 0)
        target = self._last_logits[:, :width].index_select(0, last_rows)
        pairs = paired_logits(target, own) if self._has_gaps else torch.stack([target, own], 1)
        probs, kept = pairs.softmax(2), self._remembered[:, :, :width]
        earlier = kept.index_select(0, remembered_rows)
        remembered = torch.add(probs, earlier, alpha=FADING, out=kept[1 : 1 + len(own)])
        return Past(pairs, probs, remembered)

    def recall(self, past: Past, factors: Tensor) -> Tensor:
        """[requests, vocabulary]"""
        at_once = 1 if self._device.shares_memory else _RECALLED_AT_ONCE
        parts = zip(*(it.split(at_once) for it in past), strict=True)
        by_part = (recall_terms(*part).flatten(1, 2) for part in parts)
        return torch.stack([factors.flatten() @ own for terms in by_part for own in terms])

    def observe(self, outcomes: Outcomes, logits: Tensor | None, columns: Columns) -> None:
        """logits: the round's, or None to keep none"""
        drawn = {job: it for job, it in outcomes.items() if it.logits is not None}
        if logits is None or not drawn:
            self._last_rows.give_to(())
            return
        rows = indices([it.first_row + (it.path[-1] if it.path else 0) for it in drawn.values()])
        kept = self._last_logits[1 : 1 + len(rows), : columns.width]
        columns.gather(logits, self._device.upload(rows), kept)
        self._last_rows.give_to([*drawn])
