"""Makes examples by serving texts in this process, with the server's own scheduler and worker."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import msgspec
import torch
from tokenizers import Tokenizer, models

from srt.args.server_args import ServerArgs
from srt.errors import LaunchError
from srt.managers.messages import GenerateRequest, WorkerConfig
from srt.managers.scheduler.scheduler import Scheduler
from srt.managers.worker.memory_plan import Memory, MemoryPlan
from srt.managers.worker.worker import Worker
from srt.model_executor.device import Device, resolve_dtype
from srt.models.config import ModelConfig
from srt.sampling.params import LogprobOptions, SamplingParams
from srt.training.examples import Example
from srt.training.recorder import Recorder
from srt.training.starts import MAX_TOKENS, Start

_MAX_ANSWER_TOKENS = 144
_CONTEXT_LENGTH = MAX_TOKENS + _MAX_ANSWER_TOKENS + 1
_PROMPT_TEMPERATURE, _ANSWER_TEMPERATURE, _TOP_P = 1.0, 0.6, 0.98
_SLOTS_A_TEXT = 280  # what a conversation of the target's own can come to
_STATES_A_TEXT = 3  # two to run with, and one from which its answer goes on


class DataGenerator:
    """On a CPU, each example depends on its number alone."""

    def __init__(
        self,
        target: ModelConfig,
        feature_layers: tuple[int, ...],
        device: Device,
        quantization: str | None = None,
    ) -> None:
        config = _worker_config(target, device, quantization)
        self._worker = worker = Worker(config, device, feature_layers=feature_layers)
        self._scheduler = Scheduler(config.args, worker.info, Tokenizer(models.BPE()))  # no text
        self._target, self._max_running = target, config.args.max_running_requests
        self._starts: dict[int, Start] = {}  # of the texts under way, by number
        self._ended = ended = list[tuple[int, Example]]()

        assert worker.features
        recorder = Recorder(worker.target, worker.features)
        worker.step_runner.observers.append(recorder)
        worker.step_runner.capture()
        worker.on_finish.append(
            lambda it: ended.append((it.sampling.seed // 2, recorder.example(it)))
        )

    def close(self) -> None:
        """Frees the target's memory now. The worker's parts refer to each other."""
        del self._worker
        gc.collect()

    def generate(
        self,
        starts: Iterator[tuple[int, Start]],
        must_stop: Callable[[], bool] = lambda: False,
        opening: Sequence[int] = (),
    ) -> Iterator[tuple[int, Example]]:
        """Every text begins with `opening`. After a stop, texts are given as far as they got."""
        if self._target.recurrences:  # no state would be saved at so short a prefix
            opening = ()
        if opening:  # into the radix cache, with its logits
            list(self.generate(enumerate([Start([*opening], [0.0] * len(opening))])))
        while not must_stop():
            for number, start in islice(starts, self._max_running - len(self._starts)):
                self._submit(number, start, num_recorded=max(len(opening) - 1, 0))
            if not self._starts:
                return
            for number, example in self._step():
                if not self._continue(number, example):
                    yield number, example
        for number in self._starts:
            self._scheduler.abort(number)
        yield from ((number, it) for number, it in self._step() if len(it) > 2)

    def _submit(self, number: int, start: Start, num_recorded: int) -> None:
        """The first `num_recorded` tokens may come from the cache. Asking for the logprobs of the
        rest makes the pass compute their logits, which the recorder keeps."""
        writes_prompt = start.prompt_end is not None
        end = start.prompt_end or len(start.token_ids) + start.wants_answer * _MAX_ANSWER_TOKENS
        sampling = SamplingParams(
            max_new_tokens=max(end - len(start.token_ids), 0) + 1,  # the last is never computed
            temperature=_PROMPT_TEMPERATURE if writes_prompt else _ANSWER_TEMPERATURE,
            top_p=_TOP_P,
            seed=2 * number + writes_prompt,  # with the same noise, an answer would echo its prompt
            stop_token_ids=self._target.eos_token_ids,
            logprobs=LogprobOptions(prompt_start=num_recorded),
        )
        self._starts[number] = start
        self._scheduler.add(GenerateRequest(number, start.token_ids, sampling))

    def _continue(self, number: int, example: Example) -> bool:
        """Whether the text needs another request."""
        start, token_ids = self._starts.pop(number), example.token_ids.tolist()
        if start.prompt_end is not None:
            # A recurrent state is cached before the last token, which is then computed again.
            self._submit(number, start.with_prompt(token_ids), num_recorded=len(example) - 1)
        elif not example.next_probs[:, 0].all():  # a full pool made it compute some again
            self._submit(number, Start(token_ids, start.weights_for(len(example))), num_recorded=0)
        return number in self._starts

    def _step(self) -> list[tuple[int, Example]]:
        """One pass. Returns what the requests that ended before it had computed."""
        if plan := self._scheduler.plan():
            self._scheduler.apply(result := self._worker.step(plan))
            if result.drafter.failures:  # a server would go on without them
                raise LaunchError(
                    "The target's features were not recorded. The log above says why."
                )
        for output in self._scheduler.take_outputs():
            if output.finish and output.finish.reason == "error":
                raise LaunchError(f"{self._target.name}: {output.finish.message}")
        ended, self._ended[:] = [*self._ended], []
        return [(number, self._weighted(number, example)) for number, example in ended]

    def _weighted(self, number: int, example: Example) -> Example:
        weights = torch.tensor(self._starts[number].weights_for(len(example)))
        return replace(example, weights=example.weights * weights)


def _worker_config(target: ModelConfig, device: Device, quantization: str | None) -> WorkerConfig:
    if not quantization and not device.is_gpu:  # faster even for many rows, and near enough
        _, backend = device.open_backend(None, resolve_dtype("auto", target))
        quantization = next(iter(backend.ops.quantizations), None)
    args = ServerArgs(
        model_path=target.name,
        quantization=quantization,
        max_running_requests=52 if device.torch.type == "cpu" else 256,  # to be compute-bound
        disable_cuda_graph=True,  # which gain nothing on so many rows
    )
    target = msgspec.structs.replace(target, max_positions=_CONTEXT_LENGTH)
    config = WorkerConfig(args, target, None)
    plan = MemoryPlan(config, Memory.of(device, config))
    if plan.tokens < _CONTEXT_LENGTH:
        raise LaunchError(f"{target.name} leaves too little memory for a training text's KV.")
    # A GPU's plan leaves nothing over, and knows nothing of what is recorded.
    tokens = max(plan.tokens * 4 // 5, _CONTEXT_LENGTH) if device.is_gpu else plan.tokens
    pool = min(tokens, args.max_running_requests * _SLOTS_A_TEXT)
    # By default so small a pool would get few states, and so few texts would run at once.
    states = min(plan.states.num_states, args.max_running_requests * _STATES_A_TEXT) or None
    args = msgspec.structs.replace(args, max_total_tokens=pool, max_mamba_cache_size=states)
    return WorkerConfig(args, target, None)
