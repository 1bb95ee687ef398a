"""Where an answer ends, and what of it may be streamed before that."""

from srt.managers.detokenizer import Detokenizer
from srt.managers.messages import Finish
from srt.sampling.params import SamplingParams


class Answer:
    """Takes tokens one at a time, so the result is the same however a step groups them."""

    def __init__(self, sampling: SamplingParams, detokenizer: Detokenizer) -> None:
        self.finish: Finish | None = None
        self._sampling = sampling
        self._detokenizer = detokenizer
        self._stop_ids = frozenset(sampling.stop_token_ids)
        self._length = 0
        self._text = ""  # decoded and not yet taken
        self._characters_taken = 0
        self._offsets: list[int] = []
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
        self._text += self._detokenizer.flush()
        self.finish = finish

    def take_text(self) -> str:
        """The new text, less any ending that could still grow into a stop string."""
        stops = () if self.finish else self._sampling.stop
        cut = min((_partial_match(self._text, stop) for stop in stops), default=len(self._text))
        text, self._text = self._text[:cut], self._text[cut:]
        self._characters_taken += cut
        return text

    def take_offsets(self) -> list[int]:
        """For each new token, if logprobs are wanted: the characters of the answer before it."""
        offsets, self._offsets = self._offsets, []
        return offsets

    def _push(self, token_id: int) -> None:
        sampling = self._sampling
        may_stop = self._length >= sampling.min_new_tokens
        is_stop_token = may_stop and token_id in self._stop_ids
        searched = len(self._text)
        self._length += 1
        if sampling.logprobs:
            self._offsets.append(self._characters_taken + searched)
        if sampling.no_stop_trim or not is_stop_token:
            self._text += self._detokenizer.push(token_id)

        if is_stop_token:
            self.end(Finish("stop", matched=token_id))
        elif may_stop and (match := _first_match(self._text, sampling.stop, searched)):
            start, stop = match
            self._text = self._text[:start] + (stop if sampling.no_stop_trim else "")
            self.finish = Finish("stop", matched=stop)
        elif self._length >= sampling.max_new_tokens:
            self.end(Finish("length"))


def _first_match(text: str, stops: tuple[str, ...], searched: int) -> tuple[int, str] | None:
    """The start of the earliest stop string that ends past `searched`, and that string."""
    matches = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in stops)
    return min((match for match in matches if match[0] >= 0), default=None)


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; len(text) if there is none."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
