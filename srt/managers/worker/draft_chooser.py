"""Settles `--speculative-algorithm auto`: by the memory plan, and then by what loads."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec

from srt.args.server_args import AUTO, TREE_FIELDS
from srt.errors import LaunchError
from srt.managers.messages import WorkerConfig
from srt.managers.worker.memory_plan import MIN_TOKENS, Memory, MemoryPlan
from srt.speculative.drafters.model.auto import (
    Choice,
    describe_fault,
    is_binding,
    model_flags,
    next_choice,
)
from srt.weights.pinned import Pin, Unasked

logger = logging.getLogger(__name__)

# Where the pools leave a share of the memory to the rest of the machine, a draft may have up to
# half of that share, so that it need not come out of the context.
_LOANS = [step / 10 for step in range(6)]


class Floor(NamedTuple):
    """What the pool must hold, and the shares of the free memory that it may take for that."""

    tokens: int
    kv_shares: list[float]

    def fault(self, tokens: int) -> str:
        cure = " A shorter --context-length would make room for it." * (tokens > MIN_TOKENS)
        return f"It would cut the context from {self.tokens} tokens to {tokens} or fewer.{cure}"


class DraftChooser:
    """With any other algorithm there is one choice, and its faults end the launch."""

    def __init__(self, config: WorkerConfig, memory: Memory, rank: int = 0) -> None:
        self.plan = self._given = MemoryPlan(config, memory, rank)
        self.config = config  # with the choice in place of `auto`
        self.floor: Floor | None = None  # for the pool that is then measured
        self._choice: Choice | None = None
        self._hub = Unasked(self._admit)
        if config.args.speculative_algorithm == AUTO:
            self._settle(config.choice or self._next(None))

    @property
    def sized_as_plain(self) -> bool:
        """So that n-grams alone cost no context. A tree that the user gave has its own rows."""
        has_tree = self.config.args.speculative_num_draft_tokens is not None
        return self._choice is not None and self._choice.draft is None and not has_tree

    @property
    def can_fall_back(self) -> bool:
        return self._choice is not None and not is_binding(self._choice, self._given.config.args)

    def fall_back(self, fault: str, may_draft: bool) -> None:
        """`may_draft`: whether another draft model is of use"""
        assert self._choice
        self._settle(self._next(self._choice.without(fault), may_draft))

    def announce(self) -> None:
        if self._choice:
            logger.info("%s", self._choice.describe(self.config.args))

    def _next(self, last: Choice | None, may_draft: bool = True) -> Choice:
        config = self._given.config
        return next_choice(config.args, config.target, self._hub, last, may_draft)

    def _settle(self, choice: Choice) -> None:
        while True:
            self._choice, self.floor = choice, None
            config, draft = self._given.config, choice.draft
            self.config = msgspec.structs.replace(
                config, args=choice.resolve(config.args), draft=draft
            )
            own = replace(self._given, config=self.config)
            self.plan = self._plain if self.sized_as_plain else own
            if not (draft and self.can_fall_back):
                return
            try:
                return self._keep_context()
            except Exception as error:  # planning reads the draft's headers
                choice = self._next(choice.without(describe_fault(error)))

    def _keep_context(self) -> None:
        for share in self._floor.kv_shares:
            plan = self.plan.with_share(share)
            if plan.holds(MIN_TOKENS) and plan.tokens >= self._floor.tokens:
                self.plan, self.floor = plan, self._floor
                return
        raise LaunchError(self._floor.fault(plan.tokens))

    def _admit(self, pin: Pin) -> None:
        """Nothing is downloaded whose weights alone, in 8 bits, would shorten the context."""
        if model_flags(self._given.config.args):
            return
        plan = self._given.without_draft().with_share(self._floor.kv_shares[-1])
        if (tokens := plan.tokens - pin.num_weights // plan.slot) < self._floor.tokens:
            raise LaunchError(self._floor.fault(max(tokens, 0)))

    @cached_property
    def _plain(self) -> MemoryPlan:
        plain = dict.fromkeys(["speculative_algorithm", *TREE_FIELDS])
        return self._given.without_draft().with_flags(**plain)

    @cached_property
    def _floor(self) -> Floor:
        plain, share = self._plain, self._given.memory.kv_share
        args = plain.config.args
        context = args.context_length or plain.config.target.max_positions
        tokens = plain.fixed_tokens or min(plain.tokens, context, args.max_total_tokens or context)
        is_open = args.mem_fraction_static is None and args.max_total_tokens is None
        return Floor(tokens, sorted({share + is_open * loan * (1 - share) for loan in _LOANS}))
