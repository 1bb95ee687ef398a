"""Lets `alula bench` hold a worker between two steps, while another server has the machine.

A signal would stop it within a step, and its planner and watchdog would take that for a slow pass.
"""

import os
import select
import socket

from srt.errors import LaunchError

SOCKET_VARIABLE = "ALULA_BENCH_SOCKET"
# The bench sends one to hold the worker, and one to let it go on. The worker answers the first.
SIGNAL = b"."


class Turn:
    """The worker's side. Outside the bench it is always its turn."""

    def __init__(self) -> None:
        self._socket, self._poll = socket.socket(socket.AF_UNIX), select.poll()
        if path := os.environ.get(SOCKET_VARIABLE):
            try:
                self._socket.connect(path)
            except OSError as error:
                raise LaunchError(f"{SOCKET_VARIABLE} names no bench: {error}.") from error
            self._poll.register(self._socket, select.POLLIN)

    def wait(self) -> None:
        if self._poll.poll(0) and self._socket.recv(1):
            self._socket.send(SIGNAL)
            self._socket.recv(1)
