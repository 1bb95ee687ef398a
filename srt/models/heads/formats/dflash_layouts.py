"""Reads a DFlash config in z-lab's layout, in speculators', or in Muse Glimmer's flat form.

The layers are dense Qwen3's in all three. They differ in where the keys are, in how they count the
target's layers, and in what a window means.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from srt.errors import LaunchError
from srt.layers.rope import for_text
from srt.models import llama, qwen3
from srt.models.config import ModelConfig, describe_decoder, with_defaults
from srt.models.family import FULL_ATTENTION, SLIDING_ATTENTION, Count, read_keys
from srt.models.heads.formats.eagle_layouts import WINDOW_KEYS
from srt.models.unapplied_keys import refuse_unapplied
from srt.weights.formats.settings import stated_formats
from srt.weights.settings_files import PositiveFloat, Settings, differences, unsupported, without

_MUSE, _MUSE_THETA = "muse_glimmer_assistant", 500_000.0
_SPECULATORS_TYPE, _SPECULATORS_LAYERS = "speculators_model_type", "transformer_layer_config"
_OWN = "dflash_config"
_ARCHITECTURES = ("DFlashDraftModel", "DFlashSpeculator", "MuseGlimmerAssistantModel")
_SECOND_ARCHITECTURE = "DFlash2DraftModel"
_DEFAULTS_OF = {  # by model_type
    "qwen3": qwen3.FAMILY,
    "llama": llama.FAMILY,
    _MUSE: dataclasses.replace(qwen3.FAMILY, model_type=_MUSE),
}
# Any other key of dflash_config that is set names a variant, such as Domino's or a sink.
_NEUTRAL = {"use_aux_hidden_state": True, "attention_mode": "gqa"}
_OF_TRAINING = ("num_anchors", "loss_decay_gamma", "mask_token")  # these change no logit

_Index = Annotated[int, msgspec.Meta(ge=0)]


class BlockKeys(msgspec.Struct, kw_only=True):
    """They may be at the top level or in dflash_config."""

    block_size: Annotated[int, msgspec.Meta(ge=2)]
    mask_token_id: _Index
    sample_from_anchor: bool = False
    target_layer_ids: list[_Index] | None = None  # the streams that leave these layers
    aux_hidden_state_layer_ids: list[_Index] | None = None  # those that enter these
    num_target_layers: Count | None = None
    target_hidden_size: Count | None = None
    draft_vocab_size: Count | None = None

    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None
    use_swa: bool = False
    swa_window_size: Count | None = None

    input_embedding_scale: PositiveFloat | None = None
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0, lt=1e38)] = 0.0

    conv_kernel_size: _Index = 0
    conv_group_size: _Index = 16
    selector_rank: _Index = 0
    selector_top_k: _Index = 16


class Described(NamedTuple):
    keys: BlockKeys
    model: ModelConfig  # a layer's window is that of a block's first row, its own key included
    feature_layers: tuple[int, ...]  # as in HeadConfig
    causal_layers: tuple[bool, ...]
    windows_move: bool  # with the row. Otherwise all of a block's rows see the same context


def is_block_drafter(settings: Settings) -> bool:
    """DSpark too, so that it is refused by its name."""
    named = f"{settings.get(_SPECULATORS_TYPE)} {settings.get('architectures')}".lower()
    is_named = "dflash" in named or "dspark" in named
    return is_named or _OWN in settings or settings.get("model_type") == _MUSE


def describe(folder: Path, settings: Settings, target: ModelConfig) -> Described:
    name = f"The head in {folder}"
    layer = _object(name, settings, _SPECULATORS_LAYERS) or settings
    is_speculators, is_muse = _SPECULATORS_TYPE in settings, layer.get("model_type") == _MUSE
    keys = _block_keys(name, settings, layer, _is_second_version(name, settings))
    outside = differences(settings, layer)
    if places := stated_formats(folder, layer | outside):
        raise LaunchError(f"{name} has a {min(places)}. Quantized heads are not supported.")
    refuse_unapplied(name, without(outside, *BlockKeys.__struct_fields__))

    layer = layer | {key: outside[key] for key in WINDOW_KEYS if key in outside}
    model = _describe_layers(name, folder, layer, keys, target)
    if is_speculators or is_muse:  # their windows do not count a row's own key
        pairs = zip(model.layers, model.attentions, strict=True)
        wider = (it.with_mixer(window=own.window and own.window + 1) for it, own in pairs)
        model = replace(model, layers=tuple(wider))
    # z-lab's Gemma drafters take the embeddings scaled as the target's are, and speculators' bare.
    usual_scale = 1.0 if is_speculators or not target.model_type.startswith("gemma") else None
    model = replace(
        model,
        embedding_multiplier=keys.input_embedding_scale
        or usual_scale
        or target.embedding_multiplier,
        logit_multiplier=keys.output_multiplier,
        logit_cap=keys.final_logit_softcapping or None,
    )
    stated = keys.causal if keys.is_causal is None else keys.is_causal
    slides_causally = not (is_muse or keys.sliding_window_non_causal or _adds_windows(keys, layer))
    causal_layers = tuple(
        bool(it.window and slides_causally) if stated is None else stated for it in model.attentions
    )
    return Described(keys, model, _feature_layers(name, keys), causal_layers, not is_speculators)


def _object(name: str, settings: Settings, key: str) -> Settings:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise unsupported(name, key, value)
    return value


def _is_second_version(name: str, settings: Settings) -> bool:
    if (kind := settings.get(_SPECULATORS_TYPE)) not in (None, "dflash", "dflash2"):
        raise unsupported(name, _SPECULATORS_TYPE, kind)
    if not isinstance(architectures := settings.get("architectures") or [], list):
        raise unsupported(name, "architectures", architectures)
    for architecture in architectures:
        if architecture not in (*_ARCHITECTURES, _SECOND_ARCHITECTURE):
            raise unsupported(name, "architectures", architecture)
    return kind == "dflash2" or _SECOND_ARCHITECTURE in architectures


def _block_keys(name: str, settings: Settings, layer: Settings, is_second: bool) -> BlockKeys:
    known, own = BlockKeys.__struct_fields__, _object(name, settings, _OWN)
    for key, value in without(own, *known, *_OF_TRAINING).items():
        if value is not None and (value or None) != _NEUTRAL.get(key):
            raise unsupported(name, f"{_OWN}.{key}", value)
    given: dict[str, Any] = {}
    for place in (own, settings, layer):
        for key in known:
            if (value := place.get(key)) is not None and given.setdefault(key, value) != value:
                raise LaunchError(f"{name} sets {key} twice, to {given[key]!r} and to {value!r}.")
    if is_second:
        given = {"conv_kernel_size": 2, "selector_rank": 256} | given
        given.setdefault("sliding_window_non_causal", _SPECULATORS_TYPE in settings)
    return read_keys(name, given, BlockKeys)


def _feature_layers(name: str, keys: BlockKeys) -> tuple[int, ...]:
    entered = keys.aux_hidden_state_layer_ids
    after = [index + 1 for index in keys.target_layer_ids or ()]
    if not (entered or after):
        raise LaunchError(f"{name} has no target_layer_ids or aux_hidden_state_layer_ids.")
    if entered and after and entered != after:
        raise LaunchError(
            f"{name} has the aux_hidden_state_layer_ids {entered}, which must each be one greater "
            f"than its target_layer_ids {keys.target_layer_ids}."
        )
    return tuple(entered or after)


def _adds_windows(keys: BlockKeys, layer: Settings) -> bool:
    """To layers that are otherwise full ones, and whose rows still see the whole block."""
    return keys.use_swa and SLIDING_ATTENTION not in (layer.get("layer_types") or ())


def _describe_layers(
    name: str, folder: Path, layer: Settings, keys: BlockKeys, target: ModelConfig
) -> ModelConfig:
    if (family := _DEFAULTS_OF.get(kind := str(layer.get("model_type", "qwen3")))) is None:
        raise unsupported(name, "model_type", kind)
    settings = with_defaults(folder, without(layer, _OWN, *BlockKeys.__struct_fields__), family)
    if kind == _MUSE:  # whose config has none of these
        lacking = {"vocab_size": target.vocab_size, "attention_bias": False}
        settings = lacking | {"tie_word_embeddings": False} | settings
        if not (settings.get("rope_parameters") or settings.get("rope_theta")):
            settings["rope_theta"] = _MUSE_THETA

    kinds, count = settings.get("layer_types"), settings["num_hidden_layers"]
    if _adds_windows(keys, layer) or (kind == _MUSE and not kinds):
        kinds = [SLIDING_ATTENTION] * count
    elif not (kinds or settings.get("use_sliding_window")):
        kinds = [FULL_ATTENTION] * count
    window = keys.swa_window_size or layer.get("sliding_window") or settings.get("sliding_window")
    if SLIDING_ATTENTION in (kinds or ()) and not window:
        raise LaunchError(f"{name} has {SLIDING_ATTENTION} layers, and no sliding_window.")
    settings |= {"layer_types": kinds, "sliding_window": window}
    settings = for_text(settings)  # speculators copies the target's mrope_section
    model = describe_decoder(name, folder, without(settings, "is_causal"), qwen3.FAMILY)
    if any(it.window and it.window < keys.block_size for it in model.attentions):
        raise LaunchError(f"{name} has a sliding_window of {window}, less than its block_size.")
    return replace(model, name=str(folder))
