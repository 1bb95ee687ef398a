"""One step of the worker: draft, run the target once, verify."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from srt.model_executor.batch import build_batch
from srt.model_executor.runner import ModelRunner
from srt.sampling.params import TokenLogprob
from srt.sampling.sampler import Sampler
from srt.speculative.features import Observer
from srt.speculative.job import Job, Outcome
from srt.speculative.speculation import Drafts, Round, Speculation
from srt.speculative.verifier import verify

logger = logging.getLogger(__name__)

T = TypeVar("T")


class RoundResult(NamedTuple):
    outcomes: list[Outcome]  # in the order of the jobs
    draft_seconds: float
    verify_seconds: float


@dataclass
class Decoder:
    target: ModelRunner
    sampler: Sampler
    speculation: Speculation
    observers: list[Observer] = field(default_factory=list)  # of each pass of the target
    clock: Callable[[], float] = perf_counter

    def run_round(self, jobs: Sequence[Job], waiting: int) -> RoundResult:
        """Prompt chunks and trees share the target's pass."""
        started = self.clock()
        order = sorted(jobs, key=lambda job: (not job.reaches_root, not _can_draft(job)))
        answering = [job for job in order if job.reaches_root]
        round = Round([*filter(_can_draft, answering)], answering, order, waiting)
        drafts = self.guarded(lambda speculation: speculation.draft(round))
        drafted = self.clock()

        segments = [job.segment() for job in order]
        batch = build_batch(self.target.device, segments, drafts.nodes if drafts else None)
        output = self.target.forward(batch)
        for observer in self.observers:
            observer.observe(batch, output)
        logits, scored = self._score_prompts(order, drafts, output.logits)
        outcomes: list[Outcome] = []
        read: list[np.ndarray] = []
        if answering:
            wanted = self.guarded(lambda speculation: speculation.to_read(logits))
            outcomes, read = verify(answering, drafts, logits, self.sampler, wanted)
        verifying = self.clock() - drafted

        self.guarded(lambda speculation: speculation.finish(round, outcomes, read))
        outcome_of = {id(job): outcome for job, outcome in zip(answering, outcomes, strict=True)}
        for key, logprobs in scored.items():
            outcome_of[key] = replace(outcome_of.get(key, Outcome()), prompt_logprobs=logprobs)
        in_order = [outcome_of.get(id(job), Outcome()) for job in jobs]
        return RoundResult(in_order, self.clock() - started - verifying, verifying)

    def guarded(self, call: Callable[[Speculation], T]) -> T:
        """No answer depends on drafts, so speculation that fails gives way to plain decoding."""
        try:
            return call(self.speculation)
        except Exception:
            logger.warning(
                "A drafter failed, so speculation is off until the server restarts. Answers are "
                "the same, but slower.",
                exc_info=True,
            )
            self.speculation = Speculation()
            return call(self.speculation)

    def _score_prompts(
        self, jobs: Sequence[Job], drafts: Drafts | None, logits: Tensor
    ) -> tuple[Tensor, dict[int, list[TokenLogprob]]]:
        """The logits of roots and drafts alone, and from the others the logprobs by a job's id."""
        if not any(job.scored_ids for job in jobs):
            return logits, {}
        counts = iter(drafts.counts if drafts else ())
        sizes = [(len(job.scored_ids), job.reaches_root + next(counts, 0)) for job in jobs]
        parts = logits.split([size for pair in sizes for size in pair])
        scored = {
            id(job): self.sampler.logprobs(rows, job.scored_ids, options)
            for job, rows in zip(jobs, parts[::2], strict=True)
            if len(rows) and (options := job.request.sampling.logprobs)
        }
        return torch.cat(parts[1::2]), scored


def _can_draft(job: Job) -> bool:
    return bool(job.spare_slots) and job.request.wants_drafts
