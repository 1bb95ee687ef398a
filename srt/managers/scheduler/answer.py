"""Where an answer ends, and what of it may be streamed before that."""

from srt.managers.messages import Finish
from srt.managers.scheduler.detokenizer import Detokenizer
from srt.managers.scheduler.stop_finder import StopFinder, StopMatch
from srt.sampling.params import SamplingParams


class Answer:
    """Takes tokens one at a time, so the result is the same however a step groups them.

    Only stop strings need a token's text at once. Otherwise it is decoded when it is taken.
    """

    def __init__(self, sampling: SamplingParams, detokenizer: Detokenizer) -> None:
        self.finish: Finish | None = None
        self._sampling = sampling
        self._detokenizer = detokenizer
        self._stop_ids = frozenset(sampling.stop_token_ids)
        self._length = 0
        self._undecoded: list[tuple[int, bool]] = []  # each token, and whether it has no text
        self._needs_flush = False
        self._text = ""  # decoded and not yet taken
        self._characters_taken = 0
        self._offsets: list[int] = []
        self._marker_ends: list[int] = []
        # A stop string counts in the text as it is shown, and with skipped tokens spelt out.
        self._in_shown, self._in_spelt = StopFinder(sampling.stop), StopFinder(sampling.stop)
        if not sampling.starts_text:
            detokenizer.begin_mid_text()

    def extend(self, token_ids: list[int]) -> list[int]:
        """Adds tokens up to the one that ends the answer, and returns those that it added."""
        if token_ids and not self._sampling.max_new_tokens:
            self.finish = self.finish or Finish("length")
        for index, token_id in enumerate(token_ids):
            if self.finish:
                return token_ids[:index]
            self._push(token_id)
        return token_ids

    def end(self, finish: Finish) -> None:
        self.finish, self._needs_flush = finish, True

    def take_text(self) -> str:
        """The new text, less any ending that could still grow into a stop string."""
        self._decode()
        if self._needs_flush:
            self._text, self._needs_flush = self._text + self._detokenizer.flush(), False
        cut = len(self._text)
        if self._sampling.stop and not self.finish:
            safe_length = min(self._in_shown.safe_length, self._in_spelt.safe_length)
            cut = safe_length - self._characters_taken
        text, self._text = self._text[:cut], self._text[cut:]
        self._characters_taken += cut
        return text

    def take_offsets(self) -> list[int]:
        """For each token of the text taken, if logprobs are wanted: the characters before it."""
        offsets, self._offsets = self._offsets, []
        return offsets

    def take_marker_ends(self) -> list[int]:
        """They tell a marker's token from its letters, and come no later than its text."""
        ends, self._marker_ends = self._marker_ends, []
        return ends

    def _push(self, token_id: int) -> None:
        sampling = self._sampling
        may_stop = self._length >= sampling.min_new_tokens
        is_stop_token = may_stop and token_id in self._stop_ids
        self._length += 1
        self._undecoded.append((token_id, is_stop_token and not sampling.no_stop_trim))
        match = self._find_stop(token_id, self._decode()) if sampling.stop else None

        if is_stop_token:
            self.end(Finish("stop", matched=token_id))
        elif may_stop and match:
            length = match.end if sampling.no_stop_trim else match.start
            self._text = self._text[: length - self._characters_taken]
            self.finish = Finish("stop", matched=match.stop)
        elif self._length >= sampling.max_new_tokens:
            self.end(Finish("length"))

    def _decode(self) -> str:
        """Returns the last token's text."""
        piece, tokens, self._undecoded = "", self._undecoded, []
        for token_id, is_trimmed in tokens:
            if self._sampling.logprobs:
                self._offsets.append(self._characters_taken + len(self._text))
            piece = "" if is_trimmed else self._detokenizer.push(token_id)
            self._text += piece
            if piece and token_id in self._sampling.marker_ids:
                self._marker_ends.append(self._characters_taken + len(self._text))
        return piece

    def _find_stop(self, token_id: int, piece: str) -> StopMatch | None:
        skipped = self._detokenizer.skipped_text(token_id)
        matches = self._in_shown.push(piece), self._in_spelt.push(skipped or piece, not skipped)
        return min(filter(None, matches), key=lambda match: match.start, default=None)
