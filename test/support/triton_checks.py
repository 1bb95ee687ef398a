"""What must hold of the Triton kernels once they are compiled for a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.backends import require_triton

# Alchemist's local memory, and less than any NVIDIA GPU from sm_80 on allows.
SHARED_BYTES = 64 * 1024


def check_compiled(cache_folder, **settings):
    """`settings` are those of support.triton_compile.compile_kernels."""
    require_triton()
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(cache_folder),
        "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
    }
    command = [sys.executable, "-m", "support.triton_compile", json.dumps(settings)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)

    expected = ["_add_rms_norm", "_add_rms_norm", "_attend", "_rope_store", "_silu_mul"]
    expected += ["_linear"] if settings["deterministic"] else ["_attend", "_merge_splits"]
    expected += ["_low_bit_linear"] * (2 if settings["deterministic"] else 4)
    assert [kernel["name"] for kernel in kernels if kernel["recompiled"]] == []
    assert sorted(kernel["name"] for kernel in kernels) == sorted(expected)
    for kernel in kernels:
        name, ptx = kernel["name"], kernel["ptx"]
        assert f".target sm_{settings['arch']}" in ptx, name
        assert kernel["cubin_bytes"] > 0, name
        assert kernel["shared_bytes"] <= SHARED_BYTES, name
        assert ".f64" not in ptx, name
        assert ".tf32" not in ptx, name
        multiplies = name in ("_attend", "_linear", "_low_bit_linear")
        on_tensor_cores = multiplies and settings["dtype"] != "float32"
        assert ("mma.sync" in ptx or "wgmma.mma_async" in ptx) == on_tensor_cores, name
