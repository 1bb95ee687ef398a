"""Training a grafted head."""

import random
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from srt.backends.correction_ops import paired_logits
from srt.models.config import ModelConfig
from srt.models.decoder import open_checkpoint, read_embedding, read_final_norm, read_unembedding
from srt.models.heads.base import Tensors
from srt.models.heads.configs import TrainedFor
from srt.models.heads.correction_factors import HINDSIGHT_DEPTHS
from srt.models.heads.formats.graft import (
    FEATURE_EPS,
    RECALL,
    GraftConfig,
)
from srt.models.layer_loader import read_layer
from srt.training.examples import Example
from srt.training.lora import DOWN_RATE, add_lora, lora_rate, new_factors
from srt.training.recall import fit_recall
from srt.training.sibling_text import SiblingText, Translator
from srt.training.torch_layer import attention_biases, rms_norm, run_layer
from srt.training.trainer import DraftRows, Parameters, Trainer, Verdicts, sampled_features
from srt.weights.checkpoint import widen

# Chosen by held-out loss. At ten times these, a head ends up worse than its sibling.
_PROJECTION_RATE = 4e-4  # of the size of the stream that it joins
_HINDSIGHT_RATE = 2e-3
_RECALL_EXAMPLES = 32


class RootLogits(NamedTuple):
    """What hindsight has at each root, in the order of the text."""

    positions: Tensor  # [roots], of the token before the target's last
    target: Tensor  # [roots, vocabulary]
    own: Tensor
    following: Tensor  # [roots], the token that `own` was a guess at


class GraftRows(NamedTuple):
    rows: DraftRows
    text: SiblingText
    text_rows: Tensor  # [rows], each one's place in `text`
    past: RootLogits
    at_root: Tensor  # [rows], each one's place in `past`


