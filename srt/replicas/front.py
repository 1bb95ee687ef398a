"""The app on the public port. It passes each request to a replica, whatever its route."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NoReturn

import aiohttp
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from srt.entrypoints.responses import error_response
from srt.managers.children import first_of
from srt.replicas.envelope import (
    ENVELOPE_PATH,
    HANG_UP_PATH,
    PIECE_BYTES,
    REPLY_HEADER,
    Completion,
    Envelope,
    ReplyHead,
    read_bytes,
)
from srt.replicas.router import Router, loopback_url
from srt.replicas.routing_text import routing_text
from srt.replicas.whole_server import Merge

logger = logging.getLogger(__name__)

# The router holds several copies of what it carries. A larger body goes past it.
_MAX_ROUTED_BYTES = 1 << 20
_HANG_UP_SECONDS = 5
_NO_ANSWER = "No replica answered."


class Front:
    def __init__(self, router: Router, whole_server_routes: dict[str, Merge]) -> None:
        self._router = router
        self._merges = whole_server_routes
        self._stopped = asyncio.Event()

    def stop(self) -> None:
        """Refuses the requests that have no reply yet, which the router would go on retrying."""
        self._stopped.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_bytes(Request(scope, receive))
            envelope = Envelope.of(scope)
            if merge := self._merges.get(envelope.path):
                await self._ask_all(envelope, body, merge, send)
            else:
                await self._ask_one(envelope, body, receive, send)
        except ClientDisconnect:
            pass
        except HTTPException as error:
            refusal = error_response(scope["path"], error.status_code, error.detail)
            refusal.headers.update(error.headers or {})
            await refusal(scope, receive, send)

    async def _ask_one(
        self, envelope: Envelope, body: bytearray, receive: Receive, send: Send
    ) -> None:
        is_whole = False

        async def relay() -> None:
            nonlocal is_whole
            async with await first_of(self._route(envelope, body), self._until_stopped()) as reply:
                head = _head(reply)
                await _start(send, head.status, head.headers)
                try:
                    async for piece in reply.content.iter_any():
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                except aiohttp.ClientError:  # left unfinished, so the client sees it too
                    logger.warning("The replica on port %d broke off a reply", head.port)
                    return
            is_whole = True
            await send({"type": "http.response.body"})

        async def disconnect() -> None:
            await receive()  # the body has been read, so nothing else can come

        await first_of(relay(), disconnect())
        if not is_whole:
            await self._hang_up(envelope)

    async def _route(self, envelope: Envelope, body: bytearray) -> aiohttp.ClientResponse:
        try:
            if len(body) <= _MAX_ROUTED_BYTES:
                return await self._post_to_router(envelope.holding(bytes(body)))
            async with await self._post_to_router(envelope.health_check()) as choice:
                port = _head(choice).port
            return await self._post_to_replica(port, envelope, body)
        except aiohttp.ClientError as error:
            raise HTTPException(503, _NO_ANSWER) from error

    async def _until_stopped(self) -> NoReturn:
        await self._stopped.wait()
        raise HTTPException(503, "The server is shutting down.")

    async def _hang_up(self, envelope: Envelope) -> None:
        """Once a reply has begun, the router passes a disconnect on only at the next byte."""

        async def tell(port: int) -> None:
            url = f"{loopback_url(port)}{HANG_UP_PATH}?{envelope.id}"
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_HANG_UP_SECONDS):
                    (await self._router.session.post(url)).release()

        await asyncio.gather(*map(tell, self._router.replica_ports.values()))

    async def _ask_all(self, envelope: Envelope, body: bytearray, merge: Merge, send: Send) -> None:
        """Replies with the first failure, or else with the bodies merged."""
        replies: dict[int, tuple[ReplyHead, bytes]] = {}

        async def ask(rank: int, port: int) -> None:
            try:
                async with await self._post_to_replica(port, envelope, body) as reply:
                    replies[rank] = _head(reply), await reply.read()
            except aiohttp.ClientError as error:
                if not isinstance(error.__cause__, ConnectionRefusedError):  # else it has ended
                    raise HTTPException(503, f"Replica {rank} did not answer.") from error

        await asyncio.gather(*(ask(*replica) for replica in self._router.replica_ports.items()))
        if not replies:
            raise HTTPException(503, _NO_ANSWER)
        head, content = max(replies.values(), key=lambda reply: reply[0].status != 200)
        if head.status == 200:
            content = merge({rank: replies[rank][1] for rank in sorted(replies)})
        headers = [header for header in head.headers if header[0] != b"content-length"]
        await _start(send, head.status, [*headers, (b"content-length", b"%d" % len(content))])
        await send({"type": "http.response.body", "body": content})

    async def _post_to_router(self, envelope: Envelope) -> aiohttp.ClientResponse:
        router = self._router
        prompt = routing_text(envelope.body, envelope.caller, router.secret)
        return await self._post(router.port, msgspec.json.encode(Completion(envelope, prompt)))

    async def _post_to_replica(
        self, port: int, envelope: Envelope, body: bytearray
    ) -> aiohttp.ClientResponse:
        return await self._post(port, msgspec.json.encode(Completion(envelope)), b"\n", body)

    async def _post(self, port: int, *parts: bytes | bytearray) -> aiohttp.ClientResponse:
        async def pieces() -> AsyncIterator[bytes]:
            for part in parts:
                for start in range(0, len(part), PIECE_BYTES):
                    yield bytes(part[start : start + PIECE_BYTES])

        url, headers = loopback_url(port) + ENVELOPE_PATH, {"Content-Type": "application/json"}
        return await self._router.session.post(url, data=pieces(), headers=headers)


def _head(reply: aiohttp.ClientResponse) -> ReplyHead:
    if REPLY_HEADER not in reply.headers:  # the router's own error, or a replica that is full
        raise HTTPException(503, _NO_ANSWER)
    return ReplyHead.decode(reply.headers[REPLY_HEADER])


async def _start(send: Send, status: int, headers: list[tuple[bytes, bytes]]) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
