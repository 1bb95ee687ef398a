"""--dp-size: whole servers on loopback, reached from the public port through sglang-router."""

import asyncio
import logging
import secrets
import signal
import socket
from typing import Any, NoReturn

import msgspec

from srt.args.server_args import AUTO, ServerArgs
from srt.entrypoints.app_server import AppServer
from srt.entrypoints.guards.bodies import guard
from srt.entrypoints.guards.connections import connection_limit
from srt.entrypoints.port import claim_port
from srt.entrypoints.replicas.front import Front
from srt.entrypoints.replicas.router import LOOPBACK, Router, free_ports, loopback_url
from srt.entrypoints.replicas.whole_server import whole_server_routes
from srt.errors import LaunchError
from srt.managers.supervision.children import first_of
from srt.managers.supervision.lifeline import Child
from srt.managers.supervision.watchdog import raise_on_stop
from srt.models.config import load_model_config
from srt.speculative.drafters.model.auto import next_choice
from srt.speculative.drafters.model.source import find_draft
from srt.weights.pinned import Unasked

logger = logging.getLogger(__name__)


def serve_replicas(args: ServerArgs) -> None:
    """Returns after a signal. Raises LaunchError if the router or the last replica ends."""

    async def run() -> None:
        await _Supervisor(args).run(public)

    connection_limit()  # which raises the limit on open files, for the router to inherit
    with claim_port(args.host, args.port) as public:
        _download_once(args)
        asyncio.run(run())


def _download_once(args: ServerArgs) -> None:
    target = load_model_config(args.model_path, args.revision)
    if args.speculative_algorithm == AUTO:
        next_choice(args, target, Unasked())
    else:
        find_draft(args, target)


class _Supervisor:
    def __init__(self, args: ServerArgs) -> None:
        self._args = args
        self._router = Router(free_ports(args.dp_size), secret=secrets.token_hex(32))
        self._replicas = {rank: self._start_replica(rank) for rank in range(args.dp_size)}
        self._is_ending = False

    async def run(self, public: socket.socket) -> None:
        try:
            if router := await first_of(self._start(), _stop_signal()):
                await self._serve(public, router)
        finally:
            self._end_replicas()
            replicas = self._replicas.values()
            await asyncio.gather(*map(_raise_on_fault, replicas), return_exceptions=True)
            for replica in replicas:
                replica.kill()
            await self._router.close()

    async def _start(self) -> Child:
        replicas = self._replicas.values()
        await first_of(self._router.wait_for_replicas(), *map(_raise_on_fault, replicas))
        ports = self._router.replica_ports.values()
        logger.info("The replicas are on ports %s", ", ".join(map(str, ports)))
        router = self._router.start(self._args.log_level)
        await first_of(self._router.wait_until_ready(), *map(_raise_on_fault, [router, *replicas]))
        return router

    async def _serve(self, public: socket.socket, router: Child) -> None:
        args = self._args
        flags = {name: getattr(args, name) for name in self._own_flags(0)}
        front = Front(self._router, whole_server_routes(flags), args.enable_cache_sharing)

        def end_requests() -> None:
            front.stop()
            self._end_replicas()

        server = AppServer(guard(front, args), public, args.shutdown_timeout, end_requests)
        metrics = loopback_url(self._router.metrics_port)
        logger.info("Routing to %d replicas. The router's metrics are at %s", args.dp_size, metrics)
        await server.serve_during(first_of(_raise_on_fault(router), self._watch_replicas()))

    async def _watch_replicas(self) -> NoReturn:
        async def watch(rank: int) -> None:
            try:
                await _raise_on_fault(self._replicas[rank])
            except LaunchError as error:
                if not self._is_ending:
                    logger.error("Going on without replica %d: %s", rank, error)
                self._replicas.pop(rank).kill()
                await self._router.remove(rank)

        await asyncio.gather(*map(watch, self._replicas))
        raise LaunchError("Every replica has ended.")

    def _end_replicas(self) -> None:
        self._is_ending = True
        for replica in self._replicas.values():
            replica.process.send_signal(signal.SIGINT)

    def _start_replica(self, rank: int) -> Child:
        own = msgspec.structs.replace(self._args, **self._own_flags(rank))
        settings = msgspec.json.encode([own, self._router.secret])
        return Child(
            f"replica {rank}", "srt.entrypoints.replicas.run_replica", [str(rank)], stdin=settings
        )

    def _own_flags(self, rank: int) -> dict[str, Any]:
        args = self._args
        return {
            "host": LOOPBACK,
            "port": self._router.replica_ports[rank],
            "base_gpu_id": args.base_gpu_id + rank * args.tp_size,
            "random_seed": None if args.random_seed is None else args.random_seed ^ rank,
        }


async def _stop_signal() -> None:
    """Not the loop's own handlers, which would go on firing while the HTTP server has its own."""
    loop, received = asyncio.get_running_loop(), asyncio.Event()

    def handle(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(received.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    await received.wait()


async def _raise_on_fault(child: Child) -> None:
    await first_of(child.raise_on_exit(), raise_on_stop(child.name, child.process.pid))
