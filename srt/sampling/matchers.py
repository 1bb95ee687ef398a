"""Compiles grammars beside the worker's steps, once for all the requests that share one."""

from concurrent.futures import Future, wait
from time import monotonic

from llguidance import LLMatcher, LLTokenizer

from srt.sampling.background import Background
from srt.sampling.grammar import new_matcher, read_vocabulary


class Matchers:
    """What the grammars of one model have in common."""

    vocabulary: LLTokenizer

    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        """Holds the interpreter's lock for about a second. Each grammar reports a failure."""
        self.vocab_size = vocab_size  # the width of the logits
        self.compiler, self.masker = Background("compile"), Background("mask")

        def read() -> None:
            self.vocabulary = read_vocabulary(tokenizer_json, vocab_size)

        self._has_read = self.compiler.submit(read, rank=0)
        wait([self._has_read])

    def new_matcher(self, text: str) -> LLMatcher:
        self._has_read.result()
        return new_matcher(self.vocabulary, text)


class Grammar:
    # Copies of this share a lexer. They wait for each other's use of it, and all fail once any has
    # broken it or filled it up.
    shared: LLMatcher

    def __init__(self, matchers: Matchers, text: str) -> None:
        self.matchers, self.text = matchers, text
        # The newest is favoured, so that a burst of slow grammars does not hold up the next client.
        self.compiled = matchers.compiler.submit(self.compile, rank=-monotonic())
        self.background_masks: set[Future[None]] = set()  # of copies; those that are not done

    def compile(self) -> None:
        self.shared = self.matchers.new_matcher(self.text)
