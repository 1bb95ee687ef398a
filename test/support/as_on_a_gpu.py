"""Makes the CPU take a GPU's path through the Python, graphs included. A GPU stays as it is."""

from contextlib import ExitStack, nullcontext
from inspect import isfunction
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from srt.backends.base import AttentionBackend
from srt.backends.cpu.draft_ops import NativeDraftOps
from srt.backends.reference import Ops
from srt.model_executor.device import Cpu, open_device
from support.backends import load_backend
from support.ci_register import TEST_DEVICE
from support.device_work import Launches, Waits, watch_kernels

BACKEND = {"cpu": "cpu", "xpu": "intel_xpu", "cuda": "triton"}[TEST_DEVICE]


class StandInGraph:
    """As with a real graph, a replay runs none of the captured Python, only its launches. Reading
    a tensor spoils the capture, and what the capture computes is lost."""

    def capture_begin(self, pool):
        self._waits, self._launches, self._modes = Waits(), Launches(), ExitStack()
        for mode in (self._launches, *self._waits.modes):
            self._modes.enter_context(mode)

    def capture_end(self):
        self._modes.close()
        if self._waits.names:
            raise RuntimeError(f"{self._waits.names[0]} waits for the device")
        self._own = [launch for launch in self._launches.seen if not launch.is_in_kernel]
        for tensor in (tensor for launch in self._own for tensor in launch.results):
            tensor.untyped_storage().fill_(0xFF)

    def replay(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for launch in self._own:
                launch.repeat()


def act_as_a_gpu(monkeypatch, name=BACKEND):
    if not open_device(TEST_DEVICE).has_graphs:
        pytest.skip("this PyTorch has no graphs for the device")
    backend = load_backend(name, torch.float32, deterministic=True)
    for op, kernel in vars(NativeDraftOps).items():  # only a CPU has kernels for these
        if isfunction(kernel):
            monkeypatch.setattr(type(backend.ops), op, getattr(Ops, op))
    watch_kernels(monkeypatch, type(backend.ops))
    if TEST_DEVICE != "cpu":
        return
    monkeypatch.setattr(type(backend), "replayable", property(lambda _: True, lambda *_: None))
    monkeypatch.setattr(Cpu, "pads_graphs", True)
    monkeypatch.setattr(Cpu, "shares_memory", False)
    monkeypatch.setattr(Cpu, "upload", lambda _, array: torch.from_numpy(array).clone())
    monkeypatch.setattr(type(backend), "record", AttentionBackend.record)
    monkeypatch.setattr("srt.backends.device_graphs.graph_class", lambda _: StandInGraph)
    api = {"graph_pool_handle": object, "Stream": Mock, "stream": nullcontext}
    for name, stand_in in api.items():
        monkeypatch.setattr(torch.cpu, name, stand_in, raising=False)
