"""Fits a graft's `recall` factors once the rest of it is trained.

They are few and the loss is convex in them, so Newton's method finds them from a few thousand
tokens. Those must be held out: on its own examples a head errs less than it will in service.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.functional import hessian, jacobian

from srt.models.heads.formats.graft import RECALL_SHAPE
from srt.speculative.drafters.model.hindsight import FADING, recall_terms
from srt.speculative.drafters.model.sampler import SCORE_TEMPERATURE
from srt.training.examples import ANSWER_WEIGHT, Example
from srt.training.trainer import Parameters

if TYPE_CHECKING:
    from srt.training.graft_trainer import GraftTrainer

_CANDIDATES = 16  # of the head's; the factors are too small to lift any other to the top
_LONGEST_ROUND = 6
_PULL_TO_ZERO = 30.0  # which wins where there are few tokens
_NEWTON_STEPS = 4


@torch.no_grad()
def fit_recall(
    trainer: "GraftTrainer", parameters: Parameters, examples: Iterable[Example]
) -> Tensor:
    parts = [_rows(trainer, parameters, example.to(trainer.device)) for example in examples]
    if not (found := [each for each in parts if each]):
        return torch.zeros(RECALL_SHAPE)
    terms, wanted = (torch.cat(part).cpu().double() for part in zip(*found, strict=True))
    factors = best_factors(terms / SCORE_TEMPERATURE, wanted)
    # The head's logits keep their scale. The planner learns what its scores are worth.
    return (factors[1:] / factors[0].clamp(min=0.5)).view(RECALL_SHAPE).float()


def best_factors(terms: Tensor, wanted: Tensor) -> Tensor:
    """Those for which softmax(terms @ factors) is nearest to `wanted`, from (1, 0, 0, ...).

    terms: [rows, candidates, factors]; wanted: [rows, candidates], each row summing to at most 1
    """
    factors = first = torch.eye(terms.shape[2], dtype=terms.dtype)[0]

    def loss(tried: Tensor) -> Tensor:
        penalty = _PULL_TO_ZERO * (tried - first).square().sum() / 2
        return penalty - ((terms @ tried).log_softmax(1) * wanted).sum()

    for _ in range(_NEWTON_STEPS):
        step = torch.linalg.solve(hessian(loss, factors), jacobian(loss, factors))
        factors = min((factors - share * step for share in (1, 0.3, 0.1, 0)), key=loss)
    return factors


def _rows(
    trainer: "GraftTrainer", parameters: Parameters, example: Example
) -> tuple[Tensor, Tensor] | None:
    """For each draft in the answers: its candidates' logits and terms, and the target's probs."""
    factors = {whose: parameters[f"hindsight.{whose}"] for whose in ("target", "own")}
    uncorrected = parameters | {f"hindsight.{whose}": 0 * it for whose, it in factors.items()}
    with trainer.precision():
        [rows] = trainer.forward(uncorrected, example, exact=True)
        in_answer = example.weights[rows.positions] == ANSWER_WEIGHT
        is_known = in_answer & (rows.depths == 0)
        known = rows.positions[is_known]  # ascending
        pairs = [trainer.target_logits(example.features[known]), rows.logits[is_known]]
    before = rows.positions - rows.depths - 1
    if not (counted := in_answer & torch.isin(before, known)).any():
        return None
    logits = torch.stack(pairs, 1).float()  # [known, 2, vocabulary]
    probs = logits.softmax(2)
    following = example.token_ids.roll(-1)[known]
    remembered = _remember(probs, (logits[:, 1].argmax(1) != following).tolist())

    at, depths = torch.searchsorted(known, before[counted]), rows.depths[counted, None]
    corrected = rows.logits[counted] + factors["target"][depths] * logits[at, 0]
    best, token_ids = (corrected + factors["own"][depths] * logits[at, 1]).topk(
        min(_CANDIDATES, logits.shape[2])
    )
    places = (at[:, None, None], torch.arange(2).to(at)[:, None], token_ids[:, None])
    terms = recall_terms(logits[places], probs[places], remembered[places]).flatten(1, 2)

    positions = rows.positions[counted]
    sharp = example.next_probs[positions] ** (1 / SCORE_TEMPERATURE)
    is_same = token_ids[:, :, None] == example.next_ids[positions, None]
    wanted = (is_same * (sharp / sharp.sum(1, keepdim=True))[:, None]).sum(2)
    return torch.cat([best[:, None], terms], 1).transpose(1, 2), wanted


def _remember(probs: Tensor, misses: list[bool]) -> Tensor:
    """What a round after each token would remember, if earlier ones ended where a chain would."""
    remembered, earlier, length = torch.empty_like(probs), torch.zeros_like(probs[0]), 0
    for index, is_miss in enumerate(misses):
        torch.add(probs[index], earlier, alpha=FADING, out=remembered[index])
        length += 1
        if is_miss or length == _LONGEST_ROUND:
            earlier, length = remembered[index], 0
    return remembered
