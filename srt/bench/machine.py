"""The software and hardware that a result belongs to."""

import contextlib
import os
import platform
from importlib import metadata

from srt import __version__
from srt.utils.resources import cpu_name

_PACKAGES = ("torch", "transformers", "triton", "triton-xpu", "intel-extension-for-pytorch")
_VARIABLE_PREFIXES = ("ALULA_CPU_ISA", "OMP_", "TRITON_INTERPRET", "ONEAPI_DEVICE_SELECTOR")


def describe_machine(device: str, threads: int) -> dict[str, str]:
    """Call this after the servers have stopped, since it loads torch and opens the GPU."""
    import torch

    versions = {"alula": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    facts = {
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "system": platform.platform(),
        "cpu": f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": str(threads),
    }
    if device != "cpu":
        facts["gpu"] = torch.get_device_module(device).get_device_name()
    if names := sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES)):
        facts["environment"] = " ".join(f"{name}={os.environ[name]}" for name in names)
    return facts
