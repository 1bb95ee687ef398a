"""With no tree flags: drafters make offers, and the planner takes what pays, round by round."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from srt.managers.worker.requests import Job, Request, Round
from srt.model_executor.device import Device
from srt.speculative.drafters.base import Drafter, Limits
from srt.speculative.planner import constants
from srt.speculative.planner.account import Account, Funds
from srt.speculative.planner.cache import PlannerCache
from srt.speculative.planner.cost import CostModel
from srt.speculative.planner.offer import Offer
from srt.speculative.planner.planner import Choice, Load, choose, could_pay, min_prob, plan_round
from srt.speculative.planner.state import State, join_states, part_of
from srt.speculative.speculation import Speculation
from srt.speculative.tree import TreeShape
from srt.speculative.verifier import Drafts, Outcomes

_TRIAL = Limits(TreeShape(1, constants.TOPKS[-1], 1 + constants.TOPKS[-1]))


class AdaptiveTree(Speculation):
    _costs: CostModel

    def __init__(
        self,
        drafters: Sequence[Drafter],
        costs: CostModel,
        device: Device,
        clock: Callable[[], float],
        largest: TreeShape,
        cache: PlannerCache | None = None,
    ) -> None:
        super().__init__(drafters, costs, device, clock, largest)
        self.spare_slots = largest.nodes - 1
        self._account = Account()
        # Seconds that each drafter's offers may yet take. One that has none is not asked.
        self._allowances = dict.fromkeys(drafters, 0.0)
        self._last_batch: tuple[int, int] | None = None
        self._running = 0  # requests of the last round that have not ended
        # Of the round under way:
        self._asked: list[Drafter] = []
        self._savings: dict[Drafter, float] = {}

        self._cache, self._unsaved_rounds = cache, 0
        self._learners: dict[str, CostModel | Drafter] = {"costs": costs}
        self._learners |= {type(drafter).__name__: drafter for drafter in drafters}
        if cache and (state := cache.read(like=self._state_dict())):
            for name, learner in self._learners.items():
                with suppress(ValueError):  # it starts afresh
                    learner.load_state_dict(part_of(state, name))

    def finish(self, round: Round, outcomes: Outcomes) -> None:
        verified_at = self.clock()
        super().finish(round, outcomes)
        spent = self._drafted_at - self._started_at + self._inspecting + self.clock() - verified_at
        resting = sum(own for drafter, own in self._spent.items() if drafter not in self._asked)
        unavoidable = resting if self._asked else spent
        self._settle_offers(spent - self._proposing)
        gained = self._gain(outcomes) - self._cost(spent - unavoidable, self._proposing)
        self._account.settle(self.plain_seconds, gained, upkeep=unavoidable + self._observing)
        self._unsaved_rounds += 1
        self._running = len(round.jobs)
        self._save_after(constants.ROUNDS_BETWEEN_SAVES)

    def release(self, request: Request) -> None:
        super().release(request)
        self._account.release(request)
        self._last_batch = None
        self._running -= 1
        if self._running <= 0:  # a worker is killed at exit, with no time to save
            self._save_after(constants.MIN_ROUNDS_TO_SAVE)

    def _state_dict(self) -> State:
        return join_states({name: it.state_dict() for name, it in self._learners.items()})

    def _save_after(self, rounds: int) -> None:
        if self._cache and self._unsaved_rounds >= rounds:
            self._cache.write(self._state_dict())
            self._unsaved_rounds = 0

    def _draft(self, round: Round) -> Drafts | None:
        jobs, load, costs, self._savings = round.drafting, self._load, self._costs, {}
        self._asked = self._worth_asking(jobs)
        self._is_idle = not self._asked
        if not (self._asked and jobs and could_pay(load, costs)):
            return None
        limits = self._limits(load, round.room)
        offers = {it: self._charge(it, it.offer, jobs, limits) for it in self._asked}

        plan = plan_round(load, costs, offers, self._funds(load, jobs))
        self._savings = plan.savings
        for drafter, count in plan.trials.items():
            tried = [jobs[index] for index in offers[drafter].trial_requests[:count]]
            self._propose(tried, {drafter: _TRIAL})
        if plan.winner and (catch_up := offers[plan.winner[0]].catch_up):
            self._account.lend([job.request for job in jobs], catch_up)
        return self._draft_plan(jobs, offers, limits, *plan.winner) if plan.winner else None

    def _worth_asking(self, jobs: Sequence[Job]) -> list[Drafter]:
        """Where nothing paid, little will until the batch changes. Offers, planning and learning
        in every round between would cost a fast model several percent."""
        if (batch := (self._load.requests, self._load.rows)) != self._last_batch:
            self._last_batch = batch
            self._allowances = {it: max(left, 0) for it, left in self._allowances.items()}
        return [
            drafter
            for drafter, left in self._allowances.items()
            if left >= 0 or any(drafter.is_needed_by(job.request) for job in jobs)
        ]

    def _settle_offers(self, seconds: float) -> None:
        """Those who were asked share the `seconds` of planning, and each pays for its own calls."""
        plain, planning = self.plain_seconds, seconds - sum(self._spent.values())
        allowed = constants.LONG_SHOT_SHARE * constants.EXPLORING_BUDGET * plain
        for drafter, left in self._allowances.items():
            if drafter in self._asked:
                own = self._spent[drafter] + planning / len(self._asked)
                left += self._savings.get(drafter, 0) - min(own, constants.MAX_OFFER_COST * plain)
            self._allowances[drafter] = min(left + allowed, plain)

    def _gain(self, outcomes: Outcomes) -> float:
        """The seconds that the accepted drafts saved, less those of all drafts' rows."""
        if not (drafts := sum(len(outcome.tree) - 1 for outcome in outcomes.values())):
            return 0
        accepted = sum(len(outcome.path) for outcome in outcomes.values())
        plain_rounds = 1 + accepted / self._load.requests
        return plain_rounds * self.plain_seconds - float(self._load.seconds(self._costs, drafts))

    def _cost(self, spent: float, proposing: float) -> float:
        """Of the round's drafting, on which the host has `spent` so many seconds."""
        passes = [each for drafter in self.drafters for each in drafter.passes]
        in_passes = sum(float(self._costs.draft(it.rows, it.keys, it.requests)) for it in passes)
        if passes:
            self._account.note_drafting()
            # A device that runs behind is at work while the host proposes.
            spent -= in_passes if self._device.shares_memory else proposing
        return in_passes + min(spent, self.plain_seconds)  # any more is the machine's stall

    def _funds(self, load: Load, jobs: Sequence[Job]) -> Funds:
        token_seconds = float(load.seconds(self._costs)) / load.requests
        return self._account.funds([job.request for job in jobs], token_seconds)

    def _limits(self, load: Load, room: int) -> Limits:
        drafts = min(room, max(constants.MAX_BATCH_DRAFTS // load.requests, 1))
        return Limits(self._largest._replace(nodes=1 + drafts), min_prob(load, self._costs))

    def _draft_plan(
        self,
        jobs: Sequence[Job],
        offers: dict[Drafter, Offer],
        limits: Limits,
        winner: Drafter,
        choice: Choice,
    ) -> Drafts | None:
        """Trees that are drafted already join the winner's, since they cost nothing more."""
        # Where probabilities can be read for nothing, they decide the depth and each one's share.
        shares_memory, shapes = self._device.shares_memory, offers[winner].shapes
        own = {
            drafter: limits
            for drafter, offer in offers.items()
            if drafter is winner or (offer.is_drafted and offer.counts.any())
        }
        if shapes:
            steps, topk = shapes[choice.option]
            if shares_memory and offers[winner].stops_early:
                longest = max(1, *(job.request.tokens_left - 1 for job in jobs))
                steps = min(constants.MAX_STEPS, longest)
            shape = TreeShape(steps, topk, limits.shape.nodes)
            own[winner] = Limits(shape, max(choice.next_prob, limits.min_prob), choice.rate)
        tree = self._propose(jobs, own)
        counts = [*map(min, choice.counts, tree.min_drafts)]
        if shares_memory and (shapes or len(own) > 1):
            probs = tree.probs[:, 1:].tolist()
            counts = choose(self._load, self._costs, Offer.of_drafts(probs, self._proposing)).counts
        return Drafts.of(tree, counts, jobs)
