"""RoPE's settings, wherever a config keeps them. Each is applied, or refused by name."""

import math
from typing import Annotated

import msgspec

from srt.errors import LaunchError
from srt.weights.settings_files import PositiveFloat, Settings, unsupported, without

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_GROUPS = ("rope_parameters", "rope_scaling")  # their names in transformers 5 and 4
ROPE_KEYS = (*_TOP_LEVEL, *_GROUPS)

# The one value under which a key changes nothing, for the kinds of scaling that do not read it.
_NEUTRAL = {"partial_rotary_factor": 1, "factor": 1, "attn_factor": 1, "extrapolation_factor": 1}
# These say how the model was trained.
_NOTES = ("finetuned", "original_max_position_embeddings")

# These lay an image's three axes over the frequencies. A text has the same position on all three.
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")

_Length = Annotated[int, msgspec.Meta(gt=0)]
_Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]


class Llama3RopeScaling(msgspec.Struct, frozen=True, tag_field="rope_type", tag="llama3"):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: _Length


class YarnRopeScaling(msgspec.Struct, frozen=True, tag_field="rope_type", tag="yarn"):
    factor: PositiveFloat
    original_max_position_embeddings: _Length
    attention_factor: PositiveFloat  # on queries and on keys
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True


class ProportionalRope(msgspec.Struct, frozen=True, tag_field="rope_type", tag="proportional"):
    """The frequencies are the whole head's, and only this share of them, the fastest, turn."""

    partial_rotary_factor: _Fraction = 1.0


RopeScaling = Llama3RopeScaling | YarnRopeScaling | ProportionalRope


class Rope(msgspec.Struct, frozen=True):
    theta: PositiveFloat = msgspec.field(default=10_000.0, name="rope_theta")
    scaling: RopeScaling | None = None
    # Of a head's width, from its start, that is rotated.
    fraction: _Fraction = msgspec.field(default=1.0, name="partial_rotary_factor")


class _YarnFactors(msgspec.Struct):
    factor: PositiveFloat
    attention_factor: PositiveFloat | None = None  # transformers' key, which replaces YaRN's own
    attn_factor: PositiveFloat | None = None  # SGLang's and vLLM's, which multiplies it


def read_rope(
    name: str, settings: Settings, default_theta: float, default_fraction: float | None = None
) -> Rope:
    """`default_fraction` is for a family that may rotate only a part of each head."""
    positions = settings["max_position_embeddings"]
    given = {"rope_theta": default_theta, "original_max_position_embeddings": positions}
    given |= _gather(name, settings)
    kind = given.pop("rope_type", "default")
    scaling: RopeScaling | None = None
    try:
        plain = {"rope_theta": given["rope_theta"]}
        if default_fraction is not None:
            plain["partial_rotary_factor"] = given.get("partial_rotary_factor", default_fraction)
        rope = msgspec.convert(plain, Rope)
        if kind == "llama3":
            scaling = msgspec.convert(given, Llama3RopeScaling)
        elif kind == "yarn":
            given = without(given, "attn_factor") | {"attention_factor": _attention_factor(given)}
            scaling = msgspec.convert(given, YarnRopeScaling)
        elif kind == "proportional" and default_fraction is None:
            scaling = msgspec.convert(given, ProportionalRope)
        elif kind != "default":
            raise LaunchError(f"{name} uses {kind!r} RoPE scaling. Supported: llama3, yarn.")
    except ValueError as error:  # msgspec's errors too
        raise LaunchError(f"{name} has unusable RoPE settings: {error}") from error

    applied = (
        *plain,
        *(_FOR_IMAGES if default_fraction else ()),
        *(scaling.__struct_fields__ if scaling else ()),
    )
    for key, value in without(given, *applied, *_NOTES).items():
        if value != _NEUTRAL.get(key):
            raise unsupported(name, f"{key} of its {kind} RoPE", value)
    return msgspec.structs.replace(rope, scaling=scaling)


def for_text(settings: Settings) -> Settings:
    """Without the keys that matter only to images."""
    groups = (key for key in _GROUPS if isinstance(settings.get(key), dict))
    return settings | {key: without(settings[key], *_FOR_IMAGES) for key in groups}


def scaling_settings(scaling: RopeScaling | None) -> Settings | None:
    """A config's `rope_scaling`, which means the same to transformers, SGLang and vLLM."""
    settings: Settings | None = msgspec.to_builtins(scaling)
    if settings and isinstance(scaling, YarnRopeScaling):
        ratio = scaling.attention_factor / _yarn_magnitude(scaling.factor)
        return settings if ratio == 1 else settings | {"attn_factor": ratio}
    return settings


def _gather(name: str, settings: Settings) -> Settings:
    """All in one place. transformers would drop `rope_parameters`, theta and all, for a
    `rope_scaling` that was added beside it."""
    places = {"": {key: settings.get(key) for key in _TOP_LEVEL}}
    for group in _GROUPS:
        places[f"{group}."] = settings.get(group) or {}
        if not isinstance(places[f"{group}."], dict):
            raise unsupported(name, group, settings[group])
    gathered: Settings = {}
    paths: dict[str, str] = {}
    for prefix, place in places.items():
        for written, value in place.items():
            key = "rope_type" if written == "type" else written
            if value is None or (key, value) == ("rope_type", "default"):
                continue
            if key in gathered and gathered[key] != value:
                raise LaunchError(
                    f"{name} sets {paths[key]} to {gathered[key]!r} and {prefix}{written} to "
                    f"{value!r}. Remove the one that is wrong."
                )
            gathered[key], paths[key] = value, prefix + written
    return gathered


def _attention_factor(given: Settings) -> float:
    factors = msgspec.convert(given, _YarnFactors)
    scaled = _yarn_magnitude(factors.factor) * (factors.attn_factor or 1)
    if factors.attention_factor is None:
        return scaled
    if factors.attn_factor and not math.isclose(factors.attention_factor, scaled, rel_tol=1e-3):
        raise ValueError(
            f"attention_factor is {factors.attention_factor}, and attn_factor makes it "
            f"{scaled:.4f}. Remove the one that is wrong."
        )
    return factors.attention_factor


def _yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))  # as in YaRN's paper
