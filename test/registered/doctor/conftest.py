import re
import textwrap

import psutil
import pytest

from srt.cli import main

# The timings at sizes that take no time.
QUICK = """
from srt.doctor import products, timing
products._CPU_SHAPE, timing._CPU_SPAN, timing._SECONDS_A_TIMING = (256, 256), 4 << 20, 1e-3
"""


@pytest.fixture
def doctor(capsys):
    """Runs it, and gives the exit status, the report's lines by step, and the whole report."""

    def run(*flags):
        before = set(psutil.Process().children())
        status = main(["doctor", *flags])
        assert set(psutil.Process().children()) <= before
        report = capsys.readouterr().out
        return status, dict(re.findall(r"^  (\S.*?)  +(.*)$", report, re.MULTILINE)), report

    return run


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Has each of doctor's children run some code as it starts."""

    def write(code):
        (tmp_path / "sitecustomize.py").write_text(QUICK + textwrap.dedent(code))
        monkeypatch.syspath_prepend(tmp_path)

    return write
