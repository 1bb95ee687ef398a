"""What a model's drafts are worth, before any has been made."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from srt.speculative.drafters.calibration import Calibration
from srt.speculative.planner.constants import MAX_DRAFTS, MAX_KEPT_TRIALS, MAX_STEPS, TOPKS
from srt.speculative.planner.state import State

# A draft's kind is the band that its score falls in, apart for greedy and sampled requests.
SCORE_BOUNDS = 1 / (1 + np.exp(-np.linspace(-5, 5, 21)))
BANDS = len(SCORE_BOUNDS) + 1
_BAND_SCORES = 1 / (1 + np.exp(-np.linspace(-5.25, 5.25, BANDS)))
# The scores of a good draft's four best guesses, at an easy, a fair and a hard token.
_TYPICAL_SCORES = ((0.96, 0.02, 0.005, 0.005), (0.8, 0.12, 0.03, 0.01), (0.45, 0.22, 0.11, 0.06))
_ROUNDS_REMEMBERED = 250
# A forecast takes milliseconds, so it lasts for a round for each so many trials that it rests on.
_TRIALS_A_ROUND, _MAX_ROUNDS_BETWEEN_FORECASTS = 8, 16
_IDLE_ROUNDS_AT_ONCE = 16  # to fade, which in each would show in a fast model's speed
_TRIALS_NEEDED = 10  # enough to tell a useless draft
# Probabilities are counted at even steps of their logarithm, so that a product is a convolution.
_STEP, _LEVELS = 0.025, 160
_LEVEL_PROBS = np.exp(-_STEP * np.arange(_LEVELS))


def first_kind(depth: int, depth_classes: int) -> int:
    """With several classes, depths 1, 2, 3 to 4, 5 to 8 and so on have bands of their own."""
    return BANDS * min((depth - 1).bit_length(), depth_classes - 1)


class Candidates(NamedTuple):
    """One request's whole tree of a round, verified or not, and what came."""

    token_ids: list[int]
    parents: list[int]
    kinds: list[int]
    new_tokens: list[int]


class AcceptanceModel:
    """One for greedy requests and one for sampled ones."""

    def __init__(
        self, topks: Sequence[int] = TOPKS, max_steps: int = MAX_STEPS, depth_classes: int = 1
    ) -> None:
        """depth_classes: as for `first_kind`"""
        self._topks, self._max_steps, self._depth_classes = topks, max_steps, depth_classes
        self.calibration = Calibration(np.tile(_BAND_SCORES, depth_classes), _ROUNDS_REMEMBERED)
        typical = np.zeros((ranks := max(topks), BANDS))
        for scores in _TYPICAL_SCORES:
            bands = np.searchsorted(SCORE_BOUNDS, [*scores, *[0] * ranks][:ranks])
            typical[range(ranks), bands] += 1
        self._typical = np.tile(typical, depth_classes)
        self._seen = np.zeros_like(self._typical)  # children of reached nodes, by rank and kind
        self._unfaded = self._since_forecast = 0  # rounds
        self._expected: np.ndarray | None = None
        self._count_children()

    def learn(self, rounds: Sequence[Candidates]) -> int:
        """Call once a round. Returns how many candidates were right."""
        self._unfaded += 1
        if not rounds and self._unfaded < _IDLE_ROUNDS_AT_ONCE:
            return 0
        tried, accepted = [], []
        elapsed, self._unfaded = self._unfaded, 0
        self._seen *= (1 - 1 / _ROUNDS_REMEMBERED) ** elapsed
        for token_ids, parents, kinds, new_tokens in rounds:
            node: int | None = 0
            for token in new_tokens:
                children = [i for i, parent in enumerate(parents) if i and parent == node]
                tried += (own := [kinds[child] for child in children])
                self._seen[range(len(own)), own] += 1
                node = next((child for child in children if token_ids[child] == token), None)
                if node is None:
                    break
                accepted.append(kinds[node])
        self.calibration.learn(tried, accepted, elapsed)
        self._since_forecast += elapsed
        self._count_children()
        lifetime = min(self._seen[0].sum() // _TRIALS_A_ROUND, _MAX_ROUNDS_BETWEEN_FORECASTS)
        if self._since_forecast >= lifetime:
            self._expected, self._since_forecast = None, 0
        return len(accepted)

    def state_dict(self) -> State:
        return self.calibration.state_dict() | {"seen": self._seen}

    def load_state_dict(self, state: State) -> None:
        self.calibration.load_state_dict(state)
        self._seen = state["seen"] * MAX_KEPT_TRIALS / max(state["seen"].sum(), MAX_KEPT_TRIALS)
        self._expected = None
        self._count_children()

    @property
    def is_tried(self) -> bool:
        """Whether `expected` rests on what the model has done of late, and not on hope."""
        return bool(self._seen[0].sum() >= _TRIALS_NEEDED)

    @property
    def expected(self) -> np.ndarray:
        """[topks, steps - 1, drafts]: how many of a request's likeliest drafts are accepted."""
        if self._expected is None:
            self._expected = np.stack([self._forecast(topk) for topk in self._topks])
        return self._expected

    def children_by_band(self, topk: int) -> np.ndarray:
        """How many of a node's `topk` children are to be expected in each."""
        counts: np.ndarray = self._children[topk - 1]
        return counts

    def _count_children(self) -> None:
        """[topk - 1, kinds]: how many of a node's children fall in each band of their depth."""
        counts = (self._seen + self._typical).reshape(len(self._seen), -1, BANDS)
        self._children = (counts / counts.sum(2, keepdims=True)).cumsum(0).reshape(len(counts), -1)

    def _forecast(self, topk: int) -> np.ndarray:
        levels = np.rint(-np.log(self.calibration.probs + 1e-9) / _STEP).astype(int)
        counts = self._children[topk - 1]
        children = {
            at: np.bincount(levels[at : at + BANDS], counts[at : at + BANDS], _LEVELS)[:_LEVELS]
            for at in range(0, len(levels), BANDS)
        }
        leaves, nodes, by_steps = np.ones(1), np.zeros(_LEVELS), []
        for depth in range(1, 1 + self._max_steps):
            new = np.convolve(leaves, children[first_kind(depth, self._depth_classes)])[:_LEVELS]
            nodes += new
            leaves = np.diff(new.cumsum().clip(max=topk), prepend=0)
            count, worth = (np.append(0, part).cumsum() for part in (nodes, nodes * _LEVEL_PROBS))
            by_steps.append(np.interp(range(MAX_DRAFTS + 1), count, worth))
        return np.stack(by_steps)
