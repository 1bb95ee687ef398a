"""DFlash and DFlash 2, which draft a whole block of tokens in one pass."""

from pathlib import Path
from typing import Self

import msgspec

from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.models.heads.base import Head, HeadParts, Tensors
from srt.models.heads.configs import HeadConfig, Size
from srt.models.heads.formats.dflash_layouts import describe, is_block_drafter
from srt.models.heads.formats.eagle3 import check_drafted_tokens, drafted_tokens
from srt.models.heads.formats.eagle_layouts import (
    LEFT_FROM_TRAINING,
    layer_shapes,
    verifier_name,
    warn_of_another_target,
)
from srt.models.heads.tensor_files import Shapes, check_tensors, read_tensors, tensor_names
from srt.weights.settings_files import Settings

CONVOLVED = ("attention_conv", "mlp_conv")  # a layer's modules, around its two parts

_MUSE_NAMES = {
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
}
_SEPARATE_MASK_EMBEDDING = "mask_embedding.pt"
_EMBEDDING, _LM_HEAD = "embed_tokens.weight", "lm_head.weight"


class Convolution(msgspec.Struct, frozen=True):
    """Over a block's rows, with taps that each row makes for itself. See `Ops.block_conv`."""

    taps: Size
    group_size: Size


class Selector(msgspec.Struct, frozen=True):
    """Rescores each row's `top_k` best tokens by the token before."""

    rank: Size
    top_k: Size


