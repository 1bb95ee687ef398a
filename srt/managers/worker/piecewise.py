"""Graphs for one rank's part of a target: a graph from each all-reduce to the next.

No collective is captured, and each has the rows that it would have with no graphs. So a rank
captures alone, and the others need not know which sizes it has.
"""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple, Self

import torch
from torch import Tensor

from srt.backends.base import AttentionBackend
from srt.backends.device_graphs import between_graphs
from srt.backends.layout import StateLayout, TreeLayout, WindowSlots
from srt.backends.tree_ops import branch_width
from srt.managers.worker.pass_sizes import PassSize, pass_sizes
from srt.model_executor.batch import build_batch, with_states
from srt.model_executor.device import Device
from srt.model_executor.round_graphs import Example, GraphLimits, RoundGraphs
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array, Filled
from srt.models.config import ModelConfig
from srt.models.interface import Batch, LayerCache, Model, ModelOutput
from srt.models.shard import Shard
from srt.speculative.rehearsal import even_shares, made_up_jobs, made_up_states

_MAX_ROWS = 64  # each size takes two graphs a layer, and with more rows launches matter less


class _Inputs(NamedTuple):
    token_ids: Array
    output_rows: Array
    layout: tuple[Array, ...]  # the leading fields of TreeLayout
    states: tuple[Array, ...] | None
    window_slots: tuple[Array, Array] | None  # but for the trunks


class Piecewise:
    """A Model that runs a rank's part. Until `capture`, it does nothing else."""

    config: ModelConfig
    _part: Model

    def __init__(self, shard: Shard, device: Device, backend: AttentionBackend) -> None:
        self.shard = replace(shard, all_reduce=self._all_reduce)  # to load the part with
        self.graphs = RoundGraphs("this rank's layers", self._run_on_device, device, backend)
        self._sum_over_ranks, self._device = shard.all_reduce, device
        self._caches: Sequence[LayerCache] = ()
        self._is_capturing = False
        self._partials: Tensor | None = None  # where one graph leaves them for the next
        self._window_trunks = torch.empty(0, dtype=torch.int64)  # where all graphs read them
        self._rows = 0  # of the pass under way, without padding

    def around(self, part: Model) -> Self:
        self._part, self.config = part, part.config
        return self

    def capture(self, runner: ModelRunner, max_requests: int, max_keys: int) -> None:
        """Before any request. `runner` is the one whose passes come here."""
        sizes = pass_sizes(runner, GraphLimits(max_requests, _MAX_ROWS, max_keys), _MAX_ROWS)
        self._caches, self._is_capturing = runner.caches, True
        if runner.windows:
            self._window_trunks = self._device.zeros((max_requests * max_keys,), torch.int64)
        self.graphs.capture(sizes, lambda size: self._example(size, runner), max_keys, perf_counter)
        self._is_capturing = False

    def forward(self, batch: Batch, kv: Sequence[LayerCache]) -> ModelOutput:
        layout, self._rows = batch.layout, len(batch.token_ids)
        depth = min(layout.branch_slots.shape[1], layout.max_rows - 1)
        size = PassSize(self._rows, layout.max_rows, len(layout.row_starts) - 1, depth)
        if self.graphs.find(size) is None:
            return self._part.forward(batch, kv)
        logits, *features = self.graphs.run(size, self._load(batch), layout.trunk_slots)
        outputs = len(batch.output_rows)
        return ModelOutput(logits[:outputs], tuple(part[: self._rows] for part in features))

    def _run_on_device(self, size: PassSize, inputs: _Inputs, trunks: Tensor) -> list[Tensor]:
        positions, slots, branches, row_starts, trunk_starts = inputs.layout
        window_slots = None
        if inputs.window_slots:
            window_slots = WindowSlots(*inputs.window_slots, self._window_trunks[: len(trunks)])
        layout = TreeLayout(
            *(positions, slots, branches, row_starts, trunk_starts, trunks, size.rows_a_request),
            states=StateLayout(*inputs.states) if inputs.states else None,
            window_slots=window_slots,
        )
        output = self._part.forward(
            Batch(inputs.token_ids, layout, inputs.output_rows), self._caches
        )
        return [output.logits, *output.features]

    def _all_reduce(self, partial: Tensor) -> Tensor:
        if not self._is_capturing:
            return self._sum_over_ranks(partial)
        if self._partials is None:
            self._partials = partial.new_zeros(_MAX_ROWS, partial.shape[1])
        held = self._partials[: len(partial)].copy_(partial)
        between_graphs(self._sum_partials)
        return held.clone()

    def _sum_partials(self) -> None:
        if self._partials is not None and not self._is_capturing:
            own = self._partials[: self._rows]
            if (total := self._sum_over_ranks(own)) is not own:
                own.copy_(total)

    def _example(self, size: PassSize, runner: ModelRunner) -> Example[_Inputs]:
        lengths = even_shares(size.rows, size.requests)
        jobs = made_up_jobs(lengths, [0] * size.requests, self.config.vocab_size)
        segments = [replace(job.segment(), wants_logits=len(job.trunk)) for job in jobs]
        if runner.states.num_states:
            segments = with_states(segments, made_up_states(lengths))
        batch = build_batch(self._device, segments)
        branches = torch.zeros_like(batch.token_ids)[:, None].repeat(1, branch_width(size.depth))
        layout = replace(batch.layout, branch_slots=branches)
        if runner.windows:
            layout = runner.windows.translate(layout)
        return Example(self._load(replace(batch, layout=layout)), layout.trunk_slots)

    def _load(self, batch: Batch) -> _Inputs:
        if slots := batch.layout.window_slots:
            self._window_trunks[: len(slots.trunk_slots)].copy_(slots.trunk_slots)
        return _inputs_of(batch)


def _inputs_of(batch: Batch) -> _Inputs:
    layout, rows = batch.layout, len(batch.token_ids)
    by_row = [Filled(it, 0) for it in (layout.positions, layout.slots, layout.branch_slots)]
    # Padding requests start where the last real one ends, and so are empty.
    starts = Filled(layout.row_starts, rows), Filled(layout.trunk_starts, len(layout.trunk_slots))
    states = tuple(Filled(it, 0) for it in vars(layout.states).values()) if layout.states else None
    window_slots = None
    if slots := layout.window_slots:
        window_slots = Filled(slots.slots, 0), Filled(slots.branch_slots, 0)
    ids = Filled(batch.token_ids, 0), Filled(batch.output_rows, 0)
    return _Inputs(*ids, (*by_row, *starts), states, window_slots)
