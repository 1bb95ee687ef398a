"""Checks that a request passes before any route sees it."""

import asyncio
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from srt.entrypoints.callers import IdentifyCaller, TrustProxies
from srt.entrypoints.responses import error_response
from srt.entrypoints.sites import RefuseOtherSites
from srt.server_args import ServerArgs

MAX_BODY_BYTES = 32 * 2**20
MAX_ARRIVING_BYTES = 4 * MAX_BODY_BYTES  # in all the bodies that are not yet whole


def guard(app: ASGIApp, args: ServerArgs) -> ASGIApp:
    """`app` behind every check. A request that passes has its `Caller` in `scope["caller"]`."""
    app = IdentifyCaller(LimitBodies(app), args)
    if args.allowed_origins:  # outside the check of keys: a preflight has none
        app = CORSMiddleware(app, args.allowed_origins, allow_methods=["*"], allow_headers=["*"])
    app = RefuseOtherSites(app, args)
    return TrustProxies(app, args.trusted_proxies) if args.trusted_proxies else app


@dataclass(eq=False)
class _Upload:
    size: int = 0
    is_refused: bool = False
    wait: asyncio.Timeout | None = None  # for its next piece


class LimitBodies:
    """Refuses a body by its declared size before any of it is read, or else as it grows.

    When the unfinished bodies together are too large, the largest is refused. So none waits for
    another, and a stalled upload cannot keep a smaller one out.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._uploads: set[_Upload] = set()
        self._arriving_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = int(Headers(scope=scope).get("content-length", 0))  # uvicorn has checked it
        upload = _Upload()

        async def receive_within_limits() -> Message:
            _check_size(declared)
            message = await _next_piece(upload, receive)
            _check_size(upload.size + (size := len(message.get("body", b""))))
            if message.get("more_body"):
                self._hold(upload, size)
            else:
                self._release(upload)
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        except HTTPException as error:  # from an app with no handler of its own
            response = error_response(scope["path"], error.status_code, error.detail)
            await response(scope, receive, send)
        finally:
            self._release(upload)

    def _hold(self, upload: _Upload, size: int) -> None:
        self._uploads.add(upload)
        upload.size += size
        self._arriving_bytes += size
        while self._arriving_bytes > MAX_ARRIVING_BYTES:
            largest = max(self._uploads, key=lambda it: it.size)
            self._release(largest)
            largest.is_refused = True
            if largest.wait:
                largest.wait.reschedule(0)

    def _release(self, upload: _Upload) -> None:
        if upload in self._uploads:
            self._uploads.remove(upload)
            self._arriving_bytes -= upload.size


async def _next_piece(upload: _Upload, receive: Receive) -> Message:
    try:
        if not upload.is_refused:
            async with asyncio.timeout(None) as upload.wait:
                message = await receive()
    except TimeoutError:
        pass
    finally:
        upload.wait = None
    if upload.is_refused:
        raise HTTPException(503, "body: too many large bodies are arriving. Try again later.")
    return message


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"body: is larger than {MAX_BODY_BYTES} bytes")
