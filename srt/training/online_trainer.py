"""Trains a copy of the served head, in small tasks that can each be begun again."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from weakref import WeakKeyDictionary

import torch

from srt.models.heads.base import Tensors
from srt.speculative.drafters.model.served_head import ServedHead
from srt.training.examples import Example
from srt.training.optimizer import Optimizer
from srt.training.trainer import Agreement, Task
from srt.training.trainers import trainer_class

_RATE_SCALE = 0.15  # of the peak rate of `alula train`
_MAX_LOSS = 0.95  # against the served head; below it, training starts over from that


class OnlineTrainer:
    def __init__(self, served: ServedHead, samples: Sequence[Example]) -> None:
        head, target = served.head, served.target
        self._trainer = trainer_class(head.kind)(
            head, served.model, target.config, samples, target.device.torch, served.translation
        )
        self._served = served
        tensors = self._trainer.ready_to_learn(served.read_weights(), samples)
        self._adopted = self._trainer.start_from(tensors)
        self._adopted_scores: WeakKeyDictionary[Example, Agreement] = WeakKeyDictionary()
        self._rates = self._trainer.rates(self._adopted)
        self._start_over()

    def step(self, examples: Sequence[Example]) -> list[Task]:
        """A task that is cut short may leave part of a gradient behind, which does no harm."""
        tasks = self._trainer.gradient_tasks(self._optimizer.parameters, examples)
        return [*tasks, partial(self._optimizer.step, _RATE_SCALE)]

    def evaluate(
        self, examples: Sequence[Example], on_adoption: Callable[[Tensors, float, float], None]
    ) -> list[Task]:
        """Adopts the weights in training if they beat the served ones by more than chance."""
        scores: dict[Example, Agreement] = {}

        def score(example: Example) -> None:
            if example not in self._adopted_scores:
                self._adopted_scores[example] = self._trainer.agreement(self._adopted, [example])
            scores[example] = self._trainer.agreement(self._optimizer.parameters, [example])

        def decide() -> None:
            before = [self._adopted_scores[example] for example in scores]
            old, new = (reduce(add, side).chain_length for side in (before, scores.values()))
            pairs = zip(scores.values(), before, strict=True)
            margins = torch.stack([(ours.hits - theirs.hits).sum() for ours, theirs in pairs])
            if new < old * _MAX_LOSS:
                self._start_over()
            elif new > old and margins.sum() > margins.norm():  # its standard error, were it luck
                tensors = self._trainer.tensors_from(self._optimizer.parameters)
                adopted = self._trainer.parameters_from(tensors)
                self._served.adopt(tensors)  # the last thing that can be cut short
                self._adopted, self._adopted_scores = adopted, WeakKeyDictionary(scores)
                on_adoption(tensors, old, new)

        return [*(partial(score, example) for example in examples), decide]

    def _start_over(self) -> None:
        copies = {name: it.detach().clone().requires_grad_() for name, it in self._adopted.items()}
        self._optimizer = Optimizer(copies, self._rates, self._trainer.dtype)
