"""Puts the routes together, and serves them until a signal comes or a child dies."""

import asyncio
import gc
import logging
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from srt.entrypoints.guards import LimitBody, RequireKey
from srt.entrypoints.native_routes import native_routes
from srt.entrypoints.openai_routes import openai_routes
from srt.entrypoints.openapi import openapi_routes
from srt.entrypoints.page.routes import page_routes
from srt.entrypoints.port import open_port
from srt.entrypoints.responses import error_response
from srt.entrypoints.token_routes import token_routes
from srt.errors import RequestError
from srt.managers.children import Children
from srt.managers.loading import ServedModel
from srt.managers.tokenizer_manager import EngineStopped, TokenizerManager
from srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0  # for clients to take their last bytes at shutdown


def serve(
    args: ServerArgs, model: ServedModel, children: Children, listener: socket.socket
) -> None:
    async def run() -> None:
        manager = await TokenizerManager.start(args, model, children)
        gc.freeze()  # or a full collection walks all of transformers in the middle of a stream
        await _Server(manager, listener).serve_until_stopped()

    asyncio.run(run())


def create_app(manager: TokenizerManager) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(openai_routes(manager))
    app.include_router(native_routes(manager))
    app.include_router(token_routes(manager))
    app.include_router(page_routes(manager))
    app.include_router(openapi_routes(app, needs_key=manager.args.api_key is not None))
    app.add_middleware(LimitBody)
    if manager.args.api_key is not None:
        app.add_middleware(RequireKey, key=manager.args.api_key)

    @app.exception_handler(RequestError)
    async def bad_request(request: Request, error: RequestError) -> Response:
        return error_response(request.scope["path"], 400, str(error), error.field)

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        return await bad_request(request, RequestError(first["loc"][-1], first["msg"]))

    @app.exception_handler(ClientDisconnect)
    async def half_a_request(request: Request, error: ClientDisconnect) -> Response:
        return error_response(request.scope["path"], 400, "body: was cut short", "body")

    @app.exception_handler(EngineStopped)
    async def unavailable(request: Request, error: EngineStopped) -> Response:
        return error_response(request.scope["path"], 503, str(error))

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        response = error_response(request.scope["path"], error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    return app


class _Server(uvicorn.Server):
    def __init__(self, manager: TokenizerManager, listener: socket.socket) -> None:
        app = create_app(manager)
        super().__init__(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        self._manager = manager
        self._listener = listener
        self._url = open_port(listener)
        self._loop = asyncio.get_running_loop()
        self._signalled = False

    async def serve_until_stopped(self) -> None:
        engine = asyncio.create_task(self._run_engine())
        await self.serve([self._listener])
        engine.cancel()
        await asyncio.wait([engine])
        # A service manager signals every process at once, and then a child's death is no fault.
        if not engine.cancelled() and (error := engine.exception()) and not self._signalled:
            raise error

    async def _run_engine(self) -> None:
        try:
            await self._manager.run()
        finally:
            self._stop_within(0)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("Ready at %s", self._url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's handler, this does not raise the signal again afterwards."""
        drains = sig == signal.SIGTERM and not self._signalled
        self._signalled = True
        self._loop.call_soon_threadsafe(
            self._stop_within, self._manager.args.shutdown_timeout if drains else 0
        )

    def _stop_within(self, seconds: float) -> None:
        """uvicorn closes the port, and then waits for open requests however long they take."""
        self.should_exit = True
        if seconds and (count := len(self.server_state.tasks)):
            logger.info("Waiting up to %g s for open requests: %d", seconds, count)
        self._loop.call_later(seconds, self._manager.stop, "The server is shutting down.")
        self._loop.call_later(seconds + _GRACE_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
