"""Grammars, in llguidance's Lark, for replies that hold tool calls or begin with reasoning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from srt.chat.formats import END_THINK, THINK, Thinking, ToolFormat, to_json
from srt.sampling.grammar import JSON_STYLE

_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may make."""

    tools: Sequence[Tool] = ()
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        is_limited = self.required or not self.parallel or any(tool.strict for tool in self.tools)
        return bool(self.tools) and is_limited


class ReplyGrammar:
    def __init__(self, form: ToolFormat, added_token_ids: Mapping[str, int]) -> None:
        self._form = form
        self._added_token_ids = added_token_ids

    def write(self, thinking: Thinking, calling: Calling, schema: dict[str, Any] | None) -> str:
        """`schema` is for a reply that makes no call. Without one, that is free text."""
        rules = {"start": "answer"}
        if thinking is not Thinking.NO:
            rules |= self._text_through("thought", END_THINK)
            opening = self._marker(THINK)
            thought = "thought /\\n{1,2}/?"
            if thinking is Thinking.MAYBE:
                rules["start"] = f"({opening} {thought})? answer"
            else:  # an opening that is not a token of its own is just more text
                repeated = f"{opening}? " if THINK in self._added_token_ids else ""
                rules["start"] = f"{repeated}{thought} answer"

        answers = []
        if calling.tools:
            rules |= self._call_rules(calling)
            answers.append("calls")
        if schema is not None and not calling.required:
            rules["content"] = _json_rule(schema, {})
            answers.append("content")
        elif not calling.required:
            rules |= self._free_text_rules()
            answers = ["free"]
        rules["answer"] = " | ".join(answers)
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def _call_rules(self, calling: Calling) -> dict[str, str]:
        form, rules, calls = self._form, {}, []
        for i, tool in enumerate(calling.tools):
            # Like OpenAI, we promise all of a schema only for a strict tool.
            options = {} if tool.strict else {"lenient": True, "coerce_one_of": True}
            rules[f"arguments{i}"] = _json_rule(_arguments_schema(tool.parameters), options)
            calls.append(f'{to_json(form.call_head(tool.name))} arguments{i} "}}"')
        rules["object"] = " | ".join(calls)
        opening, separator = self._marker(form.opening), to_json(form.separator)
        if form.closing:
            rules["call"] = f'"\\n" object "\\n" {self._marker(form.closing)}'
            more = f"({separator} {opening} call)*"
        else:
            rules["call"] = "object"
            more = f"({separator} call)*"
            opening = f"{opening}?" if form.opening in self._added_token_ids else ""
        rules["opened"] = f"call {more}" if calling.parallel else "call"
        rules["calls"] = f"{opening} opened"
        return rules

    def _free_text_rules(self) -> dict[str, str]:
        """Any text, until it opens a call."""
        form = self._form
        if form.closing:
            rules = self._text_through("preamble", form.opening)
            return rules | {"free": f"{_ANY_TEXT} | preamble opened"}
        return {"free": "calls | /\\s*[^\\s{](?s:.*)/"}

    def _text_through(self, name: str, marker: str) -> dict[str, str]:
        if marker in self._added_token_ids:
            return {name: f"{_ANY_TEXT} {self._marker(marker)}"}
        return {f"{name}[lazy]": f"{_ANY_TEXT} {to_json(marker)}"}

    def _marker(self, marker: str) -> str:
        """A marker with a token of its own must be that token, and not its letters."""
        token_id = self._added_token_ids.get(marker)
        return to_json(marker) if token_id is None else f"<[{token_id}]>"


def _json_rule(schema: dict[str, Any], options: dict[str, bool]) -> str:
    return f"%json {to_json({'x-guidance': JSON_STYLE | options} | schema)}"


def _arguments_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it declares, unless its schema says otherwise."""
    schema = {"type": "object"} | parameters
    declared, required = parameters.get("properties", {}), parameters.get("required", [])
    if (
        parameters.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "minProperties"))
        and isinstance(declared, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in declared for name in required)
    ):
        return {"additionalProperties": False} | schema
    return schema
