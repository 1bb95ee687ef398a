"""Other projects' packages, kept out of our environment."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path


def install(name, bare, whole):
    """The folder to put on PYTHONPATH. `bare` packages come without their dependencies."""
    key = hashlib.sha256(repr((bare, whole, sys.version)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "alula" / f"{name}-{key}"
    if not folder.exists():
        shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
        pip += ["--no-warn-conflicts", "--target", partial]
        subprocess.run([*pip, *whole], check=True)
        subprocess.run([*pip, "--no-deps", *bare], check=True)
        partial.rename(folder)
    return folder
