"""Which part of a long text a deep draft attends to, so that its cost does not grow with the text.

Keys keep their positions in the text. An entry then serves any window, whichever it was made in.
"""

import numpy as np

FIRST_TOKENS = 4  # attention leans on them, whatever they are
MAX_CATCH_UP = 512  # of the last positions. It does without any earlier ones that it lacks
MAX_WINDOW = 1024


def left_out(is_current: np.ndarray, trunk: np.ndarray) -> range:
    """The positions that it does not see. is_current: by slot, whether the draft has an entry"""
    first, end = max(len(trunk) - MAX_WINDOW, FIRST_TOKENS), len(trunk) - MAX_CATCH_UP
    if first < end and len(missing := np.flatnonzero(~is_current[trunk[first:end]])):
        first += int(missing[-1]) + 1
    return range(FIRST_TOKENS, first)
