"""Sends every prompt once to a server, and works out its speeds."""

import time
from multiprocessing.pool import ThreadPool
from typing import Any

import msgspec
from tqdm import tqdm

from srt.bench.client import Answer, OpenAIClient
from srt.bench.prompts import Prompt
from srt.errors import LaunchError

_WARM_UP = Prompt("warm-up", "warm-up", "Count from one to ten.")
_WARM_UP_TOKENS = 8


class Workload(msgspec.Struct):
    prompts: list[Prompt]
    max_tokens: int
    temperature: float
    seed: int
    concurrency: int


class Measurement(msgspec.Struct):
    """Speeds are in tokens a second. None means that there was nothing to measure."""

    decode_speed: float | None  # as one request sees it
    decode_speed_by_group: dict[str, float | None]
    prefill_speed: float | None
    overall_speed: float | None  # of all requests together, prefill included
    tokens_per_round: float | None
    server_info: dict[str, Any]
    answers: list[Answer]


def measure(client: OpenAIClient, workload: Workload, label: str) -> Measurement:
    options = {
        "max_tokens": workload.max_tokens,
        "temperature": workload.temperature,
        "seed": workload.seed,
    }
    warm_up(client, options)
    tokens_before, rounds_before = _take_counts(client.server_info())

    def ask(prompt: Prompt) -> Answer:
        try:
            return client.ask(prompt, options)
        except LaunchError as error:
            raise LaunchError(f"Question {prompt.question_id!r}: {error}") from error

    with ThreadPool(workload.concurrency) as pool:  # whose threads do not hold up an exit
        started = time.perf_counter()
        asked = pool.imap(ask, workload.prompts)
        answers = list(tqdm(asked, desc=label, total=len(workload.prompts), unit="prompt"))
        seconds = time.perf_counter() - started

    server_info = client.server_info()
    tokens, rounds = _take_counts(server_info)
    return Measurement(
        decode_speed=decode_speed(answers),
        decode_speed_by_group={
            group: decode_speed([answer for answer in answers if answer.group == group])
            for group in dict.fromkeys(answer.group for answer in answers)
        },
        prefill_speed=prefill_speed(answers),
        overall_speed=ratio(sum(answer.completion_tokens for answer in answers), seconds),
        tokens_per_round=ratio(tokens - tokens_before, rounds - rounds_before),
        server_info=server_info,
        answers=answers,
    )


def warm_up(client: OpenAIClient, options: dict[str, Any]) -> None:
    client.ask(_WARM_UP, options | {"max_tokens": _WARM_UP_TOKENS})


def _take_counts(server_info: dict[str, Any]) -> tuple[int, int]:
    """The tokens that rounds have given, and the rounds. Only our own server tells them."""
    (state,) = server_info.pop("internal_states", [{}])
    return state.get("round_tokens", 0), state.get("rounds", 0)


def decode_speed(answers: list[Answer]) -> float | None:
    """An answer's first token comes from its prefill, so it is not counted."""
    tokens = sum(answer.completion_tokens - 1 for answer in answers)
    return ratio(tokens, sum(answer.decode_seconds for answer in answers))


def prefill_speed(answers: list[Answer]) -> float | None:
    tokens = sum(answer.prompt_tokens for answer in answers)
    return ratio(tokens, sum(answer.prefill_seconds for answer in answers))


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
