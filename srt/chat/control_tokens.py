"""Which tokens steer a chat, and who may write them.

The template's own spellings of them are marked before it runs, and only marks become control
tokens. Whatever else reaches the prompt is text.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from srt.chat.formats import REPLY_MARKERS, RESULT_MARKERS
from srt.chat.tool_text import Message
from srt.errors import RequestError
from srt.tokenization.marked_text import ANY_MARK, MarkedTokenizer, Marks, Replacer
from srt.tokenization.model_tokenizer import ModelTokenizer

# In brackets, or between signs such as ◁ and ▷. Other added tokens, such as words and runs of
# spaces, are part of the vocabulary.
_MARKER = re.compile(r"[<\[].+[>\]]|[^\w\s!-~].*\w.*[^\w\s!-~]")
# Special tokens that end no turn, such as Mistral's [TOOL_CALLS] and [THINK].
_OF_REPLIES = re.compile("think|tool.?call", re.IGNORECASE)

# What the template writes for sample chats, once `mark` has been applied to its source.
Samples = Callable[[Replacer], str]


class ControlTokens:
    def __init__(
        self, tokenizer: ModelTokenizer, source: str, turns: Samples, calls: Samples
    ) -> None:
        """`turns` shows every role, and `calls` shows tools on offer and in use."""
        added = tokenizer.backend.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special}
        markers = {token.content for token in added if _MARKER.fullmatch(token.content)}
        literals = [source, *tokenizer.named_tokens.values(), *REPLY_MARKERS, *RESULT_MARKERS]
        written = _found(markers, "\n".join(literals))
        # A token cannot be marked beforehand if the template puts it together, as in
        # '<|' + role + '|>', or if it looks like Jinja's own words. Clients' spellings of those
        # are hidden from the template instead.
        mark = Marks(written).marker(written)
        assembled = _found(special | markers, turns(mark) + calls(mark))

        marks = Marks(written | assembled)
        self.mark = marks.marker(written)
        self.mark_assembled = marks.marker(assembled)
        self.unmark = marks.unmark
        self.encode = MarkedTokenizer(
            tokenizer.backend, special | written | assembled, marks
        ).encode

        hidden = {it: marks.as_text[it] for it in assembled}
        between_turns = _found(written, self.unmark(turns(self.mark))) | {*RESULT_MARKERS}
        within_turns = (written - special) | {*filter(_OF_REPLIES.search, written)}
        in_replies = (within_turns - between_turns) | (written & {*REPLY_MARKERS})
        self._text = Replacer(hidden)
        self._reply = Replacer(hidden | {it: marks.as_token[it] for it in in_replies})

    def as_text(self, value: Any) -> Any:
        """A client's JSON, ready for the template."""
        return _map_strings(value, self._text)

    def as_turn(self, message: Message) -> Message:
        """As `as_text`, but an assistant's own words keep their reasoning and call markers."""
        own = ("content", "reasoning_content") if message["role"] == "assistant" else ()
        return {
            key: _map_strings(value, self._reply if key in own else self._text)
            for key, value in message.items()
        }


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
