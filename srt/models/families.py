"""The model families. Each is the Llama decoder with a few variations, read from its config."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]  # a config of transformers, with its defaults filled in


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    variations: Callable[[Settings], Settings]  # gives fields of ModelConfig


def _llama(settings: Settings) -> Settings:
    return {"qkv_bias": settings["attention_bias"], "out_bias": settings["attention_bias"]}


def _mistral(settings: Settings) -> Settings:
    if "layer_types" in settings:
        return _windows_by_layer(settings)
    window = settings["sliding_window"]
    return {} if window is None else {"windows": (window,) * settings["num_hidden_layers"]}


def _qwen2(settings: Settings) -> Settings:
    return {"qkv_bias": True, **_windows_by_layer(settings)}


def _qwen3(settings: Settings) -> Settings:
    return {"qk_norm": True, **_llama(settings), **_windows_by_layer(settings)}


def _windows_by_layer(settings: Settings) -> Settings:
    slides = [kind == "sliding_attention" for kind in settings["layer_types"]]
    windows = tuple(settings["sliding_window"] if it else None for it in slides)
    return {"windows": windows} if any(slides) else {}


FAMILIES = (
    Family("LlamaForCausalLM", "llama", _llama),
    Family("MistralForCausalLM", "mistral", _mistral),
    Family("Qwen2ForCausalLM", "qwen2", _qwen2),
    Family("Qwen3ForCausalLM", "qwen3", _qwen3),
)
