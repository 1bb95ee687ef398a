"""Renders a conversation with the model's chat template, in transformers' Jinja sandbox."""

import inspect
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from srt.chat.formats import HERMES, LLAMA3, TOOL_FORMATS, ToolFormat
from srt.chat.tool_text import (
    Message,
    with_calls_as_text,
    with_results_as_text,
    with_tools_described,
)
from srt.errors import LaunchError, RequestError
from srt.text_files import read_pieces

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_BUILT_IN = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama-3-instruct": (
        "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        "\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}{% if add_generation_prompt %}"
        "<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
    ),
}

# A template is a program, so the way to learn what it does with tools is to show it some.
_RULE: Message = {"role": "system", "content": "probe_rule"}
_QUESTION: Message = {"role": "user", "content": "probe_question"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_SIGNS = {
    HERMES: re.compile(r"<tool_call>\s*\[?\s*\{"),
    LLAMA3: re.compile(r'"name": "probe_call0",\s*"parameters":'),
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", choice: str | None, tool_call_parser: str | None
    ) -> None:
        """`choice` is --chat-template."""
        self._tokenizer = tokenizer
        own = tokenizer.chat_template or ""
        named = own if isinstance(own, dict) else {}
        self._chosen = None if choice is None else _find_template(choice, _BUILT_IN | named)
        self._source = self._chosen or "".join(named.values() or own)
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}
        if choice is not None:
            self._check_chosen(choice)

        offer, one_call, two_calls = (self._probe(_history(calls)) for calls in range(3))
        signed = (form for form, sign in _SIGNS.items() if sign.search(offer + one_call))
        form = TOOL_FORMATS[tool_call_parser] if tool_call_parser else next(signed, None)
        self.tool_format: ToolFormat = form or HERMES
        # A template's own way with tools is of no use if it teaches calls that we cannot read.
        self._shows_tools = form is not None and "probe_tool" in offer
        self._shows_call = form is not None and "probe_call0" in one_call
        self._shows_calls = self._shows_call and "probe_call1" in two_calls
        self._shows_results = self._shows_call and "probe_result" in one_call
        self._has_system_role = _RULE["content"] in self._probe([_RULE, _QUESTION])
        if self._source:
            where = "by the chat template" if self._shows_tools else "by the server"
            logger.info("Tools are described %s, and called as %s", where, self.tool_format.name)

    def mentions(self, word: str) -> bool:
        return word in self._source

    def render(self, chat: Chat) -> str:
        if not self._source:
            raise RequestError(
                "messages",
                "the model has no chat template; use /v1/completions, or give --chat-template",
            )
        # These would reach transformers and not the template. One of them replaces the template.
        if reserved := sorted(self._reserved & chat.variables.keys()):
            raise RequestError(f"chat_template_kwargs.{reserved[0]}", "is set by the server")
        messages = [self._as_understood(message) for message in chat.messages]
        if not self._shows_results:
            messages = with_results_as_text(messages)
        tools = chat.tools
        if tools and not self._shows_tools:
            messages = with_tools_described(
                messages, tools, self.tool_format, self._has_system_role
            )
            tools = []
        try:
            return self._apply(
                messages,
                tools=tools or None,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error)[:500]
            raise RequestError("messages", f"the chat template refused them: {cause}") from error

    def _as_understood(self, message: Message) -> Message:
        if message["role"] == "developer" and not self.mentions("developer"):
            return message | {"role": "system"}
        calls = message.get("tool_calls")
        if calls and not (self._shows_call if len(calls) == 1 else self._shows_calls):
            return with_calls_as_text(message, self.tool_format)
        return message

    def _apply(self, messages: list[Message], **options: Any) -> str:
        text = self._tokenizer.apply_chat_template(
            messages, chat_template=self._chosen, tokenize=False, **options
        )
        assert isinstance(text, str)
        return text

    def _probe(self, messages: list[Message]) -> str:
        """The prompt with one tool on offer. Empty if the template refuses it."""
        try:
            return self._apply(messages, tools=[_TOOL], add_generation_prompt=True)
        except Exception:
            return ""

    def _check_chosen(self, choice: str) -> None:
        try:
            text = self._apply([_QUESTION], add_generation_prompt=True)
        except jinja2.TemplateSyntaxError as error:
            raise LaunchError(
                f"--chat-template {choice}, line {error.lineno}: {error.message}"
            ) from error
        except Exception as error:
            if type(error) is jinja2.TemplateError:  # from raise_exception: it wants other messages
                return
            raise LaunchError(f"--chat-template {choice} fails on one message: {error}") from error
        if _QUESTION["content"] not in text:
            raise LaunchError(
                f"--chat-template {choice} leaves out the user's message. "
                "Give a Jinja template that writes `messages`."
            )


def _history(num_calls: int) -> list[Message]:
    calls = [
        {
            "id": f"probe000{i}",  # Mistral's templates insist on nine characters
            "type": "function",
            "function": {"name": f"probe_call{i}", "arguments": {"a": 1}},
        }
        for i in range(num_calls)
    ]
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    results = [{"role": "tool", "content": "probe_result", "tool_call_id": c["id"]} for c in calls]
    return [_QUESTION, reply, *results] if calls else [_QUESTION]


def _find_template(choice: str, named: dict[str, str]) -> str:
    if choice in named:
        return named[choice]
    path = Path(choice).expanduser()
    if path.suffix == ".json" or not path.exists():
        names = ", ".join(sorted(named))
        raise LaunchError(f"--chat-template {choice} is not a Jinja file, nor one of {names}.")
    if source := "".join(read_pieces(path)):
        return source
    raise LaunchError(f"--chat-template {choice} is empty.")
