"""The tests that take an instruction set, on those that the base suites leave out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from srt.backends.cpu import supported_instruction_sets
from support.ci_register import register_cpu_ci, run_file
from support.cpu_ops import BASE_SETS, TESTED_ISA_VARIABLE
from support.registry import REGISTERED

register_cpu_ci(est_time=120, suite="nightly-cpu", nightly=True)


@pytest.mark.parametrize("isa", [it for it in supported_instruction_sets() if it not in BASE_SETS])
def test_the_suites_pass(isa):
    others = sorted({*REGISTERED.rglob("test_*.py")} - {Path(__file__).resolve()})
    files = [file for file in others if "every_isa" in file.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-k", isa, *files]
    variables = os.environ | {TESTED_ISA_VARIABLE: isa}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
