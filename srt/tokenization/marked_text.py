"""Text in which only what is marked is a control token, and any other spelling of one is text.

A mark is a lone surrogate. No valid text holds one, and since it is a single character, nothing
that a template does to a client's text (joining, trimming, replacing) can make one.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer

from srt.errors import LaunchError

_MARKS = [chr(code) for code in range(0xD800, 0xE000)]
ANY_MARK = re.compile("[\ud800-\udfff]")


class Replacer:
    """Replaces several strings in one pass, the longest first."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements
        longest_first = sorted(replacements, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))

    def __call__(self, text: str) -> str:
        if not self._replacements:
            return text
        return self._pattern.sub(lambda match: self._replacements[match[0]], text)


class Tokens(NamedTuple):
    ids: list[int]
    starts: list[int]  # of each, in the unmarked text


class Marks:
    """Two marks for each spelling: one stands for the token, and one for its letters."""

    def __init__(self, spellings: Iterable[str]) -> None:
        spellings = sorted(spellings)
        if 2 * len(spellings) > len(_MARKS):
            raise LaunchError(f"The chat template has over {len(_MARKS) // 2} control tokens.")
        self.as_token = dict(zip(spellings, _MARKS[0::2], strict=False))
        self.as_text = dict(zip(spellings, _MARKS[1::2], strict=False))
        marks = (*self.as_token.items(), *self.as_text.items())
        self.unmark = Replacer({mark: spelling for spelling, mark in marks})

    def marker(self, spellings: Iterable[str]) -> Replacer:
        return Replacer({it: self.as_token[it] for it in spellings if it in self.as_token})


class MarkedTokenizer:
    """The model's own steps and vocabulary, with a secret spelling for each control token.

    The text is tokenized whole, so the ids around a control token are those of the model's file.
    """

    def __init__(self, model: Tokenizer, controls: Collection[str], marks: Marks) -> None:
        self._model = model
        self._tokenizer = Tokenizer(model.model)  # shared, not copied
        self._tokenizer.normalizer = model.normalizer
        self._tokenizer.pre_tokenizer = model.pre_tokenizer
        self._secret = secrets.token_hex(16)
        self._fill_ids_below(max(model.get_vocab().values()) + 1)

        spellings = {mark: spelling for spelling, mark in marks.as_text.items()}
        self._model_ids: dict[int, int] = {}  # of the tokens that are added below
        self._growth: dict[int, int] = {}  # characters that a secret spelling adds
        self._control_ids: set[int] = set()
        for token_id, token in model.get_added_tokens_decoder().items():
            if token.content not in controls:
                self._model_ids[self._add(token)] = token_id
                continue
            if token.content != getattr(model.model, "unk_token", None):
                self._control_ids.add(token_id)
            if mark := marks.as_token.get(token.content):
                spellings[mark] = spelling = f"<{self._secret}:{token_id}>"
                # Llama 2's file has them normalized. It then finds <s> only after a space, and
                # drops the space that the model saw after it.
                flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
                own_id = self._add(AddedToken(spelling, **flags))
                self._model_ids[own_id] = token_id
                self._growth[own_id] = len(spelling) - len(token.content)
        self._spell = Replacer(spellings)

    def encode(self, marked: str) -> Tokens:
        # Unlike encode, encode_batch releases the GIL.
        [encoding] = self._tokenizer.encode_batch([self._spell(marked)])
        tokens, grown = Tokens([], []), 0
        for own_id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True):
            if own_id in self._control_ids:  # the vocabulary has it as a word too
                ids = self._letters(own_id)
            else:
                ids = [self._model_ids.get(own_id, own_id)]
            tokens.ids.extend(ids)
            tokens.starts.extend([start - grown] * len(ids))
            grown += self._growth.get(own_id, 0)
        return tokens

    def _letters(self, token_id: int) -> list[int]:
        letters = self._model.id_to_token(token_id) or ""
        return [token.id for letter in letters for token in self._model.model.tokenize(letter)]

    def _fill_ids_below(self, end: int) -> None:
        """New tokens are numbered on from the vocabulary's size, and must not meet the model's."""
        ids = range(self._tokenizer.get_vocab_size(), end)
        self._tokenizer.add_tokens([f"[{self._secret}:{token_id}]" for token_id in ids])

    def _add(self, token: AddedToken) -> int:
        self._tokenizer.add_tokens([token])
        token_id = self._tokenizer.token_to_id(token.content)
        assert token_id is not None
        return token_id
