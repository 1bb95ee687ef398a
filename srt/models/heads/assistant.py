"""Runs Gemma 4's assistant. Drafts never see each other: a step hands on only its feature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srt.models.decoder import open_checkpoint, read_final_norm
from srt.models.decoder_layer import Stream
from srt.models.heads.base import Head, HeadParts
from srt.models.heads.formats.assistant import ORDERING, AssistantConfig, Clusters
from srt.models.interface import Batch, LayerCache, ModelOutput
from srt.weights.checkpoint import Checkpoint, widen
from srt.weights.quantized import HostMatrix
from srt.weights.spec import TensorSpec

_GATHERED_ROWS = 16  # at a time: at the published sizes, each takes 6 MiB of the output matrix


class Assistant(Head):
    first_position = 1
    has_kv = False

    def __init__(self, head: AssistantConfig, parts: HeadParts) -> None:
        loader, self._target = parts.loader, parts.target
        config = self.config = loader.config
        self._ops, checkpoint = loader.backend.ops, open_checkpoint(config)
        # A row has the position of the target's last key, and its query turns as the next one's.
        loader.rotations.update({key: table[1:] for key, table in loader.rotations.items()})
        self._layers = [loader.layer(i, checkpoint.of_layer(i)) for i in range(config.num_layers)]
        self._final_norm = loader.vector(widen(checkpoint.take(config.final_norm)))
        self._target_norm = loader.vector(read_final_norm(self._target.config))

        into, back = (widen(checkpoint.take(spec)).float() for spec in head.projections(config))
        of_token, of_feature = into.chunk(2, dim=1)
        self._of_token, self._of_feature, self._of_output = (
            loader.pack(matrix.contiguous()) for matrix in (of_token, of_feature, of_feature @ back)
        )

        table = config.lm_head if config.lm_head in checkpoint else config.embedding
        self._clustered: _ClusteredLogits | None = None
        if head.clusters:
            self.skips_tokens = True
            self._clustered = _ClusteredLogits(head.clusters, parts, checkpoint.take(table))
            self._output = loader.backend.ops.pack_weight(
                self._centroids(head.clusters, checkpoint)
            )
        else:
            self._output = loader.pack_table(checkpoint.take(table))
        skipped = (*config.skipped, "masked_embedding.", config.embedding.name)
        loader.recording.step(lambda: checkpoint.check_all_taken(skipped))  # a replay takes few

    def project(self, features: Tensor) -> Tensor:
        eps = self._target.config.norm_eps
        normed, _ = self._ops.add_rms_norm(features, None, self._target_norm, eps)
        return self._ops.linear(normed, self._of_feature)

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        """`kv` is the target's. With clusters, the output's logits are those of the clusters."""
        assert batch.features is not None
        ops, embedded = self._ops, self._target.embed(batch.token_ids).update
        stream = Stream(ops.linear(embedded, self._of_token), batch.features)
        for layer, attention in zip(self._layers, self.config.attentions, strict=True):
            assert attention.kv_source is not None
            stream, _ = layer.run(stream, batch.layout, kv[attention.kv_source])
        eps = self.config.norm_eps
        output, _ = ops.add_rms_norm(stream.update, stream.total, self._final_norm, eps)
        logits = ops.logits(ops.take_rows(output, batch.output_rows), self._output)
        return ModelOutput(logits, (ops.linear(output, self._of_output), output))

    def logits(self, batch: Batch, output: ModelOutput) -> Tensor:
        if self._clustered is None:
            return output.logits
        return self._clustered.of(output.features[1][batch.output_rows], output.logits)

    def _centroids(self, clusters: Clusters, checkpoint: Checkpoint) -> Tensor:
        shape = (clusters.count, self.config.hidden_size)
        return widen(checkpoint.take(TensorSpec("", "masked_embedding.centroids", "", shape)))


class _ClusteredLogits:
    """Reads a 64th of the output matrix for each row, at the published sizes."""

    def __init__(self, clusters: Clusters, parts: HeadParts, table: HostMatrix) -> None:
        ops, ordering = parts.loader.backend.ops, parts.tensors[ORDERING]
        self._top_k = clusters.top_k
        self._token_ids = ordering.view(clusters.count, -1).to(ops.device, copy=True)
        # [clusters, tokens of each, hidden]
        self._table = widen(table)[ordering.view(clusters.count, -1)].to(ops.device, ops.dtype)

    def of(self, x: Tensor, cluster_logits: Tensor) -> Tensor:
        """float32 [rows, vocabulary], with -inf outside each row's best clusters."""
        best = cluster_logits.topk(self._top_k).indices
        parts = zip(best.split(_GATHERED_ROWS), x.float().split(_GATHERED_ROWS), strict=True)
        scores = torch.cat(
            [self._table[own].flatten(1, 2).float() @ rows[:, :, None] for own, rows in parts]
        )
        logits = scores.new_full((len(x), self._token_ids.numel()), -torch.inf)
        return logits.scatter_(1, self._token_ids[best].flatten(1), scores[:, :, 0])
