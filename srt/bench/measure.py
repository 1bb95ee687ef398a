"""Sends prompts to one server, and works out its speeds."""

from multiprocessing.pool import ThreadPool
from typing import Any

import msgspec

from srt.bench.client import Client, TimedAnswer
from srt.bench.prompts import Prompt
from srt.errors import LaunchError

WARM_UP = Prompt("warm-up", "warm-up", "Count from one to ten.", {"max_tokens": 8})


class Workload(msgspec.Struct):
    prompts: list[Prompt]
    max_tokens: int
    temperature: float
    seed: int
    concurrency: int
    repeats: int = 1
    is_cold: bool = False  # with no warm-up


class Trial(msgspec.Struct):
    """What one server has done so far in one repeat."""

    answers: list[TimedAnswer] = []
    seconds: float = 0  # of its own turns
    # Of a server that we launched:
    launch_seconds: float | None = None
    peak_memory: int | None = None  # bytes
    # Of our own server:
    server_info: dict[str, Any] = {}
    round_tokens: int = 0
    rounds: int = 0
    verify_seconds: float = 0


class Measurement(msgspec.Struct):
    """Speeds are in tokens a second. None means that there was nothing to measure."""

    decode_speed: float | None  # as one request sees it
    decode_speed_by_group: dict[str, float | None]
    prefill_speed: float | None
    overall_speed: float | None  # of all requests together, prefill included
    tokens_per_round: float | None
    verify_share: float | None  # of one client's decoding, which the target's passes take
    launch_seconds: list[float]
    peak_memory: list[int]
    server_info: dict[str, Any]
    answers: list[TimedAnswer]


def send(client: Client, prompts: list[Prompt], workload: Workload) -> list[TimedAnswer]:
    options = {
        "max_tokens": workload.max_tokens,
        "temperature": workload.temperature,
        "seed": workload.seed,
    }

    def ask(prompt: Prompt) -> TimedAnswer:
        try:
            return client.ask(prompt, options)
        except LaunchError as error:
            raise LaunchError(f"Question {prompt.question_id!r}: {error}") from error

    with ThreadPool(workload.concurrency) as pool:  # whose threads do not hold up an exit
        return list(pool.imap(ask, prompts))


def warm_up(client: Client, workload: Workload) -> None:
    if not workload.is_cold:
        send(client, [WARM_UP], workload)


def take_turn(
    client: Client, prompts: list[Prompt], workload: Workload, trial: Trial, is_ours: bool
) -> None:
    """Adds to the trial, unless it fails. Only our own server counts its rounds."""
    before = client.server_info() if is_ours else {}
    started = client.clock()
    answers = send(client, prompts, workload)
    seconds = client.clock() - started
    if is_ours:
        trial.server_info = client.server_info()
        [old], [new] = before["internal_states"], trial.server_info.pop("internal_states")
        trial.round_tokens += new["round_tokens"] - old["round_tokens"]
        trial.rounds += new["rounds"] - old["rounds"]
        if workload.concurrency == 1:  # or the answers' times overlap
            trial.verify_seconds += new["verify_seconds"] - old["verify_seconds"]
    trial.answers += answers
    trial.seconds += seconds


def summarize(trials: list[Trial]) -> Measurement:
    answers = [answer for trial in trials for answer in trial.answers]
    return Measurement(
        decode_speed=_decode_speed(answers),
        decode_speed_by_group={
            group: _decode_speed([answer for answer in answers if answer.group == group])
            for group in dict.fromkeys(answer.group for answer in answers)
        },
        prefill_speed=ratio(
            sum(it.prompt_tokens for it in answers), sum(it.prefill_seconds for it in answers)
        ),
        overall_speed=ratio(
            sum(it.completion_tokens for it in answers), sum(it.seconds for it in trials)
        ),
        tokens_per_round=ratio(
            sum(it.round_tokens for it in trials), sum(it.rounds for it in trials)
        ),
        verify_share=ratio(
            sum(it.verify_seconds for it in trials), sum(it.decode_seconds for it in answers)
        ),
        launch_seconds=[it.launch_seconds for it in trials if it.launch_seconds],
        peak_memory=[it.peak_memory for it in trials if it.peak_memory],
        server_info=trials[0].server_info,
        answers=answers,
    )


def speeds(measurement: Measurement) -> dict[str, float | None]:
    return {
        "decode": measurement.decode_speed,
        "prefill": measurement.prefill_speed,
        "overall": measurement.overall_speed,
    }


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _decode_speed(answers: list[TimedAnswer]) -> float | None:
    """An answer's first token comes from its prefill, so it is not counted."""
    tokens = sum(answer.completion_tokens - 1 for answer in answers)
    return ratio(tokens, sum(answer.decode_seconds for answer in answers))
