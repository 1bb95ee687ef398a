"""Reads and writes a head's `config.json`, whatever its kind."""

from pathlib import Path
from typing import Any

import msgspec

from srt.errors import LaunchError
from srt.models.config import ModelConfig, load_model_config
from srt.models.heads.configs import GRAFT_FORMAT, GRAFT_VERSION, GraftConfig, HeadConfig
from srt.models.heads.eagle_layouts import eagle_settings, is_eagle_head, read_eagle_config
from srt.models.settings_files import read_object


def is_head(folder: Path) -> bool:
    settings = read_settings(folder)
    return settings.get("format") == GRAFT_FORMAT or is_eagle_head(folder, settings)


def read_head_config(folder: Path, target: ModelConfig) -> tuple[HeadConfig, ModelConfig]:
    """The head and the shape of its layers. A head that cannot serve `target` is refused."""
    settings = read_settings(folder)
    head: HeadConfig
    if settings.get("format") == GRAFT_FORMAT:
        head, model = _read_graft_config(folder, settings, target)
    elif is_eagle_head(folder, settings):
        head, model = read_eagle_config(folder, settings, target)
    else:
        raise LaunchError(
            f"{folder} is not an EAGLE, EAGLE-3 or grafted head. If it is an ordinary small "
            "model, use --speculative-algorithm STANDALONE."
        )
    layers = head.feature_layers
    if not layers or not all(0 <= layer <= target.num_layers for layer in layers):
        raise LaunchError(
            f"The head in {folder} reads the target's layers {list(layers)}, and {target.name} "
            f"has {target.num_layers} layers."
        )
    return head, model


def encode_head_config(head: HeadConfig, model: ModelConfig) -> bytes:
    if isinstance(head, GraftConfig):  # an older one's tensors were brought up to date when read
        settings: Any = msgspec.structs.replace(head, format_version=GRAFT_VERSION)
    else:
        settings = eagle_settings(head, model)
    return msgspec.json.format(msgspec.json.encode(settings)) + b"\n"


def read_settings(folder: Path) -> dict[str, Any]:
    return read_object(folder / "config.json")


def _read_graft_config(
    folder: Path, settings: dict[str, Any], target: ModelConfig
) -> tuple[GraftConfig, ModelConfig]:
    if (version := settings.get("format_version")) not in range(1, GRAFT_VERSION + 1):
        raise LaunchError(
            f"The head in {folder} has format version {version!r}, and this release reads "
            f"versions 1 to {GRAFT_VERSION}. Upgrade Alula."
        )
    try:
        head = msgspec.convert(settings, GraftConfig)
    except msgspec.ValidationError as error:
        raise LaunchError(f"{folder / 'config.json'}: {error}") from error

    # A fine-tune of the head's own target fits; a model of another shape does not.
    expected = (head.target_num_layers, head.target_hidden_size)
    if expected != (target.num_layers, target.hidden_size):
        raise LaunchError(
            f"The head in {folder} is for {head.target.name} ({expected[0]} layers of width "
            f"{expected[1]}), and {target.name} has {target.num_layers} layers of width "
            f"{target.hidden_size}."
        )
    if head.feature_layers[-1:] != (target.num_layers,):
        raise LaunchError(
            f"The head in {folder} reads the target's layers {list(head.feature_layers)}. "
            f"The last must be {target.num_layers}."
        )
    sibling = load_model_config(head.sibling)
    if head.graft_layer >= sibling.num_layers:
        raise LaunchError(
            f"The head in {folder} has graft_layer {head.graft_layer}, and {sibling.name} has "
            f"{sibling.num_layers} layers."
        )
    return head, sibling
