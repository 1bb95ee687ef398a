"""OpenAI's routes."""

import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, HTTPException, Request, Response

from srt.entrypoints.fields import read_body
from srt.entrypoints.guards.callers import caller_of
from srt.entrypoints.hints import take_hints
from srt.entrypoints.openai.chat import submit_chat
from srt.entrypoints.openai.completions import submit_completion
from srt.entrypoints.openai.reply import Reply
from srt.entrypoints.sse import (
    GenerationResponse,
    blank_line,
    comment_line,
    data_lines,
    json_response,
)
from srt.managers.tokenizer.manager import TokenizerManager


def openai_routes(manager: TokenizerManager) -> APIRouter:
    router = APIRouter()
    card = {
        "id": manager.args.served_model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "alula",
        "max_model_len": manager.max_tokens,
    }

    async def respond(
        request: Request, submit: Callable[..., Awaitable[Reply]], keep_alive: Callable[[], bytes]
    ) -> Response:
        given = await read_body(request)
        hints = await take_hints(given, manager, caller_of(request.scope))
        reply = await submit(manager, given, hints)
        content = data_lines(reply.chunks()) if reply.is_stream else reply.whole
        return GenerationResponse(manager, reply.generations, content, keep_alive)

    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != card["id"]:
            raise HTTPException(404, f"This server's only model is {card['id']}")
        return json_response(card)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, submit_completion, blank_line)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await respond(request, submit_chat, comment_line)

    both = APIRouter()
    both.include_router(router, prefix="/v1")
    both.include_router(router, include_in_schema=False)  # as llama.cpp, for a base URL with no /v1
    return both
