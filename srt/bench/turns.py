"""Has servers take turns, since a shared machine's speed can halve within minutes.

Each repeat launches them afresh, so that no prefix cache or drafter has seen its prompts. As many
as can share the machine are up at once, and the others follow.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from pathlib import Path

import msgspec
from tqdm import tqdm

from srt.args.server_args import ServerArgs
from srt.bench.client import Client
from srt.bench.interleaving import interleave
from srt.bench.journal import Journal
from srt.bench.lineup import Server
from srt.bench.measure import Trial, Workload, take_turn, warm_up
from srt.bench.prompts import Prompt
from srt.bench.server import ServerProcess, running_server
from srt.errors import LaunchError
from srt.utils.files import write_atomically
from srt.utils.resources import available_memory, total_memory

logger = logging.getLogger(__name__)

_MIN_FREE_MEMORY = 0.05  # of the total; a KV pool takes its pages only as it fills
_BYTES_PER_TOKEN, _TEMPLATE_TOKENS = 3, 128  # for a cautious guess at a request's length

# The servers that are up, by place in the lineup. One that we did not launch has no process.
_Group = dict[int, tuple[Client, ServerProcess | None]]
_Turns = dict[int, Callable[[], None]]


class _CannotShare(LaunchError):
    """The server works, but not beside others."""


@dataclass
class Turns:
    servers: list[Server]
    journal: Journal
    journal_path: Path | None
    api_key: str | None  # for URLs, like the next
    model: str | None
    errors: dict[int, str] = field(default_factory=dict)  # by place in the lineup
    _alone: set[int] = field(default_factory=set)

    def run(self) -> None:
        for repeat, trials in enumerate(self.journal.trials):
            # Speculation first, so that an unusable draft shows early. The order rotates, since
            # an early launch may get luckier pages of memory.
            order = _rotated([*reversed(range(len(trials)))], repeat)
            while waiting := [place for place in order if self._is_due(place, trials[place])]:
                places = [place for place in waiting if place not in self._alone] or waiting[:1]
                with contextlib.ExitStack() as stack:
                    if group := self._start(places, repeat, stack):
                        self._take_turns(group, repeat)

    def _is_due(self, place: int, trial: Trial) -> bool:
        compared = {index for index, it in enumerate(self.servers) if it.baseline == place}
        if self.servers[place].is_reference and compared <= self.errors.keys():
            return False
        return place not in self.errors and len(trial.answers) < len(self.journal.workload.prompts)

    def _start(self, places: list[int], repeat: int, stack: contextlib.ExitStack) -> _Group:
        group: _Group = {}
        for place in places:
            server = self.servers[place]
            if not self._is_due(place, self.journal.trials[repeat][place]):
                continue
            # Until it is launched, the best guess at a server's size is the others'.
            sizes = [process.peak_memory() for _, process in group.values() if process]
            try:
                if server.url:
                    group[place] = self._reach(server.url, server.name, repeat), None
                elif max(sizes, default=0) > available_memory():
                    self._note(f"{server.name} ran after the others, for lack of memory.")
                else:
                    group[place] = stack.enter_context(self._launch(server, len(places), sizes))
            except LaunchError as error:
                self._set_aside(place, str(error), bool(sizes) or isinstance(error, _CannotShare))
        return group

    def _reach(self, url: str, name: str, repeat: int) -> Client:
        client = Client(url, self.api_key, self.model)
        if client.model is None:
            if len(models := client.served_models()) != 1:
                raise LaunchError(f"It lists {len(models)} models. Name one with --model.")
            [client.model] = models
        if repeat:
            try:
                client.flush_cache()
            except LaunchError:
                self._note(f"{name} may remember the prompts, since it took no /flush_cache.")
        warm_up(client, self.journal.workload)
        return client

    @contextlib.contextmanager
    def _launch(
        self, server: Server, group_size: int, others: list[int]
    ) -> Iterator[tuple[Client, ServerProcess]]:
        logger.info("Starting the %s server", server.name)
        with running_server(server.launch) as process:
            client = Client(f"{process.url}/v1")
            client.clock = process.gate.clock if process.gate else client.clock
            client.model = next(iter(client.served_models()), "default")
            warm_up(client, self.journal.workload)
            if others and isinstance(server.launch, ServerArgs):
                _check_pool(client, server.launch, self.journal.workload)
            if group_size > 1 and (reason := _why_not_share(process)):
                raise _CannotShare(reason)
            yield client, process

    def _take_turns(self, group: _Group, repeat: int) -> None:
        """Stops at the first failure, after which the servers are grouped and launched again."""
        workload, trials = self.journal.workload, self.journal.trials[repeat]
        # Several clients need all the prompts at once.
        size = 1 if workload.concurrency == 1 else len(workload.prompts)
        starts = range(0, len(workload.prompts), size)
        for start in tqdm(starts, f"Repeat {repeat + 1}", unit="prompt", unit_scale=size):
            prompts = workload.prompts[start:][:size]
            turns: _Turns = {
                place: partial(self._take_turn, group, place, trials[place], prompts)
                for place in _rotated([*group], start)
                if len(trials[place].answers) <= start
            }
            for place, turn in _interleaved_if_all_ours(group, turns).items():
                process = group[place][1]
                try:
                    turn()
                except LaunchError as error:
                    return self._set_aside(place, str(error), len(group) > 1)
                if self.journal_path:
                    write_atomically(self.journal_path, msgspec.json.encode(self.journal))
                if process and len(group) > 1 and (reason := _why_not_share(process)):
                    return self._set_aside(place, reason, had_company=True)

    def _take_turn(self, group: _Group, place: int, trial: Trial, prompts: list[Prompt]) -> None:
        (client, process), is_ours = (
            group[place],
            isinstance(self.servers[place].launch, ServerArgs),
        )
        take_turn(client, prompts, self.journal.workload, trial, is_ours)
        if process:
            trial.launch_seconds, trial.peak_memory = process.launch_seconds, process.peak_memory()

    def _set_aside(self, place: int, reason: str, had_company: bool) -> None:
        """A server that fails beside others may lack memory, so it gets the machine to itself."""
        if had_company and not (server := self.servers[place]).url:
            self._alone.add(place)
            self._note(f"{server.name} ran alone, and not in turns. Beside others: {reason}")
        else:
            self.errors[place] = reason

    def _note(self, note: str) -> None:
        if note not in self.journal.notes:
            logger.warning("%s", note)
            self.journal.notes.append(note)


def _interleaved_if_all_ours(group: _Group, turns: _Turns) -> _Turns:
    """Those are then over, and calling one only raises its error. Other servers cannot be held."""
    gates = {place: it.gate for place in turns if (it := group[place][1]) and it.gate}
    if len(gates) < max(len(turns), 2):
        return turns
    results = interleave({gates[place]: turn for place, turn in turns.items()})
    return {place: result.get for place, result in zip(turns, results, strict=True)}


def _check_pool(client: Client, args: ServerArgs, workload: Workload) -> None:
    """A server sizes its KV pool by the memory that is left, and too small a one would slow it."""
    lengths = [len(prompt.text.encode()) // _BYTES_PER_TOKEN for prompt in workload.prompts]
    longest = nlargest(workload.concurrency, lengths)
    needed = sum(length + _TEMPLATE_TOKENS + workload.max_tokens for length in longest)
    if client.server_info()["max_total_num_tokens"] < min(needed, args.max_total_tokens or needed):
        raise _CannotShare("Too little memory was left for its KV pool.")


def _why_not_share(process: ServerProcess) -> str | None:
    if available_memory() < _MIN_FREE_MEMORY * total_memory():
        return "Memory ran short."
    return None if process.wait_until_idle() else "It keeps a core busy between requests."


def _rotated(places: list[int], steps: int) -> list[int]:
    steps %= len(places)
    return places[steps:] + places[:steps]
