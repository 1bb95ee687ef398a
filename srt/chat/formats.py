"""How models mark tool calls and reasoning in their text."""

import json
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """A call is `{"name": ..., arguments_key: {...}}`, between two markers."""

    name: str
    opening: str
    closing: str  # without one, calls that begin the reply need no opening either
    arguments_key: str
    separator: str

    def call_head(self, name: str) -> str:
        """A call's object, up to its arguments."""
        return f'{{"name": {to_json(name)}, "{self.arguments_key}": '

    def write_call(self, name: str, arguments: str) -> str:
        call = f"{self.call_head(name)}{arguments}}}"
        return f"{self.opening}\n{call}\n{self.closing}" if self.closing else call


HERMES = ToolFormat("hermes", "<tool_call>", "</tool_call>", "arguments", separator="\n")
LLAMA3 = ToolFormat("llama3", "<|python_tag|>", "", "parameters", separator="; ")
TOOL_FORMATS = {form.name: form for form in (HERMES, LLAMA3)}

REPLY_MARKERS = (THINK, END_THINK, HERMES.opening, HERMES.closing, LLAMA3.opening)
RESULT_MARKERS = ("<tool_response>", "</tool_response>")


class Thinking(Enum):
    """Whether a reply begins with reasoning."""

    NO = auto()
    MAYBE = auto()  # if it begins with THINK
    YES = auto()


def thinking_after(prompt: str, prefill: str, reasoning_parser: str | None) -> Thinking:
    """`prefill` is the start of the reply, where the client wrote that."""
    if reasoning_parser is None or END_THINK in prefill or prompt.rstrip().endswith(END_THINK):
        return Thinking.NO
    if THINK in prefill or prompt.rstrip().endswith(THINK):
        return Thinking.YES
    if prefill:
        return Thinking.NO
    return Thinking.MAYBE if reasoning_parser == "qwen3" else Thinking.YES


def to_json(value: Any) -> str:
    """As chat templates write JSON, and so as models have learnt it."""
    return json.dumps(value, ensure_ascii=False)
