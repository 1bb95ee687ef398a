"""Turns a tree of the draft's tokens into one of the target's.

A draft's node stands for the texts that go on from it with none of its children. Their probability
goes to the target's tokens for that node's text, so paths that spell alike add up. Texts that
cannot follow the root are left out, and the others share their probability.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from srt.speculative.drafters.calibration import Calibration
from srt.speculative.drafters.translation.boundary import Boundaries, Root
from srt.speculative.drafters.translation.text import ShadowText
from srt.speculative.origin import Origin
from srt.speculative.tree import HostTree
from srt.tokenization.spelling import starts_word

# The kinds of a draft token's last byte, and how often the target's token ends there too.
_LETTER, _DIGIT, _SPACE, _SIGN, _NOT_ASCII = range(5)
_PRIOR_ENDINGS = np.array([0.95, 0.7, 0.8, 0.8, 0.7])
_ROUNDS_REMEMBERED = 2000
_MIN_POSSIBLE = 0.1  # a draft that expected almost nothing that can follow knows little of the rest


class _Text(NamedTuple):
    """Of a draft's node, from the start of the root's context."""

    settled: tuple[int, ...]  # the target's tokens before the last word
    word: str
    pending: str  # what the path has yet to cover


class Respeller:
    def __init__(self, boundaries: Boundaries) -> None:
        self._boundaries, self._draft = boundaries, boundaries.translation.draft
        self.endings = Calibration(_PRIOR_ENDINGS, _ROUNDS_REMEMBERED)

    def respell(
        self, drafted: HostTree, root: Root, max_drafts: int, max_depth: int, min_prob: float
    ) -> HostTree:
        """The likeliest drafts, in that order."""
        shares = [*drafted.probs]
        for parent, prob in zip(drafted.parents[1:], drafted.probs[1:], strict=True):
            shares[parent] -= prob
        masses: dict[tuple[int, ...], float] = defaultdict(float)
        for node, path in self._paths(drafted, root):
            share = max(shares[node], 0)
            for depth in range(len(path)):
                masses[path[:depth]] += share
            if path and self._boundaries.may_grow(path[-1]):
                share *= float(self.endings.probs[self._kind(drafted.token_ids[node])])
            masses[path] += share

        total = max(masses.pop((), 0), _MIN_POSSIBLE)
        tree, nodes = HostTree.root(), dict[tuple[int, ...], int]({(): 0})
        for path in sorted(masses, key=lambda it: (-masses[it], len(it))):
            if len(tree) > max_drafts or (prob := masses[path] / total) < min_prob:
                break
            if len(path) <= max_depth:
                nodes[path] = len(tree)
                tree.add(path[-1], nodes[path[:-1]], prob, Origin.MODEL)
        return tree

    def learn(self, texts: Sequence[tuple[ShadowText, int]]) -> None:
        """Once a round, from each text's tokens that have settled since a position."""
        tried, accepted = [], []
        for text, start in texts:
            for at in range(start, text.num_settled):
                tried.append(kind := self._kind(text.ids[at]))
                accepted += [kind] * (text.owners[at] != text.owners[at + 1])
        self.endings.learn(tried, accepted)

    def _paths(self, drafted: HostTree, root: Root) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The nodes that can follow the root, and the target's drafts for each."""
        encode, context = self._boundaries.encode, root.context
        texts = {0: _Text((), self._boundaries.translation.target.join(context), root.pending)}
        if not root.pending:
            yield 0, ()
        for node in range(1, len(drafted)):
            above = texts.get(drafted.parents[node])
            if above is None or not (text := self._after(above, drafted.token_ids[node])):
                continue
            texts[node] = text
            if not text.pending:
                tokens = text.settled + encode(text.word)
                if tokens[: len(context)] == context:
                    yield node, tokens[len(context) :]

    def _after(self, text: _Text, token_id: int) -> _Text | None:
        (settled, word, pending), spelling = text, self._draft.spellings[token_id]
        if not spelling or spelling[: len(pending)] != pending[: len(spelling)]:
            return None
        added, pending = spelling[len(pending) :], pending[len(spelling) :]
        if word and added and starts_word(word, added):
            return _Text(settled + self._boundaries.encode(word), added, pending)
        return _Text(settled, word + added, pending)

    def _kind(self, token_id: int) -> int:
        if not (last := self._draft.spellings[token_id][-1]).isascii():
            return _NOT_ASCII
        if last.isalnum():
            return _DIGIT if last.isdigit() else _LETTER
        return _SPACE if last.isspace() else _SIGN
