"""Runs a script with the speculators library, which is installed on first use under
~/.cache/alula, beside the torch that is running."""

import os
import subprocess
import sys
from pathlib import Path

from support.side_packages import install

# What to install bare, as it would bring a torch of its own, and what that imports.
WITH_EAGLE1 = (["speculators==0.3.0"], ["transformers==4.57.6", "pydantic==2.11.*", "loguru"])
LATEST = (
    ["speculators==0.9.0", "hs-connectors==0.9.0"],
    ["transformers==5.19.0", "datasets<=5.1.0", "loguru"],
)


def run_with_speculators(script, *arguments, release=LATEST):
    """`script` is in this folder."""
    subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name(script), *arguments],
        env=os.environ
        | {"PYTHONPATH": str(install("speculators", *release)), "HF_HUB_OFFLINE": "1"},
        check=True,
    )
