"""Which tokens steer a chat, and who may write them.

The template's own spellings of them are marked before it runs, and only marks become control
tokens. Whatever else reaches the prompt is text.
"""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from srt.chat.formats import CALL_FORMATS, REASONING_FORMATS
from srt.chat.formats.base import Format
from srt.chat.request import Message
from srt.chat.tool_text import RESULT_MARKERS
from srt.errors import RequestError
from srt.tokenization.marked_text import ANY_MARK, MarkedTokenizer, Marks, Replacer
from srt.tokenization.model_tokenizer import ModelTokenizer

# In brackets, or between signs such as ◁ and ▷. Other added tokens, such as words and runs of
# spaces, are part of the vocabulary.
MARKER = re.compile(r"[<\[].+[>\]]|[^\w\s!-~].*\w.*[^\w\s!-~]")
# Special tokens that end no turn, such as Mistral's [TOOL_CALLS] and [THINK].
_OF_REPLIES = re.compile("think|tool.?call", re.IGNORECASE)

# What the template writes for sample chats, once `mark` has been applied to its source.
Samples = Callable[[Replacer], str]


@dataclass(frozen=True)
class Inputs:
    """Prepares a client's JSON for the template."""

    text: Replacer
    reply: Replacer

    def as_text(self, value: Any) -> Any:
        return _map_strings(value, self.text)

    def as_turn(self, message: Message) -> Message:
        """As `as_text`, but an assistant's own words keep their reasoning and call markers."""
        own = ("content", "reasoning_content") if message["role"] == "assistant" else ()
        return {
            key: _map_strings(value, self.reply if key in own else self.text)
            for key, value in message.items()
        }


class ControlTokens:
    def __init__(
        self,
        tokenizer: ModelTokenizer,
        source: str,
        turns: Samples,
        calls: Samples,
        own_formats: Collection[Format],
    ) -> None:
        """`turns` shows every role, and `calls` shows tools on offer and in use."""
        # Whether an assistant's earlier text may hold any control token.
        self.keeps_markers = all(it.is_kept_in_text for it in own_formats)
        added = tokenizer.backend.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special}
        markers = {token.content for token in added if MARKER.fullmatch(token.content)}
        formats = [*CALL_FORMATS.values(), *REASONING_FORMATS.values()]
        of_formats = {marker for it in formats if it.is_kept_in_text for marker in it.markers}
        literals = [source, *tokenizer.named_tokens.values(), *RESULT_MARKERS]
        literals += [*of_formats, *(marker for it in own_formats for marker in it.markers)]
        written = _found(markers, "\n".join(literals))
        # A token cannot be marked beforehand if the template puts it together, as in
        # '<|' + role + '|>', or if it looks like Jinja's own words. Clients' spellings of those
        # are hidden from the template instead.
        mark = Marks(written).marker(written)
        assembled = _found(special | markers, turns(mark) + calls(mark))
        signs = {sign for it in assembled for sign in it if not (sign.isalnum() or sign.isspace())}

        marks = Marks(written | assembled | signs)
        self.mark = marks.marker(written)
        self.unmark = marks.unmark
        self.encode = MarkedTokenizer(
            tokenizer.backend, special | written | assembled, marks
        ).encode
        self._mark_assembled = marks.marker(assembled)
        self._token_marks = frozenset(marks.as_token.values())

        between_turns = _found(written, self.unmark(turns(self.mark))) | {*RESULT_MARKERS}
        within_turns = (written - special) | {*filter(_OF_REPLIES.search, written)}
        in_replies = (within_turns - between_turns) | (written & of_formats)
        kept = {it: marks.as_token[it] for it in in_replies if self.keeps_markers}

        def hiding(spellings: set[str]) -> Inputs:
            hidden = {it: marks.as_text[it] for it in spellings}
            return Inputs(Replacer(hidden), Replacer(hidden | kept))

        self._inputs = hiding(assembled)
        self._inputs_without_signs = hiding(assembled | signs) if signs else None

    def marked_prompt(self, render: Callable[[Inputs], str]) -> str:
        """`render` runs the marked template, on a client's values as `Inputs` prepares them."""
        prompt = self._mark_assembled(render(self._inputs))
        if self._inputs_without_signs is None:
            return prompt
        # The template may have joined harmless pieces into a token. With every sign hidden it
        # cannot, but that prompt is the second choice: a template may write a mark as an escape.
        guarded = self._mark_assembled(render(self._inputs_without_signs))
        return prompt if self._tokens_in(prompt) == self._tokens_in(guarded) else guarded

    def _tokens_in(self, marked: str) -> list[str]:
        return [mark for mark in ANY_MARK.findall(marked) if mark in self._token_marks]


def _found(spellings: Iterable[str], text: str) -> set[str]:
    return {spelling for spelling in spellings if spelling in text}


def _map_strings(value: Any, change: Replacer) -> Any:
    match value:
        case str():
            if ANY_MARK.search(value):
                raise RequestError("messages", "hold a lone surrogate, which is not text")
            return change(value)
        case list():
            return [_map_strings(item, change) for item in value]
        case dict():
            return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    return value
