"""How a round comes by its drafts: not at all, or in a tree whose shape the user gave."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TypeVar

from torch import Tensor

from srt.managers.worker.requests import Job, Request, Round
from srt.model_executor.device import Device
from srt.speculative.drafters.base import Drafter, HostDrafter, Limits
from srt.speculative.planner.cost import CostModel, Pass, Timing
from srt.speculative.planner.planner import Load
from srt.speculative.tree import HostTree, Tree, TreeShape
from srt.speculative.verifier import Drafts, Outcomes

T = TypeVar("T")


class Speculation:
    """Runs up to two drafters. The step runner calls `draft`, `inspect` and `finish`."""

    spare_slots = 0  # that a decoding request can put to use

    def __init__(
        self,
        drafters: Sequence[Drafter],
        costs: CostModel | None,
        device: Device,
        clock: Callable[[], float],
        largest: TreeShape,
    ) -> None:
        """A second drafter is a HostDrafter. Where their trees disagree, it is trusted less."""
        self.drafters, self._largest = drafters, largest
        self.plain_seconds = 0.0  # the last pass's with no drafts, or 0 without `costs`
        self._costs, self._device, self.clock = costs, device, clock
        self._load = Load(0, 0, 0, 0)
        self._is_idle = False  # no drafter is asked, and the batch is as it was
        # Of the round under way:
        self._spent: dict[Drafter, float] = {}  # seconds, apart from proposing
        self._observing = self._inspecting = 0.0
        self._proposing = self._started_at = self._drafted_at = 0.0

    def capture(self, capture_target: Callable[[int, Callable[[], float]], list[Timing]]) -> None:
        """All graphs. The costs then follow their times, which hold more than a model's pass."""
        target = capture_target(self._largest.nodes, self.clock)
        draft = [it for each in self.drafters for it in each.capture(self._largest, self.clock)]
        if costs := self._costs:
            for timing in target:
                costs.learn(timing.passes, [], timing.seconds)
            for timing in draft:
                costs.learn([], timing.passes, timing.seconds)

    def draft(self, round: Round) -> Drafts | None:
        self._spent, self._proposing, self._started_at = defaultdict(float), 0, self.clock()
        for drafter in self.drafters:
            drafter.begin(round)
        rows = sum(len(job.token_slots) for job in round.jobs)
        keys = sum(len(job.trunk) for job in round.jobs)
        self._load = Load(len(round.drafting), rows, keys, len(round.jobs))
        drafts = self._draft(round)
        self._drafted_at = self.clock()
        return drafts

    def inspect(self, round: Round, logits: Tensor, observing: float) -> None:
        """observing: the seconds that the pass took to keep features for drafters"""
        started = self.clock()
        for drafter in self.drafters:
            self._charge(drafter, drafter.inspect, round, logits)
        self._observing, self._inspecting = observing, self.clock() - started

    def finish(self, round: Round, outcomes: Outcomes) -> None:
        # Idle rounds are like the last one that was not. Right after a pass the CPU's caches are
        # cold, and even this little arithmetic shows in a fast model's speed.
        if (costs := self._costs) and not self._is_idle:
            if outcomes:  # with none, the device may still be at work
                self._learn(costs, sum(len(outcome.tree) - 1 for outcome in outcomes.values()))
            self.plain_seconds = float(self._load.seconds(costs))
        for drafter in self.drafters:
            self._charge(drafter, drafter.observe, round, outcomes)

    def release(self, request: Request) -> None:
        for drafter in self.drafters:
            drafter.release(request)

    def forget_texts(self) -> None:
        for drafter in self.drafters:
            drafter.forget_texts()

    def _draft(self, round: Round) -> Drafts | None:
        return None

    def _propose(self, jobs: Sequence[Job], limits: Mapping[Drafter, Limits]) -> Tree:
        started = self.clock()
        (first, own), *others = limits.items()
        joined: Sequence[HostTree] = ()
        if others:  # the first one merges them, so that its graph can
            [(other, theirs)] = others
            assert isinstance(other, HostDrafter)
            joined = other.trees_for(jobs, theirs)
        tree = first.propose(jobs, own, joined)
        self._proposing += self.clock() - started
        return tree

    def _learn(self, costs: CostModel, drafts: int) -> None:
        load, now = self._load, self.clock()
        target = [Pass(load.rows + drafts, load.keys, load.all_requests)]
        draft = [each for drafter in self.drafters for each in drafter.passes]
        if self._device.shares_memory:
            costs.learn(target, [], now - self._drafted_at - self._observing - self._inspecting)
            costs.learn([], draft, self._proposing)
        else:  # only the round's end is a known point in the device's work
            costs.learn(target, draft, now - self._started_at - sum(self._spent.values()))

    def _charge(self, drafter: Drafter, call: Callable[..., T], *arguments: object) -> T:
        started, result = self.clock(), call(*arguments)
        self._spent[drafter] += self.clock() - started
        return result


class NoSpeculation(Speculation):
    def __init__(self, device: Device) -> None:
        super().__init__((), None, device, perf_counter, TreeShape(0, 1, 1))


class FixedTree(Speculation):
    """Verifies as many drafts as the shape has, if there are so many, whatever they cost."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        costs: CostModel | None,
        device: Device,
        clock: Callable[[], float],
        shape: TreeShape,
    ) -> None:
        super().__init__(drafters, costs, device, clock, shape)
        self.spare_slots = max(drafter.spare_slots(shape) for drafter in drafters)

    def finish(self, round: Round, outcomes: Outcomes) -> None:
        super().finish(round, outcomes)
        prompts = [job for job in round.jobs[len(round.answering) :] if job.request.wants_drafts]
        for drafter in self.drafters:
            drafter.prefill(prompts)

    def _draft(self, round: Round) -> Drafts | None:
        if not (jobs := round.drafting):
            return None
        drafts = min(self._largest.nodes - 1, round.room)
        limits = Limits(self._largest._replace(nodes=1 + drafts))
        tree = self._propose(jobs, dict.fromkeys(self.drafters, limits))
        return Drafts.of(tree, [min(drafts, it) for it in tree.min_drafts], jobs)