class GraftTrainer(Trainer):
    depth, max_epochs, loss_tokens_a_step = HINDSIGHT_DEPTHS, 3, 1024
    generation_share = 0.7
    head: GraftConfig

    @classmethod
    def plan(
        cls, trained_for: TrainedFor, target: ModelConfig, sibling: ModelConfig | None
    ) -> tuple[GraftConfig, ModelConfig]:
        assert sibling, "the recipe finds one"
        return GraftConfig.untrained(target, sibling), sibling

    def _prepare(self, samples: Sequence[Example]) -> None:
        sibling, target, device = self._config, self._target, self.device
        self._text = Translator(it) if (it := self._translation) else SiblingText.unchanged
        self._sample = self._text(samples[0].to(device))
        # The projection is learned on centred and scaled features, and stored for raw ones.
        features = self._normalize(sampled_features(samples).to(device))
        spread, self._mean = torch.std_mean(features, dim=0, correction=0)
        self._spread = spread + 0.1 * spread.mean() + 1e-6
        self._embedding = read_embedding(sibling).to(device)
        self._final_norm = read_final_norm(sibling).to(device, torch.float32)
        # Both have a row for each of the draft's logits. `_gaps` is -inf where the target has none.
        own, targets = read_unembedding(sibling), read_unembedding(target)
        self._gaps: Tensor | None = None
        if self._translation:
            target_ids = torch.from_numpy(self._translation.target_ids)
            targets = targets[target_ids.clamp(min=0)]
            self._gaps = torch.where(target_ids < 0, -torch.inf, 0).to(device)
        self._unembedding = own[: len(targets)].to(device, self.dtype)
        self._target_unembedding = targets[: len(own)].to(device, self.dtype)
        del own, targets
        self._layers: list[dict[str, Tensor]] = []
        checkpoint = open_checkpoint(sibling)
        for index, layer in enumerate(sibling.layers):
            weights = {}
            for key, tensor in read_layer(layer, checkpoint.of_layer(index)):
                dtype = self.dtype if len(tensor.shape) == 2 else torch.float32
                weights[key] = widen(tensor).to(device, dtype)
            self._layers.append(weights)

    def initial_tensors(self, samples: Sequence[Example], examples: Iterable[Example]) -> Tensors:
        return self.ready_to_learn(self.head.untrained_tensors(self._config), samples)

    def ready_to_learn(self, tensors: Tensors, samples: Sequence[Example]) -> Tensors:
        """An untrained graft's factors are zero on both sides, and so get no gradient. Its
        projection is set to read the main directions of the features."""
        if tensors["projection.down"].any():
            return tensors
        shapes = self.head.shapes(self._config)
        tensors = tensors | new_factors({it: shapes[it] for it in shapes if it.endswith(".down")})
        scaled = self._scaled(sampled_features(samples).to(self.device)).cpu()
        if rank := min(self.head.projection_rank, len(scaled) // 2):
            _, sizes, directions = torch.svd_lowrank(scaled, q=rank, niter=2)
            to_unit_variance = len(scaled) ** 0.5 / (sizes + 1e-3 * sizes[0] + 1e-6)
            tensors["projection.down"][:rank] = (
                directions * to_unit_variance
            ).T / self._spread.cpu()
        return tensors

    def finish(self, parameters: Parameters, held_out: Iterable[Example]) -> Tensors:
        recall = fit_recall(self, parameters, islice(held_out, _RECALL_EXAMPLES))
        return self.tensors_from(parameters) | {RECALL: recall}

    def parameters_from(self, tensors: Tensors) -> Parameters:
        own = {name: tensor.to(self.device, torch.float32) for name, tensor in tensors.items()}
        down, up = own["projection.down"], own["projection.up"]
        own["projection.bias"] = own["projection.bias"] + up @ (down @ self._mean)
        own["projection.down"] = down * self._spread
        return {name: self._learned(tensor) for name, tensor in own.items()}

    @torch.no_grad()
    def tensors_from(self, parameters: Parameters) -> Tensors:
        tensors = parameters | {"projection.down": parameters["projection.down"] / self._spread}
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        down, up = tensors["projection.down"].float(), tensors["projection.up"].float()
        tensors["projection.bias"] = parameters["projection.bias"] - up @ (down @ self._mean)
        return {name: tensor.to("cpu", torch.bfloat16) for name, tensor in tensors.items()}

    def rates(self, parameters: Parameters) -> dict[str, float]:
        with torch.no_grad(), self.precision():
            stream = self._lower_layers(parameters, self._sample.token_ids)
        joining = _PROJECTION_RATE * float(stream.abs().median())
        rates = {"projection.up": joining, "projection.bias": joining}
        rates |= {"hindsight.target": _HINDSIGHT_RATE, "hindsight.own": _HINDSIGHT_RATE}
        for index, layer in enumerate(self._layers):
            for key in self._config.layers[index].matrix_shapes():
                name = f"layers.{index}.{key}.up"
                rates[name] = lora_rate(name, layer[key])
        return {
            name: rates.get(name, DOWN_RATE * tensor.shape[-1] ** -0.5)
            for name, tensor in parameters.items()
        }

    def forward(self, parameters: Parameters, example: Example, exact: bool) -> Sequence[DraftRows]:
        return [self.draft(parameters, example, exact).rows]

    def draft(self, parameters: Parameters, example: Example, exact: bool) -> GraftRows:
        """Runs the text with features, as draft-extend does, and then chains of it again without,
        as deeper drafts do. Below the graft layer the two are the same rows."""
        text = self._text(example)
        rows, roots = self._rows(example, text, 0 if exact else random.randrange(self.depth))
        normed = self._run(parameters, example, text, rows, roots)

        # The tokens that are likely anywhere in the text stand in for the whole vocabulary.
        known = len(self._unembedding)
        vocabulary = torch.arange(known, device=self.device) if exact else text.likely_ids()
        vocabulary = vocabulary[vocabulary < known]
        columns = slice(None) if exact else vocabulary
        # A row inside a target's token has the features that chose that token, so it is no root.
        counted = (text.rows_before(roots) >= 0) & text.is_whole[roots]
        counted &= (example.weights[text.positions[rows]] > 0) & (text.next_probs[rows, 0] > 0)
        rows, roots = rows[counted], roots[counted]

        distinct, at_root = roots.unique(return_inverse=True)
        before, own_rows = text.positions[distinct] - 1, text.rows_before(distinct)
        target = self._target_logits(example.features[before], columns)
        own = F.linear(normed[own_rows], self._unembedding[columns])
        if self._gaps is not None:
            target, own = paired_logits(target + self._gaps[columns], own.float()).unbind(1)
        logits = F.linear(normed[counted], self._unembedding[columns])
        steps = (rows - roots).clamp(max=HINDSIGHT_DEPTHS - 1)[:, None]
        logits = logits + parameters["hindsight.target"][steps] * target[at_root]
        logits = logits + parameters["hindsight.own"][steps] * own[at_root]

        labels = text.label_ids(rows, logits, vocabulary, draws=not exact), text.next_probs[rows]
        positions = text.positions[rows]
        depths = (positions - text.positions[roots]).clamp(max=self.depth - 1)
        drafted = DraftRows(positions, depths, logits, vocabulary, labels=labels)
        past = RootLogits(before, target, own, text.token_ids[own_rows + 1])
        return GraftRows(drafted, text, rows, past, at_root)

    def _judge(self, parameters: Parameters, example: Example) -> Iterable[Verdicts]:
        found = self.draft(parameters, example, exact=True)
        by_row = found.rows.verdicts(example)
        return [found.text.judge(example, found.text_rows, by_row, self.depth)]

    def _rows(self, example: Example, text: SiblingText, offset: int) -> tuple[Tensor, Tensor]:
        """Each row's place in `text` and its root's: the whole text, then the chains in answers."""
        rows, roots = torch.arange(len(text), device=self.device), text.roots(self.depth, offset)
        again = (rows > roots) & (example.weights[text.positions[roots]] == example.weights.max())
        return torch.cat([rows, rows[again]]), torch.cat([rows, roots[again]])

    def _run(
        self,
        parameters: Parameters,
        example: Example,
        text: SiblingText,
        rows: Tensor,
        roots: Tensor,
    ) -> Tensor:
        """What the output matrix reads."""
        config, steps = self._config, rows - roots
        visible = torch.where(
            steps == 0,
            rows <= roots[:, None],
            (roots == roots[:, None]) & (steps <= steps[:, None]),
        )
        biases = attention_biases(config, visible, rows[:, None] - rows, self.dtype)
        stream = self._lower_layers(parameters, text.token_ids)
        grafted = self._project(parameters, F.pad(example.features, (0, 0, 1, 0))[text.owners])
        stream = torch.cat([stream + grafted, stream[rows[len(text) :]]])
        for index in range(self.head.graft_layer, config.num_layers):
            stream = self._run_layer(parameters, index, stream, rows, biases[index])
        return rms_norm(stream, self._final_norm, config.norm_eps)

    def _target_logits(self, features: Tensor, columns: Tensor | slice) -> Tensor:
        normed = self._normed_by_target(features[:, -self._target.hidden_size :])
        logits, cap = F.linear(normed, self._target_unembedding[columns]), self._target.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    def _lower_layers(self, parameters: Parameters, token_ids: Tensor) -> Tensor:
        """The stream that enters the graft layer."""
        config, positions = self._config, torch.arange(len(token_ids), device=self.device)
        distances = positions[:, None] - positions
        biases = attention_biases(config, distances >= 0, distances, self.dtype)
        embedded = self._embedding[token_ids.clamp(max=config.vocab_size - 1)]
        stream = embedded.float() * config.embedding_multiplier
        for index in range(self.head.graft_layer):
            stream = self._run_layer(parameters, index, stream, positions, biases[index])
        return stream

    def _project(self, parameters: Parameters, features: Tensor) -> Tensor:
        narrow = F.linear(self._scaled(features), parameters["projection.down"])
        return F.linear(narrow, parameters["projection.up"], parameters["projection.bias"])

    def _run_layer(
        self, parameters: Parameters, index: int, stream: Tensor, positions: Tensor, bias: Tensor
    ) -> Tensor:
        layer, weights = self._config.layers[index], self._layers[index]
        linear = partial(self._linear, parameters, index)
        normed = rms_norm(stream, weights["mixer_norm"], layer.mixer_norm.eps)
        rotations = self._rotations[index][positions]
        return run_layer(layer, linear, weights, normed, stream, rotations, bias, cache=[])

    def _linear(self, parameters: Parameters, index: int, key: str, x: Tensor) -> Tensor:
        x, weights = x.to(self.dtype), self._layers[index]
        frozen = F.linear(x, weights[key], weights.get(f"{key}.bias"))
        return add_lora(frozen, x, parameters, f"layers.{index}.{key}")

    def _scaled(self, features: Tensor) -> Tensor:
        return (self._normalize(features) - self._mean) / self._spread

    def _normalize(self, features: Tensor) -> Tensor:
        by_layer = features.unflatten(1, (-1, self._target.hidden_size))
        return rms_norm(by_layer, None, FEATURE_EPS).flatten(1)
