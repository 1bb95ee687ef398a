"""The engine as its callers see it: prompts in, generations out. It knows nothing of HTTP."""

import asyncio
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NoReturn, Self

from msgspec.structs import replace

from srt.args.server_args import ServerArgs
from srt.chat.plan import PromptPlan, plan_chat
from srt.chat.reply_grammar import enforced_part
from srt.chat.request import Chat, OutputFormat
from srt.chat.respelling import respellings
from srt.chat.turns import TurnFinder
from srt.errors import ContextOverflow, RequestError
from srt.managers.messages import (
    AbortRequest,
    Finish,
    GenerateRequest,
    RequestOutput,
    SchedulerConfig,
    SchedulerStatus,
    StatusRequest,
    StepOutputs,
    WorkerInfo,
)
from srt.managers.supervision.children import Children, first_of
from srt.managers.tokenizer.budget import Budget
from srt.managers.tokenizer.generation import Generation
from srt.managers.tokenizer.grammar_checker import GrammarChecker
from srt.managers.tokenizer.loading import ServedModel
from srt.managers.tokenizer.metrics import Metrics
from srt.managers.tokenizer.near_misses import NearMisses
from srt.managers.tokenizer.reply_compiler import compile_reply
from srt.managers.tokenizer.request import GenerationRequest, RawPrompt
from srt.managers.tokenizer.resolver import OptionResolver
from srt.sampling.params import SamplingParams
from srt.speculative.drafters import DRAFTERS
from srt.utils.logs import log_once

logger = logging.getLogger(__name__)

DEFAULT_MAX_QUEUED = 4096
_STILL_LOADING_SECONDS = 15

_MAX_RESPELLED_CHARACTERS = 1 << 16  # a file of 2,000 lines, the most that agents show at once


class EngineStopped(Exception):
    """The engine takes no more requests, for now or for good. The message says why."""


