"""Typed messages over ZMQ. Each process reads one inbox, a socket in a private folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from srt.managers import messages

Role = str  # "manager", "scheduler", or a `worker_role`

_ACCEPTED: dict[Role, Any] = {
    "manager": messages.WorkerInfo | messages.StepOutputs | messages.SchedulerStatus,
    "scheduler": (
        messages.SchedulerConfig
        | messages.GenerateRequest
        | messages.AbortRequest
        | messages.StatusRequest
        | messages.StepResult
    ),
    "worker": messages.WorkerConfig | messages.StepPlan,
}


def worker_role(rank: int) -> Role:
    return f"worker-{rank}" if rank else "worker"


def worker_rank(role: Role) -> int:
    return int(role.partition("-")[2] or 0)


class Mailbox:
    """One process's sockets. Sending never blocks or drops, even before the reader has started."""

    def __init__(self, folder: Path, role: Role) -> None:
        self.folder, self.role = folder, role
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)  # no limit
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._context.setsockopt(zmq.LINGER, 0)  # never wait at exit for a reader that is gone
        self._decoder = msgspec.msgpack.Decoder(_ACCEPTED[role.partition("-")[0]])
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.bind(f"ipc://{folder / role}")
        self._async_inbox = zmq.asyncio.Socket.from_socket(self._inbox)
        self._outboxes: dict[Role, zmq.Socket] = {}

    def send(self, peer: Role, message: messages.Message) -> None:
        if peer not in self._outboxes:
            self._outboxes[peer] = self._context.socket(zmq.PUSH)
            self._outboxes[peer].connect(f"ipc://{self.folder / peer}")
        self._outboxes[peer].send(msgspec.msgpack.encode(message))

    def receive(self) -> Any:
        return self._decoder.decode(self._inbox.recv())

    def has_mail(self) -> bool:
        return bool(self._inbox.poll(0))

    def receive_all(self) -> Iterator[Any]:
        """Wait for a message, then give it and any others that have arrived."""
        yield self.receive()
        while self.has_mail():
            yield self.receive()

    async def receive_async(self) -> Any:
        return self._decoder.decode(await self._async_inbox.recv())

    def close(self) -> None:
        self._context.destroy()
