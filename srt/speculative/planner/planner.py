"""Chooses who drafts and how much is verified: whatever gives the most tokens a second.

These are pure functions. They know no drafter and no hardware, only offers and costs.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from srt.speculative.planner import constants
from srt.speculative.planner.account import Funds
from srt.speculative.planner.cost import CostModel
from srt.speculative.planner.offer import Offer

D = TypeVar("D")  # whatever names a drafter


@dataclass(frozen=True)
class Load:
    """The target's next pass."""

    requests: int  # that could have a tree
    rows: int  # with no drafts
    keys: int  # the sum of all its requests' lengths
    all_requests: int

    @property
    def demanded_gain(self) -> float:
        return min(constants.GAIN_PER_REQUEST * self.requests, constants.MAX_DEMANDED_GAIN)

    def seconds(self, costs: CostModel, drafts: np.ndarray | int = 0) -> np.ndarray:
        return costs.target(self.rows + drafts, self.keys, self.all_requests)


@dataclass(frozen=True)
class Choice:
    """The best use of one offer."""

    option: int
    counts: list[int]  # of each request's drafts, to verify
    seconds: float  # to draft and verify
    rate: float  # tokens a second
    next_prob: float  # of the likeliest draft that is left out


@dataclass(frozen=True)
class Plan(Generic[D]):
    winner: tuple[D, Choice] | None  # None: plain decoding
    savings: dict[D, float]  # the seconds that each offer that pays would save in this round
    trials: dict[D, int]  # how many of an offer's `trial_requests` to draft for


def plan_round(load: Load, costs: CostModel, offers: Mapping[D, Offer], funds: Funds) -> Plan[D]:
    """The offer with the lowest latency wins, margin and catch-up included, if it beats plain
    decoding and the funds cover its risk."""
    plain = float(load.seconds(costs))
    winner, best, hopes, savings = None, 0.0, {}, {}  # in seconds saved on a token for each
    for drafter, offer in offers.items():
        choice = choose(load, costs, offer)
        drafting = load.requests / choice.rate
        saving = plain - drafting - load.requests * offer.catch_up / funds.tokens_left
        promise = saving - load.demanded_gain * drafting
        hopes[drafter] = 0 if offer.is_tried else saving
        # A lone request has no cheaper one beside it on which to try the drafter.
        if offer.is_tried or load.all_requests == 1:
            new_debt = offer.catch_up if funds.seconds < 0 else 0
            is_covered = new_debt <= funds.seconds + constants.TRUSTED_ROUNDS * promise
        else:
            is_covered = offer.catch_up + choice.seconds - plain <= _max_stake(funds)
        if load.all_requests > 1 and offer.catch_up > max(funds.seconds, 0):
            is_covered &= plain - drafting > constants.MIN_SAVING_TO_BORROW * plain
        if promise > 0 and is_covered:
            savings[drafter] = saving
            if promise > best:
                winner, best = (drafter, choice), promise
    if winner and not offers[winner[0]].is_drafted:
        return Plan(winner, savings, trials={})
    trials = {it: _trial_size(offer, hopes[it] > best, funds) for it, offer in offers.items()}
    return Plan(winner, savings, {drafter: size for drafter, size in trials.items() if size})


def _max_stake(funds: Funds) -> float:
    """On a drafter that has not been tried. Half is kept for drafting once it has caught up."""
    return funds.seconds / 2


def _trial_size(offer: Offer, is_promising: bool, funds: Funds) -> int:
    """A drafter that never ran could not show that it has become cheaper or better. It gets the
    cheapest request and those that add little, since more would catch up for nothing."""
    seconds = offer.trial_seconds
    limit = _max_stake(funds) if is_promising else funds.for_long_shots
    return (
        bisect_right(seconds, min(limit, constants.MAX_TRIAL_COST * seconds[0])) if seconds else 0
    )


def choose(load: Load, costs: CostModel, offer: Offer) -> Choice:
    drafts = offer.counts.sum(1)
    seconds = offer.seconds[:, None] + load.seconds(costs, drafts)
    rates = offer.tokens / seconds
    option, size = map(int, np.unravel_index(rates.argmax(), rates.shape))
    if rates[option, size] <= (1 + load.demanded_gain) * rates[option, 0]:
        size = 0
    more = min(size + 1, len(drafts) - 1)
    added = (offer.tokens[option, more] - offer.tokens[option, size]) / max(
        drafts[more] - drafts[size], 1
    )
    taken, rate = float(seconds[option, size]), float(rates[option, size])
    return Choice(option, offer.counts[size].tolist(), taken, rate, float(added))


def min_prob(load: Load, costs: CostModel) -> float:
    """No draft that is less likely can pay for its row."""
    seconds = load.seconds(costs, drafts := np.arange(1 + constants.MAX_DRAFTS))
    a_row = ((seconds[1:] - seconds[0]) / drafts[1:]).min()
    return max(float(a_row * load.requests / seconds[0]), constants.MIN_PROB)


def could_pay(load: Load, costs: CostModel) -> bool:
    """Whether even drafts that cost nothing and are always right would. Beside much prefill they
    could at best break even, though they would seem cheap."""
    seconds = load.seconds(costs, drafts := np.arange(1 + constants.MAX_BATCH_DRAFTS))
    decoding = costs.target(load.requests, load.keys, load.all_requests)
    rates = (load.requests + drafts) / seconds
    is_mostly_prefill = seconds[0] > constants.MAX_PREFILL_COST * decoding
    return not is_mostly_prefill and bool(rates.max() > (1 + load.demanded_gain) * rates[0])
