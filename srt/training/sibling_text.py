"""An example in the tokens of a graft's sibling, as serving shows it, and what each row is to say.

With another tokenizer a row may end inside one of the target's tokens. It then goes on with that
token's spelling, and the token is drafted only if all of its rows are right.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.tokenization.translation import Translation
from srt.training.examples import Example
from srt.training.starts import MAX_TOKENS
from srt.training.trainer import Verdicts

_CACHED_SPELLINGS = 1 << 16
_RIVALS = 64  # of a row's likeliest tokens, which may take the place of a label
_SETTLED, _NOT_LONGER = -1, -2
_BLOCK = 128  # tokens, a few milliseconds
_START_BLOCKS: WeakKeyDictionary[Translation, list[Tensor]] = WeakKeyDictionary()


class OpenLabels(NamedTuple):
    """The text does not show what would have followed a token that the target did not take. After
    its " con", the sibling is as right with " convey" as with " con"."""

    target_ids: Tensor  # for each of `SiblingText.next_ids`: that token, or _SETTLED
    starts: Tensor  # by the sibling's id: the first of the target's tokens for it, or _NOT_LONGER


@dataclass(frozen=True)
class SiblingText:
    """Each tensor has a row for each of the sibling's tokens."""

    token_ids: Tensor
    owners: Tensor  # the position of the target's token that holds the row's last byte
    positions: Tensor  # that of its last token that is complete; the row guesses at the next
    is_whole: Tensor  # the row ends where that one does
    next_ids: Tensor  # as in Example, but an id may come twice
    next_probs: Tensor  # all zero in a row with nothing to learn
    open_labels: OpenLabels | None = None

    @classmethod
    def unchanged(cls, example: Example) -> Self:
        """For a sibling with the target's tokenizer."""
        positions = torch.arange(len(example), device=example.token_ids.device)
        is_whole = torch.ones_like(positions, dtype=torch.bool)
        labels = example.next_ids, example.next_probs
        return cls(example.token_ids, positions, positions, is_whole, *labels)

    def __len__(self) -> int:
        return len(self.token_ids)

    def likely_ids(self) -> Tensor:
        """All that can be a label, in order."""
        token_ids = self.next_ids.flatten()
        if self.open_labels:
            is_longer = torch.isin(self.open_labels.starts, self.open_labels.target_ids)
            token_ids = torch.cat([token_ids, is_longer.nonzero()[:, 0]])
        return token_ids.unique()

    @torch.no_grad()
    def label_ids(self, rows: Tensor, logits: Tensor, vocabulary: Tensor, draws: bool) -> Tensor:
        """Their `next_ids`. An open one becomes the sibling's own choice among the right ones: its
        best, or with `draws` a sample, which gives the gradient for the sum of their probabilities.
        """
        labels = self.next_ids[rows]
        if not self.open_labels:
            return labels
        best, columns = logits.topk(min(_RIVALS, len(vocabulary)))
        rivals, scores = vocabulary[columns], best.float() / SCORE_TEMPERATURE
        if draws:
            scores -= torch.empty_like(scores).exponential_().log_()
        target_ids = self.open_labels.target_ids[rows, :, None]
        is_longer = self.open_labels.starts[rivals][:, None] == target_ids
        is_right = is_longer | (rivals[:, None] == labels[:, :, None])  # [rows, labels, rivals]
        choices = scores[:, None].where(is_right, -torch.inf).argmax(2)
        return rivals.gather(1, choices).where(is_longer.any(2), labels)

    def roots(self, depth: int, offset: int) -> Tensor:
        """Cuts the text into chains of `depth` of the target's tokens. For each row, the first of
        its chain. A round starts only where a token of the target's ends."""
        rows = torch.arange(len(self), device=self.positions.device)
        chains = ((self.positions + offset) // depth).where(self.is_whole, -1).cummax(0).values
        return rows.where(chains != chains.roll(1), 0).cummax(0).values

    def rows_before(self, rows: Tensor) -> Tensor:
        """Those that guessed at the start of the target's tokens which end with `rows`, or -1."""
        return torch.searchsorted(self.owners, self.positions[rows]).minimum(rows) - 1

    def judge(self, example: Example, rows: Tensor, by_row: Verdicts, depth: int) -> Verdicts:
        """The verdicts on the target's tokens, from those on `rows` in chains with no offset."""
        positions, depths, is_right = by_row
        is_whole = self.is_whole[rows]
        is_finished = torch.ones(len(example), dtype=torch.bool, device=rows.device)
        is_finished[positions[~is_whole & ~is_right]] = False

        # A token that starts inside one of the sibling's comes with that one. Only where the text
        # is the target's first choice was a row judged on it.
        is_chosen = example.next_ids[:, 0] == example.token_ids.roll(-1)
        inside = torch.arange(max(int(self.positions[-1]), 1), device=rows.device)[1:]
        inside = inside[~torch.isin(inside, self.positions[self.is_whole])]
        earlier = torch.searchsorted(self.positions, inside) - 1
        inside_depths = inside - self.positions[self.roots(depth, 0)[earlier]]
        counts = is_chosen[inside - 1] & is_chosen[inside] & (inside_depths < depth)
        counts &= torch.isin(earlier, rows)

        positions = torch.cat([positions[is_whole], inside[counts]])
        is_started = torch.cat([is_right[is_whole], counts[counts]])
        depths = torch.cat([depths[is_whole], inside_depths[counts]])
        return Verdicts(positions, depths, is_started & is_finished[positions])


class Translator:
    """For a sibling with another tokenizer."""

    def __init__(self, translation: Translation) -> None:
        self._translation, self._draft = translation, translation.draft
        self._shown = lru_cache(_CACHED_SPELLINGS)(self._show)
        self._first_id = lru_cache(_CACHED_SPELLINGS)(self._find_first_id)
        self._starts = _starts(translation)

    def __call__(self, example: Example) -> SiblingText:
        target_ids, likeliest = example.token_ids.tolist(), example.next_ids.tolist()
        pieces = self._translation.pieces(target_ids)
        translated = self._translation.translate(target_ids)
        # A text of which the sibling can spell nothing gets one row, with nothing to learn.
        token_ids, owners = translated.ids or [0], translated.owners or [0]
        starts = [0, *accumulate(map(len, pieces))]
        ends = accumulate(len(self._draft.spellings[it]) for it in token_ids[:MAX_TOKENS])
        positions, is_whole, labels = [], [], []
        for row, end in enumerate(ends):
            coming = bisect_right(starts, end) - 1  # the target's token that is not yet complete
            begun = pieces[coming][: end - starts[coming]] if coming < len(pieces) else ""
            # The sibling's own template is nothing that the target would say.
            is_template = begun and pieces[coming] != self._shown(target_ids[coming])
            own = [-1] * len(likeliest[0])
            if coming and translated.ids and not is_template:
                own = [self._going_on(begun, it) for it in likeliest[coming - 1]]
                # For the token that did come, the text shows how the sibling would cut it.
                if row + 1 < len(token_ids) and target_ids[coming] in likeliest[coming - 1]:
                    own[likeliest[coming - 1].index(target_ids[coming])] = token_ids[row + 1]
            positions.append(max(coming - 1, 0))
            is_whole.append(bool(coming) and not begun)
            labels.append(own)

        tensor = partial(torch.tensor, device=example.token_ids.device)
        next_ids, at, whole = tensor(labels), tensor(positions), tensor(is_whole)
        candidates, taken = example.next_ids[at], example.token_ids.roll(-1)[at]
        is_open = whole[:, None] & (next_ids >= 0)
        is_open[:-1] &= (candidates != taken[:, None])[:-1]
        probs = example.next_probs[at] * (next_ids >= 0)
        probs, order = probs.sort(dim=1, descending=True, stable=True)
        open_ids = candidates.where(is_open, _SETTLED).gather(1, order)
        return SiblingText(
            token_ids=tensor(token_ids[:MAX_TOKENS]),
            owners=tensor(owners[:MAX_TOKENS]),
            positions=at,
            is_whole=whole,
            next_ids=next_ids.gather(1, order).clamp(min=0),
            next_probs=probs,
            open_labels=OpenLabels(open_ids, self._starts.to(at.device)),
        )

    def _going_on(self, begun: str, target_id: int) -> int:
        """The sibling's next token in this one of the target's, or -1 if it starts otherwise."""
        spelling = self._shown(target_id)
        if len(spelling) <= len(begun) or not spelling.startswith(begun):
            return -1
        return self._first_id(spelling[len(begun) :])

    def _show(self, target_id: int) -> str:
        return self._translation.to_draft(self._translation.target.spellings[target_id])

    def _find_first_id(self, spelling: str) -> int:
        known = self._draft.ids
        return known[spelling] if spelling in known else self._draft.encode(spelling)[0]


def _starts(translation: Translation) -> Tensor:
    """As in OpenLabels. It takes a second or more, so a request has to be able to cut in, at a
    tensor operation. The next call then goes on from there."""
    blocks, size = _START_BLOCKS.setdefault(translation, []), len(translation.draft)
    for first in range(_BLOCK * len(blocks), size, _BLOCK):
        token_ids = range(first, min(first + _BLOCK, size))
        blocks.append(torch.tensor([_start_of(translation, it) for it in token_ids]))
    return torch.cat(blocks)


def _start_of(translation: Translation, token_id: int) -> int:
    if translation.target_ids[token_id] >= 0:
        return _NOT_LONGER
    cut = translation.target.encode(translation.to_target(translation.draft.spellings[token_id]))
    return cut[0] if len(cut) > 1 else _NOT_LONGER
