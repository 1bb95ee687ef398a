"""Drafting with a small model: a head, or an ordinary model as it is."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from srt.managers.worker.requests import Job
from srt.speculative.drafters.base import Limits
from srt.speculative.drafters.model.acceptance import AcceptanceModel
from srt.speculative.drafters.model.base_drafter import BaseModelDrafter, Proposal
from srt.speculative.drafters.model.draft_model import DraftModel
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.sizes import fixed_sizes, planned_sizes
from srt.speculative.planner.constants import MAX_STEPS, TOPKS
from srt.speculative.planner.cost import CostModel, Pass, Timing
from srt.speculative.planner.offer import Offer
from srt.speculative.tree import HostTree, Tree, TreeShape

_SHAPES = [(steps, topk) for topk, steps in product(TOPKS, range(1, MAX_STEPS + 1))]
# What a request's first draft pass of a round usually has, and at most: the last round's tokens.
_USUAL_ROWS, _MAX_USUAL_ROWS = 3, MAX_STEPS + 2


class ModelDrafter(BaseModelDrafter[DraftModel]):
    def __init__(self, model: DraftModel, costs: CostModel | None) -> None:
        super().__init__(model, costs, AcceptanceModel)

    def offer(self, jobs: Sequence[Job], limits: Limits) -> Offer:
        assert self._costs, "a fixed tree takes no offers"
        count, draft, acceptance = len(jobs), self._costs.draft, self._most_common(jobs)
        behind = np.array([*map(self.model.backlog, jobs)])
        keys = np.array([*map(self.model.num_keys, jobs)])
        first, *further = draft(count * np.array([_USUAL_ROWS, *TOPKS]), keys.sum(), count)
        missed = (behind - _MAX_USUAL_ROWS).clip(min=0)
        late = int(np.count_nonzero(missed))
        alike = self._trial_requests(jobs, behind, acceptance)
        sizes, options = np.arange(limits.shape.nodes), self._options(jobs, limits)
        expected = acceptance.expected[:, :, sizes].reshape(len(_SHAPES), -1)
        return Offer(
            counts=np.repeat(sizes[:, None], count, 1),
            tokens=count * (1 + expected[options]),
            seconds=(first + np.outer(further, range(MAX_STEPS))).ravel()[options],
            shapes=[_SHAPES[option] for option in options],
            catch_up=float(draft(missed.sum(), keys[missed > 0].sum(), late)) if late else 0,
            is_tried=acceptance.is_tried,
            trial_requests=alike,
            trial_seconds=draft(
                behind[alike].cumsum(), keys[alike].cumsum(), 1 + np.arange(len(alike))
            ).tolist(),
        )

    def propose(self, jobs: Sequence[Job], limits: Limits, joined: Sequence[HostTree]) -> Tree:
        shape = limits.shape._replace(steps=_steps_within(limits.shape, jobs))
        if self._costs is None:
            return self.model.expand(jobs, shape, ExpansionPolicy(), joined).tree
        policy = ExpansionPolicy.calibrated([*map(self._of, jobs)])
        if self.model.device.shares_memory:
            keys = sum(map(self.model.num_keys, jobs))
            seconds = float(self._costs.draft(len(jobs) * shape.topk, keys, len(jobs)))
            policy = policy.while_it_pays(self._most_common(jobs), limits, limits.rate * seconds)
        tree, candidates = self.model.expand(jobs, shape, policy, joined)
        self._proposal = Proposal(jobs, candidates)
        return tree

    def capture(self, largest: TreeShape, clock: Callable[[], float]) -> list[Timing]:
        if not (limits := self.model.runner.round_limits):
            return []
        if self._costs is None:
            sizes = fixed_sizes(limits, largest, self.model.focuses)
        else:
            sizes = planned_sizes(limits, largest.nodes, self.model.focuses)
        timings = []
        for size, seconds in self.model.capture(sizes, clock).items():
            rows = [_USUAL_ROWS, *[size.topk] * (size.steps - 1)]  # as an offer counts them
            passes = [Pass(each * size.requests, size.rows, size.requests) for each in rows]
            timings.append(Timing(passes, seconds))
        return timings

    def spare_slots(self, shape: TreeShape) -> int:
        return shape.spare_slots

    def _options(self, jobs: Sequence[Job], limits: Limits) -> list[int]:
        """Of _SHAPES. Where any has a graph, the others would cost far more than was measured."""
        captured = {
            _SHAPES.index((size.steps, size.topk))
            for size in self.model.graphs.sizes
            if len(jobs) <= size.requests < 2 * len(jobs)
            and size.steps == _steps_within(size.shape._replace(nodes=limits.shape.nodes), jobs)
        }
        return sorted(captured or range(len(_SHAPES)))


def _steps_within(shape: TreeShape, jobs: Sequence[Job]) -> int:
    return shape.within(min(len(job.spare_slots) for job in jobs)).steps
