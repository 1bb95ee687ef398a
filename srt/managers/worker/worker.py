"""The model worker, without its socket: the only part of the server that touches tensors."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from srt.args.server_args import AUTO, ServerArgs
from srt.backends.base import AttentionBackend
from srt.distributed.ranks import ALONE, Ranks
from srt.errors import LaunchError
from srt.managers.messages import (
    Admission,
    Assignment,
    DrafterStatus,
    Progress,
    StepPlan,
    StepResult,
    StepTimes,
    TracedTree,
    WorkerConfig,
    WorkerInfo,
)
from srt.managers.worker.build import Built, WorkerBuilder
from srt.managers.worker.draft_chooser import DraftChooser, Floor
from srt.managers.worker.fall_backs import build_with_fall_backs
from srt.managers.worker.headroom import StepSize, prefill_chunk
from srt.managers.worker.memory_plan import Memory
from srt.managers.worker.recovery import run_within_memory
from srt.managers.worker.requests import Job, Request
from srt.managers.worker.window_pool import window_keys
from srt.model_executor.device import Device, open_device, resolve_dtype
from srt.model_executor.state_pool import StatePool
from srt.sampling.constraint import Budget, Constraint
from srt.sampling.grammar import GrammarError
from srt.sampling.matchers import Grammar, Matchers
from srt.speculative.origin import Origin
from srt.speculative.verifier import Outcome
from srt.training.online import OnlineLearner
from srt.training.trainers import trainer_class

logger = logging.getLogger(__name__)

_GRAMMAR_WAIT = 0.01  # seconds, in a step with nothing else to do; a new request waits as long


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        device: Device | None = None,
        ranks: Ranks = ALONE,
        feature_layers: tuple[int, ...] = (),
        chooser: DraftChooser | None = None,
    ) -> None:
        """With no head to ask for features, those of `feature_layers` are kept.

        chooser: made from `config`, if the caller has one
        """
        args, target = config.args, config.target
        context_length = args.context_length or target.max_positions
        if context_length > target.max_positions:
            raise LaunchError(
                f"--context-length {context_length} is more than the {target.max_positions} "
                f"positions of {target.name}."
            )
        device, dtype = device or open_device(args.device), resolve_dtype(args.dtype, target)
        if args.speculative_algorithm == AUTO:  # a plan starts from the memory before any limit
            chooser = chooser or DraftChooser(config, Memory.of(device, config))
        device.limit_memory()
        backend_name, backend = device.open_backend(
            args.attention_backend, dtype, deterministic=not args.pytorch_prefill
        )
        is_deterministic = _check_determinism(args, backend_name, backend)
        builder = WorkerBuilder(args, device, backend, context_length, ranks)
        self.learner: OnlineLearner | None = None
        self.on_finish: list[Callable[[Request], None]] = []  # called while its slots still hold it
        build = partial(self._build, backend_name, feature_layers)
        if chooser:
            built = build_with_fall_backs(build, builder, chooser, backend_name)
            config = chooser.config
        else:
            built = build(builder, config, None)
        self.step_runner, self.features = built.step_runner, built.features
        self._states, self._step_limit = built.states, built.step_limit
        self.target = self.step_runner.target
        self._max_drafted_length = args.speculative_max_model_len or context_length
        self._requests: dict[int, Request] = {}
        self._refused: dict[int, Progress] = {}  # the failures of requests that cannot be run
        self._matchers: Matchers | None = None
        self._grammars: dict[int, Grammar] = {}
        self._compiling: dict[int, Future[None]] = {}  # not yet reported as compiled

        resolved_args: dict[str, bool | int | str | None] = {
            "threads": device.threads,
            "enable_deterministic_inference": is_deterministic,
            "speculative_algorithm": config.args.speculative_algorithm,
            "speculative_draft_model_path": config.args.speculative_draft_model_path,
        }
        if built.states.num_states:
            resolved_args["max_mamba_cache_size"] = built.states.num_states
        if built.draft:
            resolved_args["speculative_draft_model_quantization"] = built.draft.quantization
        self.info = WorkerInfo(
            device=device.torch.type,
            dtype=str(dtype).removeprefix("torch."),
            attention_backend=backend_name,
            num_slots=self.target.num_slots,
            context_length=context_length,
            chunked_prefill_size=prefill_chunk(args, device.prefill_chunk, target),
            spare_slots=self.step_runner.speculation.spare_slots,
            resolved_args=resolved_args,
            num_states=self.target.states.num_states,
            draft_has_states=bool(config.draft and config.draft.model.recurrences),
            num_window_slots=self.target.num_window_slots,
            window_keys=window_keys(target),
        )

    def _build(
        self,
        backend_name: str,
        feature_layers: tuple[int, ...],
        builder: WorkerBuilder,
        config: WorkerConfig,
        floor: Floor | None,
    ) -> Built:
        args, target, draft = config.args, config.target, config.draft
        if args.speculative_online_learning and draft and draft.head_kind:
            trainer_class(draft.head_kind)  # refuses a format that has none
        try:
            with builder.checked(backend_name, target, draft):
                built = replace(builder, args=args).build(target, draft, feature_layers, floor)
            served_head = built.draft and built.draft.served_head
            if (folder := args.speculative_online_learning) and served_head:
                self.learner = OnlineLearner(served_head, Path(folder).expanduser())
                built.step_runner.observers.append(self.learner.recorder)
                self.on_finish.append(self.learner.collect)
            built.step_runner.capture()
        except torch.OutOfMemoryError as error:
            raise LaunchError(f"{target.name} does not fit in the device's memory.") from error
        return built

    @torch.inference_mode()
    def step(self, plan: StepPlan) -> StepResult:
        runner = self.step_runner
        started = runner.clock()
        for request_id in plan.released:
            self._release(request_id, has_ended=request_id not in plan.retracted)
        if plan.forget_texts:
            runner.guarded(lambda speculation: speculation.forget_texts())
        self._update_grammars(plan)
        for new in plan.admissions:
            self._admit(new)

        if windows := self.target.windows:
            for new in plan.admissions:
                windows.assign(new.window_slots)
            for work in plan.assignments:
                windows.assign(work.window_slots)

        assigned = [work for work in plan.assignments if work.request_id not in self._refused]
        jobs = [*map(self._job, assigned)]
        progress, times = dict(self._refused), StepTimes()
        if jobs:
            _share_grammar_time(jobs)
            _fit_drafts(jobs, self._states, self._step_limit)
            outcomes, drafting, verifying = run_within_memory(runner, jobs)
            for work, job in zip(assigned, jobs, strict=True):
                progress[work.request_id] = self._commit(work, job, outcomes.get(job))
            other = runner.clock() - started - drafting - verifying
            times = StepTimes(drafting, verifying, other, runner.speculation.plain_seconds)
        return StepResult(
            [progress[work.request_id] for work in plan.assignments],
            times,
            DrafterStatus(runner.faults.count, runner.faults.is_off),
            self._take_compiled(timeout=0 if jobs else _GRAMMAR_WAIT),
        )

    def use_idle_time(self, is_wanted: Callable[[], bool]) -> None:
        """Call between steps. Returns as soon as `is_wanted`."""
        if self.learner and not self._requests:
            self.learner.use_idle_time(is_wanted)

    def _update_grammars(self, plan: StepPlan) -> None:
        if plan.tokenizer_json is not None:
            self._matchers = Matchers(plan.tokenizer_json, self.target.config.vocab_size)
        for grammar_id in plan.dropped_grammars:
            self._grammars.pop(grammar_id).compiled.cancel()
            self._compiling.pop(grammar_id, None)
        for grammar_id, text in plan.new_grammars.items():
            assert self._matchers, "the scheduler has not sent the tokenizer"
            self._grammars[grammar_id] = grammar = Grammar(self._matchers, text)
            self._compiling[grammar_id] = grammar.compiled

    def _take_compiled(self, timeout: float) -> list[int]:
        if not self._compiling:
            return []
        done, _ = wait(self._compiling.values(), timeout, FIRST_COMPLETED)
        compiled = [grammar_id for grammar_id, it in self._compiling.items() if it in done]
        for grammar_id in compiled:
            del self._compiling[grammar_id]
        return compiled

    def _release(self, request_id: int, has_ended: bool) -> None:
        request = self._requests.pop(request_id)
        self._refused.pop(request_id, None)
        self.step_runner.kept_inputs.release(request)
        if request.constraint:
            request.constraint.close()
        if has_ended:
            self.step_runner.guarded(lambda speculation: speculation.release(request))
            for call in self.on_finish:
                call(request)

    def _admit(self, new: Admission) -> None:
        slots = np.array(new.prefix_slots, np.int64)
        self._requests[new.request_id] = request = Request(
            [*new.token_ids], new.prompt_length, slots, new.sampling, self._max_drafted_length
        )
        request.first_unscored, request.checkpoints = new.first_unscored, new.checkpoints
        request.state_length = len(slots)
        if new.grammar_id is not None:
            stop_ids, answer = new.sampling.stop_token_ids, new.token_ids[new.prompt_length :]
            try:
                request.constraint = Constraint(self._grammars[new.grammar_id], stop_ids, answer)
            except GrammarError as error:
                self._refused[new.request_id] = _grammar_failure(new.request_id, error)

    def _job(self, work: Assignment) -> Job:
        request = self._requests[work.request_id]
        own, spare = work.slots[: work.num_tokens], work.slots[work.num_tokens :]
        return Job(request, own, spare, work.state, work.saves)

    def _commit(self, work: Assignment, job: Job, outcome: Outcome | None) -> Progress:
        if outcome is None:
            error = (
                f"The device ran out of memory for {work.num_tokens} tokens of this request. "
                "A lower --chunked-prefill-size or --max-total-tokens may help."
            )
            return Progress(work.request_id, [], [], error=error)
        if failure := _failure(work.request_id, job, outcome):
            return failure
        request, origins = job.request, [*map(Origin, outcome.tree.origins)]
        tree = self._traced(request, outcome, origins) if request.sampling.trace else None
        kept_slots = job.token_slots + [job.spare_slots[node - 1] for node in outcome.path]
        if outcome.is_postponed:
            kept_slots.pop()
        request.slots = np.concatenate([request.slots, np.array(kept_slots, np.int64)])
        request.token_ids += outcome.token_ids
        request.state_length = len(job.trunk) - 1
        return Progress(
            work.request_id,
            outcome.token_ids,
            kept_slots,
            draft_depths=outcome.tree.depths[1:],
            draft_origins=origins[1:],
            accepted_origins=[origins[node] for node in outcome.path],
            logprobs=outcome.logprobs,
            prompt_logprobs=outcome.prompt_logprobs,
            tree=tree,
            untouched_slots=len(work.slots) - work.num_tokens - job.num_taken,
        )

    def _traced(self, request: Request, outcome: Outcome, origins: list[Origin]) -> TracedTree:
        token_ids: list[int | None] = [request.token_ids[-1], *outcome.tree.token_ids[1:]]
        if self.learner:  # its head has learned from everyone's text
            for node in set(range(1, len(origins))).difference(outcome.path):
                if origins[node] == Origin.MODEL:
                    token_ids[node] = None
        return TracedTree(token_ids, outcome.tree.parents, origins, outcome.path)


def _check_determinism(args: ServerArgs, name: str, backend: AttentionBackend) -> bool:
    """Whether a request's text is the same in any batch, and with any drafts."""
    if args.pytorch_prefill and name == "cpu":
        raise LaunchError("--pytorch-prefill is for GPU kernels, and the backend is cpu.")
    if backend.row_invariant and not args.pytorch_prefill:
        return True
    cause = "--pytorch-prefill" if backend.row_invariant else f"The {name} backend"
    problem = f"{cause} is not row-invariant: PyTorch's sums depend on the batch"
    if args.enable_deterministic_inference:
        raise LaunchError(f"{problem}. It cannot go with --enable-deterministic-inference.")
    logger.warning("%s, so other requests, the cache and drafts can turn a near tie.", problem)
    return False


