"""Learns how often the target accepts each kind of draft."""

from collections.abc import Sequence

import numpy as np

from srt.speculative.planner.constants import MAX_KEPT_TRIALS
from srt.speculative.planner.state import State

_PRIOR_TRIALS = 6  # what the prior of one kind counts for
_PRIOR_HITS = 2  # and the belief that the priors are right on the whole
_SUREST = 0.985


class Calibration:
    """A draft's trial is a round that reached its parent. Evidence fades, so a drafter that has
    been switched off for being wrong gets another try in time."""

    def __init__(self, priors: np.ndarray, rounds_remembered: int) -> None:
        self.probs = priors.clip(max=_SUREST)  # by kind
        self._priors = priors
        self._fading = 1 - 1 / rounds_remembered
        self._trials, self._hits = np.zeros((2, len(priors)))

    def learn(self, tried: Sequence[int], accepted: Sequence[int], rounds: int = 1) -> None:
        """With a kind for each draft of the last `rounds`."""
        for counts, kinds in ((self._trials, tried), (self._hits, accepted)):
            counts *= self._fading**rounds
            counts += np.bincount(np.array(kinds, np.int64), minlength=len(counts))
        self._update_probs()

    def state_dict(self) -> State:
        return {"trials": self._trials, "hits": self._hits}

    def load_state_dict(self, state: State) -> None:
        kept = MAX_KEPT_TRIALS / max(state["trials"].sum(), MAX_KEPT_TRIALS)
        self._trials, self._hits = kept * state["trials"], kept * state["hits"]
        self._update_probs()

    def _update_probs(self) -> None:
        # Kinds with few trials go by how the drafter does overall.
        overall = (self._hits.sum() + _PRIOR_HITS) / (self._trials @ self._priors + _PRIOR_HITS)
        believed = _PRIOR_TRIALS * (self._priors * overall).clip(max=1)
        self.probs = ((self._hits + believed) / (self._trials + _PRIOR_TRIALS)).clip(max=_SUREST)
