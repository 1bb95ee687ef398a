"""Clients that other people wrote, installed on first use under ~/.cache/alula."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

PACKAGES = ("lm-eval[api]==0.4.13", "accelerate", "guidellm==0.8.1", "schemathesis==4.32.5")

# None of them has any business beyond the test's own server.
_LOCAL_ONLY = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


def install():
    """An environment that falls back on ours, so that pip finds torch and fetches no other."""
    ours = str(distribution("torch").locate_file(""))
    key = hashlib.sha256(repr((PACKAGES, ours, sys.version)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "alula" / f"clients-{key}"
    if not (finished := folder / "finished").exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "fall-back.pth").write_text(ours)
        pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "--no-warn-conflicts", *PACKAGES], check=True)
        finished.touch()
    return folder


def run_program(name, *arguments, folder):
    """Runs in `folder`, which also takes the caches and reports that it leaves behind."""
    subprocess.run(
        [install() / "bin" / name, *map(str, arguments)],
        cwd=folder,
        env=os.environ | _LOCAL_ONLY | {"HF_HOME": str(folder / "huggingface")},
        stdin=subprocess.DEVNULL,
        check=True,
    )