def _share_grammar_time(jobs: Iterable[Job]) -> None:
    constraints = [it for job in jobs if (it := job.request.constraint) and job.reaches_root]
    budget = Budget.among(len(constraints))
    for constraint in constraints:
        constraint.begin_round(budget)


def _fit_drafts(jobs: Sequence[Job], states: StatePool, limit: StepSize | None) -> None:
    """Recurrent layers keep each draft's inputs, and a hybrid draft needs two states a request."""
    rooms = [states.max_drafts] if states.num_states else []
    rooms += [limit.room_for_drafts(jobs)] if limit else []
    if not rooms:
        return
    wanting, room = [job for job in jobs if job.can_draft], min(rooms)
    count = min(len(wanting), states.max_requests or len(wanting))
    for index, job in enumerate(wanting):
        del job.spare_slots[room // count if index < count else 0 :]


def _failure(request_id: int, job: Job, outcome: Outcome) -> Progress | None:
    has_no_token = job.reaches_root and not (outcome.token_ids or outcome.is_postponed)
    if has_no_token and (constraint := job.request.constraint) and constraint.error:
        return _grammar_failure(request_id, constraint.error)
    if has_no_token or any(math.isnan(it.logprob or 0) for it in outcome.prompt_logprobs):
        error = "No token can be drawn: the logits are not finite. Another --dtype may help."
        return Progress(request_id, [], [], error=error)
    return None


def _grammar_failure(request_id: int, error: GrammarError) -> Progress:
    message = f"The grammar cannot be followed: {error}"
    return Progress(request_id, [], [], error=message, is_requests_fault=True)
