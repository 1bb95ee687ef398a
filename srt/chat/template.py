"""Renders a conversation with the model's chat template, and makes up for what that drops."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2

from srt.chat import exchanges, histories
from srt.chat.control_tokens import ControlTokens, Inputs
from srt.chat.formats import CALL_FORMATS, REASONING_FORMATS
from srt.chat.prefaces import render_with_prefaces
from srt.chat.reasoning_text import with_reasoning_kept, with_reasoning_under
from srt.chat.renderer import QUESTION, Renderer, Tools
from srt.chat.request import Chat, Message
from srt.chat.respelling import Escapes
from srt.chat.tool_text import (
    SYSTEM_ROLES,
    with_calls_as_text,
    with_results_as_text,
    with_tools_described,
)
from srt.chat.traits import TOOL, TURNS, Traits, history
from srt.errors import LaunchError, RequestError
from srt.tokenization.limits import check_fits
from srt.tokenization.model_tokenizer import ModelTokenizer
from srt.utils.text_files import read_pieces

_Render = Callable[[list[Message], Tools], str]  # with one request's variables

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

_FALLBACK_FORMAT = "hermes"  # which the server teaches, if a template teaches none that we read
_SCHEMA_KEYWORDS = ("description", "type", "properties", "required", "nullable")
# Text to a template, which is then taken out of the prompt. It sorts before letters.
_BLANK = f"0{secrets.token_hex(16)}"


class ChatTemplate:
    def __init__(
        self,
        tokenizer: ModelTokenizer,
        choice: str | None = None,
        tool_call_parser: str | None = None,
        reasoning_parser: str = "auto",
        default_variables: dict[str, Any] | None = None,
    ) -> None:
        """`choice` is --chat-template. A parser that is not named is detected."""
        sources = template_sources(tokenizer, choice)
        self._source = "".join(sources.values())

        def marked_by(mark: Callable[[str], str]) -> Renderer:
            return Renderer(sources, tokenizer.named_tokens, mark)

        plain = marked_by(str)
        if choice is not None:
            _check_chosen(plain, choice)
        self.tokenizer = tokenizer

        detected = next(
            (name for name, it in REASONING_FORMATS.items() if it.detect(self._source)), ""
        )
        named = detected if reasoning_parser == "auto" else reasoning_parser
        self.reasoning_parser = named if named in REASONING_FORMATS else None
        self.reasoning_format = REASONING_FORMATS.get(named)
        # What the model writes, even if that is not to be set apart.
        self.own_reasoning = self.reasoning_format or REASONING_FORMATS.get(detected)

        sample = "".join(plain.probe(history(calls), [TOOL]) for calls in range(2))
        found = (name for name, it in CALL_FORMATS.items() if it.detect(sample))
        known = tool_call_parser or next(found, None)
        self.tool_call_parser = known or _FALLBACK_FORMAT
        self.call_format = CALL_FORMATS[self.tool_call_parser].as_in(sample)
        self._traits = Traits(plain, has_known_calls=known is not None)
        self.shows_tools = self._traits.shows_tools
        self.escapes = Escapes(self.call_format.has_escapes, self._traits.escapes_results)

        self.controls = ControlTokens(
            tokenizer,
            self._source,
            turns=lambda mark: "".join(map(marked_by(mark).probe, TURNS)),
            calls=lambda mark: marked_by(mark).probe(history(1), [TOOL]),
            own_formats=[it for it in (self.call_format, self.own_reasoning) if it],
        )
        self._renderer = marked_by(self.controls.mark)

        self._default_variables = default_variables or {}
        if reserved := sorted(plain.reserved_names & self._default_variables.keys()):
            raise LaunchError(f"--default-chat-template-kwargs: the server sets {reserved[0]}.")
        try:
            self.variables({})
        except RequestError as error:
            raise LaunchError(f"--default-chat-template-kwargs: {error}.") from error

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def mentions(self, word: str) -> bool:
        return word in self._source

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """A request's, with the launch's. Raises RequestError."""
        variables = self._default_variables | given
        return self.own_reasoning.variables(variables) if self.own_reasoning else variables

    def end_ids(self, named: Iterable[int | None]) -> set[int]:
        """The tokens that end a reply, from those that the model's files name."""
        form, id_of = self.call_format, self.tokenizer.added_token_ids.get
        ends = {*named, *map(id_of, form.end_tokens)} - {*map(id_of, form.inner_tokens)}
        return {it for it in ends if it is not None}

    def encode(self, chat: Chat, max_tokens: int) -> tuple[str, list[int]]:
        """The prompt's text and its ids."""
        controls, marked = self.controls, self.render(chat)
        check_fits(marked, "messages", max_tokens, lambda part: controls.encode(part).ids)
        return controls.unmark(marked), controls.encode(marked).ids

    def render(self, chat: Chat) -> str:
        """The prompt as marked text, which `controls` encodes or unmarks."""
        if not self.exists:
            raise RequestError(
                "messages",
                "the model has no chat template; use /v1/completions, or give --chat-template",
            )
        # These would reach transformers and not the template. One of them replaces the template.
        if reserved := sorted(self._renderer.reserved_names & chat.variables.keys()):
            raise RequestError(f"chat_template_kwargs.{reserved[0]}", "is set by the server")
        return self.controls.marked_prompt(lambda inputs: self._render(chat, inputs))

    def _render(self, chat: Chat, inputs: Inputs) -> str:
        """What the template would drop is written into the messages, with the server's markers."""
        options = inputs.as_text(chat.variables) | {
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "continue_final_message": chat.continue_final_message,
        }

        traits, mark = self._traits, self.controls.mark

        def render(messages: list[Message], tools: Tools) -> str:
            def run(turns: list[Message]) -> str:
                if self.call_format.has_json_results and traits.escapes_results:
                    turns = [*map(exchanges.with_json_result_parsed, turns)]
                return self._renderer.render(turns, tools=tools or None, **options)

            errors = []
            for version in self._versions(messages):
                try:
                    prompt = render_with_prefaces(run, version, self.call_format, mark)
                    return prompt.replace(_BLANK, "")
                except Exception as error:  # a template is a program, and may raise anything
                    errors.append(error)
            cause = self.controls.unmark(str(errors[-1])[:500])
            problem = f"the chat template refused them: {cause}"
            raise RequestError("messages", problem) from errors[-1]

        tools = inputs.as_text([tool.for_template() for tool in chat.tools])
        if traits.needs_whole_tools:
            tools = [it | {"function": _completed(it["function"])} for it in tools]
        shown = _with_blanks_in_keys(tools) if traits.drops_keyword_arguments else tools
        messages = self._as_understood([*map(inputs.as_turn, chat.messages)])
        if tools and traits.mistakes_first_turn:
            messages = histories.with_question_first(messages)
        if tools and not (traits.shows_tools and _keeps_tools(render, messages, shown)):
            instruction = mark(self.call_format.instruction)
            messages = with_tools_described(messages, tools, instruction, traits.has_system_role)
            shown = []
        if traits.drops_rule_after_call:
            messages = histories.with_rule_in_last_question(histories.with_one_rule(messages))
        if form := self.reasoning_format:
            messages = with_reasoning_kept(lambda it: render(it, shown), messages, form, mark)
        return render(_with_system_messages_kept(render, messages, shown), shown)

    def _versions(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The history as it is, and then in forms that ask less and less of a template."""
        has_system_role = self._traits.has_system_role
        yield messages
        yield (ordered := histories.alternating(messages, has_system_role))
        if len(answered := histories.with_every_question_answered(ordered, _BLANK)) > len(ordered):
            yield answered
        form, mark = self.call_format, self.controls.mark
        turns = [
            with_calls_as_text(it, form, mark) if "tool_calls" in it else it for it in messages
        ]
        yield histories.alternating(with_results_as_text(turns, mark), has_system_role)

    def _as_understood(self, messages: list[Message]) -> list[Message]:
        traits, mark = self._traits, self.controls.mark
        if self.mentions("tool_call_id"):
            messages = exchanges.with_matching_ids(messages, traits.needs_short_ids)
        if traits.shows_call and not self.call_format.is_parallel:
            messages = exchanges.with_one_call_a_turn(messages)
        messages = [*map(self._turn_as_understood, messages)]
        if traits.drops_second_rule:
            messages = histories.with_one_rule(messages)
        if traits.refuses_late_system:
            messages[1:] = [
                it | {"role": "user"} if it["role"] == "system" else it for it in messages[1:]
            ]
        if not traits.shows_results:
            return with_results_as_text(messages, mark)
        if not traits.shows_stray_results:
            return exchanges.with_stray_results_as_text(messages, mark)
        return messages

    def _turn_as_understood(self, message: Message) -> Message:
        message = with_reasoning_under(self._traits.reasoning_key, message)
        if message["role"] == "developer" and not self.mentions("developer"):
            return message | {"role": "system"}
        if message.get("tool_calls") and not self._can_show(message):
            return with_calls_as_text(message, self.call_format, self.controls.mark)
        return message

    def _can_show(self, reply: Message) -> bool:
        traits, calls = self._traits, reply["tool_calls"]
        has_room_for_text = traits.shows_text_beside_call or self.call_format.has_prefaces
        if reply["content"].strip() and not has_room_for_text:
            return False
        is_broken = any(isinstance(it["function"]["arguments"], str) for it in calls)
        if is_broken and not traits.shows_broken_call:
            return False
        return traits.shows_call if len(calls) == 1 else traits.shows_calls


def _keeps_tools(render: _Render, messages: list[Message], tools: Tools) -> bool:
    """This can depend on the request: SmolLM3's template drops them under `/system_override`."""
    tag = f"probe_{secrets.token_hex(8)}"
    tagged = TOOL | {"function": TOOL["function"] | {"name": tag}}
    try:
        return tag in render(messages, [*tools, tagged])
    except RequestError:  # Hermes 3's fails on many a schema
        return False


def _completed(function: dict[str, Any]) -> dict[str, Any]:
    parameters = function.get("parameters", {})
    filled = parameters | {"properties": parameters.get("properties", {})}
    return function | {"description": function.get("description", ""), "parameters": filled}


def _with_blanks_in_keys(node: Any) -> Any:
    """So that no argument, at any depth, has the name of a schema's keyword."""
    if isinstance(node, list):
        return [*map(_with_blanks_in_keys, node)]
    if not isinstance(node, dict):
        return node
    copy = {key: _with_blanks_in_keys(it) for key, it in node.items() if key != "properties"}
    if not isinstance(declared := node.get("properties"), dict):
        return node | copy
    blanks = dict.fromkeys(_SCHEMA_KEYWORDS, _BLANK)
    renamed = {key + blanks.get(key, ""): _with_blanks_in_keys(it) for key, it in declared.items()}
    return node | copy | {"properties": renamed}


def _with_system_messages_kept(
    render: _Render, messages: list[Message], tools: Tools
) -> list[Message]:
    """Many templates read only the first. Each that would be dropped becomes a user's turn."""
    tag = f"probe_{secrets.token_hex(8)}"
    tagged = {
        index: message | {"content": f"{message['content']} {tag}_{index}_"}
        for index, message in enumerate(messages)
        if message["role"] in SYSTEM_ROLES and message["content"]
    }
    if not tagged:
        return messages
    sample = render([tagged.get(index, it) for index, it in enumerate(messages)], tools)
    dropped = tagged.keys() - map(int, re.findall(rf"{tag}_(\d+)_", sample))
    return [it | {"role": "user"} if index in dropped else it for index, it in enumerate(messages)]


def _check_chosen(renderer: Renderer, choice: str) -> None:
    try:
        text = renderer.render([QUESTION], add_generation_prompt=True)
    except jinja2.TemplateSyntaxError as error:
        raise LaunchError(
            f"--chat-template {choice}, line {error.lineno}: {error.message}"
        ) from error
    except Exception as error:
        if type(error) is jinja2.TemplateError:  # from raise_exception: it wants other messages
            return
        raise LaunchError(f"--chat-template {choice} fails on one message: {error}") from error
    if QUESTION["content"] not in text:
        raise LaunchError(
            f"--chat-template {choice} leaves out the user's message. "
            "Give a Jinja template that writes `messages`."
        )


def template_sources(tokenizer: ModelTokenizer, choice: str | None) -> dict[str, str]:
    """By name. `choice` is --chat-template."""
    sources = tokenizer.chat_templates
    return sources if choice is None else {"default": _find_template(choice, _BUILT_IN | sources)}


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
