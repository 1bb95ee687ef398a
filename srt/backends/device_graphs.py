"""Recording a pass as a CUDA or XPU graph. The two APIs differ in one class name."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

Result = TypeVar("Result")
_Split = Callable[[Callable[[], None]], None]
_split_capture: ContextVar[_Split | None] = ContextVar("split_capture", default=None)


class GraphError(Exception):
    """A pass that works on its own does not work as a graph. Drivers differ in this."""


@dataclass(frozen=True)
class Replay(Generic[Result]):
    """Recorded work. Each call does it again, into the same `result`."""

    steps: Sequence[Callable[[], None]]
    result: Result

    def __call__(self) -> Result:
        for step in self.steps:
            step()
        return self.result


def graph_class(device: torch.device) -> Any | None:
    """None where PyTorch has no graphs for the device: older releases have none for XPU."""
    name = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}.get(device.type, "")
    return vars(torch.get_device_module(device)).get(name)


def between_graphs(call: Callable[[], None]) -> None:
    """Makes a call that no graph can hold. Work that is being captured is cut in two here instead,
    and each replay makes the call in between."""
    if split := _split_capture.get():
        split(call)
    else:
        call()


class DeviceGraphs:
    """Graphs that never run at the same time, and so can share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._api = torch.get_device_module(device)
        self._new_graph: Any = graph_class(device)
        self._pool = self._api.graph_pool_handle()
        self._stream = self._api.Stream()
        self._pool_keeper: Any = None  # a pool's handle dies with the last graph that uses it
        self._open: Any = None  # the graph that is being captured
        self._steps: list[Callable[[], None]] = []  # of the last recording

    def begin_new_pool(self) -> None:
        """The old one's memory is freed once its graphs are gone."""
        self._pool, self._pool_keeper = self._api.graph_pool_handle(), None

    def record(self, run: Callable[[], Result]) -> Replay[Result]:
        """Raises GraphError if `run` works, but cannot be captured."""
        self._stream.wait_stream(self._api.current_stream())
        with self._api.stream(self._stream):
            # Kernels compile and libraries set up a stream's workspace on first use, and neither
            # may happen during capture.
            try:
                run()
            finally:
                self._stream.synchronize()
            try:
                steps, result = self._capture(run)
            except RuntimeError as error:
                # The allocator may still be recording to that pool, and would refuse the next.
                self.begin_new_pool()
                raise GraphError(f"capture failed: {error}") from error
        self._pool_keeper = self._pool_keeper or steps[0]
        return Replay(steps, result)

    def _split(self, call: Callable[[], None]) -> None:
        self._end()
        self._steps.append(call)
        self._begin()

    def _capture(self, run: Callable[[], Result]) -> tuple[list[Callable[[], None]], Result]:
        # Not PyTorch's `graph` context, which leaves its own stream current if the capture fails.
        steps = self._steps = []
        with _capturing(self._split):
            self._begin()
            try:
                return steps, run()
            finally:
                self._end()

    def _begin(self) -> None:
        graph = self._new_graph()
        graph.capture_begin(pool=self._pool)
        self._open = graph

    def _end(self) -> None:
        graph, self._open = self._open, None
        if graph is not None:
            graph.capture_end()
            self._steps.append(graph.replay)


@contextmanager
def _capturing(split: _Split) -> Iterator[None]:
    collects, token = gc.isenabled(), _split_capture.set(split)
    gc.disable()  # destroying another graph would spoil the capture
    try:
        yield
    finally:
        _split_capture.reset(token)
        if collects:
            gc.enable()
