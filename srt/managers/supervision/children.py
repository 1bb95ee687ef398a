"""Starts, watches and stops a node's processes: a worker for each rank, and the scheduler."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn, Self, TypeVar

from srt.args.server_args import ServerArgs
from srt.distributed.topology import local_ranks
from srt.errors import LaunchError
from srt.managers.sockets import Mailbox, Role, worker_role
from srt.managers.supervision.lifeline import Child, Parent
from srt.managers.supervision.watchdog import Watchdog, is_stopped, raise_on_stop

T = TypeVar("T")

_MAX_TEMP_PATH = 70  # a socket's whole path must fit in about 100 bytes

_SCHEDULER, _WORKER = "srt.managers.scheduler.run_scheduler", "srt.managers.worker.run_worker"


def make_socket_folder() -> Path:
    """A private one."""
    too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="alula-", dir="/tmp" if too_long else None))


class Children:
    """Owns the processes, the socket folder and the parent's mailbox."""

    def __init__(self, args: ServerArgs) -> None:
        self._folder = make_socket_folder()
        roles = [*map(worker_role, local_ranks(args))] + ["scheduler"] * (args.node_rank == 0)
        self._children: list[tuple[Child, Watchdog]] = []
        for role in roles:
            watchdog = Watchdog(self._folder, role)
            child = Child(
                role,
                _SCHEDULER if role == "scheduler" else _WORKER,
                [role, str(args.watchdog_timeout), str(self._folder)],
                cleans_up=role == roles[-1],
            )
            self._children.append((child, watchdog))
        self.mailbox = Mailbox(self._folder, "manager")

    async def watch(self, work: Awaitable[T]) -> T:
        """Await `work`, but raise LaunchError as soon as a child dies or hangs."""
        workers = [child.process.pid for child, _ in self._children if child.name != "scheduler"]
        faults = []
        for child, watchdog in self._children:
            name, pid = child.name, child.process.pid
            faults += [child.raise_on_exit(), raise_on_stop(name, pid)]
            faults += [watchdog.raise_on_hang(name, workers if pid in workers else [pid])]
        return await first_of(work, *faults)

    def stop(self) -> None:
        for child, _ in self._children:
            child.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.mailbox.close()


async def first_of(*works: Awaitable[T]) -> T:
    """The result or the error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def run_child(role: Role, run: Callable[[Mailbox], NoReturn]) -> NoReturn:
    """The child's side: call `run` for as long as the parent lives."""
    # A service manager signals every process at once, and the parent still has requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent, parent_id = Parent(), os.getppid()
    timeout, folder = float(sys.argv[-3]), Path(sys.argv[-2])

    def exit_with_parent() -> None:
        stopped = 0
        while stopped < timeout and not parent.dies_within(1):
            stopped = stopped + 1 if is_stopped(parent_id) else 0
        shutil.rmtree(folder, ignore_errors=True)
        parent.give_up(f"The server was stopped for longer than --watchdog-timeout {timeout:g}.")

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        run(Mailbox(folder, role))
    except LaunchError as error:
        parent.give_up(str(error))
    except Exception:
        if folder.exists():  # else the parent has died, and another child has cleaned up
            traceback.print_exc()
    parent.give_up()
