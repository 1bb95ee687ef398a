"""What passes cost on this machine: measured at launch, then learned while serving."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from srt.speculative.planner import constants
from srt.speculative.planner.state import State

Counts = np.ndarray | int  # of one pass, or of several


def knot_rows(tile_heights: Sequence[int], has_experts: bool = False) -> tuple[int, ...]:
    """A product that works on so many rows at a time steps up in cost after each tile. Within
    the first, rows are free only until their arithmetic outlasts the reading of the weights."""
    rows = {
        *constants.KNOT_ROWS,
        *(it * halves // 2 for it in tile_heights for halves in (1, 2, 4)),
    }
    return tuple(sorted(rows.union(constants.EXPERT_KNOT_ROWS if has_experts else ())))


@dataclass(frozen=True)
class Pass:
    rows: int
    keys: int  # the sum of its requests' lengths
    requests: int = 1


@dataclass(frozen=True)
class Timing:
    """Of a graph, with all that it does beside its passes."""

    passes: Sequence[Pass]
    seconds: float


@dataclass(frozen=True)
class Measurement:
    """Of one model at launch, with no context."""

    knots: tuple[int, ...]  # rows, between which costs are linear
    seconds: Sequence[float]  # at the first few
    key_share: float  # of the weights' bytes that one token's KV comes to
    score_share: float  # of a row's arithmetic that attending to one key comes to

    def at(self, knots: tuple[int, ...]) -> "Measurement":
        known = self.knots[: len(self.seconds)]
        seconds = np.interp([rows for rows in knots if rows <= known[-1]], known, self.seconds)
        return replace(self, knots=knots, seconds=seconds.tolist())

    def terms(self) -> np.ndarray:
        """Seconds at each knot, for each key, and for each key that a row attends to."""
        last, known = self.seconds[-1], self.knots[len(self.seconds) - 1]
        a_row = last / known  # by now a pass is taken to be bound by arithmetic
        guessed = [a_row * rows for rows in self.knots[len(self.seconds) :]]
        attention = [self.seconds[0] * self.key_share, a_row * self.score_share]
        return np.array([*self.seconds, *guessed, *attention])


class CostModel:
    """A Kalman filter over the logarithms of factors on the costs at launch.

    There is one for each term of the target and of the draft. One more is on them all, since a busy
    machine slows every pass, and the last is on all of the draft's.
    """

    def __init__(self, target: Measurement, draft: Measurement | None) -> None:
        models, self._knots = [target, (draft or target).at(target.knots)], target.knots
        self._terms = self._first = np.stack([model.terms() for model in models])
        size = self._first.size
        measured = [np.arange(size // 2) < len(model.seconds) for model in models]
        doubts = np.where(np.ravel(measured), constants.DOUBT_MEASURED, constants.DOUBT_GUESSED)
        self._max_doubt = np.append(doubts, [constants.DOUBT_SHARED] * 2) ** 2
        self._drift = np.array([constants.DRIFT_OWN] * size + [constants.DRIFT_SHARED] * 2) ** 2
        self._covariance = np.diag(self._max_doubt)
        self._logs = np.zeros(size + 2)
        self._passes = np.zeros(size)  # that each term was learned from, by its share in them
        # [terms, factors]: which factors are on which term
        self._acts_on = np.column_stack([np.eye(size), np.ones(size), np.arange(size) >= size // 2])

    def target(self, rows: Counts, keys: Counts, requests: Counts) -> np.ndarray:
        return self._seconds(0, rows, keys, requests)

    def draft(self, rows: Counts, keys: Counts, requests: Counts) -> np.ndarray:
        return self._seconds(1, rows, keys, requests)

    def learn(self, target: Sequence[Pass], draft: Sequence[Pass], seconds: float) -> None:
        """These passes took `seconds` together."""
        used = (np.stack([self._usage(target), self._usage(draft)]) * self._learned_terms()).ravel()
        if not (expected := used.sum()) or seconds <= 0:
            return
        covariance, shares = self._covariance, used @ self._acts_on / expected
        covariance += np.diag((covariance.diagonal() < self._max_doubt) * self._drift)
        spread = covariance @ shares
        variance = shares @ spread + constants.TIMING_NOISE**2
        covariance -= np.outer(spread, spread) / variance
        self._logs += spread / variance * min(np.log(seconds / expected), constants.MAX_SURPRISE)
        self._logs[:-2] *= 1 - constants.COST_FADING
        self._passes += shares[:-2]
        self._update_terms()

    def state_dict(self) -> State:
        return {"terms": self._learned_terms().ravel(), "passes": self._passes}

    def load_state_dict(self, state: State) -> None:
        """Takes over how the terms stood to each other. The machine's speed is as it is now."""
        first, known = self._first.ravel(), constants.PASSES_TO_KNOW_A_COST
        # Halved, so that a term which no launch sees again returns to its timing.
        passes = state["passes"].clip(max=20 * known) / 2 * (first * state["terms"] > 0)
        logs = np.log(np.divide(state["terms"], first, np.ones_like(first), where=passes > 0))
        weights, target = passes / (passes + known), slice(len(self._knots))
        if weights[target].any():
            logs -= np.average(logs[target], weights=weights[target])
            limit = constants.MAX_KEPT_FACTOR
            self._logs[:-2], self._passes = weights * logs.clip(-limit, limit), passes
            self._update_terms()

    def _update_terms(self) -> None:
        self._terms = self._learned_terms()
        at_knots = self._terms[:, len(self._knots) - 1 :: -1]  # fewer rows never cost more
        at_knots[:] = np.minimum.accumulate(at_knots, axis=1)

    def _learned_terms(self) -> np.ndarray:
        terms: np.ndarray = self._first * np.exp(self._acts_on @ self._logs).reshape(2, -1)
        return terms

    def _seconds(self, model: int, rows: Counts, keys: Counts, requests: Counts) -> np.ndarray:
        *at_knots, a_key, a_score = self._terms[model]
        attention = keys * (a_key + a_score * np.asarray(rows) / requests)
        seconds: np.ndarray = np.interp(rows, self._knots, at_knots) + attention
        return seconds

    def _usage(self, passes: Sequence[Pass]) -> np.ndarray:
        """How much of each term these passes take."""
        usage = np.zeros(len(self._knots) + 2)
        for each in passes:
            knot, part = divmod(np.interp(each.rows, self._knots, range(len(self._knots))), 1)
            usage[int(knot) : int(knot) + 2] += 1 - part, part
            usage[-2:] += each.keys, each.keys * each.rows / each.requests
        return usage
