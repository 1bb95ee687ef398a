"""The small model that a graft is built on, and how it reads the target's text."""

from srt.errors import LaunchError
from srt.managers.worker.load_translation import load_translation
from srt.models.config import ModelConfig, load_model_config
from srt.models.heads.configs import HeadConfig
from srt.models.small_models import small_models
from srt.speculative.drafters.model.source import same_tokenizer
from srt.tokenization.translation import Translation
from srt.weights.pinned import Unasked


def default_sibling(target: ModelConfig) -> tuple[ModelConfig, str] | None:
    """The small model that `--speculative-algorithm auto` would draft with, and its revision."""
    with Unasked().in_force():
        for pin in small_models(target):
            try:
                return load_model_config(pin.name, pin.commit), pin.commit
            except LaunchError as error:
                print(f"The small model {pin.name} is passed over. {error}")
    return None


def translation_for(
    head: HeadConfig, model: ModelConfig, target: ModelConfig
) -> Translation | None:
    if head.has_own_tokenizer and not same_tokenizer(target, model):
        return load_translation(target, model)
    return None