class DFlashConfig(HeadConfig, frozen=True, kw_only=True):
    kind = "dflash"

    block_size: Size  # the rows that it was trained with, the root's included
    mask_token_id: int
    samples_from_anchor: bool  # row j scores the token after its position, and not the one at it
    causal_layers: tuple[bool, ...]  # in the others a row sees the whole block
    windows_move: bool  # with the row. Otherwise all of a block's rows see the same context
    draft_vocab_size: Size
    convolution: Convolution | None = None
    selector: Selector | None = None
    has_embedding: bool = False
    borrows_lm_head: bool = True

    @classmethod
    def detect(cls, folder: Path, settings: Settings) -> bool:
        return is_block_drafter(settings)

    @classmethod
    def read(
        cls, folder: Path, settings: Settings, target: ModelConfig
    ) -> tuple[Self, ModelConfig]:
        try:
            keys, model, feature_layers, causal, windows_move = describe(folder, settings, target)
            named = verifier_name(settings)
        except LaunchError:
            raise
        except Exception as error:  # a value of the wrong type fails wherever it is first used
            raise LaunchError(f"{folder / 'config.json'}: {error}") from error
        for key, own, targets in (
            ("hidden_size", model.hidden_size, target.hidden_size),
            ("target_hidden_size", keys.target_hidden_size, target.hidden_size),
            ("vocab_size", model.vocab_size, target.vocab_size),
            ("num_target_layers", keys.num_target_layers, target.num_layers),
        ):
            if own not in (None, targets):
                raise LaunchError(
                    f"The head in {folder} is for {named or 'another model'}: its {key} is {own}, "
                    f"and {target.name} needs {targets}."
                )
        warn_of_another_target(named, target)
        convolution = Convolution(keys.conv_kernel_size, keys.conv_group_size)
        selector = Selector(keys.selector_rank, keys.selector_top_k)
        names = tensor_names(folder)
        head = cls(
            target_hidden_size=target.hidden_size,
            feature_layers=feature_layers,
            block_size=keys.block_size,
            mask_token_id=keys.mask_token_id,
            samples_from_anchor=keys.sample_from_anchor,
            causal_layers=causal,
            windows_move=windows_move,
            draft_vocab_size=keys.draft_vocab_size or model.vocab_size,
            convolution=convolution if convolution.taps else None,
            selector=selector if selector.rank else None,
            has_embedding=_EMBEDDING in names,
            borrows_lm_head=_LM_HEAD not in names,
        )
        head._check(folder, model)
        return head, model

    def _check(self, folder: Path, model: ModelConfig) -> None:
        name, tokens = f"The head in {folder}", model.vocab_size
        if self.mask_token_id >= tokens:
            raise LaunchError(f"{name} sets mask_token_id outside its {tokens} tokens.")
        if self.draft_vocab_size > tokens:
            raise LaunchError(f"{name} sets draft_vocab_size above its {tokens} tokens.")
        if (it := self.convolution) and (not it.group_size or model.hidden_size % it.group_size):
            raise LaunchError(f"{name}'s conv_group_size does not divide its hidden_size.")
        if self.selector and not 0 < self.selector.top_k <= self.draft_vocab_size:
            raise LaunchError(f"{name}'s selector_top_k must be 1 to {self.draft_vocab_size}.")
        if (folder / _SEPARATE_MASK_EMBEDDING).exists():
            raise LaunchError(f"{name} has a {_SEPARATE_MASK_EMBEDDING}, which is not supported.")

    @property
    def first_scoring_row(self) -> int:
        return 0 if self.samples_from_anchor else 1

    def shapes(self, model: ModelConfig) -> Shapes:
        shapes = layer_shapes(model) | self._own_shapes(model)
        if self.draft_vocab_size != model.vocab_size:
            shapes["d2t"] = (self.draft_vocab_size,)
        return shapes

    def _own_shapes(self, model: ModelConfig) -> Shapes:
        hidden = model.hidden_size
        shapes: Shapes = {"fc.weight": (hidden, len(self.feature_layers) * hidden)}
        shapes["hidden_norm.weight"] = shapes["norm.weight"] = (hidden,)
        if conv := self.convolution:
            taps = 2 * conv.taps * hidden // conv.group_size
            for module in (f"layers.{i}.{it}" for i in range(model.num_layers) for it in CONVOLVED):
                shapes[f"{module}.base_kernel"] = (2, conv.taps, hidden)
                shapes[f"{module}.kernel_projection.weight"] = (taps, hidden)
        if selector := self.selector:
            shapes["candidate_selector.hidden_projection.weight"] = (selector.rank, hidden)
            for side in ("predecessor", "successor"):
                shapes[f"candidate_selector.{side}_codebook"] = (model.vocab_size, selector.rank)
        return shapes

    def _tables(self, model: ModelConfig) -> Shapes:
        """Without these it borrows the target's."""
        return {
            _EMBEDDING: (model.vocab_size, model.hidden_size),
            _LM_HEAD: (self.draft_vocab_size, model.hidden_size),
        }

    def read_weights(self, folder: Path, model: ModelConfig) -> Tensors:
        stored = read_tensors(folder)
        tensors = {
            name if _MUSE_NAMES.get(name) in stored else _MUSE_NAMES.get(name, name): tensor
            for name, tensor in stored.items()
            if not name.endswith(LEFT_FROM_TRAINING)
        }
        optional = self._tables(model) | {
            "d2t": (self.draft_vocab_size,),
            "t2d": (model.vocab_size,),
        }
        check_tensors(folder, tensors, self.shapes(model), optional)
        check_drafted_tokens(folder, tensors, model)
        return tensors

    def with_own_lm_head(self) -> Self:
        return msgspec.structs.replace(self, borrows_lm_head=False)

    def vocab_size(self, model: ModelConfig) -> int:
        return self.draft_vocab_size

    def weight_bytes(self, model: ModelConfig, itemsize: int, quantization: str | None) -> int:
        """Its embedding counts, though it is dropped if it proves to be a copy of the target's."""
        from srt.models.weight_sizes import layer_bytes, matrix_bytes

        held = self._own_shapes(model) | self._tables(model)
        if not self.has_embedding:
            del held[_EMBEDDING]
        is_whole = self.draft_vocab_size == model.vocab_size
        if self.borrows_lm_head and is_whole and quantization in (None, "unquant"):
            del held[_LM_HEAD]
        return layer_bytes(model, itemsize, quantization) + sum(
            matrix_bytes(shape, itemsize, quantization, name.endswith((_EMBEDDING, "_codebook")))
            for name, shape in held.items()
            if len(shape) == 2
        )

    def build(self, parts: HeadParts) -> Head:
        from srt.models.heads.dflash import DFlashHead

        return DFlashHead(self, parts._replace(token_map=drafted_tokens(parts.tensors)))
