"""Which keys a block's rows see, said with no mask.

A request's trunk is its context and then its block. A row that sees the whole block is given the
last row's position. A window cuts the trunk, whose start goes to a request with no rows. If the
window moves with the row, earlier rows see further back than the last, and those keys become their
branch: a softmax does not mind the order of its keys.
"""

from collections.abc import Sequence

import numpy as np

from srt.model_executor.staging import Array, Filled, indices
from srt.models.heads.dflash import Sight


def view_arrays(sight: Sight, trunks: Sequence[np.ndarray], rows: int) -> tuple[Array, ...]:
    """The fields of a `View`, for trunks that end with blocks of so many rows."""
    lengths, row = indices([*map(len, trunks)]), np.arange(rows)
    contexts, moves = lengths[:, None] - rows, bool(sight.window and sight.window_moves)
    first_seen = np.zeros((len(trunks), rows), np.int64)  # positions
    if sight.window:
        first_seen += (contexts + 1 - sight.window + moves * row).clip(0, contexts)

    branches = np.zeros((len(trunks), rows, 1), np.int64)
    if sight.is_causal:  # here a window that moves is the kernels' own
        cuts = first_seen[:, :1]
        positions = contexts + row - cuts
    else:
        cuts = first_seen[:, -1:]
        positions = lengths[:, None] - 1 - first_seen
        if moves:
            earlier = [it[(cut - 1 - row).clip(0)] for it, cut in zip(trunks, cuts, strict=True)]
            branches = np.stack(earlier)[:, None].repeat(rows, 1)

    ends = lengths.cumsum()
    trunk_starts = np.append(0, np.column_stack([ends - lengths + cuts[:, 0], ends]))
    row_starts = np.arange(len(trunk_starts)) // 2 * rows
    return (
        positions.ravel(),
        indices(branches.reshape(positions.size, -1)),
        Filled(row_starts, row_starts[-1]),
        Filled(trunk_starts, trunk_starts[-1]),
        sight.window if moves and sight.is_causal else None,
    )
