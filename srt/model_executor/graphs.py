"""Records a model's pass when its exact size first comes up, and replays it from static buffers.

A CPU serves this way, since a tape costs next to nothing to record. A GPU uses it only to time
passes, and serves from `round_graphs`.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from srt.backends.base import AttentionBackend
from srt.backends.device_graphs import GraphError, Replay
from srt.backends.layout import StateLayout, TreeLayout, View, WindowSlots
from srt.backends.tolerances import logits_tolerance, row_error
from srt.models.interface import Batch, ModelOutput

logger = logging.getLogger(__name__)

_MAX_ROWS_A_REQUEST = 64  # longer runs are prompts, whose launch cost is small beside their work


class GraphSize(NamedTuple):
    rows: int
    requests: int
    outputs: int
    rows_a_request: int
    branch_width: int
    feature_width: int
    has_states: bool
    has_text_positions: bool
    variant: Hashable
    views: tuple[tuple[int, int, int | None], ...]  # each one's branch width, requests and window


class Graph(NamedTuple):
    inputs: Batch
    replay: Replay[ModelOutput]


@dataclass(frozen=True)
class GraphPolicy:
    max_requests: int
    max_rows: int
    max_graphs: int
    pad: bool  # whole rounds are captured at launch, in a few sizes that batches are padded to

    def size_for(self, batch: Batch) -> GraphSize | None:
        """The size of the graph that runs `batch`, or None to run it without one."""
        layout = batch.layout
        size = GraphSize(
            rows=len(batch.token_ids),
            requests=len(layout.row_starts) - 1,
            outputs=len(batch.output_rows),
            rows_a_request=layout.max_rows,
            branch_width=layout.branch_slots.shape[1],
            feature_width=0 if batch.features is None else batch.features.shape[1],
            has_states=layout.states is not None,
            has_text_positions=layout.text_positions is not None,
            variant=batch.variant,
            views=tuple(
                (it.branch_slots.shape[1], len(it.row_starts) - 1, it.window) for it in batch.views
            ),
        )
        if (
            size.requests > self.max_requests
            or size.rows > self.max_rows
            or size.rows_a_request > _MAX_ROWS_A_REQUEST
        ):
            return None
        return size


class GraphCache:
    def __init__(
        self,
        forward: Callable[[Batch], ModelOutput],
        backend: AttentionBackend,
        policy: GraphPolicy,
        trunk_buffer: Tensor,
        window_buffer: Tensor | None = None,
    ) -> None:
        """`trunk_buffer` holds the trunks of a batch, and is shared by all graphs. So does
        `window_buffer`, if batches have `window_slots`."""
        self._forward = forward
        self._backend = backend
        self._policy = policy
        self._trunk_buffer, self._window_buffer = trunk_buffer, window_buffer
        self._graphs: OrderedDict[GraphSize, Graph] = OrderedDict()
        self._unproven = policy.pad  # a GPU's driver may drop a kernel from a graph, and not say
        self.failure: str | None = None  # why passes now run without graphs

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        self._graphs.clear()

    def forward(self, batch: Batch) -> ModelOutput:
        try:
            if graph := self.loaded(batch):
                output = graph.replay()
                if self._unproven and len(output.logits):
                    self._compare_with_plain_pass(graph.inputs, output.logits)
                return output
        except GraphError as error:
            self.failure = str(error)
            logger.warning("Going on without graphs, which is slower: %s", error)
        return self._forward(batch)

    def loaded(self, batch: Batch) -> Graph | None:
        """The graph that runs `batch`, if any, with the batch in its inputs."""
        size = self._policy.size_for(batch)
        if not size or self.failure or len(batch.layout.trunk_slots) > len(self._trunk_buffer):
            return None
        if size not in self._graphs:
            self._graphs[size] = self._record(size)
        self._graphs.move_to_end(size)
        graph = self._graphs[size]
        if len(self._graphs) > self._policy.max_graphs:
            self._graphs.popitem(last=False)
        _copy(batch, graph.inputs)
        return graph

    def _record(self, size: GraphSize) -> Graph:
        """Records on zeros, so work that runs but is not recorded cannot pass for right."""
        static = self._static_batch(size)
        return Graph(static, self._backend.record(lambda: self._forward(static)))

    def _compare_with_plain_pass(self, static: Batch, logits: Tensor) -> None:
        self._unproven = False
        plain = self._forward(static).logits
        # Values that are not finite in both are the model's doing.
        error = row_error(logits.nan_to_num(0, 0, 0), plain.nan_to_num(0, 0, 0))
        if error > logits_tolerance(self._backend.ops.dtype):
            raise GraphError(f"a replay's logits differ from a plain pass's by {error:.2g}")

    def _static_batch(self, size: GraphSize) -> Batch:
        zeros, ops = self._trunk_buffer.new_zeros, self._backend.ops
        lengths = (size.requests, size.requests, size.rows, size.rows)
        window_slots = None
        if (trunks := self._window_buffer) is not None:
            window_slots = WindowSlots(
                zeros(size.rows), zeros(size.rows, size.branch_width), trunks
            )
        layout = TreeLayout(
            positions=zeros(size.rows),
            slots=zeros(size.rows),
            branch_slots=zeros(size.rows, size.branch_width),
            row_starts=zeros(size.requests + 1),
            trunk_starts=zeros(size.requests + 1),
            trunk_slots=self._trunk_buffer,
            max_rows=size.rows_a_request,
            states=StateLayout(*map(zeros, lengths)) if size.has_states else None,
            window_slots=window_slots,
            text_positions=zeros(size.rows) if size.has_text_positions else None,
        )
        features = torch.zeros(
            size.rows, size.feature_width, dtype=ops.activation_dtype, device=ops.device
        )
        views = tuple(
            View(zeros(size.rows), zeros(size.rows, width), zeros(n + 1), zeros(n + 1), window)
            for width, n, window in size.views
        )
        inputs = (zeros(size.rows), layout, zeros(size.outputs))
        return Batch(*inputs, features if size.feature_width else None, views, size.variant)


def _copy_view(given: TreeLayout | View, held: TreeLayout | View) -> None:
    held.positions.copy_(given.positions)
    held.branch_slots.copy_(given.branch_slots)
    held.row_starts.copy_(given.row_starts)
    held.trunk_starts.copy_(given.trunk_starts)


def _copy(batch: Batch, static: Batch) -> None:
    given, held = batch.layout, static.layout
    static.token_ids.copy_(batch.token_ids)
    static.output_rows.copy_(batch.output_rows)
    if static.features is not None and batch.features is not None:
        static.features.copy_(batch.features)
    held.slots.copy_(given.slots)
    if held.text_positions is not None and given.text_positions is not None:
        held.text_positions.copy_(given.text_positions)
    _copy_view(given, held)
    for pair in zip(batch.views, static.views, strict=True):
        _copy_view(*pair)
    held.trunk_slots[: len(given.trunk_slots)].copy_(given.trunk_slots)
    if held.window_slots and given.window_slots:
        for place, values in zip(held.window_slots, given.window_slots, strict=True):
            place[: len(values)].copy_(values)
    if held.states and given.states:
        for name, values in vars(given.states).items():
            getattr(held.states, name).copy_(values)
