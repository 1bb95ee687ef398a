"""A request's text in the draft's own tokens, kept up to date by retokenizing its last word."""

from array import array
from collections.abc import Sequence

from srt.tokenization.spelling import starts_word
from srt.tokenization.translation import Translation

_SINK_TOKENS = 4  # a window keeps the text's first ones, on which attention rests
_MAX_TAIL = 12  # tokens of a word that may still change; text without spaces is one long word


def window_start(length: int, span: int) -> int:
    """A window holds between half of `span` and all of it. It depends on the length alone, so a
    chat's next turn finds it cached."""
    half = max(span // 2, 1)
    return max((length - 1) // half - 1, 0) * half


class ShadowText:
    def __init__(self, translation: Translation, target_ids: Sequence[int], start: int) -> None:
        """The draft sees the target's tokens from `start` on."""
        self._translation, self.start = translation, start
        self.ids: list[int] = []
        self.owners = array("q")  # for each, the index of the target's token with its last byte
        self.num_settled = 0  # leading ids, which no further text changes
        self.used_ids: set[int] = set()  # among those
        self.num_read = len(target_ids)
        self._tail = ""  # the spelling of the other ids
        self._tail_owners: list[int] = []  # by byte
        seen = [*range(min(_SINK_TOKENS, start)), *range(start, len(target_ids))]
        self._append(translation.pieces([target_ids[it] for it in seen]), seen)

    def extend(self, target_ids: Sequence[int]) -> int:
        """By the target's next tokens. Returns how many of the earlier ids stay."""
        translation, first, old = self._translation, self.num_settled, self.ids[self.num_settled :]
        pieces = [translation.to_draft(translation.target.spellings[it]) for it in target_ids]
        self._append(pieces, range(self.num_read, self.num_read + len(pieces)))
        self.num_read += len(pieces)
        same = [a == b for a, b in zip(old, self.ids[first:], strict=False)]
        return first + [*same, False].index(False)

    def _append(self, pieces: Sequence[str], owners: Sequence[int]) -> None:
        draft, first = self._translation.draft, self.num_settled
        self._tail += "".join(pieces)
        self._tail_owners += [it for it, piece in zip(owners, pieces, strict=True) for _ in piece]
        self.ids[first:] = ids = draft.encode(self._tail)
        spellings, end = [draft.spellings[it] for it in ids], 0
        self.owners[first:] = array(
            "q", [self._tail_owners[(end := end + len(it)) - 1] for it in spellings]
        )
        settled = _last_word(spellings)
        cut = sum(map(len, spellings[:settled]))
        self._tail, self._tail_owners = self._tail[cut:], self._tail_owners[cut:]
        self.num_settled += settled
        self.used_ids.update(ids[:settled])


def _last_word(spellings: Sequence[str]) -> int:
    """Where it starts, or where a character does if it is too long."""
    places = range(len(spellings) - 1, max(len(spellings) - _MAX_TAIL, 0), -1)
    words = (it for it in places if starts_word(spellings[it - 1], spellings[it]))
    if (start := next(words, 0)) or len(spellings) <= _MAX_TAIL:
        return start
    characters = (it for it in reversed(places) if not "\x80" <= spellings[it][0] <= "\xbf")
    return next(characters, places[-1])
