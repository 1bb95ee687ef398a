"""The recurrent states of a hybrid draft model.

The scheduler knows nothing of them, as it knows nothing of the draft's KV. A state is filed under
the KV slot of the last token that it holds, and so is found again wherever the radix cache reuses
that slot. It is dropped when the slot comes to hold another token.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count, islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from srt.backends.layout import EMPTY_STATE
from srt.managers.worker.requests import Job, Request
from srt.model_executor.batch import StateUse

Span = tuple[Job, int, int]  # positions from a start to an end


class _State(NamedTuple):
    slot: int
    length: int


class DraftStates:
    def __init__(self, num_states: int) -> None:
        self._num_states = num_states
        self._free = [*range(num_states, 0, -1)]  # a stack, so that few are ever touched
        self._states: OrderedDict[int, _State] = OrderedDict()  # least recently used first
        # The KV slot of the state from which each request will go on.
        self._latest: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._input_rows = count(1)

    def forget(self, kv_slots: Iterable[int]) -> None:
        stale = self._states.keys() & kv_slots
        self._free += [self._states.pop(kv_slot).slot for kv_slot in stale]

    def start(self, job: Job, limit: int) -> int:
        """The last position up to `limit` from which a pass can go on."""
        lengths = (
            length
            for kv_slot, (_, length) in self._states.items()
            if length <= limit and job.trunk[length - 1] == kv_slot
        )
        return max(lengths, default=0)

    def extend(self, spans: Sequence[Span]) -> list[StateUse]:
        """For a pass over these positions, each from a `start`. It saves the state before each
        span's last token, and keeps that token's inputs for `branch`."""
        self._input_rows = count(1)
        awaited = {*map(self._touch, self._latest.values())} - {EMPTY_STATE}
        reads = [self._use(job, start) for job, start, _ in spans]
        in_use = {*reads, *(self._use(job, end - 1) for job, _, end in spans)} - {EMPTY_STATE}
        saves = [self._save(job, [end - 1], in_use) for job, _, end in spans]
        in_use |= awaited  # no checkpoint is worth another request's whole prompt
        for own, (job, start, end) in zip(saves, spans, strict=True):
            own |= self._save(
                job, [it for it in job.request.checkpoints if start < it < end], in_use
            )
        self._replace_latest(spans)
        return [
            StateUse(read, start, own, [next(self._input_rows)])
            for read, own, (_, start, _) in zip(reads, saves, spans, strict=True)
        ]

    def branch(self, jobs: Sequence[Job], nodes: int) -> list[StateUse]:
        """For the passes over so many nodes of each tree, after `extend` has reached the roots."""
        roots = [len(job.trunk) - 1 for job in jobs]
        return [
            StateUse(self._use(job, root), root, input_rows=[*islice(self._input_rows, nodes)])
            for job, root in zip(jobs, roots, strict=True)
        ]

    def _use(self, job: Job, length: int) -> int:
        """The slot of the state at this position, or EMPTY_STATE."""
        return self._touch(int(job.trunk[length - 1])) if length else EMPTY_STATE

    def _touch(self, kv_slot: int) -> int:
        if kv_slot not in self._states:
            return EMPTY_STATE
        self._states.move_to_end(kv_slot)
        return self._states[kv_slot].slot

    def _save(self, job: Job, lengths: Iterable[int], in_use: set[int]) -> dict[int, int]:
        """Slots for those states that are not yet held, while the pass leaves any."""
        saves = {}
        for length in lengths:
            if not length or self._use(job, length) or len(in_use) == self._num_states:
                continue
            if not self._free:
                self.forget([next(at for at, it in self._states.items() if it.slot not in in_use)])
            saves[length] = self._free.pop()
            self._states[int(job.trunk[length - 1])] = _State(saves[length], length)
            in_use.add(saves[length])
        return saves

    def _replace_latest(self, spans: Sequence[Span]) -> None:
        """Or the states of every round would push out the checkpoints, and touch the whole pool."""
        needed = {int(job.trunk[end - 2]) for job, _, end in spans if end > 1}
        for job, start, end in spans:
            request = job.request
            stays = start in (0, *request.checkpoints)
            if not stays and self._latest.get(request) == (read := int(job.trunk[start - 1])):
                self.forget({read} - needed)
            if end > 1:
                self._latest[request] = int(job.trunk[end - 2])
