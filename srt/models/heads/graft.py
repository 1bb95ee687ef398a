"""Runs a graft on the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srt.models.decoder import Decoder
from srt.models.heads.base import Head, HeadParts
from srt.models.heads.correction_factors import CorrectionFactors
from srt.models.heads.formats.graft import FEATURE_EPS, RECALL, GraftConfig
from srt.models.interface import Batch, LayerCache, ModelOutput


class GraftedHead(Head):
    """Deeper drafts get no features of their own, and attend to the rows that did."""

    def __init__(self, head: GraftConfig, parts: HeadParts) -> None:
        loader, tensors = parts.loader, parts.tensors
        self.config = loader.config
        factors = (tensors[f"hindsight.{whose}"].tolist() for whose in ("target", "own"))
        hindsight, recall = [*zip(*factors, strict=True)], tensors[RECALL].tolist()
        self.correction = CorrectionFactors(hindsight, recall, head.rejection_share)
        self._ops = ops = loader.backend.ops
        self._graft_layer = head.graft_layer
        self._down = ops.pack_weight(tensors["projection.down"])
        self._up = ops.pack_weight(tensors["projection.up"])
        self._bias = loader.bias(tensors["projection.bias"])
        self._unit_weight = loader.vector(torch.ones(head.target_hidden_size))
        lora = [
            {
                key: (tensors[f"layers.{i}.{key}.up"], tensors[f"layers.{i}.{key}.down"])
                for key in layer.matrix_shapes()
            }
            for i, layer in enumerate(self.config.layers)
        ]
        self._sibling = Decoder(
            self.config,
            loader.backend,
            positions=loader.rotations.positions,
            quantization=loader.quantization,
            max_tokens=parts.max_tokens,
            lora=lora,
            recording=loader.recording,
        )

    def project(self, features: Tensor) -> Tensor:
        ops, by_layer = self._ops, features.view(-1, len(self._unit_weight))
        normed, _ = ops.add_rms_norm(by_layer, None, self._unit_weight, FEATURE_EPS)
        return ops.linear(ops.linear(normed.view_as(features), self._down), self._up) + self._bias

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        stream = self._sibling.embed(batch.token_ids)
        for index, layer in enumerate(self._sibling.layers):
            if index == self._graft_layer and batch.features is not None:
                stream = stream._replace(update=self._ops.add(stream.update, batch.features))
            stream, _ = layer.run(stream, batch.layout, kv[index])
        return ModelOutput(self._sibling.lm_head(stream, batch.output_rows)[0])
