"""Steers a model's tree as it grows: which leaves to expand, and when to stop."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from srt.backends.growth_ops import StopRule
from srt.model_executor.staging import Array
from srt.speculative.drafters.base import Limits
from srt.speculative.drafters.model.acceptance import AcceptanceModel


class ExpansionPolicy(NamedTuple):
    """By default the draft's scores are taken as they are, to full depth."""

    # [requests, BANDS]: that the target takes a child with such a score, if it gets to the leaf
    probs: Array | None = None
    stop: StopRule | None = None

    @classmethod
    def calibrated(cls, by_request: Sequence[AcceptanceModel]) -> Self:
        return cls(np.array([it.calibration.probs for it in by_request], np.float32))

    def while_it_pays(self, usual: AcceptanceModel, limits: Limits, step_tokens: float) -> Self:
        """For a device that can be read for nothing. A further step must bring `step_tokens`."""
        by_band = usual.calibration.probs, usual.children_by_band(limits.shape.topk)
        probs, counts = torch.from_numpy(np.array(by_band, np.float32))
        return self._replace(stop=StopRule(probs, counts, limits.min_prob, step_tokens))
