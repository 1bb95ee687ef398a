"""Fits a graft's `recall` factors once the rest of it is trained.

They are few and the loss is convex in them, so Newton's method finds them from a few thousand
tokens. Those must be held out: on its own examples a head errs less than it will in service.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.functional import hessian, jacobian

from srt.backends.correction_ops import FADING, recall_terms
from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.models.heads.formats.graft import RECALL, RECALL_SHAPE
from srt.training.examples import ANSWER_WEIGHT, Example
from srt.training.trainer import Parameters

if TYPE_CHECKING:
    from srt.training.graft_trainer import GraftTrainer

_CANDIDATES = 16  # of the head's; the factors are too small to lift any other to the top
_LONGEST_ROUND = 6
_PULL_TO_PRIOR = 30.0  # which wins where there are few tokens
_NEWTON_STEPS = 4


@torch.no_grad()
def fit_recall(
    trainer: "GraftTrainer", parameters: Parameters, examples: Iterable[Example]
) -> Tensor:
    prior = parameters[RECALL].cpu()
    parts = [_rows(trainer, parameters, example.to(trainer.device)) for example in examples]
    if not (found := [each for each in parts if each]):
        return prior.clone()
    terms, wanted = (torch.cat(part).cpu().double() for part in zip(*found, strict=True))
    factors = best_factors(terms / SCORE_TEMPERATURE, wanted, prior.flatten())
    # The head's logits keep their scale. The planner learns what its scores are worth.
    return (factors[1:] / factors[0].clamp(min=0.5)).view(RECALL_SHAPE).float()


def best_factors(terms: Tensor, wanted: Tensor, prior: Tensor) -> Tensor:
    """Those for which softmax(terms @ factors) is nearest to `wanted`, from (1, *prior).

    terms: [rows, candidates, factors]; wanted: [rows, candidates], each row summing to at most 1
    """
    factors = first = torch.cat([terms.new_ones(1), prior.to(terms)])

    def loss(tried: Tensor) -> Tensor:
        penalty = _PULL_TO_PRIOR * (tried - first).square().sum() / 2
        return penalty - ((terms @ tried).log_softmax(1) * wanted).sum()

    for _ in range(_NEWTON_STEPS):
        step = torch.linalg.solve(hessian(loss, factors), jacobian(loss, factors))
        factors = min((factors - share * step for share in (1, 0.3, 0.1, 0)), key=loss)
    return factors


def _rows(
    trainer: "GraftTrainer", parameters: Parameters, example: Example
) -> tuple[Tensor, Tensor] | None:
    """For each draft in the answers: its candidates' logits and terms, and the target's probs."""
    with trainer.precision():
        rows, _, _, past, at_root = trainer.draft(parameters, example, exact=True)
    is_known = example.weights[past.positions] == ANSWER_WEIGHT
    counted = (example.weights[rows.positions] == ANSWER_WEIGHT) & is_known[at_root]
    if not counted.any():
        return None
    logits = torch.stack([past.target[is_known], past.own[is_known]], 1).float()
    probs = logits.softmax(2)  # [known, 2, vocabulary]
    remembered = _remember(probs, (logits[:, 1].argmax(1) != past.following[is_known]).tolist())

    at = (is_known.cumsum(0) - 1)[at_root[counted]]
    best, token_ids = rows.logits[counted].topk(min(_CANDIDATES, logits.shape[2]))
    places = (at[:, None, None], torch.arange(2).to(at)[:, None], token_ids[:, None])
    terms = recall_terms(logits[places], probs[places], remembered[places]).flatten(1, 2)

    next_ids, next_probs = (it[counted] for it in rows.wanted(example))
    sharp = next_probs ** (1 / SCORE_TEMPERATURE)
    is_same = token_ids[:, :, None] == next_ids[:, None]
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
