"""Decides what each step computes. It holds no tensors and no sockets."""

import copy
import sys
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace
from tokenizers import Tokenizer

from srt.args.server_args import ServerArgs
from srt.managers.messages import (
    Admission,
    Assignment,
    DrafterStatus,
    Finish,
    GenerateRequest,
    Progress,
    RequestOutput,
    RoundTrace,
    SchedulerStatus,
    StepPlan,
    StepResult,
    WorkerInfo,
)
from srt.managers.scheduler.answer import Answer
from srt.managers.scheduler.detokenizer import Detokenizer, special_token_ids
from srt.managers.scheduler.grammar_table import GrammarTable
from srt.managers.scheduler.prefill_log import Prefill
from srt.managers.scheduler.stats_collector import StatsCollector
from srt.managers.stats import RequestStats
from srt.mem_cache.hybrid_ledger import HybridLedger
from srt.mem_cache.slot_ledger import Lease, Need, SlotLedger
from srt.mem_cache.window_ledger import WindowLedger
from srt.sampling.params import SamplingParams, TokenLogprob

# A request is admitted only if everyone then has room for this many more tokens. Otherwise its
# prefill would often be wasted by a retraction a step later.
_HEADROOM = 32
# Prompt tokens that get logprobs in one step. Each takes a row of logits, of up to a megabyte.
_MAX_SCORED = 256


@dataclass(slots=True)
class _Request:
    id: int
    token_ids: list[int]  # the prompt, then the answer so far
    sampling: SamplingParams
    answer: Answer
    checkpoints: list[int] = field(default_factory=list)  # as in Lease
    stats: RequestStats = field(default_factory=RequestStats)
    arrived: float = field(default_factory=time.monotonic)
    queue_seconds: float | None = None  # until it is reported
    first_unscored: int | None = None  # as in Admission
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # go with the first output

    def add_prompt_logprobs(self, logprobs: list[TokenLogprob]) -> None:
        if self.first_unscored is not None:
            self.prompt_logprobs += logprobs
            self.first_unscored += len(logprobs)
            if self.first_unscored >= len(self.token_ids):
                self.first_unscored = None


@dataclass(slots=True)
class _Running:
    request: _Request
    lease: Lease

    @property
    def num_uncomputed(self) -> int:
        return len(self.request.token_ids) - len(self.lease.slots)

    @property
    def is_decoding(self) -> bool:
        return self.num_uncomputed == 1 and self.request.stats.completion_tokens > 0

    @property
    def need(self) -> Need:
        tokens_left = self.request.sampling.max_new_tokens - self.request.stats.completion_tokens
        to_come = max(tokens_left - 1, 0)  # the last token needs no KV
        return Need(self.lease, self.num_uncomputed, min(to_come, _HEADROOM))


@dataclass(slots=True)
class _Budget:
    """What one step may still prefill."""

    tokens: int
    scored: int = _MAX_SCORED

    def take_chunk(self, running: _Running, room: int = sys.maxsize) -> int:
        length = min(running.num_uncomputed, self.tokens, room)
        if (first := running.request.first_unscored) is not None:
            unscored = first - 1 - len(running.lease.slots)  # a token's logits come one before it
            length = min(length, unscored + self.scored)
            self.scored -= max(length - unscored, 0)
        self.tokens -= length
        return length


