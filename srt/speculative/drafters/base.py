"""The protocol that every drafter follows.

A drafter makes offers, proposes a tree if the planner takes one, and observes what the target
accepted. It keeps its own state for each request, in a WeakKeyDictionary. It may be wrong, and it
may raise: neither changes an answer.
"""
# ruff: noqa: B027

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from srt.args.server_args import ServerArgs
from srt.managers.worker.requests import Job, Request, Round
from srt.model_executor.runner import ModelRunner
from srt.speculative.planner.cost import Pass, Timing
from srt.speculative.planner.offer import Offer
from srt.speculative.planner.state import State
from srt.speculative.tree import HostTree, Tree, TreeShape
from srt.speculative.verifier import Outcomes


@dataclass(frozen=True)
class Limits:
    shape: TreeShape
    min_prob: float = 0  # a less likely draft would not pay for its row
    rate: float = 0  # the tokens a second that any further drafting has to beat


def upload_trees(
    runner: ModelRunner, own: Sequence[HostTree], joined: Sequence[HostTree], limits: Limits
) -> Tree:
    """What `propose` gives, for trees that were drafted on the host."""
    tree = Tree.upload(runner.device, own)
    if not joined:
        return tree
    both = tree.merged(runner.ops, Tree.upload(runner.device, joined))
    return both.best(runner.ops, limits.shape.nodes)


class Drafter(ABC):
    passes: Sequence[Pass] = ()  # of its model, in this round so far

    @abstractmethod
    def offer(self, jobs: Sequence[Job], limits: Limits) -> Offer:
        """Not called in every round, and never under a fixed tree."""

    @abstractmethod
    def propose(self, jobs: Sequence[Job], limits: Limits, joined: Sequence[HostTree]) -> Tree:
        """A tree for each job, likeliest nodes first, if possible with no wait for the device.
        Another drafter's trees may be `joined` to its own, and are trusted less."""

    def capture(self, largest: TreeShape, clock: Callable[[], float]) -> list[Timing]:
        """Its graphs, at launch. They have to serve any drafter that is made to replace it."""
        return []

    def observe(self, round: Round, outcomes: Outcomes) -> None:
        """Ends every round, before the outcomes' tokens join their requests."""

    def begin(self, round: Round) -> None:
        """Begins every round."""

    def inspect(self, round: Round, logits: Tensor) -> None:
        """Sees the target's logits, and adds to `round.readback` what `observe` will need."""

    def prefill(self, jobs: Sequence[Job]) -> None:
        """Under a fixed tree, after each chunk of a prompt but its last. A draft that needs all of
        a long prompt reads it now, or one later step would hold up every stream."""

    def release(self, request: Request) -> None:
        """The request has ended."""

    def forget_texts(self) -> None:
        """Drop whatever is kept of earlier requests' text."""

    def state_dict(self) -> State:
        """What it has learned, for the next launch."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Before the first round. It may raise ValueError for numbers that it cannot use."""

    def is_needed_by(self, request: Request) -> bool:
        """If so it is asked for an offer in every round, however its last ones paid."""
        return False

    def spare_slots(self, shape: TreeShape) -> int:
        return shape.nodes - 1


class HostDrafter(Drafter):
    """One that is cheap enough to draft first, and to offer what it found."""

    def __init__(self, args: ServerArgs, target: ModelRunner) -> None:
        self.target = target
        self.trees: list[HostTree] = []  # of this round

    @abstractmethod
    def draft(self, request: Request, limits: Limits) -> HostTree:
        """The likeliest drafts, in that order."""

    def begin(self, round: Round) -> None:
        self.trees = []

    def offer(self, jobs: Sequence[Job], limits: Limits) -> Offer:
        return Offer.of_drafts([tree.probs[1:] for tree in self.trees_for(jobs, limits)])

    def propose(self, jobs: Sequence[Job], limits: Limits, joined: Sequence[HostTree]) -> Tree:
        return upload_trees(self.target, self.trees_for(jobs, limits), joined, limits)

    def trees_for(self, jobs: Sequence[Job], limits: Limits) -> list[HostTree]:
        if not self.trees:
            self.trees = [self.draft(job.request, limits) for job in jobs]
            known = range(self.target.config.vocab_size)
            if not all(token in known for tree in self.trees for token in tree.token_ids):
                raise ValueError("A draft is outside the target's vocabulary.")
        return self.trees
