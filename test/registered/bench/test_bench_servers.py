"""`alula bench` with real servers. The small model is its own draft."""

import json
import subprocess
import sys

import psutil

from support.ci_register import register_cpu_ci, run_file
from support.server import SMALL_MODEL, wait_for

register_cpu_ci(est_time=70, suite="nightly-cpu", nightly=True)

BENCH = [sys.executable, "-m", "srt.cli", "bench", "--model-path", SMALL_MODEL, "--device", "cpu"]
SELF_DRAFT = [
    "--speculative-algorithm=STANDALONE",
    f"--speculative-draft-model-path={SMALL_MODEL}",
    "--speculative-num-steps=3",
    "--speculative-eagle-topk=2",
    "--speculative-num-draft-tokens=8",
]


def test_it_compares_plain_and_speculative_decoding(tmp_path):
    output = tmp_path / "bench.json"
    flags = ["--per-group=1", "--max-tokens=12", "--concurrency=2", "--temperature=0.5"]
    flags += ["--max-total-tokens=2000", f"--output={output}"]
    done = subprocess.run([*BENCH, *SELF_DRAFT, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Every text is the same" in done.stdout
    assert "3/2/8" in done.stdout
    assert "6/6" in done.stderr  # progress

    plain, speculative = (run["measurement"] for run in json.loads(output.read_text())["runs"])
    assert plain["tokens_per_round"] == 1
    assert plain["verify_share"] is None  # two clients share each pass
    assert 1.5 < speculative["tokens_per_round"] <= 4
    for measurement in (plain, speculative):
        assert measurement["server_info"]["max_total_num_tokens"] == 2000
        assert len({answer["text"] for answer in measurement["answers"]}) == 6


def test_a_server_that_cannot_start_says_why(tmp_path):
    absent = tmp_path / "absent"
    done = subprocess.run([*BENCH, f"--model-path={absent}"], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"{absent} is not a folder" in done.stderr
    assert "Traceback" not in done.stderr


def test_with_one_client_it_gives_the_targets_share_of_the_time(tmp_path):
    output = tmp_path / "bench.json"
    flags = ["--per-group=1", "--max-tokens=24", "--max-total-tokens=2000", f"--output={output}"]
    subprocess.run([*BENCH, *SELF_DRAFT, *flags], capture_output=True, check=True)
    runs = json.loads(output.read_text())["runs"]
    assert [run["measurement"]["verify_share"] > 0 for run in runs] == [True, True]


def test_the_server_does_not_outlive_a_terminated_bench():
    with psutil.Popen([*BENCH, *SELF_DRAFT]) as bench:
        try:
            wait_for(lambda: len(bench.children(recursive=True)) >= 3)
            started = bench.children(recursive=True)
        finally:
            bench.terminate()
        assert bench.wait(30) == 130
    wait_for(lambda: not any(process.is_running() for process in started), timeout=30)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
