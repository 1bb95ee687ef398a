"""What the EAGLE formats share: the original, SpecForge and speculators layouts of a config."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from srt.errors import LaunchError
from srt.layers.mlp import Mlp
from srt.layers.rope import scaling_settings
from srt.models import llama
from srt.models.config import ModelConfig, describe_decoder, with_defaults
from srt.models.families import FAMILIES
from srt.models.family import FULL_ATTENTION, SLIDING_ATTENTION
from srt.models.heads.base import Tensors
from srt.models.heads.configs import HeadConfig
from srt.models.heads.tensor_files import (
    Shapes,
    check_tensors,
    read_tensors,
    stored_names,
    tensor_names,
)
from srt.models.unapplied_keys import refuse_unapplied
from srt.weights.formats.settings import stated_formats
from srt.weights.settings_files import Settings, differences, unsupported

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of the "alula" entry in the config
NORM_VARIANTS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")  # EAGLE-3's
# They are all on in EAGLE-3 and off in EAGLE-1, and no mixture is supported.
EAGLE3_SWITCHES = (
    "use_aux_hidden_state",
    "use_input_layernorm_in_first_layer",
    "use_last_layernorm",
)

WINDOW_KEYS = ("sliding_window", "use_sliding_window", "layer_types")
# In an architecture's name. It drafts many tokens in a pass, from tensors much like EAGLE-3's.
_PARALLEL_EAGLE = "PEagle"
# Some trainers also save what they made their labels with, and the RoPE that the config gives.
LEFT_FROM_TRAINING = ("verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")


class EagleConfig(HeadConfig, frozen=True, kw_only=True):
    only_supported: ClassVar[Settings]  # any other value of these options is refused
    uses_own_embedding: ClassVar[bool]  # if it has one

    draft_vocab_size: int
    fc_bias: bool = False

    @classmethod
    def detect(cls, folder: Path, settings: Settings) -> bool:
        """Many heads call themselves LlamaForCausalLM, so tensors decide. One may be missing."""
        names = tensor_names(folder)
        end_norms = names & {"layers.0.input_layernorm.weight", "norm.weight"}
        return (
            "speculators_model_type" in settings
            or not names.isdisjoint(("fc.weight", "layers.0.hidden_norm.weight"))
            or (not end_norms and "layers.0.post_attention_layernorm.weight" in names)
        )

    @classmethod
    def read(
        cls, folder: Path, settings: Settings, target: ModelConfig
    ) -> tuple[Self, ModelConfig]:
        try:
            head, model = cls._describe(folder, settings, target)
            named = head.target.name if head.target else verifier_name(settings)
        except LaunchError:
            raise
        except Exception as error:  # a value of the wrong type fails wherever it is first used
            raise LaunchError(f"{folder / 'config.json'}: {error}") from error

        expected = (head.target_hidden_size, model.vocab_size)
        if expected != (target.hidden_size, target.vocab_size):
            raise LaunchError(
                f"The head in {folder} is for {named or 'another model'} (width {expected[0]}, "
                f"{expected[1]} tokens), and {target.name} has width {target.hidden_size} and "
                f"{target.vocab_size} tokens."
            )
        if not head.target:
            warn_of_another_target(named, target)
        return head, model

    @classmethod
    def _describe(
        cls, folder: Path, settings: Settings, target: ModelConfig
    ) -> tuple[Self, ModelConfig]:
        name, names = f"The head in {folder}", tensor_names(folder)
        layer = settings.get("transformer_layer_config") or settings
        options = layer | settings | (settings.get("eagle_config") or {})
        only_supported = cls.only_supported | {
            "speculators_model_type": cls.kind,
            "use_mtp_layernorm": False,
            "parallel_draft_step": 1,
        }
        for key, supported in only_supported.items():
            if options.get(key) not in (None, supported):
                raise unsupported(name, key, options[key])
        for architecture in settings.get("architectures") or ():
            if _PARALLEL_EAGLE in architecture:
                raise unsupported(name, "architectures", architecture)
        outside = differences(options, layer)
        if places := stated_formats(folder, layer | outside):
            raise LaunchError(f"{name} has a {min(places)}. Quantized heads are not supported.")
        refuse_unapplied(name, outside)

        window = {key: value for key, value in outside.items() if key in WINDOW_KEYS}
        model = _describe_layers(name, folder, layer | window, names)
        fields = {
            "target": _trained_for(folder, settings),
            "target_hidden_size": model.hidden_size,
            "feature_layers": cls._feature_layers(settings, target),
            "draft_vocab_size": model.vocab_size,
        }
        return msgspec.convert(fields | cls._fields(settings, options, names), cls), model

    @classmethod
    def default_feature_layers(cls, target: ModelConfig) -> tuple[int, ...]:
        return (target.num_layers,)

    @classmethod
    def _feature_layers(cls, settings: Settings, target: ModelConfig) -> Sequence[int]:
        return cls.default_feature_layers(target)

    @classmethod
    def _fields(cls, settings: Settings, options: Settings, names: set[str]) -> Settings:
        """The format's own. `options` is `settings` with its nested objects laid flat."""
        raise NotImplementedError

    def shapes(self, model: ModelConfig) -> Shapes:
        return layer_shapes(model) | ({"fc.bias": (model.hidden_size,)} if self.fc_bias else {})

    def optional_shapes(self, model: ModelConfig) -> Shapes:
        """Without them the head borrows the target's embedding and output layer."""
        return {
            "embed_tokens.weight": (model.vocab_size, model.hidden_size),
            "lm_head.weight": (self.draft_vocab_size, model.hidden_size),
        }

    def read_weights(self, folder: Path, model: ModelConfig) -> Tensors:
        stored = read_tensors(folder).items()
        tensors = {name: it for name, it in stored if not name.endswith(LEFT_FROM_TRAINING)}
        return check_tensors(folder, tensors, self.shapes(model), self.optional_shapes(model))

    def vocab_size(self, model: ModelConfig) -> int:
        return self.draft_vocab_size

    def weight_bytes(self, model: ModelConfig, itemsize: int, quantization: str | None) -> int:
        """Most heads borrow the target's embedding, but one of another width cannot."""
        from srt.models.weight_sizes import layer_bytes, table_bytes

        sizing = (model, itemsize, quantization)
        embedded = 0 if model.hidden_size == self.target_hidden_size else model.vocab_size
        return layer_bytes(*sizing) + table_bytes(*sizing, self.draft_vocab_size + embedded)

    def flat_settings(self, model: ModelConfig) -> Settings:
        """The flat layout, which SGLang and vLLM read too."""
        attention, windows = model.attentions[0], [it.window for it in model.attentions]
        mlp = model.layers[0].feed_forward
        assert isinstance(mlp, Mlp)  # a head's layers are Llama's
        assert attention.rope is not None
        settings: Settings = {
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": model.hidden_size,
            "intermediate_size": mlp.intermediate_size,
            "num_hidden_layers": model.num_layers,
            "num_attention_heads": model.num_heads,
            "num_key_value_heads": model.num_kv_heads,
            "head_dim": model.head_size,
            "rms_norm_eps": model.norm_eps,
            "rope_theta": attention.rope.theta,
            "rope_scaling": scaling_settings(attention.rope.scaling),
            "max_position_embeddings": model.max_positions,
            "vocab_size": model.vocab_size,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }
        if attention.qkv_bias:  # transformers' key gives the output matrix a bias too
            settings["attention_bias" if attention.out_bias else "qkv_bias"] = True
        if any(windows):
            settings["use_sliding_window"] = True
            settings["sliding_window"] = next(filter(None, windows))
            settings["layer_types"] = [
                SLIDING_ATTENTION if window else FULL_ATTENTION for window in windows
            ]
        if self.target:
            settings["alula"] = {"format_version": FORMAT_VERSION, "target": self.target}
        return settings


