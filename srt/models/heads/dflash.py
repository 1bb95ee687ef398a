"""Runs DFlash. A block is the root and then mask tokens, and its rows score the tokens to come.

The layers never run on the context. Each makes a token's key and value straight from the target's
features at that token.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from srt.backends.layout import TreeLayout
from srt.backends.matrix_ops import OUTPUT_RUN_MULTIPLE
from srt.backends.reference import Weight
from srt.layers.attention import Attention
from srt.models.decoder import stored_lm_head
from srt.models.decoder_layer import DecoderLayer, scaled
from srt.models.heads.base import Head, HeadParts
from srt.models.heads.eagle import copies_the_embedding, layer_source
from srt.models.heads.formats.dflash import CONVOLVED, DFlashConfig
from srt.models.interface import Batch, LayerCache, ModelOutput


class Sight(NamedTuple):
    """What a block's rows see in some layers."""

    is_causal: bool  # otherwise the whole block
    window: int | None  # of the first row, its own key included
    window_moves: bool  # with the row


class _Convolution(NamedTuple):
    projection: Weight
    base: Tensor  # [2, taps, hidden]


class _BlockLayer(NamedTuple):
    layer: DecoderLayer
    attention: Attention
    sight: int  # among the head's
    convolutions: Sequence[_Convolution | None]  # around attention, and around the MLP
    # The last outputs of "qkv", for the context. The op that stores KV wants a few queries too.
    context_qkv: Weight
    context_bias: Tensor | None


