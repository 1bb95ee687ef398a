"""Times streamed chat completions, from any server with OpenAI's API."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from srt.bench.prompts import Prompt
from srt.errors import LaunchError

_SILENCE_SECONDS = 1800  # generous, since an emulated backend can take minutes over a prompt
_LOOPBACK = ("127.0.0.1", "::1", "localhost")

T = TypeVar("T")


class Answer(msgspec.Struct):
    question_id: int | str
    group: str
    text: str
    prompt_tokens: int
    completion_tokens: int
    prefill_seconds: float  # from the request to its first text
    decode_seconds: float  # from then to the end


class _Delta(msgspec.Struct):
    content: str | None = None
    # Servers differ in what they call it.
    reasoning_content: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        return (self.reasoning_content or self.reasoning or "") + (self.content or "")


class _Choice(msgspec.Struct):
    delta: _Delta | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: dict[str, Any] | str | None = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class OpenAIClient:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        """`url` is what OpenAI's client calls the base URL."""
        self.model = model
        self._url, self._api_key = url, api_key
        # A proxy named in the environment could not reach a loopback port.
        proxies: dict[str, str] | None = {} if urlsplit(url).hostname in _LOOPBACK else None
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))

    def served_models(self) -> list[str]:
        listing = _decode(b"".join(self._lines(f"{self._url}/models")), _Models)
        return [model.id for model in listing.data]

    def server_info(self) -> dict[str, Any]:
        """OpenAI's API has none."""
        return {}

    def ask(self, prompt: Prompt, options: dict[str, Any]) -> Answer:
        body = options | {
            "model": self.model or "default",
            "messages": [{"role": "user", "content": prompt.text}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        pieces, arrivals, usage, is_done = [], [], None, False
        sent = time.perf_counter()
        for line in self._lines(f"{self._url}/chat/completions", body):
            field, _, data = line.strip().partition(b":")
            if field != b"data" or (is_done := data.strip() == b"[DONE]"):
                continue
            event = _decode(data, _Event)
            if error := event.error:
                raise LaunchError(error if isinstance(error, str) else error.get("message", error))
            usage = event.usage or usage
            if event.choices and (delta := event.choices[0].delta) and delta.text:
                pieces.append(delta.text)
                arrivals.append(time.perf_counter())
        ended = time.perf_counter()
        if usage is None:
            raise LaunchError(
                "The server's answer broke off."
                if pieces and not is_done
                else "The server streamed no token counts. It must support stream_options."
            )
        first_text = min(arrivals, default=ended)
        return Answer(
            question_id=prompt.question_id,
            group=prompt.group,
            text="".join(pieces),
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            prefill_seconds=first_text - sent,
            decode_seconds=ended - first_text,
        )

    def _lines(self, url: str, body: dict[str, Any] | None = None) -> Iterator[bytes]:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._api_key:  # and not to wherever a redirect leads
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=_SILENCE_SECONDS) as reply:
                yield from reply
        except urllib.error.HTTPError as error:
            with error:
                detail = error.read(1000).decode(errors="replace")
            raise LaunchError(f"The server answered {error.code}: {detail}") from error
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise LaunchError(f"The server does not answer: {error}") from error


class Client(OpenAIClient):
    """For our own server."""

    def __init__(self, url: str) -> None:
        super().__init__(f"{url}/v1")
        self._root = url

    def server_info(self) -> dict[str, Any]:
        return json.loads(b"".join(self._lines(f"{self._root}/server_info")))


def _decode(text: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LaunchError(f"The reply is not in OpenAI's format: {error}.") from error
