"""What a drafter tells the planner: its cost, and the tokens to expect from each size of tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Offer:
    """An *option* is one manner of drafting. A *size* is how many of its drafts are verified."""

    counts: np.ndarray  # [sizes, requests], drafts; the first size has none
    tokens: np.ndarray  # [options, sizes], expected of the round, the target's own included
    seconds: np.ndarray  # [options], to draft
    shapes: Sequence[tuple[int, int]] = ()  # each option's steps and topk; none if it is drafted
    stops_early: bool = True  # where its probabilities can be read for nothing between steps
    catch_up: float = 0  # seconds, to compute once what it has missed of the requests
    is_tried: bool = True  # `tokens` rests on what the drafter has done of late, and not on hope
    # A trial drafts one step that is not verified, only compared with what comes.
    trial_requests: Sequence[int] = ()  # the cheapest first
    trial_seconds: Sequence[float] = ()  # for the first of them, the first two, and so on

    @property
    def is_drafted(self) -> bool:
        return not self.shapes

    @classmethod
    def of_drafts(cls, probs: Sequence[Sequence[float]], seconds: float = 0) -> Self:
        """Of trees that are there already. Each request's `probs` come likeliest first.

        A batch's speed is taken to be the geometric mean of its requests' speeds. By the plain
        mean, one request in a long copy would take rows that slow all the others down.
        """
        table = np.zeros((requests := len(probs), 1 + max(map(len, probs))))
        for row, own in zip(table, probs, strict=True):
            row[1 : 1 + len(own)] = own
        gains = np.diff(np.log1p(table.clip(min=0).cumsum(1)))  # [requests, drafts]
        order = np.argsort(-gains.ravel(), kind="stable")[: np.count_nonzero(gains)]
        tokens = requests * np.exp(np.append(0, gains.ravel()[order]).cumsum() / requests)
        owners = np.append(-1, order // max(gains.shape[1], 1))
        counts = (owners[:, None] == np.arange(requests)).cumsum(0)
        return cls(counts, tokens[None], np.array([seconds]))
