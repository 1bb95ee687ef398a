"""Counts a drafter's failures, and says when to try it again."""

import logging
import math
import traceback

logger = logging.getLogger(__name__)

_MIN_DELAY, _MAX_DELAY = 1.0, 300.0  # seconds


class DrafterFaults:
    """The delay doubles with each failure, until the drafter has lasted for the longest one."""

    def __init__(self) -> None:
        self.count = 0
        self.is_off = False
        self._delay = _MIN_DELAY
        self._retry_at = -math.inf
        self._logged: set[tuple[type, str, int | None]] = set()

    def note(self, error: Exception, now: float) -> None:
        has_lasted = now - self._retry_at > _MAX_DELAY
        self._delay = _MIN_DELAY if has_lasted else min(2 * self._delay, _MAX_DELAY)
        self._retry_at = now + self._delay
        self.count += 1
        self.is_off = True

        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = type(error), frame.filename, frame.lineno
        logger.error(
            "A drafter failed with %s, so speculation is off for %g s. Answers are the same, but "
            "slower.",
            *(type(error).__name__, self._delay),
            exc_info=None if cause in self._logged else error,
        )
        self._logged.add(cause)

    def begin_retry(self, now: float) -> bool:
        """False if the drafter is on already, or has to wait."""
        if not self.is_off or now < self._retry_at:
            return False
        self.is_off, self._retry_at = False, now
        logger.info("Speculation is on again")
        return True
