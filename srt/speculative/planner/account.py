"""The one account of speculation: the seconds by which it is ahead of plain decoding, or behind."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple
from weakref import WeakKeyDictionary

from srt.managers.worker.requests import Request
from srt.speculative.planner import constants


class Funds(NamedTuple):
    """What a round's plan can count on."""

    seconds: float  # that may be lost within the budget
    for_long_shots: float  # of those, for a drafter that promises nothing
    tokens_left: float  # that the requests are likely to write, and so to repay a catch-up with


class Account:
    """All time that plain decoding would not have spent is charged to it, and accepted drafts are
    paid in. So is the exploring budget, as a share of plain decoding's time."""

    def __init__(self) -> None:
        self._answers: deque[int] = deque(maxlen=constants.ANSWERS_REMEMBERED)  # lengths
        self._balance = self._for_long_shots = 0.0
        self._loans: WeakKeyDictionary[Request, float] = WeakKeyDictionary()

    def funds(self, requests: Sequence[Request], token_seconds: float) -> Funds:
        """The budget for the rest of these answers counts already, or none could begin at speed."""
        lengths = self._lengths()
        tokens = sum(_likely_left(request, lengths) for request in requests)
        advance = constants.EXPLORING_BUDGET * tokens * token_seconds
        seconds = self._balance + advance + sum(self._loans.values())
        return Funds(seconds, min(self._for_long_shots, self._balance), tokens)

    def settle(self, plain_seconds: float, gained: float, upkeep: float) -> None:
        """Of a round that would have taken `plain_seconds`.

        gained: net of all that the plan cost
        upkeep: what no plan could have avoided. It must not end exploring for good, so it takes at
            most half of the budget.
        """
        budget = constants.EXPLORING_BUDGET * plain_seconds
        balance = self._balance + budget + gained - min(upkeep, budget / 2)
        self._balance = min(balance, constants.MAX_BANKED_ROUNDS * plain_seconds)
        self._for_long_shots += constants.LONG_SHOT_SHARE * budget

    def note_drafting(self) -> None:
        """A model has run, and so has shown what it is worth."""
        self._for_long_shots = 0

    def lend(self, requests: Sequence[Request], seconds: float) -> None:
        """For a catch-up, until the requests end. The debt must not stop what is to repay it."""
        for request in requests:
            self._loans[request] = self._loans.get(request, 0) + seconds / len(requests)

    def release(self, request: Request) -> None:
        self._loans.pop(request, None)
        # An answer that met its limit says only that answers get at least so far.
        if request.tokens_left > 0 or request.answer_length >= median(self._lengths()):
            self._answers.append(request.answer_length)

    def _lengths(self) -> list[int]:
        return sorted(self._answers) or [constants.FIRST_ANSWER]


def _likely_left(request: Request, lengths: Sequence[int]) -> float:
    """As in the recent answers that got further. One that has passed them all is half done."""
    length = request.answer_length
    longer = lengths[bisect_right(lengths, length) :]
    likely = median(longer) - length if longer else length
    return max(min(request.tokens_left, max(likely, constants.MIN_TOKENS_LEFT)), 1)
