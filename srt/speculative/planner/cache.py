"""Keeps what the planner has learned for the next launch. No fault of it fails a launch or a round.

A file is a checksum and then float64 numbers. Launches that share one each replace it whole.
"""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from srt.errors import LaunchError
from srt.speculative.planner.state import State
from srt.utils.files import cache_folder, is_plain_file, partial_files, write_atomically

logger = logging.getLogger(__name__)

CACHE_VARIABLE = "ALULA_PLANNER_CACHE"

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def planner_folder() -> Path | None:
    """None if the cache is turned off, or has no place."""
    if (text := os.environ.get(CACHE_VARIABLE) or "1") not in ("0", "1"):
        raise LaunchError(f"{CACHE_VARIABLE} is {text!r}. Give 1, or 0 for no cache.")
    try:
        return cache_folder() / "planner" if text == "1" else None
    except RuntimeError:  # a user with no home
        return None


class PlannerCache:
    def __init__(self, folder: Path, identity: object, stamp: bytes) -> None:
        """`identity` names the file. `stamp` is what may have changed since under that name, so
        that a stale file is replaced and does not linger."""
        self._path = folder / hashlib.sha256(msgspec.msgpack.encode(identity)).hexdigest()
        self._stamp = stamp
        self._is_read = self._has_failed = False

    def read(self, like: State) -> State | None:
        """A state with the same names and shapes. Only once, since a planner that replaces a
        failed one must keep nothing from before."""
        was_read, self._is_read = self._is_read, True
        sizes = [array.size for array in like.values()]
        content = b"" if was_read else self._content(_CHECKSUM_BYTES + 8 * sum(sizes))
        checksum, numbers = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(like, numbers):
            return None
        logger.info("The planner goes on from what it learned before, in %s", self._path)
        arrays = np.split(np.frombuffer(numbers).copy(), np.cumsum(sizes)[:-1])
        return {name: it.reshape(like[name].shape) for name, it in zip(like, arrays, strict=True)}

    def write(self, state: State) -> None:
        numbers = np.concatenate([array.ravel() for array in state.values()], dtype=np.float64)
        if not np.isfinite(numbers).all():
            return
        content = self._checksum(state, numbers.tobytes()) + numbers.tobytes()
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(self._path, content, durable=False, private=True)
        except (OSError, LaunchError) as error:
            if not self._has_failed:
                logger.info("The next launch will lack what the planner has learned: %s", error)
            self._has_failed = True

    def _content(self, size: int) -> bytes:
        with suppress(OSError):
            for path in partial_files(self._path.parent, self._path.name):
                path.unlink()
        with suppress(OSError):
            if is_plain_file(self._path) and self._path.stat().st_size == size:
                return self._path.read_bytes()
        return b""

    def _checksum(self, state: State, numbers: bytes) -> bytes:
        shapes = {name: array.shape for name, array in state.items()}
        return hashlib.sha256(msgspec.msgpack.encode((self._stamp, shapes, numbers))).digest()
