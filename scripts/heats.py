"""Times servers side by side over HTTP.

A shared machine's speed can halve within minutes. So the servers of a heat are all up at once, and
take turns prompt by prompt. Several clients need all the prompts at once, so there the servers run
one after another.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from time import perf_counter

import psutil

from srt.bench.client import Answer, OpenAIClient
from srt.bench.measure import decode_speed, prefill_speed, warm_up
from srt.bench.prompts import Prompt
from srt.bench.server import free_port, running
from srt.errors import LaunchError

# Tokens a second (decode, prefill and overall), seconds (launch) and gigabytes (memory).
Figures = dict[str, float]


@dataclass(frozen=True)
class Heat:
    commands: dict[str, list[str]]  # by name; servers that take turns must not spin while idle
    temperature: float = 0
    clients: int = 1
    same_text: tuple[str, ...] = ()  # servers whose answers must not differ


@dataclass
class _Server:
    client: OpenAIClient
    process: psutil.Process
    launch_seconds: float
    answers: list[Answer] = field(default_factory=list)
    seconds: float = 0

    def figures(self) -> Figures:
        processes = [self.process, *self.process.children(recursive=True)]
        return {
            "decode": decode_speed(self.answers) or 0,
            "prefill": prefill_speed(self.answers) or 0,
            "overall": sum(it.completion_tokens for it in self.answers) / self.seconds,
            "launch": self.launch_seconds,
            "memory": sum(map(_peak_bytes, processes)) / 1e9,
        }


def run_heat(heat: Heat, prompts: Sequence[Prompt], max_tokens: int) -> dict[str, Figures]:
    if heat.clients == 1:
        return _take_turns(heat, [[prompt] for prompt in prompts], max_tokens)
    figures: dict[str, Figures] = {}
    for name, command in heat.commands.items():
        figures |= _take_turns(replace(heat, commands={name: command}), [prompts], max_tokens)
    return figures


def _take_turns(
    heat: Heat, turns: Sequence[Sequence[Prompt]], max_tokens: int
) -> dict[str, Figures]:
    options = {"max_tokens": max_tokens, "temperature": heat.temperature, "seed": 0}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(_serving(it)) for name, it in heat.commands.items()}
        pool = stack.enter_context(ThreadPool(heat.clients))
        for server in servers.values():
            warm_up(server.client, options)
        for turn in turns:
            for server in servers.values():
                started, asks = perf_counter(), [(prompt, options) for prompt in turn]
                server.answers += pool.starmap(server.client.ask, asks, chunksize=1)
                server.seconds += perf_counter() - started
        if len({tuple(it.text for it in servers[name].answers) for name in heat.same_text}) > 1:
            raise SystemExit(f"The texts of {' and '.join(heat.same_text)} differ.")
        return {name: server.figures() for name, server in servers.items()}


@contextmanager
def _serving(command: list[str]) -> Iterator[_Server]:
    port, started = free_port("127.0.0.1"), perf_counter()
    client = OpenAIClient(f"http://127.0.0.1:{port}/v1")
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with running(command, lambda: _is_ready(client)) as process_id:
        client.model = client.served_models()[0]
        yield _Server(client, psutil.Process(process_id), perf_counter() - started)


def _is_ready(client: OpenAIClient) -> bool:
    with suppress(LaunchError):
        return bool(client.served_models())
    return False


def _peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
