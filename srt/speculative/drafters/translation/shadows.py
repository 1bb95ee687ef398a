"""Each request's *shadow*: the same request in the draft's tokens, with slots of the draft's."""

import uuid
import weakref
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from srt.backends.layout import PADDING_SLOT
from srt.managers.worker.requests import Job, Request
from srt.speculative.drafters.model.vocabulary import ForeignJob
from srt.speculative.drafters.translation.boundary import Boundaries, Root
from srt.speculative.drafters.translation.pool import DraftPool, Lease
from srt.speculative.drafters.translation.text import ShadowText, window_start

# Of the target's tokens. By then a small draft reads as many bytes of KV as of weights, and what
# lies further back the n-grams find.
_WINDOW = 2048
_MAX_OWN_ROW = 4
_AT_START = Root(())
_CHECKPOINT_EVERY = 32  # tokens, so that a hybrid draft can take its last word back


@dataclass(frozen=True)
class ShadowSettings:
    num_slots: int
    max_length: int  # of a trunk
    has_features: bool
    caches_prefixes: bool


@dataclass(eq=False)
class Shadow:
    request: Request
    text: ShadowText
    span: int  # of its window
    lease: Lease | None = None
    # Of the last round in which it was asked for:
    job: ForeignJob | None = None
    root: Root = _AT_START


class Shadows:
    def __init__(
        self, boundaries: Boundaries, settings: ShadowSettings, forget: Callable[[list[int]], None]
    ) -> None:
        """`forget` is told of the slots that come to hold other tokens."""
        self._boundaries, self._settings, self._forget = boundaries, settings, forget
        self.pool = DraftPool(settings.num_slots, forget)
        # A retracted request is dropped without a word.
        self._shadows: dict[weakref.ref[Request], Shadow] = {}
        self._dropped: list[weakref.ref[Request]] = []
        self._own_requests = weakref.WeakKeyDictionary[Request, Request]()

    def get(self, request: Request) -> Shadow | None:
        return self._shadows.get(weakref.ref(request))

    def own_request(self, request: Request) -> Request:
        """Its shadow's, by which the model knows it even before any text is translated."""
        if (own := self._own_requests.get(request)) is None:
            own = Request([], 0, np.zeros(0, np.int64), request.sampling, 0)
            self._own_requests[request] = own
        return own

    def prepare(self, job: Job) -> Shadow | None:
        """With its `job` and `root` for this round, unless the pool has no room for it."""
        self.close_dropped()
        shadow = self._caught_up(job.request)
        text, spare = shadow.text, len(job.spare_slots)
        if not 0 < len(text.ids) <= self._settings.max_length:
            return None
        if shadow.lease is None and len(text.ids) + spare <= self.pool.num_available:
            salt = job.request.draft_salt if self._settings.caches_prefixes else uuid.uuid4().hex
            shadow.lease = self.pool.open(text.ids[: text.num_settled], salt)
        if not (shadow.lease and self.pool.grow(shadow.lease, len(text.ids), spare)):
            self._close(shadow)  # so that the others can go on
            return None
        shadow.root = self._boundaries.root(job.request.token_ids, text)
        shadow.job = self._job(job, shadow, shadow.lease)
        return shadow

    def extend(self, shadow: Shadow, target_ids: list[int]) -> int:
        """Returns how many of its tokens stay."""
        kept = shadow.text.extend(target_ids)
        if shadow.lease:
            self._forget(shadow.lease.slots[kept:].tolist())
        return kept

    def release(self, request: Request) -> None:
        if (shadow := self.get(request)) and shadow.lease:
            self.extend(shadow, request.token_ids[shadow.text.num_read :])
        self._close(self._shadows.pop(weakref.ref(request), None))

    def forget_texts(self) -> None:
        self.close_dropped()
        self.pool.flush(it.lease for it in self._shadows.values() if it.lease)
        self._boundaries.forget_texts()

    def close_dropped(self) -> None:
        while self._dropped:
            self._close(self._shadows.pop(self._dropped.pop(), None))

    def _caught_up(self, request: Request) -> Shadow:
        token_ids, translation = request.token_ids, self._boundaries.translation
        if (shadow := self.get(request)) is None:
            text = ShadowText(translation, token_ids, window_start(len(token_ids), _WINDOW))
            shadow = Shadow(self.own_request(request), text, _WINDOW)
            self._shadows[weakref.ref(request, self._dropped.append)] = shadow
        elif shadow.text.num_read < len(token_ids):
            self.extend(shadow, token_ids[shadow.text.num_read :])
        while True:
            if (start := window_start(len(token_ids), shadow.span)) != shadow.text.start:
                self._close(shadow)
                shadow.text = ShadowText(translation, token_ids, start)
            if len(shadow.text.ids) <= self._settings.max_length or shadow.span == 1:
                return shadow
            shadow.span //= 2

    def _job(self, job: Job, shadow: Shadow, lease: Lease) -> ForeignJob:
        text, root, request = shadow.text, shadow.root, shadow.request
        length = len(text.ids) - root.num_pending
        request.token_ids, request.slots = text.ids[:length], lease.slots[: length - 1]
        # The noise that a draft adds is that of its token's index in the target's answer.
        request.prompt_length = length - (job.request.answer_length - root.num_pending)
        request.checkpoints = range(0, length, _CHECKPOINT_EVERY)[-2:]
        last_starts_at = bisect_left(text.owners, text.num_read - 1)
        feature_slots = None
        if self._settings.has_features:
            feature_slots = np.append(PADDING_SLOT, job.trunk)[np.array(text.owners)[:length]]
        return ForeignJob(
            request,
            [int(lease.slots[length - 1])],
            lease.spare_slots[: len(job.spare_slots)],
            first_tokens=root.first_tokens,
            takes_only_those=bool(root.pending),
            own_row=min(max(length - last_starts_at, 0), _MAX_OWN_ROW, length - 1),
            feature_slots=feature_slots,
        )

    def _close(self, shadow: Shadow | None) -> None:
        if shadow and shadow.lease:
            self.pool.close(shadow.lease, shadow.text.ids)
            shadow.lease = shadow.job = None
