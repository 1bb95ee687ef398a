"""Checks that a request passes before any route sees it."""

import hashlib
import hmac

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 32 * 2**20
_OPEN_PATHS = ("/health", "/health_generate", "/ready", "/metrics", "/")
_OPEN_FOLDER = "/page/static/"  # files with no data, which must load to ask for the key


def is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER)


class RequireKey:
    """Every path needs the key unless it is listed, so a new route is closed by default."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_open(scope["path"]) or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            refusal = JSONResponse({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(
            _digest(key.strip()), self._digest
        )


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
