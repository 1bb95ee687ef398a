"""Drafting with a model that scores a whole block of positions in one pass.

A tree's steps are the block's drafts, so a shallower tree runs a shorter block.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from srt.managers.worker.requests import Job
from srt.model_executor.round_graphs import GraphLimits, buckets
from srt.speculative.drafters.base import Limits
from srt.speculative.drafters.block.block_model import BlockModel
from srt.speculative.drafters.model.base_drafter import BaseModelDrafter, Proposal
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.planner.constants import MAX_DRAFTS, SHORT_BLOCKS
from srt.speculative.planner.cost import CostModel, Pass, Timing
from srt.speculative.planner.offer import Offer
from srt.speculative.tree import HostTree, Tree, TreeShape


class BlockDrafter(BaseModelDrafter[BlockModel]):
    def __init__(self, model: BlockModel, costs: CostModel | None) -> None:
        super().__init__(model, costs, model.new_acceptance)
        longest = min(model.trained_steps, MAX_DRAFTS)
        self._steps = sorted({min(steps, longest) for steps in (*SHORT_BLOCKS, longest)})

    def offer(self, jobs: Sequence[Job], limits: Limits) -> Offer:
        assert self._costs, "a fixed tree takes no offers"
        model, draft, acceptance = self.model, self._costs.draft, self._most_common(jobs)
        count, options = len(jobs), np.array(self._options(jobs))
        keys = np.array([len(job.request.token_ids) for job in jobs])
        behind = np.array([len(model.missing(job, len(job.trunk) - 1)) for job in jobs])
        late = (behind - model.block_rows(self._steps[-1])).clip(min=0).sum()
        expected = acceptance.expected[0, options - 1, : limits.shape.nodes]
        # Each token that a round brings has to be stored in the next.
        rows = count * (model.block_rows(0) + options + model.context_share * (1 + expected[:, -1]))
        alike = self._trial_requests(jobs, behind, acceptance)
        trial_rows = model.block_rows(options[0]) + model.context_share * behind[alike]
        return Offer(
            counts=np.repeat(np.arange(limits.shape.nodes)[:, None], count, 1),
            tokens=count * (1 + expected),
            seconds=draft(rows, keys.sum(), count),
            shapes=[(steps, model.topk) for steps in options.tolist()],
            stops_early=False,
            catch_up=float(draft(model.context_share * late, 0, 1)) if late else 0,
            is_tried=acceptance.is_tried,
            trial_requests=alike,
            trial_seconds=draft(
                trial_rows.cumsum(), keys[alike].cumsum(), 1 + np.arange(len(alike))
            ).tolist(),
        )

    def propose(self, jobs: Sequence[Job], limits: Limits, joined: Sequence[HostTree]) -> Tree:
        shape = limits.shape
        if self._costs is None:
            shape = shape._replace(steps=min(shape.steps, _room(jobs)))
            return self.model.expand(jobs, shape, ExpansionPolicy(), joined).tree
        # A trial asks for one step, but must show what a block that is on offer would do.
        shape = TreeShape(max(shape.steps, self._options(jobs)[0]), self.model.topk, shape.nodes)
        policy = ExpansionPolicy.calibrated([*map(self._of, jobs)])
        tree, candidates = self.model.expand(jobs, shape, policy, joined)
        self._proposal = Proposal(jobs, candidates)
        return tree

    def capture(self, largest: TreeShape, clock: Callable[[], float]) -> list[Timing]:
        if not (limits := self.model.runner.round_limits):
            return []
        timed = self.model.capture([*self._sizes(limits, largest)], clock)
        return [
            Timing([Pass(self.model.pass_rows(size), size.rows, size.requests)], seconds)
            for size, seconds in timed.items()
        ]

    def spare_slots(self, shape: TreeShape) -> int:
        return max(shape.nodes - 1, shape.steps)

    def _options(self, jobs: Sequence[Job]) -> list[int]:
        """Steps, the fewest first. Where any has a graph, the others would cost far more."""
        room, count = _room(jobs), len(jobs)
        fitting = [steps for steps in self._steps if steps <= room] or [room]
        captured = {it.steps for it in self.model.graphs.sizes if count <= it.requests < 2 * count}
        return [steps for steps in fitting if steps in captured] or fitting

    def _sizes(self, limits: GraphLimits, largest: TreeShape) -> Iterator[DraftSize]:
        """Under a fixed tree only a grammar's is joined, so other graphs are spared the merging."""
        nodes, is_planned = largest.nodes, self._costs is not None
        shapes = [(largest.steps, largest.topk, joined) for joined in (1, nodes)]
        if is_planned:
            shapes = [(steps, self.model.topk, nodes) for steps in self._steps]
        for requests, (steps, topk, joined), is_sampled in product(
            buckets(limits.max_requests), shapes, (False, True)
        ):
            if requests * (rows := self.model.block_rows(steps)) <= limits.max_rows:
                bounds = (requests, requests * (steps + 1), rows, nodes, joined, joined - 1)
                yield DraftSize(*bounds, steps, topk, is_sampled, is_planned, ())


def _room(jobs: Sequence[Job]) -> int:
    """For a block's drafts. A prompt that is yet to be answered has no spare slots."""
    return min(len(job.spare_slots) or MAX_DRAFTS for job in jobs)
