"""/tokenize and /detokenize."""

import asyncio
from collections import Counter
from itertools import chain

from fastapi import APIRouter, Request, Response

from srt.entrypoints.fields import Body, parse_fields, read_body
from srt.entrypoints.openai.chat import read_chat_prompt
from srt.entrypoints.sglang.requests import id_lists
from srt.entrypoints.sse import json_response
from srt.errors import ContextOverflow, RequestError
from srt.managers.tokenizer.budget import MAX_ANSWERS
from srt.managers.tokenizer.loading import ServedModel
from srt.managers.tokenizer.manager import TokenizerManager
from srt.tokenization.limits import check_characters
from srt.tokenization.model_tokenizer import ModelTokenizer

# In one request. Counting more would make a refusal take seconds.
_MAX_TOKENIZED = 2**18
_MAX_DETOKENIZED = 2**20
_MAX_DETOKENIZED_BYTES = 2**23  # one token can be a hundred


class TokenizeBody(Body):
    prompt: str | list[str]
    add_special_tokens: bool = True
    model: str | None = None


class DetokenizeBody(Body):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True
    model: str | None = None


def token_routes(manager: TokenizerManager) -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    @router.post("/v1/tokenize")
    async def tokenize(request: Request) -> Response:
        given = await read_body(request)
        if given.get("messages") is None:
            body = parse_fields(given, TokenizeBody)
            limit = max(_MAX_TOKENIZED, manager.max_tokens)
            runs = await asyncio.to_thread(_tokenize, manager.model.tokenizer, body, limit)
            is_list = isinstance(body.prompt, list)
        else:
            chat = await asyncio.to_thread(read_chat_prompt, given)
            runs, is_list = [(await manager.plan(chat, "messages")).prompt_ids], False
        return json_response(
            {
                "tokens": runs if is_list else runs[0],
                "count": list(map(len, runs)) if is_list else len(runs[0]),
                "max_model_len": manager.max_tokens,
            }
        )

    @router.post("/detokenize")
    @router.post("/v1/detokenize")
    async def detokenize(request: Request) -> Response:
        body = parse_fields(await read_body(request), DetokenizeBody)
        return json_response({"text": await asyncio.to_thread(_detokenize, manager.model, body)})

    return router


def _tokenize(tokenizer: ModelTokenizer, body: TokenizeBody, limit: int) -> list[list[int]]:
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    _check_size("prompt", len(texts), 0, limit)
    runs, count, special = [], 0, body.add_special_tokens
    try:
        check_characters(sum(map(len, texts)), "prompt", limit)
        for text in texts:
            room = limit - count
            runs.append(tokenizer.encode_prompt(text, "prompt", room, special) if text else [])
            _check_size("prompt", len(texts), count := count + len(runs[-1]), limit)
    except ContextOverflow:  # but the limit here is not the context's
        raise _too_large("prompt", limit) from None
    return runs


def _detokenize(model: ServedModel, body: DetokenizeBody) -> str | list[str]:
    given = id_lists(body.tokens, "tokens")
    runs = given if isinstance(given, list) else [given]
    _check_size("tokens", len(runs), sum(map(len, runs)), _MAX_DETOKENIZED)
    if any(run and (min(run) < 0 or max(run) >= model.vocab_size) for run in runs):
        raise RequestError("tokens", f"an id is outside the vocabulary of {model.vocab_size}")
    counts, token_bytes = Counter(chain(*runs)), model.tokenizer.token_bytes
    if sum(len(token_bytes(it)) * count for it, count in counts.items()) > _MAX_DETOKENIZED_BYTES:
        raise RequestError("tokens", f"make more than {_MAX_DETOKENIZED_BYTES} bytes of text")
    texts = [model.tokenizer.decode(list(run), body.skip_special_tokens) for run in runs]
    return texts if isinstance(given, list) else texts[0]


def _check_size(field: str, texts: int, tokens: int, limit: int) -> None:
    if texts > MAX_ANSWERS or tokens > limit:
        raise _too_large(field, limit)


def _too_large(field: str, limit: int) -> RequestError:
    return RequestError(field, f"may have {MAX_ANSWERS} texts, of {limit} tokens in all")
