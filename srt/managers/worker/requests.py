"""What the worker knows of a request, and what it is asked to do for it in one step."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from srt.backends.layout import EMPTY_STATE
from srt.model_executor.batch import Segment
from srt.model_executor.readback import Readback
from srt.sampling.constraint import Constraint
from srt.sampling.params import SamplingParams
from srt.sampling.sampler import is_greedy


@dataclass(eq=False)
class Request:
    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    slots: np.ndarray  # of the leading tokens, whose KV the target has computed
    sampling: SamplingParams
    max_drafted_length: int
    constraint: Constraint | None = None
    first_unscored: int | None = None  # as in Admission, like the next
    checkpoints: Sequence[int] = ()
    state_length: int = 0  # the tokens in the recurrent state that its next step reads

    @cached_property
    def draft_salt(self) -> str:
        """Requests with the same one draft from each other's text. A trace shows the drafts."""
        return uuid.uuid4().hex if self.sampling.trace else self.sampling.cache_salt

    @property
    def answer_length(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_new_tokens - self.answer_length

    @property
    def wants_drafts(self) -> bool:
        return self.sampling.speculation and len(self.token_ids) <= self.max_drafted_length

    @property
    def is_sampled(self) -> bool:
        return not is_greedy(self.sampling)


@dataclass(eq=False)
class Job:
    """Compute a request's next tokens. If that reaches its last one, the *root*, go on from it."""

    request: Request
    token_slots: list[int]  # one for each token to compute
    spare_slots: list[int]  # for tree nodes; one that is not taken may hold a cached prefix
    state: int = EMPTY_STATE  # as in Assignment, like the next
    saves: Mapping[int, int] = field(default_factory=dict)
    num_taken: int = 0

    @cached_property
    def trunk(self) -> np.ndarray:
        return np.concatenate([self.request.slots, self.token_slots])

    @property
    def reaches_root(self) -> bool:
        return len(self.trunk) == len(self.request.token_ids)

    @property
    def can_draft(self) -> bool:
        constraint = self.request.constraint
        takes_drafts = constraint is None or constraint.takes_drafts
        return bool(self.spare_slots) and self.request.wants_drafts and takes_drafts

    @cached_property
    def scored_ids(self) -> list[int]:
        """The prompt's tokens whose logprobs this step gives."""
        request = self.request
        if request.first_unscored is None:
            return []
        end = min(len(self.trunk) + 1, request.prompt_length)
        return request.token_ids[max(request.first_unscored, len(request.slots) + 1) : end]

    def segment(self) -> Segment:
        token_ids = self.request.token_ids[len(self.request.slots) : len(self.trunk)]
        return Segment(self.trunk, token_ids, wants_logits=len(self.scored_ids) + self.reaches_root)


@dataclass(frozen=True)
class Round:
    """The jobs of a step. Each list starts with the one before it."""

    drafting: list[Job]  # want a tree, and have room for one
    answering: list[Job]  # reach their root
    jobs: list[Job]
    readback: Readback = field(default_factory=Readback)

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Self:
        order = sorted(jobs, key=lambda job: (not job.reaches_root, not job.can_draft))
        answering = [job for job in order if job.reaches_root]
        return cls([job for job in answering if job.can_draft], answering, order)

    @property
    def room(self) -> int:
        return min(len(job.spare_slots) for job in self.drafting)


def take_spare_slots(jobs: Sequence[Job], count: int) -> np.ndarray:
    """[jobs, count]: the first ones, to be written to."""
    for job in jobs:
        job.num_taken = max(job.num_taken, count)
    return np.array([job.spare_slots[:count] for job in jobs], np.int64)
