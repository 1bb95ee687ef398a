"""Runs the same work on several of our servers, which have the machine for a moment each.

A shared machine drifts by several percent within seconds, and a burst may take a minute.
"""

import contextlib
import select
import socket
import time
from collections.abc import Callable, Mapping
from multiprocessing.pool import AsyncResult, ThreadPool

from srt.utils.turn_taking import SIGNAL

_TURN_SECONDS = 0.1  # and then to the end of the step
# Only the worker is held, so a burst must be tokenized in its own turn, or it slows the next.
_FIRST_TURN_SECONDS = 1.0
_POLL_SECONDS = 0.05


class Gate:
    """Holds one server's worker between two steps."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unanswered = 0  # a worker with nothing to do answers before its next step
        # The seconds that it has been held for, and since when it is. Clients' threads read them.
        self._held: tuple[float, float | None] = 0, None

    def clock(self) -> float:
        """Stands still while the worker is held."""
        seconds, since = self._held
        return (time.perf_counter() if since is None else since) - seconds

    def close(self, is_idle: Callable[[], bool]) -> None:
        """Returns when the step under way has ended, or there is no more work."""
        self._signal()
        self._unanswered += 1
        while self._unanswered and not is_idle():
            if select.select([self._connection], [], [], _POLL_SECONDS)[0]:
                with contextlib.suppress(ConnectionError):  # its clients will tell of its death
                    self._connection.recv(1)
                self._unanswered -= 1
        self._held = self._held[0], time.perf_counter()

    def open(self) -> None:
        seconds, since = self._held
        if since is not None:
            self._held = seconds + time.perf_counter() - since, None
            self._signal()

    def _signal(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.send(SIGNAL)


def interleave(tasks: Mapping[Gate, Callable[[], None]]) -> list[AsyncResult[None]]:
    """Each task keeps one server busy. The one that has had the least time goes next."""
    results: dict[Gate, AsyncResult[None]] = {}
    seconds = dict.fromkeys(tasks, 0.0)
    with ThreadPool(len(tasks)) as pool, contextlib.ExitStack() as at_end:
        for gate in tasks:
            at_end.callback(gate.open)
        while busy := [it for it in tasks if it not in results or not results[it].ready()]:
            gate = min(busy, key=seconds.__getitem__)
            gate.open()
            started = gate.clock()
            result = results[gate] = results.get(gate) or pool.apply_async(tasks[gate])
            result.wait(_TURN_SECONDS if seconds[gate] else _FIRST_TURN_SECONDS)
            gate.close(is_idle=result.ready)
            seconds[gate] += gate.clock() - started
    return [results[gate] for gate in tasks]
