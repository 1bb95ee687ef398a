"""One step of the worker: draft, run the target once, verify."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple, TypeVar

from srt.managers.worker.kept_inputs import KeptInputs
from srt.managers.worker.prompt_logprobs import score_prompts
from srt.managers.worker.requests import Job, Round
from srt.managers.worker.target_pass import Observer, TargetPass
from srt.model_executor.runner import ModelRunner
from srt.sampling.sampler import Sampler
from srt.speculative.faults import DrafterFaults
from srt.speculative.speculation import NoSpeculation, Speculation
from srt.speculative.verifier import Outcome, Outcomes, verify

T = TypeVar("T")


class RoundResult(NamedTuple):
    outcomes: Outcomes
    draft_seconds: float
    verify_seconds: float


class StepRunner:
    def __init__(
        self,
        target: ModelRunner,
        new_speculation: Callable[[], Speculation],
        observers: Sequence[Observer] = (),
    ) -> None:
        """`new_speculation` is called again after a failure, which may have left anything half
        done. What it gives must keep nothing from before."""
        self.target = target
        self.sampler = Sampler(target.ops, target.device, target.config.suppressed_token_ids)
        self.speculation = new_speculation()
        self.clock: Callable[[], float] = perf_counter
        self.faults = DrafterFaults()
        self.kept_inputs = KeptInputs(target.states.num_input_rows)
        self._new_speculation = new_speculation
        self._pass = TargetPass(
            target, self.sampler, [*observers], self.switch_off, self.speculation.clock
        )

    @property
    def observers(self) -> list[Observer]:
        """Of each pass of the target. Graphs hold their work, so add any before `capture`."""
        return self._pass.observers

    def capture(self) -> None:
        """On a GPU, the graphs of all that a round does. It overwrites KV and states, so it is for
        before the first request."""
        self.speculation.capture(self._pass.capture)

    def run_round(self, jobs: Sequence[Job]) -> RoundResult:
        """Prompt chunks and trees share the target's pass."""
        started = self.clock()
        if self.target.windows:
            self.target.windows.upload()
        if self.faults.begin_retry(started):
            self._restart_speculation()
        round = Round.of(jobs)
        drafts = self.guarded(lambda speculation: speculation.draft(round))
        drafted = self.clock()

        counts = drafts.counts if drafts else ()
        uses = self.kept_inputs.assign(round.jobs, counts) if self.target.states.num_states else ()
        verified, prompt_logits = self._pass.run(round, drafts, uses)
        prompt_logprobs = score_prompts(round.jobs, prompt_logits, self.sampler)
        observing = self._pass.observing_seconds
        self.guarded(lambda speculation: speculation.inspect(round, verified.logits, observing))
        outcomes = verify(round.answering, verified, self.sampler)
        verifying = self.clock() - drafted

        self.guarded(lambda speculation: speculation.finish(round, outcomes))
        every = {job: outcomes.get(job) or Outcome() for job in jobs}
        for job, logprobs in prompt_logprobs.items():
            every[job] = replace(every[job], prompt_logprobs=logprobs)
        return RoundResult(every, self.clock() - started - verifying, verifying)

    def guarded(self, call: Callable[[Speculation], T]) -> T:
        """No answer depends on drafts, so speculation that fails gives way to plain decoding."""
        try:
            return call(self.speculation)
        except Exception as error:
            self.switch_off(error)
        return call(self.speculation)

    def switch_off(self, error: Exception) -> None:
        self.speculation = NoSpeculation(self.target.device)
        if not self.faults.is_off:
            self.faults.note(error, self.clock())

    def _restart_speculation(self) -> None:
        try:
            self.speculation = self._new_speculation()
        except Exception as error:
            self.switch_off(error)
