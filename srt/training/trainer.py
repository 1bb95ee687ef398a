"""A head in plain PyTorch, with its loss. Each format that can be trained has a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from srt.backends.cpu import supported_instruction_sets
from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.layers.rope_tables import RotationTables
from srt.models.config import ModelConfig
from srt.models.decoder import read_final_norm
from srt.models.heads.base import Tensors
from srt.models.heads.configs import HeadConfig, TrainedFor
from srt.tokenization.translation import Translation
from srt.training.examples import ANSWER_WEIGHT, Example
from srt.training.starts import MAX_TOKENS
from srt.training.torch_layer import rms_norm

Parameters = dict[str, Tensor]  # float32, on the device
Task = Callable[[], None]


@dataclass(frozen=True)
class DraftRows:
    """Some rows of a head's output on one example."""

    positions: Tensor  # [rows]; each row guesses the token after this one
    depths: Tensor  # [rows], 0 for a row that had the target's own features
    logits: Tensor  # [rows, len(vocabulary)]
    vocabulary: Tensor  # the id of each logit: the target's, or that in `labels`
    importance: float = 1.0
    extra_loss: Tensor | None = None  # [rows]
    labels: tuple[Tensor, Tensor] | None = None  # by row, in place of the example's own

    def wanted(self, example: Example) -> tuple[Tensor, Tensor]:
        """Ids, best first, and the target's probabilities for them. Each is [rows, candidates]."""
        return self.labels or (example.next_ids[self.positions], example.next_probs[self.positions])

    def verdicts(self, example: Example) -> "Verdicts":
        is_right = self.vocabulary[self.logits.argmax(1)] == self.wanted(example)[0][:, 0]
        return Verdicts(self.positions, self.depths, is_right)


class Verdicts(NamedTuple):
    """On guesses at the target's first choice. Each is [guesses]."""

    positions: Tensor
    depths: Tensor
    is_right: Tensor


@dataclass(frozen=True)
class Agreement:
    """How often a head's first choice is the target's, by depth, on answer tokens."""

    hits: Tensor
    tokens: Tensor

    @property
    def rates(self) -> list[float]:
        return (self.hits / self.tokens.clamp(min=1)).tolist()

    @property
    def chain_length(self) -> float:
        """Tokens a round from a chain of this depth, if misses were independent."""
        return 1 + float(torch.tensor(self.rates).cumprod(0).sum())

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(self.hits + other.hits, self.tokens + other.tokens)

    def __str__(self) -> str:
        rates = ", ".join(f"{rate:.1%}" for rate in self.rates)
        return f"held-out acceptance by depth {rates} ({int(self.tokens[0])} tokens)"


def compute_dtype(device: torch.device) -> torch.dtype:
    """PyTorch's bfloat16 is very slow on a CPU without instructions for it."""
    fast = device.type != "cpu" or "avx512_bf16" in supported_instruction_sets()
    return torch.bfloat16 if fast else torch.float32


