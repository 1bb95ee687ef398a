"""Drafting with a small model: a head, or an ordinary model as it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from srt.managers.worker.requests import Job, Round
from srt.model_executor.readback import HostCopy
from srt.speculative.drafters.base import Drafter, Limits
from srt.speculative.drafters.model.acceptance import AcceptanceModel, Candidates
from srt.speculative.drafters.model.correction_fit import CorrectionEvidence
from srt.speculative.drafters.model.draft_model import DraftModel
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.sizes import fixed_sizes, planned_sizes
from srt.speculative.drafters.model.watch import AcceptanceWatch
from srt.speculative.planner.constants import MAX_STEPS, TOPKS
from srt.speculative.planner.cost import CostModel, Pass, Timing
from srt.speculative.planner.offer import Offer
from srt.speculative.planner.state import State, join_states, part_of
from srt.speculative.tree import HostTree, Tree, TreeShape
from srt.speculative.verifier import Outcomes

_SHAPES = [(steps, topk) for topk, steps in product(TOPKS, range(1, MAX_STEPS + 1))]
# What a request's first draft pass of a round usually has, and at most: the last round's tokens.
_USUAL_ROWS, _MAX_USUAL_ROWS = 3, MAX_STEPS + 2


@dataclass
class _Proposal:
    jobs: Sequence[Job]
    candidates: Tensor  # as in Expansion
    on_host: HostCopy | None = None


class ModelDrafter(Drafter):
    def __init__(self, model: DraftModel, costs: CostModel | None) -> None:
        """Without `costs` it makes no offers, and takes its model's scores as they are."""
        model.reset()
        self.model, self.passes, self._costs = model, model.passes, costs
        self.has_kv = model.has_kv
        self._acceptance = AcceptanceModel(), AcceptanceModel()  # greedy, sampled
        self._proposal: _Proposal | None = None
        self._logits: Tensor | None = None  # the target's, from `inspect` to `observe`
        self._watch = AcceptanceWatch()

    def offer(self, jobs: Sequence[Job], limits: Limits) -> Offer:
        assert self._costs, "a fixed tree takes no offers"
        count, draft, acceptance = len(jobs), self._costs.draft, self._most_common(jobs)
        keys = np.array([len(job.request.token_ids) for job in jobs])
        behind = keys - [self.model.first_missing(job, len(job.trunk)) for job in jobs]
        first, *further = draft(count * np.array([_USUAL_ROWS, *TOPKS]), keys.sum(), count)
        missed = (behind - _MAX_USUAL_ROWS).clip(min=0)
        late = np.count_nonzero(missed)
        # Only these requests' trials count for the acceptance model that decides for the batch.
        alike = [i for i in behind.argsort(kind="stable") if self._of(jobs[i]) is acceptance]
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
            keys = sum(len(job.trunk) for job in jobs)
            seconds = float(self._costs.draft(len(jobs) * shape.topk, keys, len(jobs)))
            policy = policy.while_it_pays(self._most_common(jobs), limits, limits.rate * seconds)
        tree, candidates = self.model.expand(jobs, shape, policy, joined)
        self._proposal = _Proposal(jobs, candidates)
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

    def begin(self, round: Round) -> None:
        self.model.begin(round.jobs)

    def inspect(self, round: Round, logits: Tensor) -> None:
        self._logits = logits
        self.model.inspect(round.readback, logits)
        if proposal := self._proposal:
            proposal.on_host = round.readback.add(proposal.candidates)

    def observe(self, round: Round, outcomes: Outcomes) -> None:
        proposal, self._proposal = self._proposal, None
        # A batch that is not drafted for would copy a row of logits each, for nothing.
        may_draft = self._costs is None or bool(proposal) or len(outcomes) == 1
        logits, self._logits = self._logits, None
        self.model.observe(outcomes, logits if may_draft else None)
        if self._costs is None:
            paths = [outcome.path for outcome in outcomes.values() if len(outcome.tree) > 1]
            self._watch.note(len(paths), sum(map(len, paths)))
            return
        by_kind: tuple[list[Candidates], ...] = ([], [])
        if proposal and proposal.on_host:
            for job, own in zip(proposal.jobs, proposal.on_host().swapaxes(0, 1), strict=False):
                token_ids, parents, bands = own.tolist()
                candidates = Candidates(token_ids, parents, bands, outcomes[job].token_ids)
                by_kind[job.request.is_sampled].append(candidates)
        for acceptance, rounds in zip(self._acceptance, by_kind, strict=True):
            self._watch.note(len(rounds), acceptance.learn(rounds))

    def prefill(self, jobs: Sequence[Job]) -> None:
        self.model.catch_up(jobs)

    def state_dict(self) -> State:
        greedy, sampled = (acceptance.state_dict() for acceptance in self._acceptance)
        correction = self.model.learned._asdict()
        return join_states({"greedy": greedy, "sampled": sampled, "correction": correction})

    def load_state_dict(self, state: State) -> None:
        for acceptance, name in zip(self._acceptance, ("greedy", "sampled"), strict=True):
            acceptance.load_state_dict(part_of(state, name))
        self.model.restore(CorrectionEvidence(**part_of(state, "correction")))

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

    def _of(self, job: Job) -> AcceptanceModel:
        return self._acceptance[job.request.is_sampled]

    def _most_common(self, jobs: Sequence[Job]) -> AcceptanceModel:
        return self._acceptance[2 * sum(job.request.is_sampled for job in jobs) > len(jobs)]


def _steps_within(shape: TreeShape, jobs: Sequence[Job]) -> int:
    return shape.within(min(len(job.spare_slots) for job in jobs)).steps
