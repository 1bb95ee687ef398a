"""Which of the target's tokens a draft's logits stand for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from srt.managers.worker.requests import Job
from srt.model_executor.device import Device
from srt.model_executor.staging import Array

NO_COUNTERPART = -1
MAX_FIRST_TOKENS = 256
_RULED_OUT = -1e4  # a logit. It is finite, so that a row of them still has likeliest tokens


class ForeignVocabulary(NamedTuple):
    """Of a draft with another tokenizer."""

    target_ids: np.ndarray  # [draft's logits]: the target's token with the same bytes, if any
    first_ids: np.ndarray  # [target's logits]: the draft's token that each starts with, if any


@dataclass(eq=False)
class ForeignJob(Job):
    """A job in the tokens of such a draft."""

    first_tokens: Sequence[int] = ()  # the root's children are only those, or else never those
    takes_only_those: bool = False
    # This many rows before the root, the draft predicts from the start of the target's last token.
    own_row: int = 1
    feature_slots: np.ndarray | None = None  # by position: the target's slot to read features at


class FirstTokens(NamedTuple):
    """What ForeignJobs allow after their roots."""

    places: Array  # [requests, MAX_FIRST_TOKENS]: 1 + each id, and 0 for none
    takes_only_those: Array  # [requests, 1]

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Self:
        places = np.zeros((len(jobs), MAX_FIRST_TOKENS), np.int64)
        takes_only_those = np.zeros((len(jobs), 1), bool)
        for row, job in enumerate(jobs):
            if isinstance(job, ForeignJob):
                places[row, : len(job.first_tokens)] = np.add(job.first_tokens, 1)
                takes_only_those[row] = job.takes_only_those
        return cls(places, takes_only_those)

    def restrict(self, logits: Tensor) -> Tensor:
        """logits: the roots', [requests, vocabulary]"""
        shape = len(logits), 1 + logits.shape[1]
        is_listed = logits.new_zeros(shape, dtype=torch.bool).scatter_(1, self.places, True)
        return logits.masked_fill(is_listed[:, 1:] != self.takes_only_those, _RULED_OUT)


class Columns:
    """Takes what the target says to the columns of a draft's logits: its own leading ids."""

    has_gaps = False
    token_map: Tensor | None = None

    def __init__(self, width: int) -> None:
        self.width = width

    def gather(self, logits: Tensor, rows: Tensor, out: Tensor) -> None:
        """These rows of the target's logits. A token that it lacks gets -inf."""
        torch.index_select(logits[:, : self.width], 0, rows, out=out)

    def find(self, target_ids: Tensor) -> None:
        """In place: the column that drafts each token or its start, or else one out of range."""

    def token_ids(self, columns: Tensor) -> Tensor:
        """As the draft reads them, like the next two."""
        return columns

    def whole_ids(self, target_ids: list[int]) -> list[int]:
        return target_ids

    def first_ids(self, target_ids: np.ndarray) -> np.ndarray:
        return target_ids


class MappedColumns(Columns):
    """Of a head that scores some of the target's tokens."""

    token_map: Tensor

    def __init__(self, token_map: Tensor, vocab_size: int) -> None:
        super().__init__(len(token_map))
        self.token_map, self._vocab_size = token_map, vocab_size

    def gather(self, logits: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(logits.index_select(0, rows), 1, self.token_map, out=out)

    def find(self, target_ids: Tensor) -> None:
        size, own = self._vocab_size, torch.arange(self.width, device=target_ids.device)
        columns = own.new_full((size + 1,), NO_COUNTERPART)  # the last is for any further ids
        columns.scatter_(0, self.token_map.clamp(max=size), own)[size:].fill_(NO_COUNTERPART)
        target_ids.copy_(columns[target_ids.clamp(max=size)])

    def token_ids(self, columns: Tensor) -> Tensor:
        return self.token_map[columns]


class ForeignColumns(Columns):
    has_gaps = True

    def __init__(self, device: Device, vocabulary: ForeignVocabulary) -> None:
        target_ids, self._first_ids = vocabulary
        super().__init__(len(target_ids))
        self.target_ids, self._columns = map(device.upload, vocabulary)
        self._sources = self.target_ids.clamp(min=0)
        is_shared = target_ids != NO_COUNTERPART
        self._gaps = device.upload(np.where(is_shared, 0, -np.inf).astype(np.float32))
        self._whole_ids = np.full_like(self._first_ids, NO_COUNTERPART)
        self._whole_ids[target_ids[is_shared]] = is_shared.nonzero()[0]

    def gather(self, logits: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.add(logits.index_select(0, rows).index_select(1, self._sources), self._gaps, out=out)

    def find(self, target_ids: Tensor) -> None:
        target_ids.copy_(self._columns[target_ids])

    def whole_ids(self, target_ids: list[int]) -> list[int]:
        own: list[int] = self._whole_ids[target_ids].tolist()
        return own

    def first_ids(self, target_ids: np.ndarray) -> np.ndarray:
        own: np.ndarray = self._first_ids[target_ids]
        return own
