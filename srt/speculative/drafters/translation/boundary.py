"""Where a draft has to start, given that the text ends between two of the target's tokens.

After the target's " photos", a draft with the token " photosynthesis" has to *back up* and choose
again among the tokens that cover those *pending* bytes. The boundary also rules tokens out: after
Llama 3's "." no newline comes, since the two would have been one token.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from srt.speculative.drafters.model.vocabulary import MAX_FIRST_TOKENS
from srt.speculative.drafters.translation.text import ShadowText
from srt.tokenization.spelling import Vocabulary, ends_within_character, is_control, starts_word
from srt.tokenization.translation import Translation

_MAX_PENDING = _MAX_CONTEXT = 4  # tokens: a space, and all but one byte of an emoji
_MIN_STRADDLING = 0.3  # the probability that is worth a draft pass
_CHECKED = 24  # of the tokens that may straddle, the most common; the tokenizer is slow
_COMMON_IDS = 300  # see `_frequency`
_CACHED = 1 << 12


class Root(NamedTuple):
    context: tuple[int, ...]  # the target's last tokens, which further text could merge with
    num_pending: int = 0  # of the draft's tokens
    pending: str = ""
    # The draft's next token is one of these if bytes are pending, and otherwise none of these.
    first_tokens: Sequence[int] = ()
    prob: float = 0  # that backing up is of use


class _Extensions:
    """Finds tokens by how they start."""

    def __init__(self, vocabulary: Vocabulary, but: Collection[str] = ()) -> None:
        self._spellings = sorted(vocabulary.ids.keys() - but)
        self._ids = np.array([vocabulary.ids[it] for it in self._spellings], np.int64)

    def of(self, start: str) -> list[int]:
        """The most common of those that are longer, in that order."""
        first, end = (bisect_left(self._spellings, start + it) for it in "\x00\u0100")
        ids: list[int] = np.sort(self._ids[first:end])[:MAX_FIRST_TOKENS].tolist()
        return ids


class Boundaries:
    def __init__(self, translation: Translation) -> None:
        self.translation = translation
        self._target, self._draft = target, draft = translation.target, translation.draft
        self._of_draft = _Extensions(draft)
        self._only_of_draft = _Extensions(draft, but=target.ids)
        self._only_of_target = _Extensions(target, but=draft.ids)
        self.encode = lru_cache(_CACHED)(self._encode)
        self.may_grow = lru_cache(_CACHED)(self._may_grow)
        self._roots_after = lru_cache(_CACHED)(self._find_roots)

    def forget_texts(self) -> None:
        for cached in (self.encode, self.may_grow, self._roots_after):
            cached.cache_clear()

    def root(self, target_ids: Sequence[int], text: ShadowText) -> Root:
        """It backs up for tokens that are common, or that the text has used."""
        *backed_up, plain = self._roots_after(
            _last_word(self._target, target_ids[-_MAX_CONTEXT:]),
            _last_word(self._draft, text.ids[-_MAX_PENDING - 1 :][1:]),  # never the first
        )
        for root in backed_up:
            if root.prob > _MIN_STRADDLING or not text.used_ids.isdisjoint(root.first_tokens[1:]):
                return root
        return plain

    def _encode(self, spelling: str) -> tuple[int, ...]:
        """The target's tokens for what the draft spells."""
        return (*self._target.encode(self.translation.to_target(spelling)),)

    def _may_grow(self, target_id: int) -> bool:
        return bool(self._only_of_target.of(self._target.spellings[target_id]))

    def _find_roots(self, context: tuple[int, ...], word: tuple[int, ...]) -> list[Root]:
        """The one that backs up furthest comes first, and the last does not back up."""
        while context and self.encode(self._target.join(context)) != context:
            context = context[1:]  # the model, or a client, chose unusual tokens
        roots = []
        for tail in (word[start:] for start in range(len(word))):
            if others := self._straddling(context, tail):
                pending, likely = self._draft.join(tail), sum(map(_frequency, others[:_CHECKED]))
                # Single bytes have low ids, but are seldom used for a character that has a token.
                usual = 0 if ends_within_character(pending) else min(map(_frequency, tail))
                prob = likely / (likely + usual)
                roots.append(Root(context, len(tail), pending, [tail[0], *others], prob))
        return [*roots, Root(context, first_tokens=self._ruled_out(context))]

    def _straddling(self, context: tuple[int, ...], tail: tuple[int, ...]) -> list[int]:
        """The other tokens that `tail` may start with, once the text goes on."""
        draft, pending, before = self._draft, self._draft.join(tail), self._target.join(context)

        longer = (self._only_of_draft if pending == before else self._of_draft).of(pending)
        others: list[int] = []
        for index, token_id in enumerate(longer[: MAX_FIRST_TOKENS - 2]):
            text = before + draft.spellings[token_id][len(pending) :]
            if before and text in self._target.ids:
                continue
            if index >= _CHECKED or self.encode(text)[: len(context)] == context:
                others.append(token_id)
        # A run of whitespace may be cut anew by the word that follows it.
        if pending.isspace() and (first := draft.encode(pending + "a")[0]) != tail[0]:
            others.insert(0, first)
        return others

    def _ruled_out(self, context: tuple[int, ...]) -> list[int]:
        """The draft's tokens that would have been part of the target's last one. Spaces are not,
        since the last of a run may go with what follows."""
        if not (last := self._target.join(context[-1:])):
            return []
        rests = (self._target.spellings[it][len(last) :] for it in self._only_of_target.of(last))
        known = self._draft.ids
        return [known[it] for it in rests if it in known and it.strip(" ")]


def _frequency(token_id: int) -> float:
    """But for a factor. Vocabularies list common tokens first, and these follow Zipf's law."""
    return 1 / (_COMMON_IDS + token_id)


def _last_word(vocabulary: Vocabulary, token_ids: Sequence[int]) -> tuple[int, ...]:
    word: tuple[int, ...] = ()
    for token_id in reversed(token_ids):
        spelling = vocabulary.spellings[token_id]
        if not spelling or is_control(spelling[0]):
            break
        if word and starts_word(spelling, vocabulary.spellings[word[0]]):
            break
        word = (token_id, *word)
    return word
