"""Times streamed chat completions, from any server with OpenAI's API."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx2
import msgspec

from srt.bench.prompts import Prompt
from srt.errors import LaunchError

_SILENCE_SECONDS = 1800  # generous, since an emulated backend can take minutes over a prompt
_LOOPBACK = ("127.0.0.1", "::1", "localhost")

T = TypeVar("T")


class TimedAnswer(msgspec.Struct):
    question_id: int | str
    group: str
    text: str
    prompt_tokens: int
    completion_tokens: int
    prefill_seconds: float  # from the request to its first text
    decode_seconds: float  # from then to the end


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    function: _Function = msgspec.field(default_factory=_Function)


class _Delta(msgspec.Struct):
    content: str | None = None
    # Servers differ in what they call it.
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None

    @property
    def text(self) -> str:
        calls = [call.function for call in self.tool_calls or ()]
        parts = [self.reasoning_content or self.reasoning, self.content]
        return "".join(
            filter(None, parts + [(it.name or "") + (it.arguments or "") for it in calls])
        )


class _Choice(msgspec.Struct):
    delta: _Delta | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: dict[str, Any] | str | None = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Client:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        """`url` is what OpenAI's client calls the base URL."""
        self.model, self._api_key = model, api_key
        self.clock: Callable[[], float] = time.perf_counter
        self._url = url
        authorization = {"Authorization": f"Bearer {api_key}".strip()} if api_key else {}
        self.http = httpx2.Client(
            base_url=url.removesuffix("/v1"),
            headers=authorization | {"Accept-Encoding": "identity"},  # gzip would hold events back
            timeout=_SILENCE_SECONDS,
            follow_redirects=True,  # which takes the key to no other host
            trust_env=httpx2.URL(url).host not in _LOOPBACK,  # where a proxy could not reach
            # A server may close an idle connection just as its next turn begins.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def served_models(self) -> list[str]:
        with self._request("GET", f"{self._url}/models") as response:
            return [model.id for model in _decode(response.read(), _Models).data]

    def server_info(self) -> dict[str, Any]:
        with self._request("GET", "/server_info") as response:
            return _decode(response.read(), dict[str, Any])

    def flush_cache(self) -> None:
        with self._request("POST", "/flush_cache"):
            pass

    def ask(self, prompt: Prompt, options: dict[str, Any]) -> TimedAnswer:
        body = options | {
            "model": self.model,
            "messages": [{"role": "user", "content": prompt.text}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        pieces, arrivals, usage, is_done = [], [], None, False
        url, sent = f"{self._url}/chat/completions", self.clock()
        with self._request("POST", url, body | prompt.extra_body) as response:
            for data in read_events(response):
                if is_done := data == "[DONE]":
                    continue
                chunk = _decode(data, _Chunk)
                if error := chunk.error:
                    message = error if isinstance(error, str) else error.get("message", error)
                    raise LaunchError(message)
                usage = chunk.usage or usage
                if chunk.choices and (delta := chunk.choices[0].delta) and delta.text:
                    pieces.append(delta.text)
                    arrivals.append(self.clock())
        ended = self.clock()
        if usage is None:
            raise LaunchError(
                "The server's answer broke off."
                if pieces and not is_done
                else "The server streamed no token counts. It must support stream_options."
            )
        first_text = min(arrivals, default=ended)
        return TimedAnswer(
            question_id=prompt.question_id,
            group=prompt.group,
            text="".join(pieces),
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            prefill_seconds=first_text - sent,
            decode_seconds=ended - first_text,
        )

    @contextlib.contextmanager
    def _request(self, method: str, url: str, body: object = None) -> Iterator[httpx2.Response]:
        try:
            with self.http.stream(method, url, json=body) as response:
                if not response.is_success:
                    detail = next(response.iter_text(1000), "")
                    raise LaunchError(f"The server answered {response.status_code}: {detail}")
                yield response
        except (httpx2.HTTPError, UnicodeError) as error:
            raise LaunchError(self._hide_key(f"The server does not answer: {error}")) from error
        except LaunchError as error:
            raise LaunchError(self._hide_key(str(error))) from error

    def _hide_key(self, message: str) -> str:
        """Some servers quote a key that they refuse."""
        return message.replace(self._api_key, "KEY") if self._api_key else message


def read_events(response: httpx2.Response) -> Iterator[str]:
    """The data of each server-sent event."""
    response.headers["Content-Type"] = "text/event-stream"  # not every server says so
    return (event.data.strip() for event in httpx2.EventSource(response) if event.data)


def _decode(text: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LaunchError(f"The reply is not in OpenAI's format: {error}.") from error