class DFlashHead(Head):
    """A batch has blocks of `layout.max_rows` rows, and a view for each of `sights`."""

    def __init__(self, head: DFlashConfig, parts: HeadParts) -> None:
        loader, tensors, target = parts.loader, parts.tensors, parts.target
        self.config, self.format, self._ops = loader.config, head, loader.backend.ops
        self.token_map = None if parts.token_map is None else parts.token_map.to(self._ops.device)
        sights = [
            Sight(is_causal, attention.window, head.windows_move)
            for is_causal, attention in zip(head.causal_layers, self.config.attentions, strict=True)
        ]
        self.sights = [*dict.fromkeys(sights)]
        self._layers = [
            self._load_layer(parts, index, self.sights.index(it)) for index, it in enumerate(sights)
        ]
        self._fc = loader.pack(tensors["fc.weight"])
        self._context_norm = loader.vector(tensors["hidden_norm.weight"])
        self._final_norm = loader.vector(tensors["norm.weight"])

        self._embedding = target.embedding
        if (own := tensors.get("embed_tokens.weight")) is not None:
            # Only the mask's row may have been trained, which a quantized target would not show.
            is_copy = copies_the_embedding(own, self.config, target.config)
            if not is_copy or target.config.quantized:
                self._embedding = loader.pack_table(own)
        self._unembedding = self._load_unembedding(parts)
        if head.selector:
            self._selector = loader.pack(tensors["candidate_selector.hidden_projection.weight"])
            self._predecessors, self._successors = (
                loader.pack_table(tensors[f"candidate_selector.{side}_codebook"])
                for side in ("predecessor", "successor")
            )

    def _load_layer(self, parts: HeadParts, index: int, sight: int) -> _BlockLayer:
        loader, tensors, attention = parts.loader, parts.tensors, self.config.attentions[index]
        layer = loader.layer(index, layer_source(tensors, index))
        convolutions = [
            _Convolution(
                loader.pack(tensors[f"layers.{index}.{module}.kernel_projection.weight"]),
                loader.vector(tensors[f"layers.{index}.{module}.base_kernel"]),
            )
            if self.format.convolution
            else None
            for module in CONVOLVED
        ]
        unwanted = (attention.num_heads - attention.num_kv_heads) * attention.head_size
        kept = slice(0 if unwanted % OUTPUT_RUN_MULTIPLE else unwanted, None)
        weights = layer.loaded.weights
        bias = weights["qkv.bias"][kept].clone() if attention.qkv_bias else None
        qkv = self._ops.output_run(weights["qkv"], kept)
        return _BlockLayer(layer, attention, sight, convolutions, qkv, bias)

    def _load_unembedding(self, parts: HeadParts) -> Weight:
        """It is a large part of a pass, so a low-bit head has a copy in its own precision."""
        loader, target, token_map = parts.loader, parts.target, parts.token_map
        if (own := parts.tensors.get("lm_head.weight")) is not None:
            return loader.pack(own)
        if token_map is not None:
            return loader.pack(stored_lm_head(target.config)[token_map])
        if self.format.borrows_lm_head and not loader.quantization:
            return target.unembedding
        return loader.pack(stored_lm_head(target.config))

    def project(self, features: Tensor) -> Tensor:
        projected = self._ops.linear(features, self._fc)
        return self._ops.add_rms_norm(projected, None, self._context_norm, self.config.norm_eps)[0]

    def store_context(self, features: Tensor, layout: TreeLayout, kv: Sequence[LayerCache]) -> None:
        """From the target's features of some tokens, whose positions and slots `layout` has."""
        ops, context = self._ops, self.project(features)
        for it, (keys, values) in zip(self._layers, kv, strict=True):
            loaded, qkv = it.layer.loaded, ops.linear(context, it.context_qkv)
            if it.context_bias is not None:
                qkv = ops.add_bias(qkv, it.context_bias)
            qkv = it.attention.norm_heads(loaded, qkv)
            ops.rope_store(qkv, loaded.rotations.of(it.attention), keys, values, layout)

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        """With a selector, the output's features are what `transitions` takes. A batch with no
        views is causal, which costs the same."""
        ops, config, layout = self._ops, self.config, batch.layout
        embedded = ops.embed(batch.token_ids, self._embedding)
        update, total = scaled(ops, embedded, config.embedding_multiplier), None
        for it, cache in zip(self._layers, kv, strict=True):
            parts, loaded = it.layer.parts, it.layer.loaded
            seen = layout.seen_as(batch.views[it.sight]) if batch.views else None
            attend = partial(it.attention.forward, loaded, layout=layout, kv=cache, seen=seen)
            normed, total = parts.mixer_norm.forward(loaded, update, total)
            update = self._around(attend, normed, it.convolutions[0], layout.max_rows)
            normed, total = parts.feed_forward_norm.forward(loaded, update, total)
            feed = partial(parts.feed_forward.forward, loaded, stream=total)
            update = self._around(feed, normed, it.convolutions[1], layout.max_rows)
        output, _ = ops.add_rms_norm(update, total, self._final_norm, config.norm_eps)
        output = ops.take_rows(output, batch.output_rows)
        logits = ops.logits(scaled(ops, output, config.logit_multiplier), self._unembedding)
        return ModelOutput(
            ops.soft_cap(logits, config.logit_cap) if config.logit_cap else logits,
            (ops.linear(output, self._selector),) if self.format.selector else (),
        )

    def transitions(self, features: Tensor, before: Tensor, token_ids: Tensor) -> Tensor:
        """What the selector adds to the logit of each of a row's `token_ids` [rows, tokens], after
        each of the tokens `before` [rows, earlier]: float32 [rows, earlier, tokens]."""
        earlier, later = (
            self._ops.embed(ids.flatten(), codebook).unflatten(0, ids.shape).float()
            for ids, codebook in ((before, self._predecessors), (token_ids, self._successors))
        )
        return (earlier * features[:, None]) @ later.mT

    def _around(
        self, part: Callable[[Tensor], Tensor], x: Tensor, conv: _Convolution | None, block: int
    ) -> Tensor:
        if conv is None:
            return part(x)
        ops = self._ops
        taps = ops.linear(x, conv.projection)
        output = part(ops.block_conv(x, conv.base, taps, 0, block))
        return ops.block_conv(output, conv.base, taps, 1, block)
