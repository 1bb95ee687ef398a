"""`alula doctor` with its real child processes, on kernels that are wrong, crash or hang."""

import re

from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=35, suite="nightly-cpu", nightly=True)


def test_faulty_kernels_each_get_a_line_and_the_rest_are_still_checked(doctor, plant, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "made-up-for-this-test")
    plant("""
        import ctypes, os, resource, sys
        from srt.backends.cpu.ops import CpuOps

        def complain(*_):
            raise OSError(f"no {os.path.expanduser('~/lib.so')} for {os.environ['SOME_API_KEY']}")

        def crash(*_):
            print("the driver's last words", file=sys.stderr, flush=True)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()

        CpuOps.embed = complain
        CpuOps.add_rms_norm = lambda self, x, residual, gain, eps: (x, x)
        CpuOps.glu = crash
        CpuOps.scale = lambda self, x, factor: x * factor if vars(self).get("scale_") else x
        CpuOps.fall_back = lambda self, op: vars(self).setdefault(f"{op}_", True)
        CpuOps.sample = lambda *_: ctypes.PyDLL(None).sleep(600)  # and keeps the GIL
    """)
    status, lines, report = doctor("--device", "cpu", "--attention-backend", "cpu", "--timeout=10")
    assert status == 1
    assert lines["embed"] == "FAILED  OSError: no ~/lib.so for ***"
    assert lines["add_rms_norm"].startswith("FAILED  wrong")
    assert lines["glu"].startswith("FAILED  crashed: Abort")
    assert "the driver's last words" in report
    assert lines["sample"] == "FAILED  hung: no answer in 10 s"
    assert all(lines[kernel].startswith("ok") for kernel in ("linear", "rope_store", "attend"))
    assert re.search(r"add_rms_norm +FAILED.*\n +its portable body is wrong too", report)
    assert re.search(r"scale +FAILED.*\n +its portable body is right", report)
    assert "tree of 1" not in lines
    assert report.splitlines()[-1].count("backend cpu: ") == 5


def test_logits_that_go_wrong_only_in_wide_passes_are_reported(doctor, plant):
    plant("""
        from srt.backends.cpu.ops import CpuOps

        sound, kept_for_replay = CpuOps.take_rows, []

        def take_rows(self, x, rows):
            kept_for_replay.append(rows if len(rows) < 16 else rows * 0)
            return sound(self, x, kept_for_replay[-1])

        CpuOps.take_rows = take_rows
    """)
    status, lines, _ = doctor("--device", "cpu", "--attention-backend", "cpu")
    assert status == 1
    assert lines["tree of 8"].startswith("ok")
    assert re.match("FAILED .* logits differ", lines["tree of 16"])


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
