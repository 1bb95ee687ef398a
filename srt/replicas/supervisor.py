"""--dp-size: whole servers on loopback, with sglang-router before them on the public port."""

import asyncio
import contextlib
import http.client
import json
import logging
import signal
import socket
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

import msgspec

from srt.entrypoints.guards import MAX_BODY_BYTES
from srt.entrypoints.port import claim_port
from srt.errors import LaunchError
from srt.managers.children import first_of
from srt.managers.lifeline import Child
from srt.managers.watchdog import raise_on_stop
from srt.models.config import load_model_config
from srt.server_args import ServerArgs
from srt.speculative.draft_source import find_draft

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_ROUTER_LOG_LEVELS = {"debug": "debug", "info": "warn", "warning": "warn"}  # it is talkative
_LONGEST_ANSWER_SECONDS = 7 * 86400  # it has to have a limit, and cuts off at 30 minutes


def serve_replicas(args: ServerArgs) -> None:
    """Returns after a signal. Raises LaunchError if the router or the last replica ends."""
    if find_spec("sglang_router") is None:
        raise LaunchError("--dp-size needs sglang-router. Run `pip install 'sglang-router<0.4'`.")
    logger.warning(
        "sglang-router drops `cache_salt` from chat and /generate requests, with other fields "
        "that it does not know. docs/scaling.md says how to keep users' caches apart behind it"
    )
    with claim_port(args.host, args.port) as public:
        replicas = _Replicas(_with_local_files(args), public)
        try:
            asyncio.run(replicas.run())
        finally:
            replicas.kill()


def _with_local_files(args: ServerArgs) -> ServerArgs:
    """Downloads once for all replicas. The router too would ask the hub about a model's name."""
    target = load_model_config(args.model_path, args.revision)
    changes: dict[str, Any] = {"served_model_name": args.served_model_name or args.model_path}
    changes |= {"model_path": target.folder, "revision": None}
    if (draft := find_draft(args, target)) and draft.head:  # some are found by the model's name
        changes["speculative_draft_model_path"] = draft.head_folder
        changes["speculative_draft_model_revision"] = None
    return msgspec.structs.replace(args, **changes)


class _Replicas:
    def __init__(self, args: ServerArgs, public: socket.socket) -> None:
        self._args, self._public = args, public
        *self._ports, self._metrics_port = _free_ports(args.dp_size + 1)
        self._replicas = [self._start_replica(index) for index in range(args.dp_size)]
        self._router: Child | None = None

    async def run(self) -> None:
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        try:
            received = await first_of(self._serve(), signals.get())
        except LaunchError:
            await self._end_replicas(signal.SIGINT)
            raise
        # Replicas refuse new requests at once, and the router carries the open ones to their end.
        await first_of(self._end_replicas(received), self._hurry(signals))

    def kill(self) -> None:
        for child in filter(None, [self._router, *self._replicas]):
            child.kill()

    async def _serve(self) -> NoReturn:
        def all_healthy() -> bool:
            return all(_get(_LOOPBACK, port, "/health") is not None for port in self._ports)

        await first_of(_until(all_healthy), *map(_raise_on_fault, self._replicas))
        logger.info("The replicas are on ports %s", ", ".join(map(str, self._ports)))
        host, port = self._public.getsockname()[:2]
        self._public.close()
        self._router = self._start_router(host, port)
        await first_of(self._announce(host, port), _raise_on_fault(self._router), self._outlast())
        raise LaunchError("Every replica has ended.")

    async def _announce(self, host: str, port: int) -> None:
        reachable = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)

        def knows_all() -> bool:
            info = json.loads(_get(reachable, port, "/get_server_info") or "{}")
            alive = sum(replica.process.returncode is None for replica in self._replicas)
            return bool(info.get("workers_count", 0) >= alive)

        await _until(lambda: knows_all() and _get(reachable, port, "/readiness") is not None)
        logger.info(
            "Ready at http://%s:%d, with %d replicas. The router's metrics are at http://%s:%d",
            *(_bracketed(host), port, len(self._replicas), _LOOPBACK, self._metrics_port),
        )
        await asyncio.Event().wait()

    async def _outlast(self) -> None:
        async def outlast(replica: Child) -> None:
            try:
                await _raise_on_fault(replica)
            except LaunchError as error:
                logger.error("Going on without %s: %s", replica.name, error)
                replica.kill()

        await asyncio.gather(*map(outlast, self._replicas))

    async def _end_replicas(self, number: int) -> None:
        for replica in self._replicas:
            replica.process.send_signal(number)
        await asyncio.gather(*map(_raise_on_fault, self._replicas), return_exceptions=True)
        await asyncio.sleep(0.2)  # for the router to pass on their last bytes

    async def _hurry(self, signals: asyncio.Queue[int]) -> None:
        await signals.get()
        await self._end_replicas(signal.SIGINT)

    def _start_replica(self, index: int) -> Child:
        args = self._args
        first_gpu = args.base_gpu_id + index * args.tp_size
        seed = None if args.random_seed is None else args.random_seed ^ index
        own = msgspec.structs.replace(
            args, host=_LOOPBACK, port=self._ports[index], base_gpu_id=first_gpu, random_seed=seed
        )
        settings = msgspec.json.encode(own)
        return Child(f"replica {index}", "srt.replicas.run_replica", [str(index)], stdin=settings)

    def _start_router(self, host: str, port: int) -> Child:
        settings: dict[str, Any] = {
            "worker_urls": [f"http://{_LOOPBACK}:{port}" for port in self._ports],
            "host": _bracketed(host),
            "port": port,
            "policy": "cache_aware",
            # At its default of 64, users who share a system prompt would all get one replica.
            "balance_abs_threshold": 4,
            "api_key": self._args.api_key,
            # With none it allows all, and any web page could then add a replica of its own.
            "cors_allowed_origins": [f"http://{_bracketed(host)}:{port}"],
            "max_payload_size": MAX_BODY_BYTES,
            "request_timeout_secs": _LONGEST_ANSWER_SECONDS,
            "prometheus_host": _LOOPBACK,
            "prometheus_port": self._metrics_port,
            "log_level": _ROUTER_LOG_LEVELS.get(self._args.log_level, "error"),
            "health_check_interval_secs": 1,
            "health_failure_threshold": 2,
            # Retries go to the same replica until it is found dead, so they must outlast that.
            "retry_initial_backoff_ms": 250,
            "retry_backoff_multiplier": 2.0,
            "disable_circuit_breaker": True,  # or a few failing requests would shut a replica out
            "history_backend": "none",
        }
        env = {"NO_PROXY": _LOOPBACK, "no_proxy": _LOOPBACK}  # all that it talks to
        stdin = msgspec.json.encode(settings)
        return Child("router", "srt.replicas.run_router", [], env=env, stdin=stdin)


async def _raise_on_fault(child: Child) -> None:
    await first_of(child.raise_on_exit(), raise_on_stop(child.name, child.process.pid))


async def _until(holds: Callable[[], bool]) -> None:
    while not await asyncio.to_thread(holds):
        await asyncio.sleep(0.1)


def _get(host: str, port: int, path: str) -> bytes | None:
    connection = http.client.HTTPConnection(host, port, timeout=2)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", path)
        if (reply := connection.getresponse()).status == 200:
            return reply.read()
    return None


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(claim_port(_LOOPBACK, 0)) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
