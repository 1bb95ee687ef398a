"""What every model, target or draft, takes and gives."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from srt.backends.layout import TreeLayout, View
from srt.models.config import ModelConfig

# Keys and values, each a `KV`, or the tensors of a `GatedDeltaCache`.
LayerCache = tuple[Any, ...]


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [rows]
    layout: TreeLayout
    output_rows: Tensor  # [outputs], the rows whose logits are wanted
    features: Tensor | None = None  # [rows, width], for a draft head
    views: tuple[View, ...] = ()  # for layers whose rows do not see what `layout` says
    variant: Hashable = ()  # of the model's own work, such as a head's focus


@dataclass(frozen=True)
class ModelOutput:
    logits: Tensor  # float32 [outputs, vocabulary]
    # Each [rows, hidden]: a target's streams that a head reads, or a head's own, the first of
    # which it hands on to each row's children.
    features: tuple[Tensor, ...] = ()


class Model(Protocol):
    config: ModelConfig

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        """Touches tensors through the backend's ops alone, so that it can be recorded."""
