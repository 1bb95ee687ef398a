"""Compares engines on a machine whose speed drifts, by having them take turns, step by step.

Each is the server's own scheduler and worker, without HTTP and sockets, and is charged for its own
steps. One run after another would differ by more than the few percent that are in question.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from srt.kernels.cpu.ops import CpuOps
from srt.managers.counts import RequestCounts
from srt.managers.messages import GenerateRequest, WorkerConfig
from srt.managers.scheduler import Scheduler
from srt.managers.worker import Worker
from srt.model_executor.device import Cpu
from srt.models.config import load_model_config
from srt.sampling.params import SamplingParams
from srt.server_args import ServerArgs
from srt.speculative.draft_source import find_draft

Ask = tuple[list[int], SamplingParams]


def level_the_memory() -> None:
    """Engines share equal weights, so many fit and none has luckier pages. Their pools are touched
    at launch, since what a first touch costs in a virtual machine is a matter of chance."""
    zeros = Cpu.zeros
    Cpu.zeros = lambda *arguments: zeros(*arguments).zero_()  # type: ignore[method-assign, assignment]
    pack, packed = CpuOps.pack_weight, dict[tuple[Any, ...], Any]()

    def pack_once(ops: CpuOps, weight: Any, quantization: str | None = None) -> Any:
        if not isinstance(weight, Tensor):
            return pack(ops, weight, quantization)
        sample = weight[:, :: max(weight.shape[1] // 4, 1)].contiguous().view(torch.uint8)
        key = (hashlib.sha1(sample.numpy().data).digest(), weight.shape, ops.dtype, quantization)
        if key not in packed:
            packed[key] = pack(ops, weight, quantization)
        return packed[key]

    CpuOps.pack_weight = pack_once  # type: ignore[method-assign, assignment]


@dataclass
class Lap:
    """One engine's run through some requests."""

    answers: dict[int, list[int]] = field(default_factory=dict)  # in the order of the requests
    counts: dict[int, RequestCounts] = field(default_factory=dict)
    seconds: float = 0
    decode_seconds: float = 0  # of the steps that read no prompt

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers.values()))

    @property
    def decode_speed(self) -> float:
        """For one client."""
        return (self.tokens - len(self.answers)) / self.decode_seconds

    @property
    def tokens_a_round(self) -> float:
        counts = self.counts.values()
        return sum(it.round_tokens for it in counts) / sum(it.rounds for it in counts)


class Runner:
    def __init__(self, args: ServerArgs) -> None:
        target = load_model_config(args.model_path)
        self._worker = Worker(WorkerConfig(args, target, find_draft(args, target)))
        tokenizer = Tokenizer.from_file(f"{target.folder}/tokenizer.json")
        self._scheduler = Scheduler(args, self._worker.info, tokenizer)
        self._ids = count()
        self._unsent: deque[Ask] = deque()
        self.lap = Lap()

    def start(self, asks: Iterable[Ask], clients: int) -> None:
        self._unsent, self.lap = deque(asks), Lap()
        for _ in range(clients):
            self._send_next()

    def step(self) -> bool:
        """Whether there was anything to do."""
        started, lap = perf_counter(), self.lap
        if (plan := self._scheduler.plan()) is None:
            return False
        is_decoding = all(lap.answers[work.request_id] for work in plan.assignments)
        self._scheduler.apply(self._worker.step(plan))
        for output in self._scheduler.take_outputs():
            lap.answers[output.request_id] += output.token_ids
            lap.counts[output.request_id] = output.counts
            if output.finish and output.finish.reason == "error":
                raise RuntimeError(output.finish.message)
            if output.finish:
                self._send_next()
        seconds = perf_counter() - started
        lap.seconds += seconds
        lap.decode_seconds += seconds * is_decoding
        return True

    def _send_next(self) -> None:
        if self._unsent:
            self.lap.answers[request_id := next(self._ids)] = []
            self._scheduler.add(GenerateRequest(request_id, *self._unsent.popleft()))


def race(runners: dict[str, Runner], asks: Sequence[Ask], clients: int) -> dict[str, Lap]:
    """Each client sends its next request when its last has ended."""
    for runner in runners.values():
        runner.start(asks, clients)
    running = [*runners.values()]
    while running:
        # Whoever is behind goes next, so that all do the same work at about the same time.
        last = min(running, key=lambda it: (it.lap.tokens, it.lap.seconds))
        if not last.step():
            running.remove(last)
    return {name: runner.lap for name, runner in runners.items()}


def check_same_text(laps: dict[str, Lap]) -> None:
    (first, expected), *others = ((name, [*lap.answers.values()]) for name, lap in laps.items())
    if differing := [name for name, answers in others if answers != expected]:
        raise SystemExit(f"The text of {', '.join(differing)} differs from that of {first}.")
