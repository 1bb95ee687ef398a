"""A decoder's shape, read through transformers and small enough to send between processes."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

from srt.errors import LaunchError
from srt.models.families import FAMILIES, Family, Settings
from srt.models.formats.settings import QuantizedFormat, read_format
from srt.models.hub import fetch_model

SUPPORTED_ARCHITECTURES = tuple(family.architecture for family in FAMILIES)

# Other sizes are checked against the tensors' shapes.
_POSITIVE_SETTINGS = (
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rope_theta",
    "factor",
)
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Llama3RopeScaling(msgspec.Struct, frozen=True, tag_field="rope_type", tag="llama3"):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class YarnRopeScaling(msgspec.Struct, frozen=True, tag_field="rope_type", tag="yarn"):
    factor: float
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)]
    attention_factor: _Positive  # on queries and on keys
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True


RopeScaling = Llama3RopeScaling | YarnRopeScaling


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    name: str  # as the user gave it
    folder: str
    architecture: str
    stored_dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    max_positions: int
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...] = ()
    model_type: str = "llama"
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # an RMS norm on each head of queries and keys, before RoPE
    # By layer, how many positions a row sees, its own included. Empty if every layer sees all.
    windows: tuple[int | None, ...] = ()
    quantized: QuantizedFormat | None = None  # how the checkpoint holds its matrices

    def without_variations(self) -> "ModelConfig":
        """Plain Llama layers of the same sizes, in floating point: an EAGLE head's."""
        return msgspec.structs.replace(
            self, qkv_bias=False, out_bias=False, qk_norm=False, windows=(), quantized=None
        )


def load_model_config(name: str, revision: str | None = None) -> ModelConfig:
    """Fetch the model if need be, and refuse any setting that the decoder would not honour."""
    from transformers import AutoConfig  # slow to import, and the worker never needs it

    folder = fetch_model(name, revision)
    try:
        family = _family_of(name, json.loads((folder / "config.json").read_bytes()))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except LaunchError:
        raise
    except Exception as error:  # transformers raises a dozen kinds for a bad file
        raise LaunchError(f"Cannot read {folder / 'config.json'}: {error}") from error

    settings = _settings_of(config)
    described = _describe_sizes(name, folder, settings)
    variations = family.variations(settings)
    for window in variations.get("windows", ()):
        if window is not None and window < 1:
            raise LaunchError(f"{name} sets sliding_window to {window}, which is not positive.")
    eos_token_ids = _eos_token_ids(folder, config.eos_token_id)
    for token in eos_token_ids:
        if not 0 <= token < described.vocab_size:
            raise LaunchError(f"{name} sets eos_token_id to {token}, outside its vocabulary.")
    return msgspec.structs.replace(
        described,
        eos_token_ids=eos_token_ids,
        model_type=family.model_type,
        quantized=read_format(name, settings.get("quantization_config")),
        **variations,
    )


def _family_of(name: str, written: Settings) -> Family:
    architecture = (written.get("architectures") or ["(none named)"])[0]
    family = next((it for it in FAMILIES if it.architecture == architecture), None)
    if family is None:
        own_code = " A model's own code is never run." if "auto_map" in written else ""
        raise LaunchError(
            f"{name} has the architecture {architecture}. "
            f"Supported: {', '.join(SUPPORTED_ARCHITECTURES)}.{own_code}"
        )
    if (kind := written.get("model_type")) != family.model_type:
        raise LaunchError(f"{name} sets model_type to {kind!r}, and not to {family.model_type!r}.")
    return family


def describe_decoder(name: str, folder: Path, config: Any) -> ModelConfig:
    """Plain Llama layers in floating point, such as a draft head's, from transformers' config."""
    settings = _settings_of(config)
    _refuse_others(name, settings, attention_bias=False, quantization_config=None)
    return _describe_sizes(name, folder, settings)


def _settings_of(config: Any) -> Settings:
    settings: Settings = config.to_dict() | config.rope_parameters
    return settings


def _refuse_others(name: str, settings: Settings, **only_supported: object) -> None:
    for key, supported in only_supported.items():
        if settings.get(key, supported) != supported:
            raise LaunchError(f"{name} sets {key} to {settings[key]!r}, which is not supported.")


def _describe_sizes(name: str, folder: Path, settings: Settings) -> ModelConfig:
    _refuse_others(name, settings, hidden_act="silu", mlp_bias=False, partial_rotary_factor=1)
    for key in _POSITIVE_SETTINGS:
        if not isinstance(value := settings.get(key, 1), int | float) or value <= 0:
            raise LaunchError(f"{name} sets {key} to {value!r}, which is not a positive number.")
    num_heads, num_kv_heads = settings["num_attention_heads"], settings["num_key_value_heads"]
    if num_heads % num_kv_heads:
        raise LaunchError(f"{name}'s num_key_value_heads does not divide its num_attention_heads.")

    scaling, positions = _rope_scaling(name, settings), settings["max_position_embeddings"]
    if isinstance(scaling, YarnRopeScaling):
        # Qwen's instructions for long texts add the scaling, and leave the length as it was.
        positions = max(positions, int(scaling.factor * scaling.original_max_position_embeddings))
    return ModelConfig(
        name=name,
        folder=str(folder),
        architecture=(settings.get("architectures") or [""])[0],
        stored_dtype=settings.get("dtype") or "float32",
        vocab_size=settings["vocab_size"],
        hidden_size=settings["hidden_size"],
        intermediate_size=settings["intermediate_size"],
        num_layers=settings["num_hidden_layers"],
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=settings.get("head_dim", settings["hidden_size"] // num_heads),
        norm_eps=settings["rms_norm_eps"],
        rope_theta=float(settings["rope_theta"]),
        rope_scaling=scaling,
        max_positions=positions,
        tied_embeddings=settings["tie_word_embeddings"],
    )


def _rope_scaling(name: str, settings: Settings) -> RopeScaling | None:
    kind = settings.get("rope_type", "default")
    if kind == "default":
        return None
    if kind not in ("llama3", "yarn"):
        raise LaunchError(f"{name} uses {kind!r} RoPE scaling. Supported: llama3, yarn.")
    given = {key: value for key, value in settings.items() if value is not None}
    try:
        if kind == "llama3":
            return msgspec.convert(given, Llama3RopeScaling)
        _refuse_others(name, given, mscale=None, mscale_all_dim=None)
        sharpening = 1 + 0.1 * math.log(max(given.get("factor", 1), 1))  # as in YaRN's paper
        return msgspec.convert({"attention_factor": sharpening} | given, YarnRopeScaling)
    except msgspec.ValidationError as error:
        raise LaunchError(f"{name} has unusable RoPE scaling: {error}") from error


def _eos_token_ids(folder: Path, from_config: int | list[int] | None) -> tuple[int, ...]:
    """Chat models often name their end-of-turn token in the generation config alone."""
    from transformers import GenerationConfig

    named = [from_config]
    if (path := folder / "generation_config.json").exists():
        try:
            named.append(GenerationConfig.from_pretrained(folder).eos_token_id)
        except (OSError, TypeError, ValueError) as error:
            raise LaunchError(f"Cannot read {path}: {error}") from error
    groups = ([ids] if isinstance(ids, int) else ids or [] for ids in named)
    return tuple(sorted({token for group in groups for token in group}))
