"""What it takes to go on training the head that a server drafts with."""

from collections.abc import Callable
from dataclasses import dataclass

from srt.model_executor.runner import ModelRunner
from srt.models.config import ModelConfig
from srt.models.heads.base import Tensors
from srt.models.heads.configs import HeadConfig
from srt.speculative.drafters.model.features import FeatureStore
from srt.tokenization.translation import Translation


@dataclass(frozen=True)
class ServedHead:
    head: HeadConfig
    model: ModelConfig
    target: ModelRunner
    features: FeatureStore
    read_weights: Callable[[], Tensors]  # those that it was launched with
    adopt: Callable[[Tensors], None]
    translation: Translation | None = None  # for a head with another tokenizer
