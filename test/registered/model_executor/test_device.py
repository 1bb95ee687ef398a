"""The device layer against the quirks of Intel's drivers, which are mocked here."""

import contextlib
import threading
from copy import copy
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import psutil
import pytest
import torch

from sgl_kernel_xpu.toolchain import SetupError
from srt.backends.device_graphs import DeviceGraphs, GraphError
from srt.backends.intel_xpu import launch
from srt.backends.intel_xpu.backend import IntelXpuBackend
from srt.backends.triton import backend as triton
from srt.errors import LaunchError
from srt.model_executor.device import DRIVER_RESERVE, GIB, Cpu, open_device
from srt.model_executor.kernel_checks.launch import run_on_thread
from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.tiny_models import load_reference, write_model

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

MIB = 1 << 20
NO_ANSWER = RuntimeError("The device doesn't support querying the available free memory.")
# 2 KiB a slot in each of six tensors, so a pool of 4096 tokens is 48 MiB in all.
WIDE_KV = {"num_hidden_layers": 3, "num_key_value_heads": 4, "head_dim": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096, **WIDE_KV)


def assert_answers_like_transformers(engine, model, prompt_length):
    prompt = [2 + index * 37 % 251 for index in range(prompt_length)]
    [answer] = engine.generate((prompt, SamplingParams(temperature=0, max_new_tokens=4)))
    logits = load_reference(model)(torch.tensor([prompt + answer.token_ids[:-1]])).logits
    assert answer.token_ids == logits[0, -4:].argmax(-1).tolist()


@pytest.fixture
def memory_query(monkeypatch):
    # A copy, or the constant's traceback would keep a whole worker alive.
    monkeypatch.setattr(Cpu, "_ask_free_memory", query := Mock(side_effect=copy(NO_ANSWER)))
    monkeypatch.setattr(Cpu, "total_memory", lambda self: 128 * MIB)
    monkeypatch.setattr(Cpu, "own_memory", lambda self: 48 * MIB)
    return query


@pytest.mark.usefixtures("memory_query")
def test_a_failed_memory_query_gives_a_cautious_pool_and_a_warning(model, caplog):
    engine = InProcess(model, dtype="float32")
    assert "doesn't support querying" in caplog.text
    assert "--max-total-tokens" in caplog.text
    assert 0 < engine.worker.info.num_slots * 6 * 2048 <= 48 * MIB
    assert_answers_like_transformers(engine, model, 20)


def test_an_explicit_pool_size_skips_the_query(model, memory_query):
    assert InProcess(model, dtype="float32", max_total_tokens=300).worker.info.num_slots == 300
    memory_query.assert_not_called()


@pytest.fixture
def allocations(monkeypatch):
    """The sizes of the device's allocations, which fail above 16 MiB."""
    sizes, zeros = [], Cpu.zeros

    def capped_zeros(self, shape, dtype):
        sizes.append(torch.Size(shape).numel() * dtype.itemsize)
        if sizes[-1] > 16 * MIB:
            raise torch.OutOfMemoryError("too much in one piece")
        return zeros(self, shape, dtype)

    monkeypatch.setattr(Cpu, "max_allocation", 16 * MIB)
    monkeypatch.setattr(Cpu, "zeros", capped_zeros)
    return sizes


def test_a_pool_above_the_allocation_cap_is_split(model, allocations):
    engine = InProcess(model, dtype="float32", max_total_tokens=4096)
    assert sum(allocations) > 48 * MIB
    assert_answers_like_transformers(engine, model, 2500)


@pytest.mark.usefixtures("allocations")
def test_the_allocation_cap_bounds_the_pool(model):
    assert InProcess(model, dtype="float32").worker.info.num_slots == 8191
    with pytest.raises(LaunchError, match=r"--max-total-tokens 8192 .* 16 MiB .* 8191 or fewer"):
        InProcess(model, dtype="float32", max_total_tokens=8192)


@pytest.fixture
def open_xpu(monkeypatch):
    """Opens a 16 GiB XPU. The mocks keep the signatures of PyTorch's own functions."""

    def open_xpu(name="Intel(R) Arc(TM) A770 Graphics", free=NO_ANSWER, **properties):
        answers = {
            "is_available": True,
            "get_device_properties": SimpleNamespace(
                name=name, total_memory=16 * GIB, **properties
            ),
            "memory_reserved": 4 * GIB,
            "set_device": None,
        }
        for function, answer in answers.items():
            mock = create_autospec(getattr(torch.xpu, function), return_value=answer)
            monkeypatch.setattr(torch.xpu, function, mock)
        monkeypatch.setattr(torch.xpu, "mem_get_info", Mock(side_effect=[free]))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3 * GIB))
        return open_device("xpu")

    return open_xpu


