"""The KV slots of a draft with another tokenizer, which cannot use the target's."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from srt.mem_cache.radix_cache import Node, RadixCache
from srt.mem_cache.slot_allocator import SlotAllocator
from srt.models.config import ModelConfig

logger = logging.getLogger(__name__)

_MAX_SLOTS, _MAX_VALUES = 16384, 1 << 28  # 512 MiB in 16 bits
_SLOTS_PER_TARGET_SLOT = 2  # a small vocabulary takes more tokens for the same text


def pool_slots(draft: ModelConfig, max_total_tokens: int | None) -> int:
    values = sum(2 * it.num_heads * it.head_size for it in draft.kv_caches)  # of a token
    useful = _SLOTS_PER_TARGET_SLOT * (max_total_tokens or _MAX_SLOTS)
    return min(_MAX_SLOTS, _MAX_VALUES // max(values, 1), useful)


@dataclass(eq=False)
class Lease:
    salt: str
    node: Node
    num_shared: int  # leading slots, which are the cache's
    slots: np.ndarray  # by position; there may be more than the text has tokens
    spare_slots: list[int] = field(default_factory=list)


class DraftPool:
    """A prefix enters the cache before it is computed. The model knows which entries it has."""

    def __init__(self, num_slots: int, forget: Callable[[list[int]], None]) -> None:
        """`forget` is told of the slots that come to hold other tokens."""
        self._allocator, self._cache, self._forget = SlotAllocator(num_slots), RadixCache(), forget

    @property
    def num_available(self) -> int:
        return self._allocator.num_free + self._cache.num_evictable

    def open(self, settled_ids: list[int], salt: str) -> Lease:
        """They must not be more than are available."""
        node, slots = self._cache.acquire(settled_ids, salt)
        logger.debug("The draft has %d of %d tokens cached", len(slots), len(settled_ids))
        if rest := settled_ids[len(slots) :]:
            slots += (new := self._allocate(len(rest)))
            leaf = self._cache.extend(node, rest, new)
            assert leaf, "the cache had no more of them"
            node = leaf
        return Lease(salt, node, len(slots), np.array(slots, np.int64))

    def grow(self, lease: Lease, length: int, spare: int) -> bool:
        """To at least so many slots of each kind, or not at all."""
        more, more_spare = max(length - len(lease.slots), 0), max(spare - len(lease.spare_slots), 0)
        if more + more_spare > self.num_available:
            return False
        if more:
            lease.slots = np.append(lease.slots, self._allocate(more))
        lease.spare_slots += self._allocate(more_spare)
        return True

    def close(self, lease: Lease, token_ids: list[int]) -> None:
        """What it holds of `token_ids` stays cached."""
        slots = lease.slots.tolist()
        own = slice(lease.num_shared, min(len(slots), len(token_ids)))
        known = self._cache.release(lease.node, token_ids[own], slots[own])
        self._allocator.free([*known, *slots[own.stop :], *lease.spare_slots])

    def flush(self, held: Iterable[Lease]) -> None:
        """What these hold, and go on to add, no other request will find."""
        for lease in held:
            self._cache.forget(lease.salt)
        self._allocator.free(self._cache.evict(self._cache.num_evictable))

    def _allocate(self, count: int) -> list[int]:
        if (missing := count - self._allocator.num_free) > 0:
            self._allocator.free(self._cache.evict(missing))
        self._forget(slots := self._allocator.allocate(count))
        return slots
