"""The results, as they are stored and as they are printed."""

import shlex
from statistics import median
from typing import Any

import msgspec

from srt.args.server_args import TREE_FIELDS, ServerArgs
from srt.bench.journal import Journal
from srt.bench.lineup import Server, to_flags
from srt.bench.measure import Measurement, Trial, Workload, ratio, speeds, summarize


class Run(msgspec.Struct):
    name: str
    flags: list[str]
    measurement: Measurement | None = None
    error: str | None = None  # why there is no measurement
    url: str | None = None  # of a server that the bench did not start
    # Against plain decoding on the same backend, or against the first server listed:
    speedup: float | None = None
    ratios: dict[str, list[float]] = {}  # of each speed, by repeat
    differing_questions: list[int | str] | None = None


class Report(msgspec.Struct):
    command: list[str]
    machine: dict[str, str]
    workload: Workload
    runs: list[Run]
    notes: list[str]


def collect_runs(servers: list[Server], journal: Journal, errors: dict[int, str]) -> list[Run]:
    runs: list[Run] = []
    trials = [list(each) for each in zip(*journal.trials, strict=True)]  # [server][repeat]
    for place, server in enumerate(servers):
        flags = to_flags(server.launch) if isinstance(server.launch, ServerArgs) else []
        runs.append(run := Run(printable(server.name), flags, None, errors.get(place), server.url))
        if len(trials[place][-1].answers) == len(journal.workload.prompts):
            run.measurement = summarize(trials[place])
            if server.baseline is not None and runs[server.baseline].measurement:
                _compare(run, trials[place], trials[server.baseline])
    return runs


def _compare(run: Run, trials: list[Trial], baselines: list[Trial]) -> None:
    """Ratios are paired by repeat, within which drift hits both servers alike."""
    differing: list[int | str] = []
    for ours, theirs in zip(trials, baselines, strict=True):
        their_speeds = speeds(summarize([theirs]))
        for kind, speed in speeds(summarize([ours])).items():
            if value := ratio(speed, their_speeds[kind]):
                run.ratios.setdefault(kind, []).append(value)
        differing += [
            one.question_id
            for one, other in zip(ours.answers, theirs.answers, strict=True)
            if (one.text, one.completion_tokens) != (other.text, other.completion_tokens)
        ]
    run.speedup = median(run.ratios["decode"]) if "decode" in run.ratios else None
    run.differing_questions = list(dict.fromkeys(differing))


def format_report(report: Report, expects_same_texts: bool) -> str:
    measured = [(run, run.measurement) for run in report.runs if run.measurement]
    workload = report.workload
    is_in_detail = workload.repeats > 1 or workload.concurrency > 1 or workload.is_cold
    sections = [
        _configuration(report, measured[0][1]),
        _summary_table(measured),
        _group_table(measured),
        _ratio_table(report.runs) if is_in_detail else [],
        [f"NOTE: {printable(note)}" for note in report.notes],
        _verdict(report.runs, expects_same_texts),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def describe_workload(workload: Workload) -> str:
    return (
        f"{len(workload.prompts)} prompts, {workload.concurrency} at a time, up to "
        f"{workload.max_tokens} tokens each, temperature {workload.temperature:g}"
        f"{', from a cold start' if workload.is_cold else ''}"
    )


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _configuration(report: Report, first: Measurement) -> list[str]:
    facts = {"command": shlex.join(report.command), **report.machine}
    if server := first.server_info:
        facts["model"] = f"{server['model_path']}, {server['dtype']} on {server['device']}"
    facts["workload"] = describe_workload(report.workload)
    return [f"{name:<12} {fact}" for name, fact in facts.items()]


def _summary_table(measured: list[tuple[Run, Measurement]]) -> list[str]:
    header = ["server", "backend", "tree", "decode tok/s", "speed-up", "tokens/round"]
    rows = [[*header, "prefill tok/s", "overall tok/s", "texts"]]
    for run, result in measured:
        rows.append(
            [
                run.name,
                result.server_info.get("attention_backend", "-"),
                _tree(result.server_info),
                _number(result.decode_speed, "{:.1f}"),
                _number(run.speedup, "{:.2f}x"),
                _number(result.tokens_per_round, "{:.2f}"),
                _number(result.prefill_speed, "{:.0f}"),
                _number(result.overall_speed, "{:.1f}"),
                _texts(run.differing_questions),
            ]
        )
    return _align(rows)


def _group_table(measured: list[tuple[Run, Measurement]]) -> list[str]:
    rows = [["decode tok/s", *(run.name for run, _ in measured)]]
    for group in measured[0][1].decode_speed_by_group:
        values = (result.decode_speed_by_group[group] for _, result in measured)
        rows.append([printable(group), *(_number(value, "{:.1f}") for value in values)])
    return _align(rows)


def _ratio_table(runs: list[Run]) -> list[str]:
    rows = [
        [f"{run.name}, {kind}", *(f"{pick(values):.3f}" for pick in (median, min, max))]
        for run in runs
        for kind, values in run.ratios.items()
    ]
    return _align([["ratio over the repeats", "median", "min", "max"], *rows]) if rows else []


def _verdict(runs: list[Run], expects_same_texts: bool) -> list[str]:
    failures = [f"FAILED: {run.name}: {printable(run.error)}" for run in runs if run.error]
    if not expects_same_texts:
        return failures
    differences = [
        f"TEXTS DIFFER: {run.name} and plain decoding, on questions {run.differing_questions}"
        for run in runs
        if run.differing_questions
    ]
    if differences:
        differences.append(
            "That is a bug, unless the backend is torch_native or --pytorch-prefill is given."
        )
    return failures + differences or ["Every text is the same as plain decoding's."]


def _tree(server_info: dict[str, Any]) -> str:
    if server_info.get("speculative_algorithm") is None:
        return "-"
    sizes = [server_info[name] for name in TREE_FIELDS]
    return "/".join(str(size or "auto") for size in sizes) if any(sizes) else "auto"


def _texts(differing: list[int | str] | None) -> str:
    if differing is None:
        return "-"
    return f"{len(differing)} DIFFER" if differing else "same"


def _number(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _align(rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows]
