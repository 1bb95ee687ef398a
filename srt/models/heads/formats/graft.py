"""A graft: a small sibling of the target, with the target's features added to its stream."""

from pathlib import Path
from typing import Annotated, Self

import msgspec

from srt.errors import LaunchError
from srt.models.config import ModelConfig, load_model_config
from srt.models.heads.base import Head, HeadParts, Tensors
from srt.models.heads.configs import HeadConfig, Size, TrainedFor, portable_name
from srt.models.heads.correction_factors import HINDSIGHT_DEPTHS, RECALL_TERMS, SMALL_MODEL_FACTORS
from srt.models.heads.tensor_files import Shapes, check_tensors, read_tensors, write_head
from srt.weights.settings_files import Settings

FEATURE_EPS = 1e-6
RECALL, RECALL_SHAPE = "hindsight.recall", (RECALL_TERMS, 2)

_FORMAT = "alula-graft"
# Version 1 has no hindsight.recall and no rejection_share. Up to 2 there is no sibling_revision,
# and the sibling has the target's tokenizer.
_VERSION = 3


class GraftConfig(
    HeadConfig,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="format",
    tag=_FORMAT,
):
    """Also the head's `config.json`, which docs/heads.md describes."""

    kind = "graft"
    has_own_tokenizer = True
    telling_tensors = ("projection.down", "hindsight.own")

    format_version: int = _VERSION
    target: TrainedFor
    target_num_layers: Size
    sibling: str
    sibling_revision: str | None = None
    projection_rank: Size
    graft_layer: Annotated[int, msgspec.Meta(ge=0)]  # projected features join its input
    update_rank: Size  # of the LoRA on the sibling's matrices
    rejection_share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0

    @classmethod
    def untrained(
        cls, target: ModelConfig, sibling: ModelConfig, sibling_revision: str | None = None
    ) -> Self:
        """A new graft. With `untrained_tensors` it drafts as the sibling alone does."""
        check_sibling(sibling)
        layers = target.num_layers
        return cls(
            target=TrainedFor.of(target),
            target_hidden_size=target.hidden_size,
            target_num_layers=layers,
            sibling=portable_name(sibling),
            sibling_revision=sibling_revision,
            feature_layers=(layers // 2, layers * 7 // 8, layers),
            projection_rank=min(384, target.hidden_size),
            graft_layer=sibling.num_layers * 2 // 3,
            update_rank=8,
            rejection_share=SMALL_MODEL_FACTORS.rejection_share,  # examples hold no trees
        )

    @classmethod
    def wrote(cls, settings: Settings) -> bool:
        return settings.get("format") == _FORMAT

    @classmethod
    def read(
        cls, folder: Path, settings: Settings, target: ModelConfig
    ) -> tuple[Self, ModelConfig]:
        if (version := settings.get("format_version")) not in range(1, _VERSION + 1):
            raise LaunchError(
                f"The head in {folder} has format version {version!r}, and this release reads "
                f"versions 1 to {_VERSION}. Upgrade Alula."
            )
        try:
            head = msgspec.convert(settings, cls)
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
        check_sibling(sibling := load_model_config(head.sibling, head.sibling_revision))
        if head.graft_layer >= sibling.num_layers:
            raise LaunchError(
                f"The head in {folder} has graft_layer {head.graft_layer}, and {sibling.name} has "
                f"{sibling.num_layers} layers."
            )
        return head, sibling

    def shapes(self, model: ModelConfig) -> Shapes:
        feature_size = len(self.feature_layers) * self.target_hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "projection.down": (self.projection_rank, feature_size),
            "projection.up": (model.hidden_size, self.projection_rank),
            "projection.bias": (model.hidden_size,),
            "hindsight.target": (HINDSIGHT_DEPTHS,),
            "hindsight.own": (HINDSIGHT_DEPTHS,),
            RECALL: RECALL_SHAPE,
        }
        for index, layer in enumerate(model.layers):
            for key, (outputs, inputs) in layer.matrix_shapes().items():
                shapes[f"layers.{index}.{key}.up"] = (outputs, self.update_rank)
                shapes[f"layers.{index}.{key}.down"] = (self.update_rank, inputs)
        return shapes

    def untrained_tensors(self, model: ModelConfig) -> Tensors:
        import torch

        tensors = {name: torch.zeros(shape) for name, shape in self.shapes(model).items()}
        for side, whose in enumerate(("target", "own")):
            by_depth = [pair[side] for pair in SMALL_MODEL_FACTORS.hindsight]
            tensors[f"hindsight.{whose}"] = torch.tensor(by_depth, dtype=torch.float32)
        tensors[RECALL] = torch.tensor(SMALL_MODEL_FACTORS.recall, dtype=torch.float32)
        return tensors

    def read_weights(self, folder: Path, model: ModelConfig) -> Tensors:
        import torch

        added = {RECALL: torch.zeros(RECALL_SHAPE)} if self.format_version == 1 else {}
        return check_tensors(folder, added | read_tensors(folder), self.shapes(model))

    def build(self, parts: HeadParts) -> Head:
        from srt.models.heads.graft import GraftedHead

        return GraftedHead(self, parts)

    def write(self, folder: Path, model: ModelConfig, tensors: Tensors) -> None:
        """An older head's tensors were brought up to date when they were read."""
        write_head(folder, msgspec.structs.replace(self, format_version=_VERSION), tensors)


def untrainable_family(model: ModelConfig) -> str | None:
    """What keeps every model of its family from being a sibling."""
    parts = {
        "recurrent layers": bool(model.recurrences),
        "Gemma's layers": any(layer.mixer_output_norm for layer in model.layers),
        "attention sinks": any(attention.has_sinks for attention in model.attentions),
    }
    return next((name for name, has in parts.items() if has), None)


def check_sibling(sibling: ModelConfig) -> None:
    if part := untrainable_family(sibling) or (sibling.mixtures and "experts"):
        raise LaunchError(
            f"{sibling.name} has {part}, and a graft's sibling cannot. Train another kind of head, "
            "such as --kind eagle3, or draft with that model as it is: "
            "--speculative-algorithm STANDALONE, with no online learning."
        )
