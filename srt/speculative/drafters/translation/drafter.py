"""Drafting with a model that has another tokenizer.

The model grows its tree in its own tokens, and the host respells that tree in the target's. So a
GPU is read twice in such a round.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from srt.managers.worker.requests import Job, Request, Round
from srt.speculative.drafters.base import Drafter, Limits, upload_trees
from srt.speculative.drafters.model.drafter import ModelDrafter
from srt.speculative.drafters.translation.boundary import Boundaries
from srt.speculative.drafters.translation.respelling import Respeller
from srt.speculative.drafters.translation.shadows import Shadow, Shadows, ShadowSettings
from srt.speculative.planner.constants import MAX_DRAFTS
from srt.speculative.planner.cost import Timing
from srt.speculative.planner.offer import Offer
from srt.speculative.planner.state import State
from srt.speculative.tree import HostTree, Tree, TreeShape
from srt.speculative.verifier import Outcomes

_OWN_DRAFTS = 1.5  # for each of the target's, since some merge and some cannot follow the root
# Right drafts of the target's and of the model's own, as believed at launch; fading by round.
_PRIOR_RIGHT, _FADING = np.array([9.0, 10.0]), 0.996


class TranslatedDrafter(Drafter):
    def __init__(self, own: ModelDrafter, boundaries: Boundaries, settings: ShadowSettings) -> None:
        self.own, self.passes = own, own.passes
        self._respeller = Respeller(boundaries)
        self.shadows = Shadows(boundaries, settings, own.model.forget)
        self._right = np.zeros(2)  # as in _PRIOR_RIGHT
        # Of the round under way:
        self._prepared: dict[Job, Shadow | None] = {}
        self._trees: dict[Job, tuple[HostTree, HostTree]] = {}  # the target's and the model's own

    def begin(self, round: Round) -> None:
        self._prepared, self._trees = {}, {}
        self.own.begin(Round([], [], []))

    def offer(self, jobs: Sequence[Job], limits: Limits) -> Offer:
        if not (served := self._served(jobs)):
            return Offer.of_drafts([()] * len(jobs))
        offer, places = self.own.offer([*served.values()], limits), [*served]
        counts = np.zeros((len(offer.counts), len(jobs)), offer.counts.dtype)
        counts[:, places] = offer.counts
        right, own_right = self._right + _PRIOR_RIGHT
        return replace(
            offer,
            counts=counts,
            tokens=len(jobs) + (offer.tokens - len(served)) * right / own_right,
            trial_requests=[places[it] for it in offer.trial_requests],
        )

    def propose(self, jobs: Sequence[Job], limits: Limits, joined: Sequence[HostTree]) -> Tree:
        trees = [HostTree.root() for _ in jobs]
        if served := self._served(jobs):
            own_limits = replace(limits, shape=_widened(limits.shape))
            drafted = self.own.propose([*served.values()], own_limits, ()).download()
            for place, own in zip(served, drafted, strict=True):
                job, shadow = jobs[place], self._prepared[jobs[place]]
                assert shadow
                depth = min(MAX_DRAFTS, max(job.request.tokens_left - 1, 1))
                bounds = limits.shape.nodes - 1, depth, limits.min_prob
                trees[place] = self._respeller.respell(own, shadow.root, *bounds)
                self._trees[job] = trees[place], own
        return upload_trees(self.own.model.runner, trees, joined, limits)

    def capture(self, largest: TreeShape, clock: Callable[[], float]) -> list[Timing]:
        return self.own.capture(_widened(largest), clock)

    def inspect(self, round: Round, logits: Tensor) -> None:
        self.own.inspect(round, logits)

    def observe(self, round: Round, outcomes: Outcomes) -> None:
        own_outcomes: Outcomes = {}
        settled = []
        for job, outcome in outcomes.items():
            if not ((shadow := self._prepared.get(job)) and shadow.job):
                if job.request.wants_drafts:  # its next round is corrected by these logits
                    own_job = Job(self.shadows.own_request(job.request), [], [])
                    own_outcomes[own_job] = replace(outcome, token_ids=[])
                continue
            new_ids: list[int] = []
            if job in self._trees:  # the others catch up when they are next asked for
                settled.append((shadow.text, shadow.text.num_settled))
                start = len(shadow.request.token_ids)
                if self.shadows.extend(shadow, outcome.token_ids) >= start:
                    new_ids = shadow.text.ids[start:]
                right = [*map(_num_right, self._trees[job], (outcome.token_ids, new_ids))]
                self._right = _FADING * self._right + right
            own_outcomes[shadow.job] = replace(outcome, token_ids=new_ids)
        if settled:
            self._respeller.learn(settled)
        self._prepared, self._trees = {}, {}
        self.own.observe(round, own_outcomes)

    def release(self, request: Request) -> None:
        self.shadows.release(request)

    def forget_texts(self) -> None:
        self.shadows.forget_texts()
        self.own.forget_texts()

    def state_dict(self) -> State:
        return self.own.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.own.load_state_dict(state)

    def spare_slots(self, shape: TreeShape) -> int:
        return self.own.spare_slots(shape)

    def _served(self, jobs: Sequence[Job]) -> dict[int, Job]:
        """By their place, the shadows' jobs of those that the pool has room for."""
        for job in jobs:
            if job not in self._prepared:
                self._prepared[job] = self.shadows.prepare(job)
        shadows = enumerate(map(self._prepared.__getitem__, jobs))
        return {place: it.job for place, it in shadows if it and it.job}


def _widened(shape: TreeShape) -> TreeShape:
    steps = min(shape.steps, shape.nodes - 1)
    return TreeShape(steps, shape.topk, 1 + int(_OWN_DRAFTS * (shape.nodes - 1)))


def _num_right(tree: HostTree, token_ids: Sequence[int]) -> int:
    """How far down the tree these tokens lead."""
    child_of = {(tree.parents[it], tree.token_ids[it]): it for it in range(1, len(tree))}
    node = 0
    for token_id in token_ids:
        if (node, token_id) not in child_of:
            break
        node = child_of[node, token_id]
    return tree.depths[node]
