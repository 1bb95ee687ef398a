"""Splits a reply into reasoning, content and tool calls as it is written.

The parser is a generator that reads like one for a whole text, and pauses wherever the next
characters could change its mind. So how the text is chunked cannot change the result.
"""

import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeVar

import msgspec

from srt.chat.formats import END_THINK, THINK, Thinking, ToolFormat, to_json

T = TypeVar("T")
_Reading = Generator[None, None, T]
Kind = Literal["reasoning", "content", "name", "arguments"]

_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_FIRST_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')


class Part(NamedTuple):
    """A name begins a call. Parts of the other kinds are pieces, to be joined."""

    kind: Kind
    text: str


class ReplyParser:
    """What looks like a call and is not one, or names no tool in `tool_names`, stays content."""

    def __init__(self, thinking: Thinking, form: ToolFormat, tool_names: Collection[str]) -> None:
        self.num_calls = 0
        self._form = form
        self._tool_names = tool_names
        self._text = ""
        self._done = 0  # characters that have been given out or dropped
        self._ended = False
        self._parts: list[Part] = []
        self._reading = self._read(thinking)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._text += text
        self._ended = is_last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self, thinking: Thinking) -> _Reading[None]:
        if thinking is not Thinking.NO:
            yield from self._read_reasoning(thinking)
        if not self._tool_names:
            while True:
                self._give("content", len(self._text))
                yield
        opening = self._form.opening
        if not self._form.closing:
            yield from self._read_calls(self._done)
        while (end := (yield from self._give_until(opening, "content"))) is not None:
            if not (yield from self._read_calls(end)):
                self._give("content", end)
        if not self.num_calls:
            self._give("content", len(self._text))

    def _read_reasoning(self, thinking: Thinking) -> _Reading[None]:
        start = yield from self._after(0, THINK)
        if start or thinking is Thinking.YES:
            self._done = yield from self._after_space(start)
            end = yield from self._give_until(END_THINK, "reasoning")
            self._done = yield from self._after_space(end or self._done)

    def _read_calls(self, position: int) -> _Reading[bool]:
        """Reads a call, or several in a row or in a list. False if there is none."""
        before = self.num_calls
        position = yield from self._after(position, "[")
        while (yield from self._read_call(position)):
            self._done = position = yield from self._after(self._done, ",", ";")
        if self.num_calls == before:
            return False
        self._done = yield from self._after(self._done, "]")
        if self._form.closing:
            self._done = yield from self._after(self._done, self._form.closing)
        return True

    def _read_call(self, position: int) -> _Reading[bool]:
        start = yield from self._after_space(position)
        inside = yield from self._after(start, "{")
        if inside == start or (yield from self._after(inside, *_FIRST_KEYS)) == inside:
            return False
        whole = _JsonScanner(start)
        while True:
            head = _CALL_HEAD.match(self._text, start)
            if head and head[1] in self._tool_names:
                yield from self._stream_call(head[1], head.end())
                return True
            if whole.scan(self._text) or self._ended:
                return self._take_whole_call(start, whole.position)
            yield

    def _stream_call(self, name: str, start: int) -> _Reading[None]:
        self._begin_call(name)
        self._done = start
        arguments = _JsonScanner(start)
        while True:
            is_over = arguments.scan(self._text) or self._ended
            self._give("arguments", arguments.position)
            if is_over:
                break
            yield
        if (yield from self._after(self._done, ",")) > self._done:  # further keys, such as an id
            rest = _JsonScanner(self._done, depth=1)
            while not (rest.scan(self._text) or self._ended):
                yield
            self._done = rest.position
        else:
            self._done = yield from self._after(self._done, "}")

    def _take_whole_call(self, start: int, end: int) -> bool:
        """A call that could not be streamed, as its name comes last or its arguments are odd."""
        try:
            call = msgspec.json.decode(self._text[start:end], type=_WholeCall)
            arguments = call.parameters if call.arguments is None else call.arguments
            text = arguments if isinstance(arguments, str) else to_json(arguments or {})
        except (msgspec.DecodeError, RecursionError):
            return False
        if call.name not in self._tool_names:
            return False
        self._begin_call(call.name)
        self._parts.append(Part("arguments", text))
        self._done = end
        return True

    def _begin_call(self, name: str) -> None:
        self.num_calls += 1
        self._parts.append(Part("name", name))

    def _give(self, kind: Kind, end: int) -> None:
        if end > self._done:
            self._parts.append(Part(kind, self._text[self._done : end]))
            self._done = end

    def _give_until(self, marker: str, kind: Kind) -> _Reading[int | None]:
        """Gives all but the last whitespace. Returns the marker's end, or None if there is none."""
        while True:
            rest = self._text[self._done :]
            found = rest.find(marker)
            if found >= 0:
                rest = rest[:found]
            elif not self._ended:
                sizes = range(len(marker) - 1, 0, -1)
                rest = rest.removesuffix(
                    next((marker[:n] for n in sizes if rest.endswith(marker[:n])), "")
                )
            end = self._done + found + len(marker)
            self._give(kind, self._done + len(rest.rstrip()))
            if found >= 0:
                return end
            if self._ended:
                return None
            yield

    def _after_space(self, position: int) -> _Reading[int]:
        while True:
            while self._text[position : position + 1].isspace():
                position += 1
            if position < len(self._text) or self._ended:
                return position
            yield

    def _after(self, position: int, *options: str) -> _Reading[int]:
        """The end of the option that comes next, after any whitespace; else `position`."""
        start = yield from self._after_space(position)
        for option in options:
            while option.startswith(seen := self._text[start : start + len(option)]):
                if seen == option:
                    return start + len(option)
                if self._ended:
                    break
                yield
        return position


class _WholeCall(msgspec.Struct):
    name: str
    arguments: dict[str, object] | str | None = None
    parameters: dict[str, object] | str | None = None


class _JsonScanner:
    """Finds where an object ends, in a text that grows."""

    def __init__(self, position: int, depth: int = 0) -> None:
        self.position = position
        self._depth = depth
        self._in_string = self._is_escaped = False

    def scan(self, text: str) -> bool:
        """True once `position` is the end. A marker ends an object that was left open."""
        for character in text[self.position :]:
            if character == "<" and not self._in_string:
                return True
            self.position += 1
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return True
        return False
