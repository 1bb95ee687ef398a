"""Corrects any model drafter's logits by what the target has said earlier in the answer.

There are two sources, `Hindsight` and `Rejections`, and a few factors on them. A graft has stored
its own. Other drafters start from a prior, and go on to fit theirs under a planned tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
from srt.speculative.drafters.model.rejections import Expanded, Rejections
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
    """The device's part: `apply` at each depth in turn, then `finish`."""

    def __init__(self, owner: LogitCorrection, inputs: CorrectionInputs, own: Tensor) -> None:
        self._owner, self._is_sample = owner, inputs.is_sample
        pairs, self._share = inputs.factors[:-1].view(-1, 2), inputs.factors[-1:]
        self._by_depth = pairs[:HINDSIGHT_DEPTHS].unbind()
        self._past = owner.hindsight.begin(inputs.hindsight, own, pairs[HINDSIGHT_DEPTHS:])
        self._rejected = owner.rejections.begin(*inputs.rejections, owner.columns)
        self._levels: list[Expanded] = []

    def apply(self, logits: Tensor, leaf_ids: Tensor | None, depth: int) -> Tensor:
        """logits: [requests * leaves, vocabulary], for nodes at `depth`, from 1. May be overwritten
        leaf_ids: [requests, leaves], their parents' tokens, or None if it does not depend on them
        """
        owner, logits, (pairs, _, recalled) = self._owner, logits.contiguous(), self._past
        may_be_rejected = leaf_ids is not None and depth > 1
        if leaf_ids is None:
            leaf_ids = torch.full((len(pairs), 1), ANY_TOKEN, device=logits.device)
        if may_be_rejected or self._is_sample:
            self._levels.append(owner.rejections.expanded(leaf_ids, depth - 1, logits))
        factors = self._by_depth[min(depth, HINDSIGHT_DEPTHS) - 1]
        return owner.ops.correct_logits(
            logits, pairs, factors, recalled, self._rejected, leaf_ids, self._share
        )

    def finish(self) -> None:
        owner, expanded = self._owner, None
        if self._levels:
            expanded = Expanded(*(torch.cat(it, 1) for it in zip(*self._levels, strict=True)))
        owner.rejections.note(len(self._past.logits), expanded)
        if expanded and self._is_sample:
            owner.samples.write(expanded, self._past, self._rejected, owner.columns)
