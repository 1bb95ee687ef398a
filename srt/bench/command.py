"""`alula bench`."""

import argparse
import math
import os
import re
from functools import partial
from pathlib import Path

import msgspec

from srt.args.values import COUNT, Value
from srt.backends import BACKENDS
from srt.bench import lineup
from srt.bench.journal import open_journal
from srt.bench.machine import describe_machine
from srt.bench.measure import Workload
from srt.bench.prompts import BUILT_IN, pick, read_prompts
from srt.bench.report import Report, collect_runs, format_report, printable
from srt.bench.turns import Turns
from srt.errors import LaunchError
from srt.utils.files import naming_errors
from srt.utils.logs import configure_logging

_TEMPERATURE = Value("T", float, lambda value: 0 <= value < math.inf, "a number from 0 up")
_SVG = Value("FILE", Path, lambda path: path.suffix.lower() == ".svg", "a name that ends in .svg")


def main(argv: list[str]) -> int:
    configure_logging("info")
    options, server_flags = _parser().parse_known_args(argv)
    journal_path = _journal_path(options.output)
    _check_files(options, journal_path)
    servers = _line_up(options, server_flags)
    workload = Workload(
        pick(read_prompts(options.prompts), options.per_group),
        options.max_tokens,
        options.temperature,
        options.random_seed,
        options.concurrency,
        options.repeats,
        options.cold,
    )
    command = ["alula", "bench", *_without_keys(argv)]
    journal = open_journal(journal_path, command, workload, len(servers))
    turns = Turns(servers, journal, journal_path, options.api_key, options.model)
    turns.run()

    runs = collect_runs(servers, journal, turns.errors)
    if not (measured := [run.measurement for run in runs if run.measurement]):
        failures = (f"{run.name}: {printable(run.error)}" for run in runs if run.error)
        raise LaunchError(" ".join(failures))
    ours = next((it.server_info for it in measured if it.server_info), None)
    machine = describe_machine(ours["device"], ours["threads"]) if ours else {}
    report = Report(command, machine, workload, runs, journal.notes)
    print(f"\n{format_report(report, expects_same_texts=not options.servers)}")
    if options.output:
        with naming_errors("write", options.output):
            options.output.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    if options.chart:
        from srt.bench.chart import draw_chart

        with naming_errors("write", options.chart):
            options.chart.write_bytes(draw_chart(report))
    # A server that failed part of the way can go on from there.
    if journal_path and not any(journal.trials[0][place].answers for place in turns.errors):
        journal_path.unlink(missing_ok=True)
    return 1 if turns.errors else 0


def _line_up(options: argparse.Namespace, flags: list[str]) -> list[lineup.Server]:
    given = [it for it in options.servers if isinstance(it, lineup.Server)]
    if options.servers and options.attention_backends:
        raise LaunchError("--attention-backends is not allowed with --url, --setting or --command.")
    if flags and given and len(given) == len(options.servers):
        flag = flags[0].partition("=")[0]  # its value may be a key
        raise LaunchError(f"{flag} cannot be used with --url or --command, which take no flags.")
    if options.api_key is not None and not any(server.url for server in given):
        raise LaunchError("--api-key cannot be used without --url.")
    if not re.fullmatch(r"[ -~]*", options.api_key or ""):
        raise LaunchError("--api-key has characters that a header cannot hold.")
    if options.model is not None:
        flags = [f"--model-path={options.model}", *flags]
    if options.servers:
        return lineup.line_up_given(options.servers, flags)
    return lineup.line_up_default(flags, options.attention_backends)


def _without_keys(argv: list[str]) -> list[str]:
    """Reports get passed around. A --command may have a key too, in a flag or a variable."""
    value = r"""(?:'[^']*'|"[^"]*"|\S)+"""
    key = re.compile(rf"(?i)(^--api-key=).*|((?:api[-_]key|hf[-_]token)[= ]+){value}")
    return [
        "KEY" if before == "--api-key" else key.sub(r"\1\2KEY", word)
        for before, word in zip(["", *argv], argv, strict=False)
    ]


def _journal_path(output: Path | None) -> Path | None:
    """There is no place beside a pipe or a device."""
    if output is None or (os.path.exists(output) and not os.path.isfile(output)):
        return None
    return Path(f"{os.path.realpath(output)}.journal")


def _check_files(options: argparse.Namespace, journal: Path | None) -> None:
    taken = {"the prompts": options.prompts}
    files = {"--output": options.output, "--chart": options.chart, "--output's journal": journal}
    for flag, path in files.items():
        if path:
            _check_writable(flag, path, taken)
            taken[f"the file of {flag}"] = path


def _check_writable(flag: str, path: Path, taken: dict[str, Path]) -> None:
    exists = os.path.exists(path)
    for what, other in taken.items():
        are_linked = exists and os.path.exists(other) and path.samefile(other)
        if are_linked or os.path.realpath(path) == os.path.realpath(other):
            raise LaunchError(f"{flag} {path} would overwrite {what}.")
    is_file_in_folder = os.path.isdir(path.parent) and not os.path.isdir(path)
    if not (is_file_in_folder and os.access(path if exists else path.parent, os.W_OK)):
        raise LaunchError(f"{flag} {path} cannot be written. Name a file in a folder that exists.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="alula bench",
        usage="%(prog)s [flags] [server flags]",
        description="Compare servers in turns: a plain and a speculative one, or those listed.",
        epilog="Other flags go to the servers: see `alula serve --help`. The defaults are "
        f"--model-path {lineup.DEFAULT_MODEL} and, if none is listed, auto speculation.",
        allow_abbrev=False,  # or --attention-backend would be taken for ours
    )
    add = parser.add_argument
    add("--prompts", type=Path, default=BUILT_IN, metavar="FILE", help="Spec-Bench JSONL")
    add("--per-group", type=COUNT, metavar="N", default=2, help="prompts of a group; default: 2")
    add("--max-tokens", type=COUNT, metavar="N", default=128, help="of an answer; default: 128")
    add("--temperature", type=_TEMPERATURE, default=0.0, metavar="T", help="default: 0, greedy")
    add("--random-seed", type=int, default=0, metavar="N", help="of each request; default: 0")
    add("--concurrency", type=COUNT, metavar="N", default=1, help="requests at once; default: 1")
    add("--repeats", type=COUNT, metavar="N", default=1, help="with fresh servers; default: 1")
    add("--cold", action="store_true", help="time the first request too: send no warm-up")
    add("--output", type=Path, metavar="FILE", help="also write JSON, and go on after a kill")
    add("--chart", type=_SVG, metavar="FILE.svg", help="also draw the speeds")

    add = parser.add_argument_group("servers, which are compared with the first").add_argument
    listed = partial(add, action="append", dest="servers", default=[])
    listed("--url", type=lineup.parse_url, metavar="[NAME=]URL", help="a running server")
    listed("--setting", type=lineup.parse_setting, metavar="NAME=FLAGS", help="our own server")
    listed("--command", type=lineup.parse_command, metavar="NAME=COMMAND", help="one with {port}")
    add("--model", help="a URL's model, and a setting's default --model-path")
    add("--api-key", metavar="KEY", help="for every URL")
    add(
        "--attention-backends",
        type=_backends,
        default=[],
        metavar="A,B",
        help=f"run each plainly, with topk 1 and with topk 4; any of {', '.join(BACKENDS)}",
    )
    return parser


def _backends(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    for name in names:
        if name not in BACKENDS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(BACKENDS)}")
        if names.count(name) > 1:
            raise argparse.ArgumentTypeError(f"{name} is listed twice")
    return names