class TokenizerManager:
    def __init__(
        self, args: ServerArgs, model: ServedModel, info: WorkerInfo, children: Children
    ) -> None:
        self.args = _with_worker_choices(args, info)
        self.model = model
        self.info = info
        self.stop_reason: str | None = None
        self.metrics: Metrics | None = None
        if args.enable_metrics:
            is_speculating = self.args.speculative_algorithm is not None
            self.metrics = Metrics(str(self.args.served_model_name), info.num_slots, is_speculating)
        self._why_no_predictions = _why_no_predictions(self.args)
        self._turns = TurnFinder(model.template) if info.wants_checkpoints else None
        self._near_misses = None if args.disable_radix_cache else NearMisses(model)
        self._children = children
        self._mailbox = children.mailbox
        self._resolver = OptionResolver(
            model,
            info.context_length,
            info.num_slots,
            args.random_seed,
            args.preferred_sampling_params,
        )
        self.max_tokens = self._resolver.max_tokens  # in a prompt and its answer together
        queued = (
            DEFAULT_MAX_QUEUED if args.max_queued_requests is None else args.max_queued_requests
        )
        self.max_open_requests = args.max_running_requests + queued
        self._grammars: GrammarChecker | None = None
        self._request_ids = itertools.count()
        self._generations: dict[int, Generation] = {}
        self._status_waiters: deque[asyncio.Future[SchedulerStatus]] = deque()

    @classmethod
    async def start(cls, args: ServerArgs, model: ServedModel, children: Children) -> Self:
        """Wait until both children are ready. The caller then keeps `run` going."""
        mailbox = children.mailbox
        tokenizer_json = model.tokenizer.backend.to_str()
        info: WorkerInfo = await children.watch(first_of(mailbox.receive_async(), _log_the_wait()))
        manager = cls(args, model, info, children)
        mailbox.send("scheduler", SchedulerConfig(manager.args, info, tokenizer_json))
        mailbox.send("scheduler", StatusRequest())
        await children.watch(mailbox.receive_async())
        logger.info(
            "Loaded %s: device %s, dtype %s, attention backend %s, %d KV slots, context length %d",
            args.model_path,
            info.device,
            info.dtype,
            info.attention_backend,
            info.num_slots,
            info.context_length,
        )
        return manager

    async def run(self) -> NoReturn:
        """Deliver the scheduler's messages until cancelled. Raises LaunchError if a child dies."""
        try:
            await self._children.watch(self._deliver_messages())
        except Exception as error:
            self.stop(str(error))
            raise

    def stop(self, reason: str) -> None:
        """End every open request with `reason`, and refuse new ones."""
        self.stop_reason = self.stop_reason or reason
        self.abort_all(reason)
        if self._grammars:
            self._grammars.close()
        for waiter in self._status_waiters:
            if not waiter.done():
                waiter.set_exception(EngineStopped(reason))

    async def plan(self, prompt: RawPrompt | Chat, field: str) -> PromptPlan:
        """Tokenizes the prompt."""
        model, limit = self.model, self.max_tokens
        if isinstance(prompt, Chat):
            return await asyncio.to_thread(plan_chat, prompt, model.template, limit)
        if isinstance(content := prompt.content, str):
            encode, special = model.tokenizer.encode_prompt, prompt.add_special_tokens
            content = await asyncio.to_thread(encode, content, field, limit, special)
        given = prompt.output_format
        return PromptPlan(content, given and await asyncio.to_thread(enforced_part, given))

    async def encode_prediction(self, text: str) -> list[int]:
        if self._why_no_predictions:  # it changes only the speed
            log_once(logger, "Passed over a prediction, which %s", self._why_no_predictions)
            return []
        with contextlib.suppress(ContextOverflow):  # which would have an agent cut its history
            plan = await self.plan(RawPrompt(text, add_special_tokens=False), "prediction")
            if len(plan.prompt_ids) <= self.max_tokens:
                return plan.prompt_ids
        raise RequestError("prediction", f"cannot fit in {self.max_tokens} tokens")

    async def submit(
        self, requests: Sequence[GenerationRequest], budget: Budget | None = None
    ) -> list[Generation]:
        """Queues each request's answers in turn, or none. A caller that leaves must `abort` them.

        With no `budget` to share, each request has its own.
        """
        count, field = sum(it.options.n for it in requests), requests[0].names.answers
        self._check_room(count, field)
        resolved = []
        for request in requests:
            plan = await self.plan(request.prompt, request.names.prompt)
            grammar = await self._grammar_of(plan)
            own_budget = budget or Budget(request.options.n)
            params = self._resolver.resolve(request, plan, grammar, own_budget)
            if params.speculation and not self._why_no_predictions:
                params = replace(params, respelled_ids=await self._respell(request, count))
            checkpoints = self._turns.checkpoints(plan.prompt_ids) if self._turns else []
            if self._near_misses and isinstance(request.prompt, Chat):
                self._near_misses.observe(plan.prompt_ids, params.cache_salt)
            resolved.append((request, plan, params, checkpoints))
        self._check_room(count, field)  # others may have come meanwhile
        return [
            self._queue(
                request, plan, replace(params, seed=(params.seed + index) % 2**63), checkpoints
            )
            for request, plan, params, checkpoints in resolved
            for index in range(request.options.n)
        ]

    def abort(self, generations: Iterable[Generation], reason: str) -> None:
        """Does nothing to those that have finished."""
        for generation in generations:
            if generation.request_id in self._generations:
                self._mailbox.send("scheduler", AbortRequest(generation.request_id))
                self._end(generation, Finish("abort", message=reason))

    def abort_all(self, reason: str, rid: str | None = None, owner: str | None = None) -> None:
        """With `rid` or `owner`, only the generations that were submitted with exactly those."""
        every = self._generations.values()
        self.abort([g for g in every if rid in (None, g.rid) and owner in (None, g.owner)], reason)

    @property
    def open_requests(self) -> int:
        return len(self._generations)

    async def status(self) -> SchedulerStatus:
        return await self._ask(StatusRequest())

    async def flush_cache(self) -> bool:
        """Forget all cached KV and shared n-grams. Returns False instead if a request is open."""
        if self._generations:
            return False
        await self._ask(StatusRequest(flush_cache=True))
        return True

    def check_running(self) -> None:
        if self.stop_reason is not None:
            raise EngineStopped(self.stop_reason)

    async def _respell(
        self, request: GenerationRequest, answers: int
    ) -> tuple[tuple[int, ...], ...]:
        """Each answer gets its own copy, so they share the limit."""
        if not isinstance(chat := request.prompt, Chat):
            return ()

        def encode() -> tuple[tuple[int, ...], ...]:
            limit = _MAX_RESPELLED_CHARACTERS // answers
            texts = filter(None, respellings(chat, limit, self.model.template.escapes))
            known = range(self.model.vocab_size).__contains__
            return tuple((*filter(known, self.model.tokenizer.encode(it, False)),) for it in texts)

        return await asyncio.to_thread(encode)

    def _check_room(self, count: int, field: str) -> None:
        self.check_running()
        if count > self.max_open_requests:  # so trying again would not help
            raise RequestError(
                field,
                f"asks for {count} answers, and the server holds {self.max_open_requests}. "
                "Ask for fewer, or raise --max-queued-requests.",
            )
        if self.open_requests + count > self.max_open_requests:
            raise EngineStopped(
                f"The queue is full: {self.open_requests} answers are open, and {count} more would "
                f"pass the limit of {self.max_open_requests}. Try again later, or raise "
                "--max-queued-requests."
            )

    async def _grammar_of(self, plan: PromptPlan) -> str | None:
        if (given := plan.output_format) is None:
            return None
        if plan.reply_grammar is None:
            return await self._compile_grammar(given)
        return await compile_reply(given, plan.reply_grammar, self._compile_grammar)

    async def _compile_grammar(self, given: OutputFormat) -> str:
        """Raises RequestError if the grammar is wrong, too large or too slow."""
        self.check_running()
        model = self.model
        if not model.end_token_ids:
            raise RequestError(given.field, "needs a model with an end token, and this has none")
        if self._grammars is None:
            self._grammars = GrammarChecker(model.tokenizer.backend.to_str(), model.vocab_size)
        return await self._grammars.compile(given.kind, given.text, given.field)

    def _queue(
        self,
        request: GenerationRequest,
        plan: PromptPlan,
        params: SamplingParams,
        checkpoints: list[int],
    ) -> Generation:
        request_id = next(self._request_ids)
        message = GenerateRequest(request_id, plan.prompt_ids, params, checkpoints)
        self._mailbox.send("scheduler", message)
        self._generations[request_id] = Generation(request_id, request, plan)
        return self._generations[request_id]

    async def _ask(self, request: StatusRequest) -> SchedulerStatus:
        self.check_running()
        waiter = asyncio.get_running_loop().create_future()
        self._status_waiters.append(waiter)
        self._mailbox.send("scheduler", request)
        return await waiter

    async def _deliver_messages(self) -> NoReturn:
        while True:
            match await self._mailbox.receive_async():
                case StepOutputs(outputs):
                    for output in outputs:
                        self._deliver(output)
                case SchedulerStatus() as status:
                    if not (waiter := self._status_waiters.popleft()).done():
                        waiter.set_result(status)

    def _deliver(self, output: RequestOutput) -> None:
        generation = self._generations.get(output.request_id)
        if generation is None:  # aborted while this output was on its way
            return
        if self.metrics:
            self.metrics.observe_output(generation, output)
        generation.extend(output)
        if output.finish is not None:
            self._end(generation, output.finish)

    def _end(self, generation: Generation, finish: Finish) -> None:
        del self._generations[generation.request_id]
        generation.end(finish)
        if self.metrics:
            self.metrics.observe_end(generation, finish)


async def _log_the_wait() -> NoReturn:
    """The worker reports its layers, but not what it compiles, captures or times."""
    while True:
        await asyncio.sleep(_STILL_LOADING_SECONDS)
        logger.info("Still loading and warming up")


def _why_no_predictions(args: ServerArgs) -> str | None:
    if args.speculative_algorithm is None:
        return "needs a server that speculates; launch it with --speculative-algorithm NGRAM"
    if args.speculative_algorithm not in DRAFTERS and args.speculative_num_steps:
        return (
            "cannot join a draft model's fixed tree; launch the server without "
            "--speculative-num-steps, --speculative-eagle-topk and --speculative-num-draft-tokens"
        )
    return None


def _with_worker_choices(args: ServerArgs, info: WorkerInfo) -> ServerArgs:
    chosen = {
        "tokenizer_path": args.tokenizer_path or args.model_path,
        "served_model_name": args.served_model_name or args.model_path,
        "device": info.device,
        "dtype": info.dtype,
        "attention_backend": info.attention_backend,
        "context_length": info.context_length,
        "chunked_prefill_size": info.chunked_prefill_size,
    }
    return replace(args, **(chosen | info.resolved_args))
