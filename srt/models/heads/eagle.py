"""Runs EAGLE heads. Each step's output stands in for the target's features at the next step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srt.backends.reference import Weight
from srt.errors import LaunchError
from srt.layers.attention import Attention
from srt.models.config import ModelConfig
from srt.models.decoder import open_checkpoint, read_final_norm, read_unembedding
from srt.models.heads.base import Head, HeadParts, Tensors
from srt.models.heads.formats.eagle3 import Eagle3Config
from srt.models.heads.formats.eagle_layouts import EagleConfig
from srt.models.interface import Batch, LayerCache, ModelOutput
from srt.weights.checkpoint import TensorSource, widen

_MIN_LIKENESS = 0.3  # unrelated embeddings give about 0
_MIN_LIKENESS_OF_QUANTIZED = 0.99  # a copy in 4 bits gives about 0.996


class _EagleHead(Head):
    """What both kinds share. A matrix that reads [token ; feature] is held as its two halves."""

    first_position = 1

    def __init__(self, head: EagleConfig, parts: HeadParts) -> None:
        loader, tensors, target, token_map, *_ = parts
        self.config = loader.config
        self._loader = loader
        self._ops = ops = loader.backend.ops
        self.token_map = None if token_map is None else token_map.to(ops.device)

        self._embedding = target.embedding
        own = tensors.get("embed_tokens.weight")
        differs = own is not None and not copies_the_embedding(own, self.config, target.config)
        if differs and head.uses_own_embedding:
            self._embedding = loader.pack(tensors["embed_tokens.weight"])
        unembedding = tensors.get("lm_head.weight")
        if unembedding is None:
            unembedding = read_unembedding(target.config)
        # With d2t, a head's own output layer already has just the rows that it drafts.
        if token_map is not None and not {"d2t", "lm_head.weight"} <= tensors.keys():
            unembedding = unembedding[token_map]
        self._unembedding = loader.pack(unembedding)
        self._fc_bias = loader.bias(tensors["fc.bias"]) if "fc.bias" in tensors else None
        self._norms = {
            name.removesuffix(".weight"): loader.vector(tensor)
            for name, tensor in tensors.items()
            if "norm" in name
        }

        self._first = loader.layer(0, layer_source(tensors, 0), skip=("mixer_norm", "qkv"))
        self._later_layers = [
            loader.layer(index, layer_source(tensors, index))
            for index in range(1, self.config.num_layers)
        ]

    def _run_layers(
        self, qkv: Tensor, residual: Tensor, batch: Batch, kv: Sequence[LayerCache]
    ) -> Tensor:
        first = self._first
        assert isinstance(first.parts.mixer, Attention)
        attended = first.parts.mixer.attend(first.loaded, qkv, batch.layout, kv[0])
        stream = first.finish(attended, residual)
        for layer, layer_kv in zip(self._later_layers, kv[1:], strict=True):
            stream, _ = layer.run(stream, batch.layout, layer_kv)
        assert stream.total is not None
        return self._ops.add(stream.update, stream.total)

    def _logits(self, x: Tensor, batch: Batch) -> Tensor:
        return self._ops.logits(self._ops.take_rows(x, batch.output_rows), self._unembedding)

    def _with_fc_bias(self, x: Tensor) -> Tensor:
        return x if self._fc_bias is None else self._ops.add_bias(x, self._fc_bias)

    def _halves(self, matrix: Tensor) -> tuple[Weight, Weight]:
        left, right = matrix.chunk(2, dim=1)
        return self._loader.pack(left), self._loader.pack(right)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        """`x` as it is, in a head that has no such norm."""
        if name not in self._norms:
            return x
        return self._ops.add_rms_norm(x, None, self._norms[name], self.config.norm_eps)[0]


def copies_the_embedding(embedding: Tensor, model: ModelConfig, target: ModelConfig) -> bool:
    """Whether a head's own embedding is the target's but for rounding. A fine-tune's is near it.
    One that is unrelated shows a head for another model of the same shape, and is refused."""
    if model.hidden_size != target.hidden_size:
        return False
    ours = open_checkpoint(target).take(target.embedding)
    rows = torch.arange(0, len(embedding), len(embedding) // 1024 or 1)
    sample, our_sample = (widen(table[rows]).float().flatten() for table in (embedding, ours))
    likeness = float(torch.cosine_similarity(sample, our_sample, dim=0))
    if not likeness > _MIN_LIKENESS:  # NaN too
        raise LaunchError(
            f"The head in {model.folder} is for another model than {target.name}: its "
            f"embed_tokens.weight is unlike that model's (cosine {likeness:.2f})."
        )
    if not isinstance(ours, Tensor):
        return likeness > _MIN_LIKENESS_OF_QUANTIZED
    blocks = zip(embedding.split(1024), ours.split(1024), strict=True)
    return all(torch.allclose(a.float(), b.float(), rtol=2**-7, atol=1e-7) for a, b in blocks)


def layer_source(tensors: Tensors, index: int) -> TensorSource:
    return lambda spec: tensors[f"layers.{index}.{spec.name}"]


def _first_qkv(tensors: Tensors, model: ModelConfig) -> Tensor:
    specs = (spec for spec in model.layers[0].weights() if spec.key == "qkv")
    return torch.cat([tensors[f"layers.0.{spec.name}"] for spec in specs])


class Eagle1Head(_EagleHead):
    """Reads the target's last stream after its final norm, and seldom has norms at its ends."""

    def __init__(self, head: EagleConfig, parts: HeadParts) -> None:
        super().__init__(head, parts)
        self._target = parts.target.config
        self._target_norm = parts.loader.vector(read_final_norm(self._target))
        self._fc_token, self._fc_feature = self._halves(parts.tensors["fc.weight"])
        self._qkv = parts.loader.pack(_first_qkv(parts.tensors, self.config))

    def project(self, features: Tensor) -> Tensor:
        normed, _ = self._ops.add_rms_norm(features, None, self._target_norm, self._target.norm_eps)
        return normed

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        assert batch.features is not None
        ops = self._ops
        token = self._norm(ops.embed(batch.token_ids, self._embedding), "embedding_layernorm")
        x = ops.add(ops.linear(token, self._fc_token), ops.linear(batch.features, self._fc_feature))
        x = self._with_fc_bias(x)
        qkv = ops.linear(self._norm(x, "layers.0.input_layernorm"), self._qkv)
        output = self._norm(self._run_layers(qkv, x, batch, kv), "pre_lm_head_layernorm")
        return ModelOutput(self._logits(output, batch), (output,))


