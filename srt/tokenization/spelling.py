"""Tokens spelled so that two vocabularies can be compared.

A *spelling* is a string with one character for each byte, as in Latin-1, so it may hold part of a
UTF-8 character. A control token is one character above those, which no text can spell.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from srt.tokenization.token_bytes import TokenBytes

_FIRST_CONTROL = 256
_CONTROL = re.compile("([^\x00-\xff])")
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")  # as "surrogateescape" decodes them
_LONGEST_MATCH = 32  # bytes, of a token that is looked up without the tokenizer


def spell(text: str) -> str:
    return text.encode().decode("latin-1")


def spell_control(token_id: int) -> str:
    return chr(_FIRST_CONTROL + token_id)


def is_control(character: str) -> bool:
    return ord(character) >= _FIRST_CONTROL


def ends_within_character(spelling: str) -> bool:
    """Of a spelling with no control token."""
    return bool(_STRAY_BYTES.match(_decode(spelling)[-1:]))


def starts_word(before: str, after: str) -> bool:
    """Whether no token spans the place between two spellings, whatever comes around them."""
    if is_control(before[-1]) or is_control(after[0]):
        return True
    return after[0] == " " and before[-1] not in " \t\n\r"


class Vocabulary:
    """Tokenizes any spelling as the model would in the middle of a text, byte for byte."""

    def __init__(self, tokenizer: Tokenizer, size: int, control_ids: Collection[int]) -> None:
        """size: the ids that the model has, which may be more or fewer than the tokenizer's"""
        token_bytes, added = TokenBytes(tokenizer), tokenizer.get_added_tokens_decoder()
        self.controls = {added[it].content: it for it in sorted(control_ids) if it < size}
        self.spellings = [token_bytes(it).decode("latin-1") for it in range(size)]  # "" for padding
        for token_id in self.controls.values():
            self.spellings[token_id] = spell_control(token_id)
        # A fallback byte comes before the piece that spells the same, which is the usual one.
        self.ids = {spelling: it for it, spelling in enumerate(self.spellings) if spelling}
        self._missing = dict.fromkeys(it for it in range(256) if chr(it) not in self.ids)
        self._tokenizer = _without_rewriting(tokenizer)
        words = {it: token.content for it, token in added.items() if it not in control_ids}
        self._tokenizer.add_tokens([AddedToken(it, normalized=False) for it in words.values()])
        self._added = {self._tokenizer.token_to_id(word): it for it, word in words.items()}

    def __len__(self) -> int:
        return len(self.spellings)

    def join(self, token_ids: Iterable[int]) -> str:
        return "".join(map(self.spellings.__getitem__, token_ids))

    def spellable(self, spelling: str) -> str:
        """Without the bytes that have no token."""
        return spelling.translate(self._missing)

    def encode(self, spelling: str) -> list[int]:
        """Ids that spell exactly what is `spellable` of it."""
        token_ids: list[int] = []
        for index, part in enumerate(_CONTROL.split(self.spellable(spelling))):
            token_ids += [ord(part) - _FIRST_CONTROL] if index % 2 else self._encode_bytes(part)
        return token_ids

    def _encode_bytes(self, spelling: str) -> list[int]:
        token_ids: list[int] = []
        for index, part in enumerate(_STRAY_BYTES.split(_decode(spelling))):
            if index % 2:  # a token may hold a space and the start of a character
                stray = part.encode(errors="surrogateescape").decode("latin-1")
                token_ids[-1:] = self._longest_matches(self.join(token_ids[-1:]) + stray)
            elif part:
                token_ids += self._encode_text(part)
        return token_ids

    def _encode_text(self, text: str) -> list[int]:
        [encoding] = self._tokenizer.encode_batch_fast([text])
        token_ids = [self._added.get(it, it) for it in encoding.ids]
        if max(token_ids, default=0) < len(self) and self.join(token_ids) == spell(text):
            return token_ids
        return self._longest_matches(spell(text))  # it gave a control token, or an unknown one

    def _longest_matches(self, spelling: str) -> list[int]:
        token_ids, start = [], 0
        while start < len(spelling):
            ends = range(min(start + _LONGEST_MATCH, len(spelling)), start, -1)
            end = next(it for it in ends if spelling[start:it] in self.ids)
            token_ids.append(self.ids[spelling[start:end]])
            start = end
        return token_ids


def _decode(spelling: str) -> str:
    return spelling.encode("latin-1").decode(errors="surrogateescape")


def _without_rewriting(tokenizer: Tokenizer) -> Tokenizer:
    """The same vocabulary and word splitting, with no added tokens, and none of the steps that
    change a text: a space in front, or another Unicode form."""
    steps = Tokenizer(models.BPE())
    steps.normalizer, steps.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    settings = json.loads(steps.to_str())
    spaces = [
        it
        for it in _flatten(settings["normalizer"], "normalizers")
        if it["type"] == "Replace" and it["pattern"] == {"String": " "}
    ]
    splits = _flatten(settings["pre_tokenizer"], "pretokenizers")
    for step in splits:
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    settings["normalizer"] = {"type": "Sequence", "normalizers": spaces}
    settings["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits}
    steps, plain = Tokenizer.from_str(json.dumps(settings)), Tokenizer(tokenizer.model)
    plain.normalizer, plain.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
    return plain


def _flatten(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    return [it for inner in step[key] for it in _flatten(inner, key)] if key in step else [step]
