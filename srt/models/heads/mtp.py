"""Runs an MTP head. Each step's output stands in for the target's normed feature at the next."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from srt.backends.matrix_ops import MixedWeight, Weight
from srt.models.decoder import open_checkpoint, read_final_norm, stored_lm_head
from srt.models.decoder_layer import Stream
from srt.models.heads.base import Focus, Head, HeadParts
from srt.models.heads.draft_vocabulary import DraftVocabulary
from srt.models.heads.formats.mtp import MtpConfig
from srt.models.interface import Batch, LayerCache, ModelOutput
from srt.models.layer_loader import merge_lora
from srt.weights.checkpoint import widen
from srt.weights.matrices import cut


class MtpHead(Head):
    first_position = 1

    def __init__(self, head: MtpConfig, parts: HeadParts) -> None:
        loader, tensors, target = parts.loader, parts.tensors, parts.target
        self.config, self._ops = loader.config, loader.backend.ops
        self._embedding, self._target_eps = target.embedding, target.config.norm_eps
        self._target_norm = loader.vector(read_final_norm(target.config))
        self._load_vocabulary(head, parts)

        specs, take = head.weights(self.config), open_checkpoint(self.config).take
        self._embedding_norm, self._feature_norm, self._final_norm = (
            loader.vector(widen(take(spec)))
            for spec in (specs.embedding_norm, specs.feature_norm, specs.final_norm)
        )
        keys = {name.rpartition(".")[0] for name in tensors}
        lora = {key: (tensors[f"{key}.up"], tensors[f"{key}.down"]) for key in keys}
        fc, hidden = take(specs.fc), self.config.hidden_size
        if lora:
            fc = merge_lora(fc, *lora["fc"])
        self._fc_token, self._fc_feature = (
            loader.pack(cut(fc, slice(None), slice(at, at + hidden))) for at in (0, hidden)
        )
        self._layer = loader.layer(0, lambda spec: take(specs.in_layer(spec)), lora=lora)

    def _load_vocabulary(self, head: MtpConfig, parts: HeadParts) -> None:
        """Every pass reads the common tokens' rows, so those are held in the draft's precision."""
        loader, target, ops = parts.loader, parts.target, self._ops
        lm_head, size = stored_lm_head(target.config), target.config.vocab_size
        self._vocabulary = DraftVocabulary(size if parts.token_map is None else 0)
        common = ids_of(self._vocabulary.common) if parts.token_map is None else parts.token_map
        self._lm_head = loader.pack_table(lm_head[common])
        self.token_map = self._common = common.to(ops.device)
        self._blocks: dict[range, Weight] = {}
        for block in self._vocabulary.blocks:
            rows = slice(block.start, block.stop)
            self._blocks[block] = (
                ops.output_run(target.unembedding, rows)
                if head.borrows_lm_head
                else loader.pack_table(lm_head[rows])
            )
        self._in_focus: Focus = ()
        self.focuses = self._vocabulary.coarse_choices
        self._token_maps: dict[Focus, Tensor] = {(): self._common}  # kept, since graphs read them

    def project(self, features: Tensor) -> Tensor:
        normed, _ = self._ops.add_rms_norm(features, None, self._target_norm, self._target_eps)
        return normed

    def focus_for(self, texts: Sequence[Sequence[int]], is_coarse: bool) -> Focus:
        blocks = self._vocabulary.blocks_for(texts)
        if is_coarse:
            return next(focus for focus in self.focuses if set(blocks) <= set(focus))
        return tuple(blocks)

    def focus(self, focus: Focus) -> None:
        if focus == self._in_focus:
            return
        if (token_map := self._token_maps.get(focus)) is None:
            further = [torch.arange(it.start, it.stop, device=self._ops.device) for it in focus]
            token_map = torch.cat([self._common, *further])
            if focus in self.focuses:
                self._token_maps[focus] = token_map
        self.token_map, self._in_focus = token_map, focus

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        assert batch.features is not None
        ops, eps = self._ops, self.config.norm_eps
        embedded = ops.embed(batch.token_ids, self._embedding)
        token, _ = ops.add_rms_norm(embedded, None, self._embedding_norm, eps)
        feature, _ = ops.add_rms_norm(batch.features, None, self._feature_norm, eps)
        joined = Stream(ops.linear(token, self._fc_token), ops.linear(feature, self._fc_feature))
        stream, _ = self._layer.run(joined, batch.layout, kv[0])
        output, _ = ops.add_rms_norm(stream.update, stream.total, self._final_norm, eps)
        lm_head = self._lm_head
        if focus := cast(Focus, batch.variant):
            lm_head = MixedWeight((lm_head, *map(self._blocks.__getitem__, focus)))
        logits = ops.logits(ops.take_rows(output, batch.output_rows), lm_head)
        return ModelOutput(logits, (output,))


def ids_of(runs: Iterable[range]) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs])
