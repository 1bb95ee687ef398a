"""`alula doctor` with its real child processes, on sound kernels."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from srt.cli import main
from srt.doctor.machine import published_bandwidth
from srt.doctor.report import redact
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=20, suite="base-b-test-cpu")

KERNELS = ["embed", "linear", "logits", "experts", "rope_store", "attend", "gated_delta", "sample"]


def test_a_sound_machine(doctor, plant):
    plant("from srt.doctor import machine; machine.published_bandwidth = lambda _: 456e9")
    status, lines, report = doctor(
        "--device", "cpu", "--attention-backend", "cpu", "--quantization", "sym_int4"
    )
    assert status == 0, report
    assert f"torch {torch.__version__}" in lines["versions"]
    assert "portable" in lines["instruction set"]
    assert all(lines[kernel].startswith("ok") for kernel in KERNELS)
    for rows in (1, 2, 4, 8, 16, 32, 64):
        assert re.match(r"ok +[\d.]+ ms +[\d.]+x  logits equal", lines[f"tree of {rows}"])
    assert re.fullmatch(r"a copy .* [\d.]+ GB/s; 456 GB/s are published", lines["bandwidth"])
    rate = r"([\d.]+) GB/s, \d+% of a copy's, (\d+)% of the published"
    for step in ("bfloat16", "sym_int8", "sym_int4", "AWQ", "weights"):
        speed, share = map(float, re.search(rate, lines[step]).groups())
        assert share == pytest.approx(speed / 4.56, abs=0.6)
    assert lines["weights"].startswith("one row reads 39 MB")  # 61M in 4.5 bits, and 4M in 8.25
    assert len(re.findall(r"4: .*x, 8: .*x, 16: .*x, 32: .*x, 64: .*x", report)) == 4
    assert len(re.findall(r"prefill of 240 rows: .* with PyTorch's products .* ms", report)) == 4
    assert report.endswith("No check failed.\n")


@pytest.mark.slow
def test_a_backend_that_was_asked_for_and_is_missing_fails_with_the_reason(doctor, plant):
    plant("import sys; sys.modules['triton'] = None")
    status, lines, _ = doctor("--device", "cpu", "--attention-backend", "triton")
    assert status == 1
    assert lines["load"].startswith("unavailable  The triton backend needs Triton")


@pytest.mark.slow
@pytest.mark.skipif(torch.xpu.is_available(), reason="needs a machine without an XPU")
def test_a_missing_device_still_gets_a_report(doctor):
    status, lines, _ = doctor("--device", "xpu")
    assert status == 1
    assert "python" in lines["versions"]
    assert "finds no such device" in lines["device"]


@pytest.mark.parametrize("flags", [["--timeout", "0"], ["--dtype", "int8"], ["--port", "1"]])
def test_bad_flags_are_refused_by_name(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Intel(R) Arc(TM) B580 Graphics", 456e9), ("Intel(R) Arc(TM) A770M Graphics", None)],
)
def test_a_card_is_known_by_the_drivers_name_for_it(monkeypatch, name, expected):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(name=name))
    assert published_bandwidth(SimpleNamespace(torch=torch.device("xpu:0"))) == expected


def test_redaction(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/srv/me"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert redact("/srv/me/a, /srv/media, /home/other/b") == "~/a, /srv/media, ~/b"
    assert redact("https://me:word@proxy.example/x") == "https://***@proxy.example/x"
    assert redact(f"hf_{'a' * 34} is false") == "*** is false"


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
