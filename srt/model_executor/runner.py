"""A model together with its KV, its states and its graphs."""

from dataclasses import replace

import torch

from srt.backends.base import AttentionBackend
from srt.model_executor.device import Device
from srt.model_executor.graphs import Graph, GraphCache, GraphPolicy
from srt.model_executor.kv_pool import allocate_caches
from srt.model_executor.round_graphs import GraphLimits
from srt.model_executor.state_pool import NO_STATES, StatePool
from srt.model_executor.window_table import WindowTable
from srt.models.interface import Batch, LayerCache, Model, ModelOutput


class ModelRunner:
    def __init__(
        self,
        model: Model,
        backend: AttentionBackend,
        device: Device,
        num_slots: int,
        states: StatePool = NO_STATES,
        num_window_slots: int = 0,
        lender: "ModelRunner | None" = None,
    ) -> None:
        """num_window_slots: with none, layers with a window have `num_slots` like the others
        lender: whose caches a model with no KV of its own reads
        """
        self.config = model.config
        self.ops = backend.ops
        self.device = device
        self.num_slots, self.num_window_slots = num_slots, num_window_slots
        self.states = states if self.config.recurrences else NO_STATES
        self.graphs: GraphCache | None = None
        self.round_limits: GraphLimits | None = None  # where whole rounds are captured
        self.model = model
        self.backend = backend
        self.windows: WindowTable | None = lender.windows if lender else None
        if num_window_slots:
            self.windows = WindowTable(device, num_slots, num_window_slots)
        sizing = (self.ops.kv_dtype, num_slots, states, num_window_slots)
        self.caches: list[LayerCache] = (
            lender.caches if lender else allocate_caches(device, self.config, *sizing)
        )

    @property
    def is_replayable(self) -> bool:
        return self.backend.replayable and self.device.has_graphs

    def enable_graphs(self, policy: GraphPolicy, context_length: int) -> None:
        longest_trunk = min(context_length, self.num_slots)
        trunks = self.device.zeros((policy.max_requests * longest_trunk,), torch.int64)
        window_trunks = self.device.zeros((len(trunks),), torch.int64) if self.windows else None
        self.graphs = GraphCache(self._run, self.backend, policy, trunks, window_trunks)
        if policy.pad:
            self.round_limits = GraphLimits(policy.max_requests, policy.max_rows, longest_trunk)

    def begin_round_graphs(self) -> GraphLimits | None:
        """If there are to be any, passes are no longer recorded one by one."""
        if self.round_limits:
            self.graphs = None
        return self.round_limits

    def replace_model(self, model: Model) -> None:
        """Other weights of the same shape. Graphs hold the old ones' addresses."""
        self.model = model
        if self.graphs is not None:
            self.graphs.clear()

    def forward(self, batch: Batch) -> ModelOutput:
        """The output is valid until the next pass of any runner on this backend."""
        batch = self._with_window_slots(batch)
        return self._run(batch) if self.graphs is None else self.graphs.forward(batch)

    def graph_for(self, batch: Batch) -> Graph | None:
        """With the batch in its inputs, for a caller that changes them between replays."""
        return None if self.graphs is None else self.graphs.loaded(self._with_window_slots(batch))

    def _with_window_slots(self, batch: Batch) -> Batch:
        if self.windows and not batch.layout.window_slots:  # other ranks get them from rank 0
            return replace(batch, layout=self.windows.translate(batch.layout))
        return batch

    def _run(self, batch: Batch) -> ModelOutput:
        return self.model.forward(batch, self.caches)
