"""Measures the headline ratios through real servers, and fails if one is below its floor.

    python scripts/measure_ratios.py results.jsonl
    python scripts/measure_ratios.py results.jsonl --prompts SPEC_BENCH.jsonl \\
        --llama-server PATH --ggufs FOLDER --vllm-python PATH

Each trial starts its server afresh. A repeat runs every trial once, and a ratio is the median over
the repeats. Trials that are already in the results file are not run again, so name a new one
after changing the code. The folder holds big-bf16.gguf, big-q4.gguf (Q4_0) and, for the 135M draft,
small-q8.gguf (Q8_0).
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from srt.bench.client import OpenAIClient
from srt.bench.lineup import DEFAULT_MODEL
from srt.bench.measure import Workload, measure
from srt.bench.prompts import BUILT_IN, pick, read_prompts
from srt.bench.server import free_port, running
from srt.errors import LaunchError

Speeds = dict[str, float]  # tokens a second: decode, prefill and overall


@dataclass(frozen=True)
class Trial:
    command: list[str]
    temperature: float = 0
    clients: int = 1


@dataclass(frozen=True)
class Ratio:
    speed: str
    trial: str
    against: tuple[str, ...]  # the fastest of these
    floor: float

    def __str__(self) -> str:
        return f"{self.speed} of {self.trial} / {' or '.join(self.against)}"

    def of(self, repeat: dict[str, Speeds]) -> float | None:
        if not repeat.keys() >= {self.trial, *self.against}:
            return None
        return repeat[self.trial][self.speed] / max(repeat[it][self.speed] for it in self.against)


RATIOS = (
    Ratio("decode", "EAGLE", ("plain",), 2.8),
    Ratio("decode", "EAGLE, sampled", ("plain, sampled",), 2.2),
    Ratio("prefill", "EAGLE", ("plain",), 0.85),
    Ratio("decode", "plain", ("llama.cpp",), 1.1),
    Ratio("decode", "EAGLE", ("llama.cpp", "llama.cpp, draft"), 2.0),
    Ratio("decode", "EAGLE, int4", ("llama.cpp, Q4_0", "llama.cpp, Q4_0, draft"), 1.6),
    Ratio("prefill", "EAGLE", ("llama.cpp",), 1.3),
    Ratio("overall", "EAGLE, 8 clients", ("llama.cpp, 8 clients",), 1.3),
    Ratio("overall", "EAGLE, 8 clients", ("vLLM, 8 clients",), 1.3),
)


def line_up(args: argparse.Namespace) -> dict[str, Trial]:
    """Trials that are compared run near each other, since a shared machine's speed drifts."""
    plain = [sys.executable, "-m", "srt.launch_server", "--model-path", DEFAULT_MODEL]
    eagle = [*plain, "--speculative-algorithm", "EAGLE"]
    cores = [*map(str, sorted(os.sched_getaffinity(0)))]
    threads = str(len(cores))

    def llama(file: str, *flags: str, clients: int = 1) -> list[str]:
        common = ["-t", threads, "-fa", "off", "-m", f"{args.ggufs}/{file}.gguf"]
        slots = ["-np", str(clients), "-c", str(2048 * max(clients, 2))]
        return args.llama_server and [args.llama_server, *common, *slots, *flags]

    def draft(most: int, least_chance: float) -> list[str]:
        flags = ["-md", f"{args.ggufs}/small-q8.gguf", "--spec-type", "draft-simple"]
        return [*flags, "--spec-draft-n-max", str(most), "--spec-draft-p-min", str(least_chance)]

    # Left to itself, vLLM keeps a core free of its kernels.
    vllm = ["env", "VLLM_CPU_KVCACHE_SPACE=4", f"VLLM_CPU_OMP_THREADS_BIND={','.join(cores)}"]
    vllm += [args.vllm_python, "-m", "vllm.entrypoints.openai.api_server", "--model", DEFAULT_MODEL]
    trials = {
        "llama.cpp": Trial(llama("big-bf16")),
        "plain": Trial(plain),
        "EAGLE": Trial(eagle),
        "llama.cpp, draft": Trial(llama("big-bf16", *draft(7, 0.4))),
        "plain, sampled": Trial(plain, temperature=0.8),
        "EAGLE, sampled": Trial(eagle, temperature=0.8),
        "llama.cpp, Q4_0": Trial(llama("big-q4")),
        "EAGLE, int4": Trial([*eagle, "--quantization", "sym_int4"]),
        "llama.cpp, Q4_0, draft": Trial(llama("big-q4", *draft(3, 0.5))),
        "llama.cpp, 8 clients": Trial(llama("big-bf16", clients=8), clients=8),
        "EAGLE, 8 clients": Trial(eagle, clients=8),
        "vLLM, 8 clients": Trial(args.vllm_python and vllm, clients=8),
    }
    wanted = {
        name
        for ratio in RATIOS
        if all(trials[it].command for it in ratio.against)
        for name in (ratio.trial, *ratio.against)
    }
    return {name: trial for name, trial in trials.items() if name in wanted}


@contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """Gives the port once the server answers on it."""
    port = free_port("127.0.0.1")
    with running([*command, "--host", "127.0.0.1", "--port", str(port)], lambda: _is_ready(port)):
        yield port


def _is_ready(port: int) -> bool:
    with suppress(LaunchError):
        return bool(OpenAIClient(f"http://127.0.0.1:{port}/v1").served_models())
    return False


def run_trial(name: str, trial: Trial, args: argparse.Namespace) -> Speeds:
    # Several clients need more prompts than there are groups.
    prompts = pick(read_prompts(args.prompts), max(args.per_group, min(trial.clients, 2)))
    workload = Workload(prompts, args.max_tokens, trial.temperature, 0, trial.clients)
    with serving(trial.command) as port:
        result = measure(
            OpenAIClient(f"http://127.0.0.1:{port}/v1", model=DEFAULT_MODEL), workload, name
        )
    return {it: getattr(result, f"{it}_speed") for it in ("decode", "prefill", "overall")}


def judge(repeats: list[dict[str, Speeds]]) -> bool:
    """Prints the ratios, and says whether all that were measured hold."""
    verdicts = []
    for ratio in RATIOS:
        if values := sorted(filter(None, map(ratio.of, repeats))):
            verdicts.append(median(values) >= ratio.floor)
            spread = f"{values[0]:.2f} to {values[-1]:.2f} in {len(values)} repeats"
            verdict = "floor" if verdicts[-1] else "BELOW the floor of"
            print(f"{ratio}: {median(values):.2f} ({spread}), {verdict} {ratio.floor}")
        else:
            print(f"{ratio}: not measured")
    return bool(verdicts) and all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--per-group", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama-server")
    parser.add_argument("--ggufs", default=".")
    parser.add_argument("--vllm-python")
    args = parser.parse_args()

    work = f"{args.prompts.name}, {args.per_group} a group, {args.max_tokens} tokens"
    repeats: list[dict[str, Speeds]] = [{} for _ in range(args.repeats)]
    with args.results.open("a+") as results:
        results.seek(0)
        for number, name, speeds, earlier_work in map(json.loads, results):
            if earlier_work != work:
                raise SystemExit(f"{args.results} holds trials of {earlier_work}. Name a new file.")
            if number < args.repeats:
                repeats[number][name] = speeds
        for number, repeat in enumerate(repeats):
            for name, trial in line_up(args).items():
                if name not in repeat:
                    repeat[name] = run_trial(name, trial, args)
                    print(json.dumps([number, name, repeat[name], work]), file=results, flush=True)
    return 0 if judge(repeats) else 1


if __name__ == "__main__":
    sys.exit(main())