class Eagle3Head(_EagleHead):
    def __init__(self, head: Eagle3Config, parts: HeadParts) -> None:
        super().__init__(head, parts)
        self._head = head
        self._fc = parts.loader.pack(parts.tensors["fc.weight"])
        self._qkv_token, self._qkv_feature = self._halves(_first_qkv(parts.tensors, self.config))

    def project(self, features: Tensor) -> Tensor:
        features = self._norm(features, "input_norm")
        if self._head.fc_norm:
            parts = features.split(self._head.target_hidden_size, dim=1)
            normed = [self._norm(part.contiguous(), f"fc_norm.{i}") for i, part in enumerate(parts)]
            features = torch.cat(normed, 1)
        return self._with_fc_bias(self._ops.linear(features, self._fc))

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        assert batch.features is not None
        ops = self._ops
        token = self._norm(ops.embed(batch.token_ids, self._embedding), "layers.0.input_layernorm")
        feature = self._norm(batch.features, "layers.0.hidden_norm")
        qkv = ops.add(ops.linear(token, self._qkv_token), ops.linear(feature, self._qkv_feature))
        residual = feature if self._head.norm_before_residual else batch.features
        output = self._run_layers(qkv, residual, batch, kv)
        normed = self._norm(output, "norm")
        carried = normed if self._head.norm_output else output
        return ModelOutput(self._logits(normed, batch), (carried,))
