"""With no tree flags: both drafters propose, and the planner keeps what pays, round by round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from srt.model_executor.device import Device
from srt.speculative.acceptance import AcceptanceWatch
from srt.speculative.drafter import ModelDrafter
from srt.speculative.forced import merge_chains
from srt.speculative.job import Job, Outcome, Request
from srt.speculative.ngram.drafter import NgramDrafter
from srt.speculative.planning.cost import Pass
from srt.speculative.planning.guide import LearnedGuide
from srt.speculative.planning.outlook import (
    MOST_DRAFTS,
    MOST_STEPS,
    Outlook,
)
from srt.speculative.planning.planner import PROBE, DraftPlan, Load, Planner
from srt.speculative.planning.shares import share_rows
from srt.speculative.speculation import Drafts, Round, Speculation
from srt.speculative.tree import HostTree, Tree, TreeShape

_LEAST_CHANCE = 0.02  # even a free row takes time to draft
_USUAL_ROWS_BEHIND = MOST_STEPS + 2
_FEW_REQUESTS = 2
_LEAST_UNTRIED_GAIN = 1.5  # a whole batch's catching up is lost if the model proves useless
_PROBE_SHARE = 0.005  # of the time, for finding out whether a model that is off should be
_ROUNDS_BETWEEN_TRIES = 16  # of a drafter that takes more time than it saves


@dataclass(frozen=True)
class NgramLimits:
    """From the tree flags, under NGRAM."""

    drafts: int | None = None  # verify this many, if there are so many, whatever they cost
    depth: int = MOST_DRAFTS
    topk: int = MOST_DRAFTS


class PlannedTree(Speculation):
    def __init__(
        self,
        planner: Planner,
        device: Device,
        ngrams: NgramDrafter,
        limits: NgramLimits,
        model: ModelDrafter | None,
        clock: Callable[[], float],
    ) -> None:
        self.spare_slots = limits.drafts or MOST_DRAFTS
        self._planner, self._device, self._clock = planner, device, clock
        self._ngrams, self._limits, self._model = ngrams, limits, model
        self._outlooks = [Outlook(), Outlook()]  # for greedy requests, and for sampled ones
        self._usual_answer = 128.0  # tokens
        self._ngram_balance = 0.0  # seconds saved less seconds spent, in a recent round
        self._probe_credit = 0.0  # seconds
        self._hopeless_occasion: object = None
        self._watch = AcceptanceWatch()
        self._rounds = 0
        self._now = _Notes(Load(0, 0, 0, 0))

    def draft(self, round: Round) -> Drafts | None:
        self._rounds += 1
        self._now = now = _Notes(_load(round), started=self._clock())
        if self._model:
            self._model.forget(round.jobs)
        drafts = self._choose(round) if round.drafting else None
        now.drafts, now.drafted = sum(drafts.counts) if drafts else 0, self._clock()
        return drafts

    def to_read(self, logits: Tensor) -> list[Tensor]:
        now = self._now
        now.recycles = now.uses_ngrams or not now.load.requests
        return [self._ngrams.look_at(logits)] * now.recycles + now.candidates

    def finish(self, round: Round, outcomes: Sequence[Outcome], read: list[np.ndarray]) -> None:
        now, verified = self._now, self._clock()
        if round.answering:  # else the device may still be at work
            self._learn_costs(verified)
        if now.recycles:
            self._ngrams.learn(round.answering, outcomes, read.pop(0))
        if now.uses_ngrams:
            spent = now.ngram_seconds + self._clock() - verified
            self._ngram_balance += 0.05 * (now.ngram_saving - spent - self._ngram_balance)
        if self._model:
            # A batch that is not drafted for would copy a row of logits each, for nothing.
            is_useful = bool(self._model.passes) or len(round.answering) <= _FEW_REQUESTS
            self._model.remember(round.answering, outcomes, is_useful)
            self._learn_acceptance(round.drafting, outcomes, read)
            self._read_prompt(self._model, round)

    def plain_seconds(self) -> float:
        load = self._now.load
        return float(self._planner.costs.target(load.rows, load.keys, load.all_requests))

    def release(self, request: Request) -> None:
        self._usual_answer += 0.2 * (request.answer_length - self._usual_answer)

    def forget_texts(self) -> None:
        self._ngrams.forget_texts()

    def _choose(self, round: Round) -> Drafts | None:
        planner, now, load, fixed = self._planner, self._now, self._now.load, self._limits.drafts
        if not fixed and planner.is_busy_with_prompts(load):
            return None
        trees = self._propose_ngrams(round)
        chances = [tree.chances[1:] for tree in trees]
        cut, counts = share_rows(planner, chances, load)
        now.ngram_saving = load.requests * (1 / planner.plain_rate(load) - 1 / cut.rate)
        now.ngram_seconds = self._clock() - now.started

        if self._model and (plan := self._plan_or_probe(self._model, round.drafting, cut.rate)):
            return self._draft_with_model(self._model, round, plan, trees)
        counts = [*map(len, chances)] if fixed else counts
        if not any(counts):
            return None
        tree, slots = Tree.upload(self._device, trees), round.spare_slots(self._device)
        return Drafts.of(tree, counts, slots, self._device)

    def _propose_ngrams(self, round: Round) -> list[HostTree]:
        limits, now = self._limits, self._now
        is_due = self._ngram_balance >= 0 or self._rounds % _ROUNDS_BETWEEN_TRIES == 0
        is_asked = limits.drafts or any(
            it.request.sampling.prediction_ids or it.request.constraint for it in round.drafting
        )
        now.uses_ngrams = bool(is_due or is_asked)
        if not now.uses_ngrams:
            return [HostTree.root() for _ in round.drafting]
        least = 0 if limits.drafts else max(self._planner.least_chance(now.load), _LEAST_CHANCE)
        return [
            self._ngrams.propose(
                job.request, round.room, least, min(limits.depth, _left(job) - 1), limits.topk
            )
            for job in round.drafting
        ]

    def _plan_or_probe(
        self, model: ModelDrafter, jobs: Sequence[Job], rate_without: float
    ) -> DraftPlan | None:
        """A model that never ran could not show that it has become cheaper or better."""
        load = self._now.load
        self._probe_credit += _PROBE_SHARE * self.plain_seconds()
        if (plan := self._plan(model, jobs, load, rate_without)) is None:
            if self._rounds % _ROUNDS_BETWEEN_TRIES:
                return None
            rows = sum(map(model.rows_behind, jobs))
            if self._probe_credit < self._planner.costs.draft(rows, load.keys, len(jobs)):
                return None
        self._probe_credit = 0
        return plan or PROBE

    def _plan(
        self, model: ModelDrafter, jobs: Sequence[Job], load: Load, rate_without: float
    ) -> DraftPlan | None:
        """None if the model drafter is not worth running."""
        outlook = self._outlook(jobs)
        occasion = (outlook, load.requests, load.rows, self._rounds // _ROUNDS_BETWEEN_TRIES)
        if occasion == self._hopeless_occasion:  # planning again would cost 1% of a plain round
            return None
        plan = self._planner.plan(outlook.worth, load)
        is_gamble = len(jobs) > _FEW_REQUESTS and not outlook.is_tried
        least_gain = _LEAST_UNTRIED_GAIN if is_gamble else load.least_gain
        if plan.rate <= least_gain * self._planner.plain_rate(load):
            self._hopeless_occasion = occasion
            return None
        if plan.rate <= rate_without:
            return None
        behind = sum(max(self._rows_behind(model, job) - _USUAL_ROWS_BEHIND, 0) for job in jobs)
        tokens = sum(map(self._likely_left, jobs))
        pays = self._planner.pays(plan, rate_without, behind, tokens, load.least_gain)
        return plan if pays else None

    def _draft_with_model(
        self, model: ModelDrafter, round: Round, plan: DraftPlan, ngram_trees: list[HostTree]
    ) -> Drafts | None:
        jobs, device, now = round.drafting, self._device, self._now
        # Where chances can be read for nothing, they decide the depth and each request's share.
        steps = MOST_STEPS if device.shares_memory else plan.steps
        steps = min(steps, max(max(map(_left, jobs)) - 1, 1))
        shape = TreeShape(steps, plan.topk, 1 + MOST_DRAFTS).within(round.room)
        guide = LearnedGuide(self._outlooks, self._outlook(jobs), jobs, plan, device)
        slots, started = round.spare_slots(device), self._clock()
        tree = model.propose(jobs, shape, slots, guide)
        now.model_seconds = self._clock() - started
        now.candidates = [tree.indices(), torch.cat(guide.bands, 1)]

        counts = [min(plan.drafts, shape.nodes - 1)] * len(jobs)
        chains = [whole.first_chain() for whole in ngram_trees]
        tree = merge_chains(tree, chains, device)
        if device.shares_memory:
            chances = tree.best(1 + round.room).chances[:, 1:].tolist()
            _, counts = share_rows(self._planner, chances, now.load, now.model_seconds)
        return Drafts.of(tree, counts, slots, device) if any(counts) else None

    def _learn_costs(self, verified: float) -> None:
        now, load, costs = self._now, self._now.load, self._planner.costs
        target = [Pass(load.rows + now.drafts, load.keys, load.all_requests)]
        draft = self._model.passes if self._model else []
        if self._device.shares_memory:
            costs.learn(target, [], verified - now.drafted)
            costs.learn([], draft, now.model_seconds)
        else:  # only the round's end is a known point in the device's work
            costs.learn(target, draft, verified - now.started - now.ngram_seconds)

    def _learn_acceptance(
        self, jobs: Sequence[Job], outcomes: Sequence[Outcome], read: list[np.ndarray]
    ) -> None:
        rounds: list[list[tuple[HostTree, Sequence[int], Sequence[int]]]] = [[], []]
        for row, job in enumerate(jobs if read else ()):
            token_ids, parents, depths, origins = read[0][:, row].tolist()
            tree = HostTree(token_ids, parents, depths, origins, [])
            bands = [0, *read[1][row].tolist()]
            rounds[job.request.is_sampled].append((tree, bands, outcomes[row].token_ids))
        for outlook, own in zip(self._outlooks, rounds, strict=True):
            self._watch.note(len(own), outlook.learn(own))

    def _read_prompt(self, model: ModelDrafter, round: Round) -> None:
        """A lone request's prompt is read along with the target, so that its answer flows evenly.
        Under load the draft reads nothing until it is needed."""
        [job, *others] = round.jobs
        if others or round.waiting or round.drafting or not job.request.wants_drafts:
            return
        load = Load(1, 1, len(job.request.token_ids), 1)
        if self._plan(model, [job], load, self._planner.plain_rate(load)):
            model.catch_up([job])

    def _outlook(self, jobs: Sequence[Job]) -> Outlook:
        return self._outlooks[2 * sum(job.request.is_sampled for job in jobs) > len(jobs)]

    def _rows_behind(self, model: ModelDrafter, job: Job) -> int:
        return model.rows_behind(job) + len(job.request.token_ids) - len(job.trunk)

    def _likely_left(self, job: Job) -> float:
        """An answer that has run past the usual length is taken to be half done."""
        length = job.request.answer_length
        return min(_left(job), max(self._usual_answer - length, length, 8))


@dataclass
class _Notes:
    """Of the round under way."""

    load: Load
    started: float = 0
    drafted: float = 0
    drafts: int = 0
    uses_ngrams: bool = False
    recycles: bool = False
    ngram_seconds: float = 0
    ngram_saving: float = 0
    model_seconds: float = 0
    candidates: list[Tensor] = field(default_factory=list)  # the model's, and their bands


def _load(round: Round) -> Load:
    rows = sum(len(job.token_slots) for job in round.jobs)
    keys = sum(len(job.trunk) for job in round.jobs)
    return Load(len(round.drafting), rows, keys, len(round.jobs))


def _left(job: Job) -> int:
    return job.request.sampling.max_new_tokens - job.request.answer_length
