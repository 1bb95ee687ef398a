"""A load is a sequence of costly steps. Their results are recorded once, and then replayed."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from srt.models.weight_cache.plain_data import flatten, unflatten
from srt.weights.quantized import HostMatrix, MixedMatrix, runs_of

T = TypeVar("T")

Announcement = tuple[HostMatrix, str | None, bool]  # what a backend's `before_packing` takes


class Recording:
    """This one keeps nothing."""

    def step(self, run: Callable[[], T]) -> T:
        """`run` gives packed weights, and must have no other effect that lasts. Steps may nest."""
        return run()

    def note(self, matrix: HostMatrix, quantization: str | None, is_expert: bool) -> None:
        """A replay packs nothing, but its kernels must still be checked for each format."""


NO_RECORDING = Recording()


class Recorder(Recording):
    def __init__(self) -> None:
        self.results: list[Any] = []
        self.announcements: dict[bytes, Announcement] = {}  # with one row for each format
        self._is_in_step = False

    def step(self, run: Callable[[], T]) -> T:
        if self._is_in_step:
            return run()
        self._is_in_step = True
        try:
            self.results.append(result := run())
        finally:
            self._is_in_step = False
        return result

    def note(self, matrix: HostMatrix, quantization: str | None, is_expert: bool) -> None:
        rows = tuple(run[:1] for run in runs_of(matrix))
        sample = MixedMatrix(rows) if len(rows) > 1 else rows[0]
        tree, views = flatten((sample, quantization, is_expert))
        if (format := msgspec.msgpack.encode(tree)) not in self.announcements:
            self.announcements[format] = unflatten(tree, [view.clone() for view in views])


class Playback(Recording):
    def __init__(self, results: Iterable[Any]) -> None:
        self._results = deque(results)

    def step(self, run: Callable[[], T]) -> T:
        result: T = self._results.popleft()
        return result
