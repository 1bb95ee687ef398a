"""The factors and sizes of a draft's logit correction. See `LogitCorrection`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

HINDSIGHT_DEPTHS, RECALL_TERMS = 4, 5
# In a row for each request. That holds the cost to 50 MB, and to 16 requests at 262,144 tokens.
_MAX_LOGITS = 1 << 22
Pair = Sequence[float]  # for the target's term and for the draft's own


class CorrectionFactors(NamedTuple):
    hindsight: Sequence[Pair]  # on the last token's logits, by depth; the last for all deeper ones
    recall: Sequence[Pair]  # on `recall_terms`, at every depth
    rejection_share: float

    @classmethod
    def of_differences(
        cls, hindsight: Sequence[float], recall: Sequence[float], rejection_share: float
    ) -> Self:
        """These change nothing in a draft that agrees with the target."""
        return cls([(it, -it) for it in hindsight], [(it, -it) for it in recall], rejection_share)

    def flat(self) -> list[float]:
        pairs = (*self.hindsight, *self.recall)
        return [*(factor for pair in pairs for factor in pair), self.rejection_share]


NO_FACTORS = CorrectionFactors.of_differences([0] * HINDSIGHT_DEPTHS, [0] * RECALL_TERMS, 0)
# For a model that sees nothing of the target but its tokens. They are the shipped graft's, made
# symmetric. On held-out text they did as well as a fit for SmolLM2-135M itself, and harmed a head.
SMALL_MODEL_FACTORS = CorrectionFactors.of_differences(
    (0.19, 0.09, 0.06, 0.04), (0, 0.05, 0.04, -0.04, 0.12), 0.5
)


def max_corrected_requests(width: int) -> int:
    """A larger batch goes without. A power of two, which is a size that has graphs."""
    return 1 << max(_MAX_LOGITS // width, 1).bit_length() - 1


def correction_bytes(max_requests: int, vocab_size: int) -> int:
    """At most, for three rows of logits a request, and a row of zeros for each."""
    return 3 * 4 * (vocab_size + min(max_requests * vocab_size, _MAX_LOGITS))
