"""The one shape of a forward pass: a ragged batch of token trees, each on a cached prefix."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

PADDING_SLOT = 0
EMPTY_STATE = 0  # the state slot that holds no token, and is never written
NOT_KEPT = 0  # the input row that is never read


@dataclass(frozen=True)
class StateLayout:
    """What a recurrent layer reads and writes. Tensors are as in TreeLayout, with 0 for padding.

    A request starts from one state, which holds the first `length` positions of its trunk. Its
    rows are the trunk's last positions in order, if any, and then tree nodes, parents first. No
    state is stored for a node. Its small inputs are *kept* instead, so that a later pass can fold
    in the positions between the state and its first row, and the ancestors of its nodes.

    No slot that a pass reads is also saved to, so a pass can be run twice.
    """

    slots: Tensor  # [requests], the state that each starts from
    lengths: Tensor  # [requests]
    saves: Tensor  # [rows], where the state *before* a trunk row goes, or EMPTY_STATE for nowhere
    input_rows: Tensor  # [rows], where a row's inputs are kept, or NOT_KEPT. Every node's are


class WindowSlots(NamedTuple):
    """TreeLayout's tensors of these names, for the pool of the layers that have a window.

    Positions that lie before every row's window have valid slots with no meaning.
    """

    slots: Tensor
    branch_slots: Tensor
    trunk_slots: Tensor


class View(NamedTuple):
    """TreeLayout's fields of these names, to give the same rows other keys of the same trunks.

    Keys are stored already rotated, so attention reads a position only as a count of keys. A row
    that is given a later one sees rows after it, and a trunk's start can be dealt to a request
    with no rows.
    """

    positions: Tensor
    branch_slots: Tensor
    row_starts: Tensor
    trunk_starts: Tensor
    window: int | None


@dataclass(frozen=True)
class TreeLayout:
    """Says which keys each row sees. Every tensor is contiguous int64, on the model's device.

    A request has a *trunk*: the KV slots of its positions 0 to n - 1, shared by all its rows.
    A row at position p sees exactly one key for each position j from 0 to p, its own included:

        trunk[j] if j < n else branch_slots[row, j - n]

    So a prompt chunk or a decoded token is all trunk, and a tree node adds its path from the
    trunk's end down to itself. Trunks may be empty. Branch entries past a row's position are
    valid slots with no meaning.

    Padding: a request may have no rows, and `trunk_slots` may be longer than the trunks. Rows from
    `row_starts[-1]` on have position 0 and PADDING_SLOT, and attention gives zeros for them.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows], where each row's key and value are stored
    branch_slots: Tensor  # [rows, width], width >= 1
    row_starts: Tensor  # [requests + 1]; request r owns rows row_starts[r]:row_starts[r + 1]
    trunk_starts: Tensor  # [requests + 1], into trunk_slots
    trunk_slots: Tensor  # [sum of trunk lengths]
    max_rows: int  # no request has more rows; lets a kernel size its grid without asking the device
    window: int | None = None  # a row at position p sees only the keys after position p - window
    states: StateLayout | None = None  # for a model with recurrent layers
    window_slots: WindowSlots | None = None  # if layers with a window have a pool of their own
    # [rows]. Where trunks leave part of their texts out, `positions` only count the keys.
    text_positions: Tensor | None = None

    def for_rope(self) -> Self:
        if self.text_positions is None:
            return self
        return replace(self, positions=self.text_positions)

    def within(self, window: int) -> Self:
        """The layout that a layer with this window gives its kernels."""
        slots = self.window_slots._asdict() if self.window_slots else {}
        return replace(self, window=window, window_slots=None, **slots)

    def seen_as(self, view: View) -> Self:
        """For attention alone."""
        return replace(self, **view._asdict())
