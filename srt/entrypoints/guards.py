"""Checks that a request passes before any route sees it."""

import hashlib
import hmac

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from srt.entrypoints.callers import Caller
from srt.server_args import ServerArgs

MAX_BODY_BYTES = 32 * 2**20
_OPEN_PATHS = ("/health", "/health_generate", "/ready", "/metrics", "/")
_OPEN_FOLDER = "/page/static/"  # files with no data, which must load to ask for the key


def is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER)


def guard(app: ASGIApp, args: ServerArgs) -> ASGIApp:
    """`app` behind every check. A request that passes has its `Caller` in `scope["caller"]`."""
    return IdentifyCaller(LimitBody(app), args)


class IdentifyCaller:
    """Every path needs a key unless it is listed, so a new route is closed by default."""

    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._digests = [*map(_digest, args.api_key)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = self._find_key(Headers(scope=scope))
        if key is None and self._digests and not is_open(scope["path"]):
            refusal = JSONResponse({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)
        else:
            scope["caller"] = Caller(key, scope["client"][0])
            await self._app(scope, receive, send)

    def _find_key(self, headers: Headers) -> int | None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return matches.index(True) if scheme.lower() == "bearer" and any(matches) else None


def _digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them tells nothing of the key's."""
    return hashlib.sha256(key.encode()).digest()


class LimitBody:
    """Refuses a body by its declared size before any of it is read, or else as it grows."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = int(Headers(scope=scope).get("content-length", 0))  # uvicorn has checked it
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            _check_size(declared)
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        await self._app(scope, receive_within_limit, send)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"body: is larger than {MAX_BODY_BYTES} bytes")
