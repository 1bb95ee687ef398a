"""Learns from a model's chat template how it marks turns, for a draft with another template."""

import os
import re
from collections.abc import Iterable

from srt.chat.control_tokens import MARKER
from srt.chat.renderer import QUESTION, Renderer
from srt.chat.request import Message
from srt.chat.template import template_sources
from srt.chat.traits import ANSWER, RULE
from srt.tokenization.model_tokenizer import ModelTokenizer
from srt.tokenization.spelling import Vocabulary, spell_control
from srt.tokenization.translation import Dialect, Joint

_FOLLOW_UP: Message = {"role": "user", "content": "probe_follow_up"}
_REASONING = re.compile("think|channel|thought", re.IGNORECASE)
# From the first control token to the last, and the name of a role after that.
_MARKED = re.compile(r"[^\x00-\xff](.*[^\x00-\xff])?(\w*\n+)?", re.DOTALL | re.ASCII)
_MAX_PLAIN_JOINT = 32  # bytes; a longer one holds more than markers


def read_dialect(
    tokenizer: ModelTokenizer, vocab_size: int, eos_ids: Iterable[int], choice: str | None = None
) -> Dialect:
    """`choice` is --chat-template."""
    ends = [it for it in (tokenizer.named_id("eos_token"), *eos_ids) if it is not None]
    added = tokenizer.added_token_ids
    markers = {it for name, it in added.items() if MARKER.fullmatch(name) or it in ends}
    vocabulary = Vocabulary(tokenizer.backend, vocab_size, markers | tokenizer.special_ids)
    controls = vocabulary.controls.values()
    bos = [it for it in tokenizer.encode("")[:1] if it in controls and it not in ends]
    joints = {Joint.START: vocabulary.join(bos)}
    if sources := template_sources(tokenizer, choice):
        joints |= _joints(Renderer(sources, tokenizer.named_tokens, str), tokenizer, vocabulary)
    after_answer = joints.get(Joint.ASSISTANT_USER, "")
    ends.sort(key=lambda it: spell_control(it) not in after_answer)
    return Dialect(vocabulary, joints, [it for it in ends if it in controls])


def _joints(
    renderer: Renderer, tokenizer: ModelTokenizer, vocabulary: Vocabulary
) -> dict[Joint, str]:
    reasoning = [spell_control(it) for n, it in vocabulary.controls.items() if _REASONING.search(n)]

    def around(*messages: Message) -> list[str]:
        """What is before each message, and after the last."""
        words = "|".join(str(it["content"]) for it in messages)
        token_ids = tokenizer.encode(renderer.probe([*messages]), add_special_tokens=False)
        parts = re.split(words, vocabulary.join(it for it in token_ids if it < len(vocabulary)))
        return parts if len(parts) == len(messages) + 1 else []

    def trimmed(joint: str) -> str:
        """Without what may differ from one chat to the next, such as a date or reasoning."""
        for tag in reasoning:
            joint = joint.partition(tag)[0]
        match = _MARKED.search(joint)
        return match[0] if match and len(joint) > _MAX_PLAIN_JOINT else joint

    if not (turns := around(QUESTION, ANSWER, _FOLLOW_UP)):
        return {}
    start, to_answer, to_question, to_reply = turns
    either = os.path.commonprefix([to_answer, to_reply])  # noqa: RUF071
    joints = {
        Joint.START_USER: start,
        Joint.USER_ASSISTANT: trimmed(either),
        Joint.ASSISTANT_USER: to_question,
    }
    # With no system role, its text opens the user's turn.
    to_rule, after_rule, _ = around(RULE, QUESTION) or [start, "\n\n", ""]
    return joints | {Joint.START_SYSTEM: trimmed(to_rule), Joint.SYSTEM_USER: trimmed(after_rule)}