def layer_shapes(model: ModelConfig) -> Shapes:
    return {
        f"layers.{index}.{spec.name}": spec.shape
        for index, layer in enumerate(model.layers)
        for spec in layer.weights()
    }


def verifier_name(settings: Settings) -> str:
    """Of the target, in the speculators layout. Empty in the others."""
    verifier = (settings.get("speculators_config") or {}).get("verifier") or {}
    return str(verifier.get("name_or_path") or "")


def warn_of_another_target(named: str, target: ModelConfig) -> None:
    """A copy or a fine-tune has another name too, so a name alone refuses nothing."""
    if named and _short_name(named) not in _short_name(target.name):
        logger.warning(
            "The head was made for %s. It will guess well only if %s is close to that",
            named,
            target.name,
        )


def _describe_layers(name: str, folder: Path, layer: Settings, names: set[str]) -> ModelConfig:
    runs_as_llama = any("Llama" in it for it in layer.get("architectures") or ())
    kind = layer.get("model_type", "llama")
    family = next(
        (it for it in FAMILIES if it.named_by_eagle_heads and it.model_type == kind), None
    )
    if not (family or runs_as_llama):
        raise unsupported(name, "model_type", kind)
    settings = with_defaults(folder, layer, llama.FAMILY)
    # Code that writes "midlayer" has one layer, and some of its configs keep the target's count.
    if any("midlayer." in it for it in stored_names(folder)):
        settings["num_hidden_layers"] = 1
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = kinds[: settings["num_hidden_layers"]]

    # Heads for Qwen2 have biases whatever their configs say, so the tensors decide.
    biased = {part for part in "qkvo" if f"layers.0.self_attn.{part}_proj.bias" in names}
    for key in ("qkv_bias", "attention_bias"):
        if settings.get(key) and not biased:
            raise LaunchError(f"{name} sets {key}, and has no layers.0.self_attn.q_proj.bias.")
    model = describe_decoder(name, folder, settings, family or llama.FAMILY)
    plain = {"qkv_bias": bool(biased), "out_bias": "o" in biased, "qk_norm_eps": None}
    layers = tuple(it.with_mixer(**plain) for it in model.layers)
    return msgspec.structs.replace(model, name=str(folder), layers=layers)


def _trained_for(folder: Path, settings: Settings) -> Settings | None:
    if (entry := settings.get("alula")) is None:
        return None
    if (version := entry.get("format_version")) != FORMAT_VERSION:
        raise LaunchError(
            f'The "alula" entry in {folder / "config.json"} has format_version {version!r}, and '
            f"this release knows only {FORMAT_VERSION}. Upgrade Alula."
        )
    return entry.get("target")


def _short_name(name: str) -> str:
    return Path(name).name.lower().removeprefix("meta-")