class Scheduler:
    """First come, first served. Call `plan`, have the worker run it, then `apply` the result.

    `add` and `abort` may be called at any time. A request is passed over only while its grammar is
    not compiled. The last to be admitted is retracted first, so the first always advances.
    """

    def __init__(self, args: ServerArgs, info: WorkerInfo, tokenizer: Tokenizer) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._special_ids = special_token_ids(tokenizer)
        self._ledger = _ledger_for(info, caching=not args.disable_radix_cache)
        self._max_running = min(args.max_running_requests, self._ledger.max_leases)
        self._waiting: OrderedDict[int, _Request] = OrderedDict()
        self._running: dict[int, _Running] = {}  # oldest first
        # A waiting request that found no room. Only a release or a newly shared prefix can make
        # some, and each try costs a pass over its prompt.
        self._blocked: _Request | None = None
        self._in_flight: dict[int, Assignment] = {}  # between plan and apply
        self._released: list[int] = []  # the worker has not been told yet
        self._retracted: list[int] = []  # of those
        self._is_flushed = False  # since the last plan
        self._grammars = GrammarTable(2 * self._max_running)
        self._worker_has_tokenizer = False
        self._outputs: list[RequestOutput] = []
        self._without_text: list[tuple[RequestOutput, Answer]] = []  # of those
        self._drafter = DrafterStatus()
        self.stats_collector = StatsCollector()

    def add(self, message: GenerateRequest) -> None:
        sampling = message.sampling
        skipped_ids = self._special_ids if sampling.skip_special_tokens else frozenset()
        skipped_ids = skipped_ids.difference(sampling.marker_ids)
        answer = Answer(sampling, Detokenizer(self._tokenizer, skipped_ids))
        request = _Request(message.request_id, list(message.prompt_ids), sampling, answer)
        if self._info.wants_checkpoints:  # the last is for the same prompt again
            request.checkpoints = [*message.checkpoints, len(message.prompt_ids) - 1]
        if sampling.logprobs and (start := sampling.logprobs.prompt_start) is not None:
            request.first_unscored = start
            first = request.token_ids[start : start + 1]
            request.add_prompt_logprobs([TokenLogprob(token, None) for token in first])
        if problem := _why_impossible(message, self._info):
            self._end(request, Finish("error", message=problem))
        else:
            self._waiting[request.id] = request
            if sampling.grammar is not None:
                self._grammars.add(request.id, sampling.grammar)

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has ended: a client's abort can cross its last output."""
        if request := self._waiting.pop(request_id, None):
            self._end(request, Finish("abort"))
        elif (running := self._running.get(request_id)) and not running.request.answer.finish:
            self._end(running.request, Finish("abort"))
            if not self._in_flight:  # else the worker is writing to its slots, or to the cache's
                self._release(running)

    def flush_cache(self) -> None:
        self._ledger.flush(it.request.sampling.cache_salt for it in self._running.values())
        self._is_flushed = True

    def launch_plan(self) -> StepPlan:
        """Has the worker read the vocabulary now, so that no answer pauses for it later."""
        self._worker_has_tokenizer = True
        return StepPlan([], [], [], tokenizer_json=self._tokenizer.to_str())

    def plan(self) -> StepPlan | None:
        """The next step, which may only release requests or ask after grammars. None when idle."""
        assert not self._in_flight, "the last plan has not been applied"
        while len(self._decoding()) > self._ledger.room:
            self._retract_newest()
        new_grammars = self._grammars.take_new()
        chunks, admissions = self._plan_prefill()
        assignments = self._assign_slots(chunks)
        self._assign_states(assignments)
        if not (assignments or self._released or self._grammars.needs_a_step):
            return None
        self._in_flight = {assignment.request_id: assignment for assignment in assignments}
        plan = StepPlan(self._released, admissions, assignments, self._retracted, self._is_flushed)
        self._released, self._retracted, self._is_flushed = [], [], False
        plan.new_grammars, plan.dropped_grammars = new_grammars, self._grammars.take_dropped()
        if new_grammars and not self._worker_has_tokenizer:
            plan.tokenizer_json = self.launch_plan().tokenizer_json
        return plan

    def apply(self, result: StepResult) -> None:
        self._add_texts()
        assignments, self._in_flight = self._in_flight.values(), {}
        self._drafter = result.drafter
        self._grammars.note_compiled(result.compiled_grammars)
        are_rounds = [self._running[work.request_id].is_decoding for work in assignments]
        self.stats_collector.start_step(result.times, are_rounds)
        done = [*zip(assignments, result.progress, strict=True)]
        still_cached = self._ledger.end_loan(
            slot for work, it in done for slot in work.slots[: len(work.slots) - it.untouched_slots]
        )
        for work, progress in done:
            owned = [slot for slot in work.slots if slot not in still_cached]
            self._advance(
                self._running[work.request_id], replace(work, slots=owned), progress, result
            )
        for running in [it for it in self._running.values() if it.request.answer.finish]:
            self._release(running)
        if self._is_flushed:  # during the step, when aborted requests still held their prefixes
            self._ledger.flush(())

    def take_outputs(self) -> list[RequestOutput]:
        """It detokenizes, so call it once the worker has its next plan."""
        self._add_texts()
        outputs, self._outputs = self._outputs, []
        return outputs

    def status(self) -> SchedulerStatus:
        # Each owner counts its own slots, so a leak shows as a sum that is not the pool's size.
        own = sum(running.lease.num_own for running in self._running.values())
        in_flight = sum(len(assignment.slots) for assignment in self._in_flight.values())
        leases = [running.lease for running in self._running.values()]
        states, windows = self._ledger.count_states(leases), self._ledger.count_window_slots(leases)
        return SchedulerStatus(
            running_requests=len(self._running),
            waiting_requests=len(self._waiting),
            free_slots=self._ledger.allocator.num_free,
            cached_slots=self._ledger.cache.num_evictable,
            used_slots=self._ledger.cache.num_locked + own + in_flight - len(self._ledger.lent),
            totals=copy.copy(self.stats_collector.totals),
            waiting_tokens=sum(len(request.token_ids) for request in self._waiting.values()),
            drafter=self._drafter,
            free_states=states.free,
            cached_states=states.cached,
            used_states=states.used,
            free_window_slots=windows.free,
            cached_window_slots=windows.cached,
            used_window_slots=windows.used,
        )

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def oldest_prefill(self) -> Prefill | None:
        prefilling = (it for it in self._running.values() if not it.is_decoding)
        if (it := next(prefilling, None)) is None:
            return None
        return Prefill(it.request.id, len(it.lease.slots), len(it.request.token_ids))

    def _decoding(self) -> list[_Running]:
        return [running for running in self._running.values() if running.is_decoding]

    def _retract_newest(self) -> None:
        running = next(reversed(self._running.values()))
        self._release(running)
        request = running.request
        request.stats.retractions += 1
        self._retracted.append(request.id)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)

    def _plan_prefill(self) -> tuple[dict[int, int], list[Admission]]:
        """Spends the step's budget. Returns each request's chunk length, and who is new."""
        size = self._info.chunked_prefill_size
        budget = _Budget(sys.maxsize if size < 0 else size)
        chunks: dict[int, int] = {}
        admissions: list[Admission] = []
        room = self._ledger.room - len(self._decoding())
        for running in self._running.values():
            if not running.is_decoding and (length := budget.take_chunk(running, room)):
                chunks[running.request.id] = length
                room -= length
        promised = [it.need for it in self._running.values()]
        while budget.tokens and budget.scored and (admitted := self._admit_next(promised)):
            promised.append(admitted.need)
            admissions.append(_admission(admitted, self._grammars.id_for(admitted.request.id)))
            if not admitted.is_decoding:
                chunks[admitted.request.id] = budget.take_chunk(admitted)
        return chunks, admissions

    def _admit_next(self, promised: list[Need]) -> _Running | None:
        """`promised` slots are kept for the requests that run already."""
        if len(self._running) >= self._max_running:
            return None
        request = next(
            (it for it in self._waiting.values() if self._grammars.is_ready(it.id)), None
        )
        if request is None or request is self._blocked:
            return None
        # The cache has no logits, so it stops short of those that are wanted.
        reusable = request.token_ids[: request.first_unscored]
        lease = self._ledger.open(reusable, request.sampling.cache_salt, request.checkpoints)
        candidate = _Running(request, lease)
        if not self._ledger.has_room_for([*promised, candidate.need]):
            self._ledger.close(lease, request.token_ids)
            self._blocked = request
            return None
        if not request.stats.retractions:
            request.queue_seconds = time.monotonic() - request.arrived
            self.stats_collector.count_prompt(
                request.stats, len(request.token_ids), len(lease.slots)
            )
        del self._waiting[request.id]
        self._running[request.id] = candidate
        return candidate

    def _assign_slots(self, chunks: dict[int, int]) -> list[Assignment]:
        """Decoding requests come first. Those that may draft share what is left of the pool."""
        ledger, decoding = self._ledger, [running.request for running in self._decoding()]
        roots = zip(decoding, ledger.allocate(len(decoding)), strict=True)
        assignments = {request.id: Assignment(request.id, 1, [slot]) for request, slot in roots}
        for request_id, length in chunks.items():
            assignments[request_id] = Assignment(request_id, length, ledger.allocate(length))
        if drafting := [request.id for request in decoding if request.sampling.speculation]:
            each = min(ledger.room // len(drafting), self._info.spare_slots)
            # Dealt like cards: the slots that are likeliest to be written are then the free ones,
            # and share memory pages.
            spare = ledger.lend(each * len(drafting))
            for index, request_id in enumerate(drafting):
                assignments[request_id].slots += spare[index :: len(drafting)]
        for work in assignments.values():
            work.window_slots = ledger.window_slots_for(work.slots)
        return [*assignments.values()]

    def _assign_states(self, assignments: list[Assignment]) -> None:
        steps = [(self._running[work.request_id].lease, work.num_tokens) for work in assignments]
        self._ledger.assign_states(steps)
        for work, (lease, _) in zip(assignments, steps, strict=True):
            work.state, work.saves = lease.state, dict(lease.saves)

    def _advance(
        self, running: _Running, assignment: Assignment, progress: Progress, step: StepResult
    ) -> None:
        """Cuts a step's tokens at the first stop. All that is reported, and the KV, follow."""
        request = running.request
        is_round, was_open = running.is_decoding, not request.answer.finish
        request.add_prompt_logprobs(progress.prompt_logprobs)
        token_ids = request.answer.extend(progress.token_ids)
        # Every token but the last was a draft that the target agreed with, and has its KV.
        accepted_drafts = max(len(token_ids) - 1, 0)
        kept_slots = progress.kept_slots[: assignment.num_tokens + accepted_drafts]
        self._ledger.settle(running.lease, assignment.slots, kept_slots)
        if progress.error is None:
            self._ledger.advance(running.lease, request.token_ids, not is_round)
        else:
            self._ledger.discard_states(running.lease)

        if token_ids:
            request.token_ids += token_ids
            self.stats_collector.count_tokens(request.stats, progress, len(token_ids), is_round)
            output = self._emit(request, token_ids)
            output.logprobs = progress.logprobs[: len(token_ids)]
            if tree := progress.tree:
                tree.path = tree.path[:accepted_drafts]
                first = request.stats.completion_tokens - len(token_ids)
                output.trace = RoundTrace(first, tree, step.times)
        elif progress.error is not None:
            if not progress.is_requests_fault:
                # A NaN can spoil earlier rows of its chunk, and that chunk may be shared by now.
                self._ledger.cache.forget(request.sampling.cache_salt)
            if was_open:
                self._end(
                    request, Finish("error", None, progress.error, progress.is_requests_fault)
                )
        elif was_open and request.answer.finish:  # it wanted its prompt's logprobs alone
            self._emit(request, [])

        if not (request.answer.finish or is_round):
            self._ledger.share(running.lease, request.token_ids)
            self._blocked = None

    def _end(self, request: _Request, finish: Finish) -> None:
        request.answer.end(finish)
        self._emit(request, [])

    def _emit(self, request: _Request, token_ids: list[int]) -> RequestOutput:
        answer, stats = request.answer, copy.copy(request.stats)
        output = RequestOutput(request.id, "", token_ids, stats, answer.finish)
        output.queue_seconds, request.queue_seconds = request.queue_seconds, None
        output.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        self._outputs.append(output)
        self._without_text.append((output, answer))
        if answer.finish:
            self._grammars.remove(request.id)
        return output

    def _add_texts(self) -> None:
        for output, answer in self._without_text:
            output.text = answer.take_text()
            output.text_offsets = answer.take_offsets()
            output.marker_ends = answer.take_marker_ends()
        self._without_text.clear()

    def _release(self, running: _Running) -> None:
        del self._running[running.request.id]
        self._ledger.close(running.lease, running.request.token_ids)
        self._released.append(running.request.id)
        self._blocked = None


def _ledger_for(info: WorkerInfo, caching: bool) -> SlotLedger:
    if info.num_states:
        return HybridLedger(info.num_slots, info.num_states, caching)
    if info.num_window_slots:
        size = info.chunked_prefill_size
        chunk = info.context_length if size < 0 else min(size, info.context_length)
        return WindowLedger(info.num_slots, info.num_window_slots, info.window_keys, chunk, caching)
    return SlotLedger(info.num_slots, caching)


def _admission(running: _Running, grammar_id: int | None) -> Admission:
    request, lease = running.request, running.lease
    # Copies, since a worker in the same process appends to these lists.
    return Admission(
        request_id=request.id,
        token_ids=list(request.token_ids),
        prompt_length=len(request.token_ids) - request.stats.completion_tokens,
        prefix_slots=list(lease.slots),
        sampling=replace(request.sampling, grammar=None),
        first_unscored=request.first_unscored,
        grammar_id=grammar_id,
        checkpoints=sorted({*lease.checkpoints} - {0}),
        window_slots=dict(zip(reversed(lease.slots), reversed(lease.window), strict=False)),
    )


def _why_impossible(message: GenerateRequest, info: WorkerInfo) -> str | None:
    prompt, new = len(message.prompt_ids), message.sampling.max_new_tokens
    request = f"The prompt's {prompt} tokens and up to {new} new ones"
    if not prompt:
        return "The prompt has no tokens."
    if prompt + new > info.context_length:
        return f"{request} exceed the context length of {info.context_length}."
    if prompt + new > info.num_slots:
        return (
            f"{request} exceed the KV pool of {info.num_slots} tokens. "
            "Ask for fewer, or raise --max-total-tokens."
        )
    return None
