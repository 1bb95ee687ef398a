"""A thread beside the worker's steps, for calls that let go of the interpreter's lock."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import NamedTuple

_STACK = 32 << 20  # grammars are compiled by recursion


class _Task(NamedTuple):
    future: Future[None]
    call: Callable[[], None]
    rank: float


class Background:
    """Half of its time goes to the oldest call, and half to the one of the lowest rank.

    So a call can pass a long queue, and none waits for ever.
    """

    def __init__(self, name: str) -> None:
        threading.stack_size(_STACK)
        self._thread = ThreadPoolExecutor(1, name)
        self._tasks: list[_Task] = []  # oldest first
        self._lead = 0.0  # the seconds that the oldest have had, less those of the lowest ranked

    def submit(self, call: Callable[[], None], rank: float) -> Future[None]:
        self._tasks.append(task := _Task(Future(), call, rank))
        self._thread.submit(self._run_next)
        return task.future

    def _run_next(self) -> None:
        is_oldest, started = self._lead <= 0, perf_counter()
        task = self._tasks[0] if is_oldest else min(self._tasks, key=lambda it: it.rank)
        self._tasks.remove(task)
        if not task.future.set_running_or_notify_cancel():
            return
        try:
            task.call()
        except BaseException as error:  # a panic in Rust is no Exception
            task.future.set_exception(error)
            return
        finally:
            seconds = (perf_counter() - started) * (1 if is_oldest else -1)
            self._lead = self._lead + seconds if self._tasks else 0
        task.future.set_result(None)
