"""The model families. Each is the Llama decoder with a few variations, read from its config."""

from collections.abc import Callable
from dataclasses import dataclass

from srt.models.settings_files import Settings


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    variations: Callable[[Settings], Settings]  # from a config to fields of ModelConfig


def _llama(settings: Settings) -> Settings:
    return {"qkv_bias": settings["attention_bias"], "out_bias": settings["attention_bias"]}


def _mistral(settings: Settings) -> Settings:
    return {}  # its window is read as every family's is


def _qwen2(settings: Settings) -> Settings:
    return {"qkv_bias": True}


def _qwen3(settings: Settings) -> Settings:
    return {"qk_norm": True, **_llama(settings)}


FAMILIES = (
    Family("LlamaForCausalLM", "llama", _llama),
    Family("MistralForCausalLM", "mistral", _mistral),
    Family("Qwen2ForCausalLM", "qwen2", _qwen2),
    Family("Qwen3ForCausalLM", "qwen3", _qwen3),
)
