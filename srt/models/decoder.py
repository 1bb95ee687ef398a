"""The decoder, for every family and every device."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic

from torch import Tensor

from srt.backends.base import AttentionBackend
from srt.backends.reference import Weight
from srt.layers.per_layer_input import Tokens
from srt.models.config import ModelConfig
from srt.models.decoder_layer import DecoderLayer, Stream, scaled
from srt.models.importance import ImportanceProbe, needs_importances
from srt.models.interface import Batch, LayerCache, ModelOutput
from srt.models.layer_loader import LayerLoader, LoRA
from srt.models.shard import WHOLE, Shard
from srt.models.weight_cache.recording import NO_RECORDING, Recording
from srt.weights.checkpoint import Checkpoint, widen
from srt.weights.quantized import UniformMatrix

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 3


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        backend: AttentionBackend,
        positions: int,
        *,
        quantization: str | None = None,
        feature_layers: Sequence[int] = (),
        max_tokens: int | None = None,
        lora: Sequence[LoRA] = (),
        shard: Shard = WHOLE,
        recording: Recording = NO_RECORDING,
    ) -> None:
        """Loads the checkpoint that `config` names.

        quantization: a low-bit type, which each matrix is converted to as it is read
        feature_layers: `forward` also gives the stream that enters each of these layers;
            num_layers stands for the stream that leaves the last one
        max_tokens: give logits for no more than this many token ids
        lora: by layer
        shard: the part to hold. `config` stays the whole model's, and `forward` gives the logits
            of the shard's tokens alone
        recording: of the weight cache
        """
        self.config = config
        self._ops = backend.ops
        self.feature_layers = tuple(feature_layers)
        loader = LayerLoader.of(config, backend, positions, quantization, shard, recording)

        def load() -> tuple[Weight, Weight, list[Mapping[str, Weight]], Tensor]:
            checkpoint = open_checkpoint(config)
            self._load_tables(loader, checkpoint, max_tokens)  # the largest, while memory is empty
            layers = [
                it.loaded.weights for it in self._load_layers(loader, checkpoint, max_tokens, lora)
            ]
            final_norm = loader.vector(widen(checkpoint.take(config.final_norm)))
            checkpoint.check_all_taken(config.skipped)
            return self.embedding, self.unembedding, layers, final_norm

        self.embedding, self.unembedding, layers, self._final_norm = recording.step(load)
        self.layers = [loader.assemble(index, weights) for index, weights in enumerate(layers)]

    def _load_tables(
        self, loader: LayerLoader, checkpoint: Checkpoint, max_tokens: int | None
    ) -> None:
        config, is_tied = self.config, _is_tied(self.config, checkpoint)
        table = checkpoint.take(config.embedding)[:max_tokens]
        self.embedding = self.unembedding = loader.pack_table(table)
        if not is_tied:
            del table
            table = checkpoint.take(config.lm_head)[:max_tokens]
        if not is_tied or loader.shard.size > 1:
            self.unembedding = loader.pack_table(table[loader.shard.vocabulary(config)])

    def _load_layers(
        self,
        loader: LayerLoader,
        checkpoint: Checkpoint,
        max_tokens: int | None,
        loras: Sequence[LoRA],
    ) -> Iterator[DecoderLayer]:
        config, probe = self.config, None
        if needs_importances(loader):
            num_tokens = min(max_tokens or config.vocab_size, config.vocab_size)
            probe = ImportanceProbe(loader, self.embed, num_tokens)
        for index in _layers_with_progress(config, loader.quantization):
            lora = loras[index] if loras else None
            importances = probe.run_layer(index, lora) if probe else None
            take = checkpoint.of_layer(index)
            yield loader.layer(index, take, lora=lora, importances=importances)

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        stream, features = self.embed(batch.token_ids), {}
        for index, layer in enumerate(self.layers):
            stream, entering = layer.run(stream, batch.layout, kv[index])
            if index in self.feature_layers:
                features[index] = entering
        logits, features[self.config.num_layers] = self.lm_head(stream, batch.output_rows)
        return ModelOutput(logits, tuple(features[index] for index in self.feature_layers))

    def embed(self, token_ids: Tensor) -> Stream:
        embedded = self._ops.embed(token_ids, self.embedding)
        embedded = scaled(self._ops, embedded, self.config.embedding_multiplier)
        return Stream(embedded, tokens=Tokens(token_ids, embedded))

    def lm_head(self, stream: Stream, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of `rows`, and the final sum of every row."""
        ops, eps = self._ops, self.config.norm_eps
        normed, total = ops.add_rms_norm(stream.update, stream.total, self._final_norm, eps)
        wanted = scaled(ops, ops.take_rows(normed, rows), self.config.logit_multiplier)
        logits, cap = ops.logits(wanted, self.unembedding), self.config.logit_cap
        return ops.soft_cap(logits, cap) if cap else logits, total


def open_checkpoint(config: ModelConfig) -> Checkpoint:
    return Checkpoint(config.folder, config.quantized)


def read_embedding(config: ModelConfig) -> Tensor:
    """As stored, with no multiplier. On the host, like the next two. Draft heads borrow them."""
    return widen(open_checkpoint(config).take(config.embedding))


def read_unembedding(config: ModelConfig) -> Tensor:
    """With the logit multiplier, so that its products are the model's logits before any cap."""
    matrix = widen(stored_lm_head(config))
    return matrix if config.logit_multiplier == 1 else matrix * config.logit_multiplier


def read_final_norm(config: ModelConfig) -> Tensor:
    return widen(open_checkpoint(config).take(config.final_norm))


def stored_lm_head(config: ModelConfig) -> UniformMatrix:
    """Not widened, for those who want few of its rows."""
    checkpoint = open_checkpoint(config)
    return checkpoint.take(config.embedding if _is_tied(config, checkpoint) else config.lm_head)


def _is_tied(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    return config.tied_embeddings and config.lm_head not in checkpoint


def _layers_with_progress(config: ModelConfig, quantization: str | None) -> Iterator[int]:
    started = reported = monotonic()
    doing = (
        f"Converting {config.name} to {quantization}" if quantization else f"Loading {config.name}"
    )
    for done in range(config.num_layers):
        if done and (now := monotonic()) - reported >= _SECONDS_BETWEEN_REPORTS:
            reported, left = now, (now - started) / done * (config.num_layers - done)
            logger.info("%s: %d of %d layers, %.0f s to go", doing, done, config.num_layers, left)
        yield done
