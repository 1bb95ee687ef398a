"""Shows a target's text to a draft with another tokenizer and chat template, and reads it back."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from srt.tokenization.marked_text import Replacer
from srt.tokenization.spelling import Vocabulary, spell, spell_control


class Joint(Enum):
    """What a chat template writes before a message, or between two. Of two that are spelled alike,
    the earlier is meant."""

    START = auto()  # of any text: a BOS, or nothing
    START_USER = auto()
    START_SYSTEM = auto()
    USER_ASSISTANT = auto()
    ASSISTANT_USER = auto()
    SYSTEM_USER = auto()


_STARTS = (Joint.START, Joint.START_SYSTEM, Joint.START_USER)
_AFTER_CONTROL = re.compile(r"(?<=[^\x00-\xff])(\\ |(?!\Z))")  # in an escaped spelling


@dataclass(frozen=True)
class Dialect:
    """How one model writes a conversation."""

    vocabulary: Vocabulary
    joints: dict[Joint, str]  # their spellings
    end_ids: Sequence[int]  # the one that ends a turn comes first


class Translated(NamedTuple):
    ids: list[int]  # the draft's
    owners: list[int]  # for each, the index of the target's token that holds its last byte


class Translation:
    """A control token becomes the other's of the same name, or its end of turn, or else text."""

    def __init__(self, target: Dialect, draft: Dialect) -> None:
        self.target, self.draft = target.vocabulary, draft.vocabulary
        shown = _control_spellings(target, draft)
        as_text = {name: it for name, it in self.target.controls.items() if it not in shown}
        self._to_draft = _table(self.target, shown)
        self._to_target = _table(self.draft, _control_spellings(draft, target))
        self._from_text = Replacer({spell(name): spell_control(it) for name, it in as_text.items()})

        marked = {joint for joint, it in target.joints.items() if it.strip()}
        system, user = (target.joints.get(it, "") for it in (Joint.START_SYSTEM, Joint.START_USER))
        if system not in ("", user) and user.startswith(system):
            marked.remove(Joint.START_USER)  # a default system prompt, which helps the draft too
        shared = {Joint.START, *marked} & draft.joints.keys()
        joints = sorted(shared, key=lambda it: (-len(target.joints[it]), it.value))
        self._joints = re.compile("|".join(_pattern(it, target.joints[it]) for it in joints))
        self._draft_joints = draft.joints
        # By the draft's id, the target's token that is the same, or -1.
        known = self.target.ids
        self.target_ids = np.array(
            [known.get(self.to_target(it), -1) for it in self.draft.spellings], np.int64
        )

    def to_draft(self, spelling: str) -> str:
        """Token by token, which does for an answer."""
        return self.draft.spellable(spelling.translate(self._to_draft))

    def to_target(self, spelling: str) -> str:
        return self._from_text(spelling.translate(self._to_target))

    def spelling(self, target_id: int) -> list[int]:
        return self.draft.encode(self.to_draft(self.target.spellings[target_id]))

    def first_ids(self) -> np.ndarray:
        """By the target's id, the draft's longest token that it starts with, or -1."""
        known = self.draft.ids

        def first(spelling: str) -> int:
            while spelling and spelling not in known:
                spelling = spelling[:-1]
            return known.get(spelling, -1)

        shown = (it.translate(self._to_draft) for it in self.target.spellings)
        return np.array([*map(first, shown)], np.int64)

    def pieces(self, target_ids: Sequence[int]) -> list[str]:
        """For each token of a whole text, what the draft sees. It has its own joints."""
        pieces = [self.target.spellings[it] for it in target_ids]
        text, ends = "".join(pieces), [*accumulate(map(len, pieces))]
        pieces = [*map(self.to_draft, pieces)]
        matches = [*self._joints.finditer(text)] if pieces else []
        joints = [Joint[it.lastgroup or ""] for it in matches]
        if joints[:2] == [Joint.START_SYSTEM, Joint.ASSISTANT_USER]:
            joints[1] = Joint.SYSTEM_USER
        for match, joint in zip(matches[::-1], joints[::-1], strict=True):
            first = min(bisect_left(ends, match.start() + 1), len(ends) - 1)
            last = max(bisect_left(ends, match.end()), first)
            start = ends[first - 1] if first else 0
            # What follows the match in its last token may have been replaced already.
            inside = self.to_draft(text[ends[last - 1] if last else 0 : match.end()])
            before, after = self.to_draft(text[start : match.start()]), pieces[last][len(inside) :]
            whole = before + self._draft_joints[joint] + after
            pieces[first : last + 1] = [whole, *[""] * (last - first)]
        return pieces

    def translate(self, target_ids: Sequence[int]) -> Translated:
        pieces = self.pieces(target_ids)
        ids, target_ends = self.draft.encode("".join(pieces)), [*accumulate(map(len, pieces))]
        ends = accumulate(len(self.draft.spellings[it]) for it in ids)
        return Translated(ids, [bisect_left(target_ends, end) for end in ends])


def _control_spellings(source: Dialect, other: Dialect) -> dict[int, str]:
    """Of those of `source`'s control tokens that `other` has one for."""
    theirs = other.vocabulary.controls
    ids = {it: theirs[name] for name, it in source.vocabulary.controls.items() if name in theirs}
    if other.end_ids:
        ids = dict.fromkeys(source.end_ids, other.end_ids[0]) | ids
        ids |= dict.fromkeys(source.end_ids[:1], other.end_ids[0])
    return {own: spell_control(it) for own, it in ids.items()}


def _table(vocabulary: Vocabulary, known: dict[int, str]) -> dict[int, str]:
    """For `str.translate`. A control token that is not `known` becomes its name."""
    controls = vocabulary.controls.items()
    return {ord(spell_control(it)): known.get(it, spell(name)) for name, it in controls}


def _pattern(joint: Joint, spelling: str) -> str:
    """Whether SentencePiece puts a space after a control token depends on how it is called."""
    letters = _AFTER_CONTROL.sub(lambda _: " ?", re.escape(spelling))
    start = r"\A" if joint in _STARTS else ""
    return f"(?P<{joint.name}>{start}{letters})"