@pytest.mark.parametrize(
    ("gpu", "free_gib"),
    [
        ({"free": (9 * GIB, 16 * GIB)}, 9),
        ({"free": (16 * GIB, 16 * GIB)}, 12),  # a driver that leaves out our own 4 GiB
        ({}, 8),
        ({"name": "Intel(R) Arc(TM) Pro B60 Graphics"}, 8),
        ({"name": "Intel(R) Graphics [0xe20b]", "is_integrated_gpu": False}, 8),
        # Integrated: the host has 3 GiB to spare.
        ({"name": "Intel(R) Arc(TM) 140V GPU (16GB)"}, 3),
        ({"name": "Intel(R) Arc(TM) B390 GPU", "is_integrated_gpu": True}, 3),
    ],
)
def test_free_memory_on_an_xpu(open_xpu, gpu, free_gib):
    assert open_xpu(**gpu).free_memory() == free_gib * GIB


@pytest.mark.parametrize(
    ("free", "reachable_gib"), [((9 * GIB, 16 * GIB), 13), ((16 * GIB,) * 2, 16), (NO_ANSWER, 16)]
)
def test_the_allocator_is_kept_within_what_was_free(open_xpu, monkeypatch, free, reachable_gib):
    cap = create_autospec(torch.xpu.set_per_process_memory_fraction)
    monkeypatch.setattr(torch.xpu, "set_per_process_memory_fraction", cap)
    open_xpu(free=free).limit_memory()
    cap.assert_called_once_with((reachable_gib * GIB - DRIVER_RESERVE) / (16 * GIB))


def test_an_older_pytorch_with_no_cap_still_leaves_the_driver_its_share(open_xpu, monkeypatch):
    monkeypatch.delattr(torch.xpu, "set_per_process_memory_fraction")
    device = open_xpu()
    monkeypatch.setattr(torch.xpu, "mem_get_info", lambda: (9 * GIB, 16 * GIB))
    device.limit_memory()
    assert device.free_memory() == 9 * GIB - DRIVER_RESERVE


def test_the_launch_check_runs_on_the_workers_own_card(open_xpu, monkeypatch):
    open_xpu()
    current = threading.local()  # as in PyTorch, where a new thread starts on card 0
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    monkeypatch.setattr(torch.xpu, "set_device", lambda card: setattr(current, "card", card))
    device = open_device("xpu", range(1, 2))
    assert (device.torch, current.card) == (torch.device("xpu:1"), 1)
    seen = run_on_thread(lambda: getattr(current, "card", 0), device.torch)
    assert seen.result() == torch.device("xpu:1")


@pytest.mark.skipif(torch.cuda.is_available() or torch.xpu.is_available(), reason="has a GPU")
def test_a_gpu_build_that_finds_no_gpu_says_so(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "xpu", "20250302")
    assert isinstance(open_device("cpu"), Cpu)
    assert not caplog.text
    assert isinstance(open_device(None), Cpu)
    assert "finds no GPU, so this runs on the CPU" in caplog.text


@pytest.fixture
def sycl_kernels(monkeypatch):
    monkeypatch.setattr(triton, "TritonBackend", Mock())
    monkeypatch.setattr(launch, "Kernels", kernels := Mock())
    return kernels


@pytest.mark.usefixtures("sycl_kernels")
def test_an_xpu_defaults_to_intel_xpu(open_xpu, caplog):
    name, backend = open_xpu().open_backend(None, torch.bfloat16, deterministic=False)
    assert (name, type(backend), caplog.text) == ("intel_xpu", IntelXpuBackend, "")


def test_without_sycl_kernels_it_takes_triton_and_says_why(open_xpu, sycl_kernels, caplog):
    sycl_kernels.side_effect = SetupError("The SYCL kernels are not built.")
    name, backend = open_xpu().open_backend(None, torch.bfloat16, deterministic=False)
    assert (name, backend) == ("triton", triton.TritonBackend.return_value)
    assert "Passing over the intel_xpu backend" in caplog.text
    assert "not built" in caplog.text


def test_a_backend_that_was_named_is_never_replaced(open_xpu, sycl_kernels):
    sycl_kernels.side_effect = SetupError("The SYCL kernels are not built.")
    with pytest.raises(LaunchError, match="not built"):
        open_xpu().open_backend("intel_xpu", torch.bfloat16, deterministic=False)


@pytest.mark.parametrize("fails_in", ["the pass", "capture_end"])
@pytest.mark.parametrize(("kind", "name"), [("xpu", "XPUGraph"), ("cuda", "CUDAGraph")])
def test_a_failed_capture_is_ended_and_gives_the_stream_back(monkeypatch, kind, name, fails_in):
    api, on_side_stream = torch.get_device_module(kind), []

    @contextlib.contextmanager
    def stream(side):
        on_side_stream.append(side)
        try:
            yield
        finally:
            on_side_stream.pop()

    graph = create_autospec(getattr(api, name), instance=True)
    mocks = {name: lambda: graph, "stream": stream}
    for function in ("Stream", "current_stream", "graph_pool_handle", *mocks):
        monkeypatch.setattr(api, function, mocks.get(function, Mock()))
    refusal = RuntimeError("a recording queue cannot wait")
    run = Mock(side_effect=[None, refusal if fails_in == "the pass" else None])
    graph.capture_end.side_effect = refusal if fails_in == "capture_end" else None

    with pytest.raises(GraphError, match="cannot wait"):
        DeviceGraphs(torch.device(kind)).record(run)
    graph.capture_end.assert_called_once()
    assert not on_side_stream


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
