"""Where one answer stands in its grammar."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from srt.sampling.grammar import GrammarError, new_matcher, read_vocabulary

_GRAMMARS_KEPT = 8


class Matchers:
    """Makes them for one model, and compiles a grammar that many requests share just once."""

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        self.vocab_size = vocab_size  # the width of the logits
        self._tokenizer_json = tokenizer_json
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        return read_vocabulary(self._tokenizer_json, self.vocab_size)

    def shared(self, grammar: str) -> LLMatcher:
        """Copies share a lexer, and all fail once any has broken it or filled it up."""
        return self._compiled(grammar).deep_copy()

    def unshared(self, grammar: str) -> LLMatcher:
        """For a request whose shared matcher has failed."""
        self._compiled.cache_clear()
        return self._compile(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        return new_matcher(self.vocabulary, grammar)


class Constraint:
    """Advances only by the tokens that are drawn, so drafts cannot change what it allows."""

    def __init__(
        self, matchers: Matchers, grammar: str, stop_ids: Sequence[int], answer: Sequence[int]
    ) -> None:
        """`answer` is empty unless the request was retracted. Raises GrammarError."""
        self._matchers, self._grammar, self._stop_ids = matchers, grammar, list(stop_ids)
        self._vocabulary, self._size = matchers.vocabulary, matchers.vocab_size
        self._answer = list(answer)
        self._matcher, self._is_shared = matchers.shared(grammar), True
        self._matcher.consume_tokens(self._answer)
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
        if self._matcher.is_error() and self._is_shared:  # perhaps through a draft or a neighbour
            self._matcher, self._is_shared = self._matchers.unshared(self._grammar), False
            self._matcher.consume_tokens(self._answer)
            return self.allowed()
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