class Trainer(ABC):
    """Holds what is frozen. What is learned is passed in, so that two versions can be compared."""

    depth: int
    max_epochs: int  # beyond which it learns its examples by heart
    loss_tokens_a_step: int
    generation_share: float  # of a run's time, for making examples

    def __init__(
        self,
        head: HeadConfig,
        model: ModelConfig,
        target: ModelConfig,
        samples: Sequence[Example],
        device: torch.device,
        translation: Translation | None = None,
    ) -> None:
        """`samples` give the scales of the features. `translation` is for another tokenizer."""
        self.head, self.device, self.dtype = head, device, compute_dtype(device)
        self._config, self._target, self._translation = model, target, translation
        tables = RotationTables(model.attentions, 2 * MAX_TOKENS, device)
        self._rotations = [*map(tables.of, model.attentions)]
        self._target_norm = read_final_norm(target).to(device)
        self._prepare(samples)

    @classmethod
    @abstractmethod
    def plan(
        cls, trained_for: TrainedFor, target: ModelConfig, sibling: ModelConfig | None
    ) -> tuple[HeadConfig, ModelConfig]:
        """A new head, and the shape of its layers."""

    @abstractmethod
    def _prepare(self, samples: Sequence[Example]) -> None: ...

    @abstractmethod
    def initial_tensors(self, samples: Sequence[Example], examples: Iterable[Example]) -> Tensors:
        """Of a new head, which is to learn from `examples`."""

    def ready_to_learn(self, tensors: Tensors, samples: Sequence[Example]) -> Tensors:
        """A served head's tensors, or others that draft the same and learn better."""
        return tensors

    def start_from(self, tensors: Tensors) -> Parameters:
        """Call once, first: it also takes those of a head's tensors that are frozen."""
        return self.parameters_from(tensors)

    def finish(self, parameters: Parameters, held_out: Iterable[Example]) -> Tensors:
        return self.tensors_from(parameters)

    @abstractmethod
    def parameters_from(self, tensors: Tensors) -> Parameters: ...

    @abstractmethod
    def tensors_from(self, parameters: Parameters) -> Tensors: ...

    @abstractmethod
    def rates(self, parameters: Parameters) -> dict[str, float]:
        """The RMS of each parameter's change in one step, at the peak of training."""

    @abstractmethod
    def forward(self, parameters: Parameters, example: Example, exact: bool) -> Iterable[DraftRows]:
        """With `exact`, logits cover every token that the served head can draft."""

    def varied(self, examples: list[Example]) -> list[Example]:
        """A step's examples, made less alike than the texts that a target writes."""
        return examples

    def gradient_tasks(self, parameters: Parameters, step: Sequence[Example]) -> list[Task]:
        """One for each example. Together they add the gradients of the step's mean loss."""
        loss_tokens = sum(example.loss_tokens for example in step)
        return [partial(self.add_gradients, parameters, it, loss_tokens) for it in step]

    def add_gradients(self, parameters: Parameters, example: Example, loss_tokens: int) -> None:
        """The example's part in the mean loss over a step of `loss_tokens` tokens."""
        example, outputs, gradients = example.to(self.device), [], []
        with self.precision():
            for rows in self.forward(parameters, example, exact=False):
                weights = example.weights[rows.positions] * rows.importance / loss_tokens
                outputs.append(rows.logits)
                gradients.append(self._logit_gradients(example, rows, weights))
                if rows.extra_loss is not None:
                    outputs.append(rows.extra_loss)
                    gradients.append(weights)
        torch.autograd.backward(outputs, gradients)

    @torch.no_grad()
    def agreement(self, parameters: Parameters, examples: Iterable[Example]) -> Agreement:
        hits, tokens = torch.zeros(2, self.depth, device=self.device)
        with self.precision():
            for example in (example.to(self.device) for example in examples):
                for positions, depths, is_right in self._judge(parameters, example):
                    counts = example.weights[positions] == ANSWER_WEIGHT
                    hits.index_add_(0, depths, (is_right & counts).float())
                    tokens.index_add_(0, depths, counts.float())
        return Agreement(hits.cpu(), tokens.cpu())

    def _judge(self, parameters: Parameters, example: Example) -> Iterable[Verdicts]:
        """One verdict for each of the target's tokens at each depth that it was drafted at."""
        return (it.verdicts(example) for it in self.forward(parameters, example, exact=True))

    @torch.no_grad()
    def _logit_gradients(self, example: Example, rows: DraftRows, weights: Tensor) -> Tensor:
        """Of the cross-entropy against the target's likeliest tokens, at the drafter's temperature.

        Autograd would take a quarter of a small head's training time to find the same.
        """
        num_ids = max(self._target.vocab_size, self._config.vocab_size)
        columns = rows.vocabulary.new_full((num_ids,), -1)
        columns[rows.vocabulary] = torch.arange(len(rows.vocabulary), device=self.device)
        next_ids, next_probs = rows.wanted(example)
        candidates = columns[next_ids]
        wanted = next_probs ** (1 / SCORE_TEMPERATURE)
        wanted = torch.nn.functional.normalize(wanted * (candidates >= 0), p=1, dim=1)
        errors = (rows.logits / SCORE_TEMPERATURE).softmax(1)
        errors.scatter_add_(1, candidates.clamp(min=0), -wanted.to(errors))
        can_be_right = candidates[:, 0] >= 0
        return errors.mul_((weights * can_be_right / SCORE_TEMPERATURE)[:, None].to(errors))

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    def _normed_by_target(self, last_stream: Tensor) -> Tensor:
        return rms_norm(last_stream, self._target_norm, self._target.norm_eps)

    def _learned(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32, copy=True).requires_grad_()


def sampled_features(samples: Sequence[Example]) -> Tensor:
    """[rows, width], without each text's first token, whose features dwarf all others."""
    return torch.cat([example.features[1:][example.weights[1:] > 0] for example in samples]).float()
