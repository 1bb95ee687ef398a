"""The flags that 0.1.0 documents are still taken. test_released_settings.py checks their effect."""

import socket

import pytest

from support.ci_register import register_cpu_ci, run_file
from support.released_commands import (
    CONFIG_FILE,
    SERVE_LINES,
    SETTINGS,
    UNRUNNABLE_FLAGS,
    assert_stops_at,
    run,
)

register_cpu_ci(est_time=10, suite="base-a-test-cpu")


@pytest.fixture(scope="module")
def taken_port():
    """The port is claimed after the flags are read and before anything slow is loaded."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        *SERVE_LINES,
        "alula serve --config flags.yaml",
        *(f"alula serve --model MODEL {flags}" for flags in UNRUNNABLE_FLAGS),
        *(pytest.param(f"alula serve --model MODEL {f}", id=n) for n, (f, _) in SETTINGS.items()),
    ],
)
def test_a_launch_gets_as_far_as_its_port(line, taken_port, tmp_path):
    (tmp_path / "flags.yaml").write_text(CONFIG_FILE, encoding="utf-16")
    assert_stops_at(str(taken_port), f"{line} --port {taken_port}", tmp_path)


def test_an_unknown_flag_does_not(taken_port, tmp_path):
    result = run(f"alula serve --model MODEL --no-such-flag --port {taken_port}", tmp_path)
    assert result.returncode == 1
    assert "--no-such-flag" in result.stderr
    assert str(taken_port) not in result.stderr


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (
            "train",
            "--model-path --kind --sibling --minutes --output --data --examples --epochs --device",
        ),
        (
            "doctor",
            "--device --dtype --attention-backend --model-path --enable-deterministic-inference "
            "--timeout",
        ),
        (
            "bench",
            "--prompts --per-group --max-tokens --temperature --concurrency --attention-backends "
            "--output --chart --url",
        ),
    ],
    ids=["train", "doctor", "bench"],
)
def test_the_other_commands_have_their_flags(command, flags, tmp_path):
    assert set(flags.split()) <= set(run(f"alula {command} --help", tmp_path).stdout.split())


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
