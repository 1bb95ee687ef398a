"""Token recycling: what the target lately thought would follow each token, and each pair."""

from collections import OrderedDict
from collections.abc import Sequence

Followers = tuple[tuple[int, int], ...]  # each a token, and the band of its probability


class Recycler:
    """Shared by all requests with the same salt. The contexts seen longest ago make room."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._followers: OrderedDict[int, Followers] = OrderedDict()

    def __len__(self) -> int:
        return len(self._followers)

    def clear(self) -> None:
        self._followers.clear()

    def note(self, salt: str, before: int, token: int, followers: Followers) -> None:
        for key in (hash((salt, token)), hash((salt, before, token))):
            self._followers[key] = followers
            self._followers.move_to_end(key)
        while len(self._followers) > self._capacity:
            self._followers.popitem(last=False)

    def followers(self, salt: str, end: Sequence[int]) -> tuple[Followers, bool]:
        """And whether they are those of the last two tokens, not just of the last."""
        of_pair = self._followers.get(hash((salt, *end[-2:])))
        return of_pair or self._followers.get(hash((salt, end[-1])), ()), bool(of_pair)
