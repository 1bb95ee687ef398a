"""What a draft head adds to being a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from srt.models.config import ModelConfig
    from srt.models.decoder import Decoder
    from srt.models.heads.correction_factors import CorrectionFactors
    from srt.models.interface import Batch, LayerCache, ModelOutput
    from srt.models.layer_loader import LayerLoader

Tensors = dict[str, "Tensor"]  # a head's weights on the host, under the names that `shapes` gives
Focus = tuple[range, ...]  # the ids that a head scores beside its usual ones


class HeadParts(NamedTuple):
    """What a head is built from."""

    loader: LayerLoader  # of the head's own layers
    tensors: Tensors
    target: Decoder
    token_map: Tensor | None = None  # as in Head
    max_tokens: int | None = None  # as in Decoder, for a head with tables of its own


class Head(ABC):
    """The row for token p takes the target's features at token p - 1. A deeper draft, for which the
    target has none, takes what its parent's row gave, if anything."""

    config: ModelConfig
    first_position = 0  # 1 for a head that has no row for the first token, which has no features
    # Without KV of its own it is given the target's caches. All of a request's rows then have the
    # position of the target's last key, whatever their depth, and there is nothing to catch up.
    has_kv = True
    token_map: Tensor | None = None  # the target's id for each of the head's logits
    skips_tokens = False  # and gives them logits of -inf, in `logits`
    correction: CorrectionFactors | None = None  # if it was trained with one
    focuses: Sequence[Focus] = ((),)  # few, since each has graphs of its own

    @abstractmethod
    def project(self, features: Tensor) -> Tensor:
        """The target's features [rows, layers * hidden] as `Batch.features`."""

    def focus_for(self, texts: Sequence[Sequence[int]], is_coarse: bool) -> Focus:
        """For requests with these token ids. A coarse one is among `focuses`."""
        return ()

    def focus(self, focus: Focus) -> None:
        """Before a round's passes. They have it as their variant. It may change `token_map`."""
        return

    def logits(self, batch: Batch, output: ModelOutput) -> Tensor:
        """A pass's, which a head that skips tokens cannot have on a tape."""
        return output.logits

    @abstractmethod
    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        """See `Model`."""
