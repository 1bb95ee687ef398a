"""EAGLE-3. The head reads several of the target's streams, and may draft from fewer tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import msgspec

from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.models.heads.base import Head, HeadParts, Tensors
from srt.models.heads.formats.eagle_layouts import EAGLE3_SWITCHES, NORM_VARIANTS, EagleConfig
from srt.models.heads.tensor_files import Shapes, check_token_ids, tensor_names, write_head
from srt.weights.settings_files import Settings

if TYPE_CHECKING:
    from torch import Tensor

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(EagleConfig, frozen=True, kw_only=True):
    kind = "eagle3"
    uses_own_embedding = True
    telling_tensors = ("fc.weight", "layers.0.hidden_norm.weight")
    only_supported: ClassVar[Settings] = dict.fromkeys(EAGLE3_SWITCHES, True) | {
        "layernorms": False
    }

    norm_before_fc: bool = False  # one norm over the joined features
    fc_norm: bool = False  # one norm for each feature
    norm_before_residual: bool = False
    norm_output: bool = False  # deeper steps get the output after the final norm

    @classmethod
    def detect(cls, folder: Path, settings: Settings) -> bool:
        norms = tensor_names(folder) & {"layers.0.hidden_norm.weight", "norm.weight"}
        return bool(norms) and super().detect(folder, settings)

    @classmethod
    def default_feature_layers(cls, target: ModelConfig) -> tuple[int, ...]:
        layers = target.num_layers
        return min(2, layers), layers // 2, max(layers - 3, 0)

    @classmethod
    def _feature_layers(cls, settings: Settings, target: ModelConfig) -> Sequence[int]:
        if not (nested := (settings.get("eagle_config") or {}).get(_LAYER_IDS)):
            return settings.get(_LAYER_IDS) or cls.default_feature_layers(target)
        # These count outputs, but for a few of NVIDIA's, which repeat the list of inputs there.
        are_inputs = nested == settings.get(_LAYER_IDS) or target.num_layers in nested
        return nested if are_inputs else [index + 1 for index in nested]

    @classmethod
    def _fields(cls, settings: Settings, options: Settings, names: set[str]) -> Settings:
        keys = ("target_hidden_size", "draft_vocab_size", *NORM_VARIANTS)
        fields = {key: options[key] for key in keys if options.get(key)}
        if options.get("use_aux_norm"):  # its earlier name
            fields["fc_norm"] = True
        # Only SGLang reads this key.
        return fields | {"fc_bias": bool(options.get("bias")) and "fc.bias" in names}

    def shapes(self, model: ModelConfig) -> Shapes:
        shapes, hidden = super().shapes(model), model.hidden_size
        features = len(self.feature_layers)
        feature_size = features * self.target_hidden_size
        for spec in model.layers[0].weights():
            if spec.key == "qkv":  # it reads [token ; feature]
                shapes[f"layers.0.{spec.name}"] = (spec.shape[0], 2 * hidden)
        shapes["fc.weight"] = (hidden, feature_size)
        shapes["layers.0.hidden_norm.weight"] = shapes["norm.weight"] = (hidden,)
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (feature_size,)
        if self.fc_norm:
            shapes |= {f"fc_norm.{i}.weight": (self.target_hidden_size,) for i in range(features)}
        if self.draft_vocab_size != model.vocab_size:
            shapes["d2t"] = (self.draft_vocab_size,)
        if self.draft_vocab_size != model.vocab_size or hidden != self.target_hidden_size:
            shapes["lm_head.weight"] = (self.draft_vocab_size, hidden)
        if hidden != self.target_hidden_size:
            shapes["embed_tokens.weight"] = (model.vocab_size, hidden)
        return shapes

    def optional_shapes(self, model: ModelConfig) -> Shapes:
        maps: Shapes = {"d2t": (self.draft_vocab_size,), "t2d": (model.vocab_size,)}
        return super().optional_shapes(model) | maps

    def read_weights(self, folder: Path, model: ModelConfig) -> Tensors:
        tensors = super().read_weights(folder, model)
        tensors.pop("t2d", None)  # d2t says the same
        check_drafted_tokens(folder, tensors, model)
        return tensors

    def build(self, parts: HeadParts) -> Head:
        from srt.models.heads.eagle import Eagle3Head

        return Eagle3Head(self, parts._replace(token_map=drafted_tokens(parts.tensors)))

    def write(self, folder: Path, model: ModelConfig, tensors: Tensors) -> None:
        settings = self.flat_settings(model) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            # Only with none does SGLang borrow the target's output layer.
            "draft_vocab_size": self.draft_vocab_size if "lm_head.weight" in tensors else None,
            "target_hidden_size": self.target_hidden_size,
            # SGLang reads eagle_config. vLLM would take those ids for inputs, but prefers the next.
            "eagle_config": {_LAYER_IDS: [index - 1 for index in self.feature_layers]},
            _LAYER_IDS: self.feature_layers,
        }
        switches = msgspec.structs.asdict(self) | {"bias": self.fc_bias}
        settings |= {key: True for key in ("bias", *NORM_VARIANTS) if switches[key]}
        write_head(folder, settings, _in_stored_layout(tensors, model))

    @classmethod
    def wrote(cls, settings: Settings) -> bool:
        return "alula" in settings and "draft_vocab_size" in settings


def drafted_tokens(tensors: Tensors) -> "Tensor | None":
    """The target's id for each of the head's logits. d2t holds offsets."""
    offsets = tensors.get("d2t")
    return None if offsets is None else offsets.long() + offsets.new_tensor(range(len(offsets)))


def check_drafted_tokens(folder: Path, tensors: Tensors, model: ModelConfig) -> None:
    if (token_ids := drafted_tokens(tensors)) is not None:
        check_token_ids(token_ids, model.vocab_size, f"d2t in {folder}")
        if len(token_ids.unique()) < len(token_ids):
            raise LaunchError(f"d2t in {folder} names a token twice.")


def _in_stored_layout(tensors: Tensors, model: ModelConfig) -> Tensors:
    first_layer = "midlayer." if model.num_layers == 1 else "layers.0."
    stored = {name.replace("layers.0.", first_layer): value for name, value in tensors.items()}
    if (token_ids := drafted_tokens(stored)) is None:
        return stored
    if token_ids.tolist() == [*range(model.vocab_size)]:
        del stored["d2t"]  # vLLM refuses one for a whole vocabulary
    else:
        stored["t2d"] = token_ids.new_zeros(model.vocab_size).bool()
        stored["t2d"][token_ids] = True
    return stored
