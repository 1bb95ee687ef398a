"""The one account of speculation: the seconds by which it is ahead of plain decoding, or behind."""

from collections.abc import Sequence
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
        self.usual_answer = constants.FIRST_USUAL_ANSWER  # tokens
        self._answers = 1
        self._balance = self._for_long_shots = 0.0
        self._loans: WeakKeyDictionary[Request, float] = WeakKeyDictionary()

    def funds(self, requests: Sequence[Request], token_seconds: float) -> Funds:
        """The budget for the rest of these answers counts already, or none could begin at speed."""
        tokens = sum(map(self._likely_left, requests))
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
        self._balance = min(balance, constants.MAX_SAVED_ROUNDS * plain_seconds)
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
        self._answers += 1
        weight = max(1 / self._answers, constants.ANSWER_WEIGHT)
        self.usual_answer += weight * (request.answer_length - self.usual_answer)

    def _likely_left(self, request: Request) -> float:
        """An answer that has run past the usual length is taken to be half done."""
        length = request.answer_length
        likely = max(self.usual_answer - length, length, constants.MIN_TOKENS_LEFT)
        return max(min(request.tokens_left, likely), 1)
