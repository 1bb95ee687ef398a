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
from srt.models.heads.correction_factors import HINDSIGHT_DEPTHS, CorrectionFactors
from srt.speculative.drafters.model.correction_fit import CorrectionFit
from srt.speculative.drafters.model.correction_samples import ANY_TOKEN, Leaves, SampleTable
from srt.speculative.drafters.model.hindsight import Hindsight
from srt.speculative.drafters.model.rejections import Rejections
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
        self.fit = CorrectionFit(prior)
        has_gaps = skips_tokens or columns.has_gaps
        self.hindsight = Hindsight(device, max_requests, columns.width, has_gaps)
        self.rejections = Rejections(device, ops, max_requests, columns.width)
        self.samples = SampleTable(device, columns.width)

    def reset(self, columns: Columns | None = None) -> None:
        """Forgets all but its fit, as it has to when the draft's logits get other `columns`."""
        self.columns = columns or self._first_columns
        self.hindsight.reset()
        self.rejections.reset()
        self.samples.expect((), 0)

    def prepare(
        self, jobs: Sequence[Job], nodes: int, factors: CorrectionFactors | None = None
    ) -> CorrectionInputs:
        """For trees of up to `nodes`. Without `factors`, it takes the fitted ones and learns."""
        is_sample = factors is None and self.fit.wants_samples()
        self.samples.expect(jobs if is_sample else (), nodes)
        flat = np.array(factors.flat() if factors else self.fit.factors, np.float32)
        rows, rejected = self.hindsight.prepare(jobs), self.rejections.prepare(jobs, nodes)
        return CorrectionInputs(flat, rows, rejected, is_sample)

    def begin(self, inputs: CorrectionInputs, own_logits: Tensor) -> "RoundCorrection":
        """own_logits: [requests, vocabulary], the draft's for the token that is now the root, or
        zeros from a drafter that has none."""
        return RoundCorrection(self, inputs, own_logits)

    def inspect(self, readback: Readback, logits: Tensor) -> None:
        """logits: the round's, before its wait"""
        self.samples.inspect(readback, *self.rejections.inspect(logits))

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
        pairs, self._share = inputs.factors[:-1].view(-1, 2), inputs.factors[-1]
        self._by_depth = pairs[:HINDSIGHT_DEPTHS]
        self._past = owner.hindsight.begin(inputs.hindsight, own)
        self._recalled = owner.hindsight.recall(self._past, pairs[HINDSIGHT_DEPTHS:])
        self._rejected = owner.rejections.begin(*inputs.rejections, owner.columns)
        self._levels: list[Leaves] = []

    def apply(self, logits: Tensor, leaf_ids: Tensor | None, depth: int) -> Tensor:
        """logits: [requests * leaves, vocabulary], for nodes at `depth`, from 1
        leaf_ids: [requests, leaves], their parents' tokens, or None if it does not depend on them
        """
        requests, rejections = len(self._recalled), self._owner.rejections
        on_target, on_own = self._by_depth[min(depth, HINDSIGHT_DEPTHS) - 1]
        target, own = self._past.logits.unbind(1)
        change = (target * on_target).addcmul_(own, on_own).add_(self._recalled)
        corrected = (logits.unflatten(0, (requests, -1)) + change[:, None]).flatten(0, 1)
        is_noted = leaf_ids is not None and depth > 1  # a root is never rejected
        if leaf_ids is None:
            leaf_ids = torch.full((requests, 1), ANY_TOKEN, device=logits.device)
        else:
            self._rejected.correct(corrected, leaf_ids, self._share)
        if is_noted or self._is_sample:
            followers, probs = rejections.followers(logits, requests)
            if is_noted:
                rejections.note(leaf_ids, depth - 1, followers, probs)
            if self._is_sample:
                depths = torch.full_like(leaf_ids, depth)
                self._levels.append(Leaves(leaf_ids, depths, followers, probs))
        return corrected

    def finish(self) -> None:
        if self._levels:
            self._owner.samples.write(self._levels, self._past, self._rejected, self._owner.columns)
