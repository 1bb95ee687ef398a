"""Fits a logit correction's factors while serving, to what the target thought along each path.

The loss is the cross-entropy over the draft's likeliest tokens, and is convex in the factors. Each
round adds its quadratic approximation to a fading sum, whose minimum is then solved for.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from srt.models.heads.correction_factors import HINDSIGHT_DEPTHS, NO_FACTORS, CorrectionFactors
from srt.speculative.drafters.model.sampler import SCORE_TEMPERATURE

# The first factor is on the draft's own logits. It is fitted so that the others need not stand in
# for it, and is then divided out, since the planner learns what scores are worth.
_SIZE = 1 + len(NO_FACTORS.flat())
# How far a factor may be from its prior: that one, hindsight, recall and the rejections' share.
_DOUBTS = np.array([0.3, *[0.05] * (_SIZE - 2), 0.2])
_TOKENS_REMEMBERED = 8000
_TOKENS_NEEDED, _ROUNDS_BETWEEN_SAMPLES = 1000, 16  # before the first, every round is a sample


class CorrectionEvidence(msgspec.Struct, frozen=True):
    """The loss so far is x'(curvature)x / 2 - (pull)'x. These are sums over many tokens."""

    tokens: float = 0
    curvature: tuple[float, ...] = (0,) * _SIZE**2
    pull: tuple[float, ...] = (0,) * _SIZE


class Samples(NamedTuple):
    """Nodes that the target reached, each with some candidates for the token after it."""

    depths: np.ndarray  # [nodes], 0 for a root
    logits: np.ndarray  # [nodes, candidates], the draft's own
    recall_terms: np.ndarray  # [nodes, candidates, terms * 2]
    rejection_changes: np.ndarray  # [nodes, candidates]
    wanted: np.ndarray  # [nodes, candidates]: the target's probabilities at SCORE_TEMPERATURE

    def terms(self) -> np.ndarray:
        """[nodes, candidates, factors]"""
        is_at = np.eye(HINDSIGHT_DEPTHS)[self.depths.clip(max=HINDSIGHT_DEPTHS - 1)]
        hindsight = is_at[:, None, :, None] * self.recall_terms[:, :, None, :2]
        own, changes = self.logits[:, :, None], self.rejection_changes[:, :, None]
        parts = own, hindsight.reshape(*self.logits.shape, -1), self.recall_terms, changes
        return np.concatenate(parts, 2)


class CorrectionFit:
    def __init__(self, prior: CorrectionFactors) -> None:
        self._prior = np.array([1, *prior.flat()])
        self.restore(CorrectionEvidence())

    @property
    def factors(self) -> np.ndarray:
        """As `CorrectionFactors.flat` gives them."""
        factors: np.ndarray = self._best[1:] / max(self._best[0], 0.5)
        return factors

    @property
    def evidence(self) -> CorrectionEvidence:
        curvature, pull = (tuple(it.ravel().tolist()) for it in (self._curvature, self._pull))
        return CorrectionEvidence(self._tokens, curvature, pull)

    def restore(self, evidence: CorrectionEvidence) -> None:
        """Raises ValueError, and changes nothing, if no fit of this form can have given it."""
        curvature, pull = np.array(evidence.curvature, float), np.array(evidence.pull, float)
        if (curvature.size, pull.size) != (_SIZE**2, _SIZE):
            raise ValueError(f"The evidence is not for {_SIZE} factors.")
        self._adopt(evidence.tokens, curvature.reshape(_SIZE, _SIZE), pull)
        self._rounds = 0

    def wants_samples(self) -> bool:
        """Call once a round."""
        self._rounds += 1
        return self._tokens < _TOKENS_NEEDED or self._rounds % _ROUNDS_BETWEEN_SAMPLES == 0

    def learn(self, samples: Samples) -> None:
        terms, wanted = samples.terms() / SCORE_TEMPERATURE, samples.wanted
        if not (np.isfinite(terms).all() and np.isfinite(wanted).all()):
            return  # either model overflowed
        scores = terms @ self._best
        probs = np.exp(scores - scores.max(1, keepdims=True))
        probs /= probs.sum(1, keepdims=True)
        centred = (terms - probs[:, None] @ terms).reshape(-1, _SIZE)
        # Newton's curvature vanishes where the draft is sure and wrong, and its step would then
        # be huge. The mean with the target's weights does not, and is the same at a good fit.
        weights = (probs * wanted.sum(1, keepdims=True) + wanted).reshape(-1, 1) / 2
        curvature = centred.T @ (weights * centred)
        pull = curvature @ self._best + wanted.ravel() @ centred
        kept = (1 - 1 / _TOKENS_REMEMBERED) ** len(wanted)
        tokens = kept * self._tokens + len(wanted)
        self._adopt(tokens, kept * self._curvature + curvature, kept * self._pull + pull)

    def _adopt(self, tokens: float, curvature: np.ndarray, pull: np.ndarray) -> None:
        total = curvature + np.diag(_DOUBTS**-2)
        np.linalg.cholesky(total)  # whose LinAlgError is a ValueError
        best = np.linalg.solve(total, pull + self._prior * _DOUBTS**-2)
        if not np.isfinite([tokens, *best]).all():
            raise ValueError("The evidence is not finite.")
        self._tokens, self._curvature, self._pull, self._best = tokens, curvature, pull, best
