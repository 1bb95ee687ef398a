"""Fits a logit correction's factors while serving, to what the target thought along each path.

The loss is the cross-entropy over the draft's likeliest tokens, and is convex in the factors. Each
round adds its quadratic approximation to a fading sum, whose minimum is then solved for.
"""

from typing import NamedTuple

import numpy as np

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.models.heads.correction_factors import HINDSIGHT_DEPTHS, NO_FACTORS, CorrectionFactors

# The first factor is on the draft's own logits. It is fitted so that the others need not stand in
# for it, and is then divided out, since the planner learns what scores are worth.
_SIZE, _USUAL_SCALE = 1 + len(NO_FACTORS.flat()), 0.65
# How far a factor may be from its prior: that one, hindsight, recall and the rejections' share.
_DOUBTS = np.array([0.3, *[0.05] * (_SIZE - 2), 0.2])
_PRIOR_CURVATURE = np.diag(_DOUBTS**-2)
_TOKENS_REMEMBERED = 8000
_TOKENS_NEEDED, _ROUNDS_BETWEEN_SAMPLES = 1000, 16  # before the first, every round is a sample


class CorrectionEvidence(NamedTuple):
    """The loss so far is x'(curvature)x / 2 - (pull)'x. These are sums over many tokens."""

    tokens: np.ndarray = np.zeros(())
    curvature: np.ndarray = np.zeros((_SIZE, _SIZE))
    pull: np.ndarray = np.zeros(_SIZE)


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
        self._prior = _USUAL_SCALE * np.array([1, *prior.flat()])
        self.restore(CorrectionEvidence())

    @property
    def factors(self) -> np.ndarray:
        """As `CorrectionFactors.flat` gives them."""
        factors: np.ndarray = self._best[1:] / max(self._best[0], _USUAL_SCALE / 2)
        return factors

    def restore(self, evidence: CorrectionEvidence) -> None:
        """Raises ValueError, and changes nothing, if no fit can have given it."""
        if [*map(np.shape, evidence)] != [*map(np.shape, CorrectionEvidence())]:
            raise ValueError(f"The evidence is not for {_SIZE} factors.")
        if not all(np.isfinite(it).all() for it in evidence):
            raise ValueError("The evidence is not finite.")
        np.linalg.cholesky(evidence.curvature + _PRIOR_CURVATURE)  # a LinAlgError is a ValueError
        self._adopt(evidence)
        self._rounds = 0

    def wants_samples(self) -> bool:
        """Call once a round."""
        self._rounds += 1
        is_new = float(self.evidence.tokens) < _TOKENS_NEEDED
        return is_new or self._rounds % _ROUNDS_BETWEEN_SAMPLES == 0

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
        sums = zip(self.evidence, (len(wanted), curvature, pull), strict=True)
        self._adopt(CorrectionEvidence(*(np.asarray(kept * old + new) for old, new in sums)))

    def _adopt(self, evidence: CorrectionEvidence) -> None:
        self.evidence, pull = evidence, evidence.pull + _PRIOR_CURVATURE @ self._prior
        self._best = np.linalg.solve(evidence.curvature + _PRIOR_CURVATURE, pull)
