"""Which part of a long text a deep draft attends to, so that its cost does not grow with the text.

Keys keep their positions in the text. An entry then serves any window, whichever it was made in.
"""

import numpy as np

FIRST_TOKENS = 4  # attention leans on them, whatever they are
MAX_WINDOW = 1024
# Of a text that does not fit the window, it reads only so many of the last positions at once. With
# the start missing either way, twice as many guess hardly better.
MAX_CATCH_UP = 512


def left_out(is_current: np.ndarray, trunk: np.ndarray) -> range:
    """The positions that it does not see. is_current: by slot, whether the draft has an entry"""
    if (first := len(trunk) - MAX_WINDOW) <= FIRST_TOKENS:
        return range(0)
    if len(missing := np.flatnonzero(~is_current[trunk[first:-MAX_CATCH_UP]])):
        first += int(missing[-1]) + 1
    return range(FIRST_TOKENS, first)
