"""Corrects any model drafter's logits by what the target has said earlier in the answer.

There are two sources, `Hindsight` and `Rejections`, and a few factors on them. A graft has stored
its own. Other drafters start from a prior, and go on to fit theirs under a planned tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.backends.correction_ops import Correction
from srt.backends.reference import Ops
from srt.managers.worker.requests import Job
from srt.model_executor.device import Device
from srt.model_executor.readback import Readback
from srt.model_executor.staging import Array
from srt.models.heads.correction_factors import (
    HINDSIGHT_DEPTHS,
    CorrectionFactors,
    max_corrected_requests,
)
from srt.speculative.drafters.model.correction_fit import CorrectionFit
from srt.speculative.drafters.model.correction_samples import ANY_TOKEN, SampleTable
from srt.speculative.drafters.model.hindsight import Hindsight
from srt.speculative.drafters.model.rejections import Rejections
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.drafters.model.vocabulary import Columns
from srt.speculative.verifier import Outcomes


class CorrectionInputs(NamedTuple):
    factors: Array  # as `CorrectionFactors.flat` gives them
    hindsight: Array  # from each source's `prepare`
    rejections: tuple[Array, Array]
    is_sample: bool  # for the fit. A graph that fits writes one in every round


class LogitCorrection:
    """A round calls `prepare`, then `begin` on the device, and at last `inspect` and `observe`."""

    def __init__(
        self,
        device: Device,
        ops: Ops,
        max_requests: int,
        columns: Columns,
        prior: CorrectionFactors,
        skips_tokens: bool = False,
    ) -> None:
        """columns: the widest that it will be given
        skips_tokens: the draft's logits may hold -inf
        """
        self.columns = self._first_columns = columns
        self.ops, self.fit = ops, CorrectionFit(prior)
        self._max_requests = max_requests = min(max_requests, max_corrected_requests(columns.width))
        has_gaps = skips_tokens or columns.has_gaps
        self.hindsight = Hindsight(device, ops, max_requests, columns.width, has_gaps)
        self.rejections = Rejections(device, ops, max_requests, columns.width)
        self.samples = SampleTable(device, columns.width)

    def reset(self, columns: Columns | None = None) -> None:
        """Forgets all but its fit, as it has to when the draft's logits get other `columns`."""
        self.columns = columns or self._first_columns
        self.hindsight.reset()
        self.rejections.reset()
        self.samples.expect((), 0)

    def prepare(
        self, jobs: Sequence[Job], size: DraftSize, factors: CorrectionFactors | None = None
    ) -> CorrectionInputs | None:
        """Without `factors`, it takes the fitted ones and learns.

        size: with any padding requests, since a graph for too many has no correction
        """
        if size.requests > self._max_requests:
            return None
        is_sample = factors is None and self.fit.wants_samples()
        self.samples.expect(jobs if is_sample else (), size.nodes)
        flat = np.array(factors.flat() if factors else self.fit.factors, np.float32)
        rows, rejected = self.hindsight.prepare(jobs), self.rejections.prepare(jobs, size.nodes)
        return CorrectionInputs(flat, rows, rejected, is_sample)

    def begin(self, inputs: CorrectionInputs, own_logits: Tensor) -> "RoundCorrection":
        """own_logits: [requests, vocabulary], the draft's for the token that is now the root, or
        zeros from a drafter that has none."""
        return RoundCorrection(self, inputs, own_logits)

    def inspect(self, readback: Readback, logits: Tensor) -> None:
        """logits: the round's, before its wait"""
        if followers := self.rejections.inspect(logits):
            self.samples.inspect(readback, followers)

    def observe(self, outcomes: Outcomes, logits: Tensor | None) -> None:
        """logits: the round's, or None to keep nothing of them"""
        if samples := self.samples.take(outcomes, self.columns):
            self.fit.learn(samples)
        self.hindsight.observe(outcomes, logits, self.columns)
        self.rejections.observe(outcomes, self.columns)


class RoundCorrection:
    """The device's part: `Ops.correct_logits` with its `terms` at each depth, and then `finish`."""

    def __init__(self, owner: LogitCorrection, inputs: CorrectionInputs, own: Tensor) -> None:
        self._owner, self._is_sample = owner, inputs.is_sample
        factors, share = inputs.factors[:-1].view(-1, 2), inputs.factors[-1:]
        self._past = past = owner.hindsight.begin(inputs.hindsight, own, factors[HINDSIGHT_DEPTHS:])
        rejected = owner.rejections.begin(*inputs.rejections, owner.columns)
        # No root is ever rejected, so only a sample needs its followers.
        noted = owner.rejections.room_to_note(len(own), first_depth=1 if self._is_sample else 2)
        by_depth = factors[:HINDSIGHT_DEPTHS]
        self.terms = Correction(past.logits, by_depth, past.recalled, rejected, share, noted)

    def apply_to_block(self, logits: Tensor) -> None:
        """In place, and `finish`. [requests, depths, vocabulary], which depend on no parent."""
        terms, depths = self.terms, logits.shape[1]
        if not self._is_sample:
            terms = terms._replace(noted=terms.noted._replace(first_depth=depths + 1))
        leaf_ids = torch.full((len(logits), 1), ANY_TOKEN, device=logits.device)
        for depth, row in enumerate(logits.unbind(1), 1):
            row.copy_(self._owner.ops.correct_logits(row.contiguous(), terms, leaf_ids, depth))
        self.finish(depths)

    def finish(self, leaves: int) -> None:
        """leaves: how many of each request's had their children scored, the root included"""
        if self._is_sample:
            self._owner.samples.write(self.terms, leaves, self._past, self._owner.columns)
