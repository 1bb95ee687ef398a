"""Where one answer stands in its grammar."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from srt.sampling.grammar import GrammarError, new_matcher, read_vocabulary
from srt.sampling.params import SamplingParams

_GRAMMARS_KEPT = 16


class Constraint:
    """Advances only by the tokens that are drawn, so drafts cannot change what it allows."""

    def __init__(
        self, matcher: LLMatcher, vocabulary: LLTokenizer, size: int, stop_ids: Sequence[int]
    ) -> None:
        """`size` is the width of the logits."""
        self._matcher, self._vocabulary, self._size = matcher, vocabulary, size
        self._stop_ids = list(stop_ids)
        self._answer: list[int] = []
        self._has_ended = False
        # Drafters move a second matcher to and fro. It has read the first `_scouted` tokens of the
        # answer, and then `_trail`. If it fails, as it does where llguidance cannot roll back, it
        # foresees nothing from then on.
        self._scout: LLMatcher | None = None
        self._scouted = 0
        self._trail: Sequence[int] = ()

    @property
    def error(self) -> GrammarError:
        """Why nothing is allowed."""
        return GrammarError(self._matcher.get_error() or "no token of this model fits")

    def allowed(self) -> np.ndarray:
        """bool [size], for the next token. Any stop token may end a text that is complete."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._has_ended or self._matcher.is_error():
            return np.zeros(self._size, bool)
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        allowed[self._vocabulary.eos_token] = False
        if self._matcher.is_accepting():
            allowed[self._stop_ids] = True
        return allowed[: self._size]

    def advance(self, token: int) -> None:
        if token in self._stop_ids:
            self._has_ended = True
        else:
            self._matcher.consume_token(token)
            self._answer.append(token)

    def forced_after(self, drafts: Sequence[int]) -> list[int]:
        """The tokens that must follow the answer and `drafts`, each the only one allowed."""
        tokens = self._scout_after(drafts).compute_ff_tokens()
        return tokens if max(tokens, default=0) < self._size else []

    def likely_after(self, drafts: Sequence[int]) -> int | None:
        """Where text is forced but a token could run on past its end: the token that does not."""
        text = self._scout_after(drafts).compute_ff_bytes()
        tokens = self._vocabulary.tokenize_bytes(text) if text else []
        return tokens[0] if tokens and tokens[0] < self._size else None

    def allows_after(self, drafts: Sequence[int], token: int) -> bool:
        scout = self._scout_after(drafts)
        return scout.is_error() or scout.validate_tokens([token]) == 1

    def _scout_after(self, drafts: Sequence[int]) -> LLMatcher:
        if self._scout is None:
            self._scout, self._scouted = self._matcher.deep_copy(), len(self._answer)
        wanted, trail = [*self._answer[self._scouted :], *drafts], [*self._trail]
        if wanted != trail:
            shared = min(len(wanted), len(trail))
            shared = next((at for at in range(shared) if wanted[at] != trail[at]), shared)
            self._scout.rollback(len(trail) - shared)
            self._scout.consume_tokens(wanted[shared:])
        self._scouted, self._trail = len(self._answer), drafts
        return self._scout


class Constraints:
    """Makes them for one model, and compiles a grammar that many requests share just once."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self._size = vocab_size
        self._vocabulary = cache(partial(read_vocabulary, tokenizer_json, vocab_size))
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    def resume(self, sampling: SamplingParams, answer: Sequence[int]) -> Constraint:
        """`answer` is empty unless the request was retracted. Raises GrammarError."""
        matcher = self._compiled(sampling.grammar).deep_copy()
        constraint = Constraint(matcher, self._vocabulary(), self._size, sampling.stop_token_ids)
        for token in answer:
            constraint.advance(token)
        return constraint

    def _compile(self, grammar: str) -> LLMatcher:
        return new_matcher(self._vocabulary(), grammar)
