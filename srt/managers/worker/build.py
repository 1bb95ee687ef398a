"""Loads the target and the draft, and sizes their pools."""

import logging
from dataclasses import dataclass

import torch

from srt.args.server_args import ServerArgs
from srt.backends.base import AttentionBackend
from srt.distributed.ranks import ALONE, Ranks
from srt.errors import LaunchError
from srt.managers.worker.draft_builder import Draft, DraftBuilder
from srt.managers.worker.headroom import (
    GRAPH_ROWS,
    StepSize,
    measure_step,
    prefill_chunk,
    tree_slots,
)
from srt.managers.worker.piecewise import Piecewise
from srt.managers.worker.speculation_builder import speculation_factory
from srt.managers.worker.step import StepRunner
from srt.managers.worker.window_pool import WindowNeeds, choose_num_window_slots
from srt.model_executor.device import Device
from srt.model_executor.graphs import GraphPolicy
from srt.model_executor.kv_pool import (
    SlotSizes,
    allocate_caches,
    choose_num_slots,
    room_for_pools,
    slot_sizes,
)
from srt.model_executor.runner import ModelRunner
from srt.model_executor.state_pool import NO_STATES, StatePool, choose_num_states
from srt.models.config import ModelConfig
from srt.models.decoder import Decoder
from srt.models.interface import Model
from srt.models.precision import target_precision
from srt.models.shard import Shard
from srt.models.weight_cache.entry import CacheEntry
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.source import DraftSource
from srt.speculative.planner.constants import MAX_DRAFTS
from srt.speculative.planner.measure import MAX_MEASURED_ROWS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    step_runner: StepRunner
    states: StatePool  # of the target or the draft, whichever has recurrent layers
    features: FeatureStore | None
    draft: Draft | None


@dataclass(frozen=True)
class WorkerBuilder:
    args: ServerArgs
    device: Device
    backend: AttentionBackend
    context_length: int
    ranks: Ranks = ALONE

    def build(
        self, target: ModelConfig, draft: DraftSource | None, feature_layers: tuple[int, ...]
    ) -> Built:
        """Every rank calls this. With no speculation it runs no pass, which only rank 0 may."""
        ops, head = self.backend.ops, draft.head if draft else None
        builder = draft and DraftBuilder(self.args, draft, target, self.backend, self._positions)
        feature_layers = head.feature_layers if head else feature_layers
        pieces = Piecewise(self.ranks.shard, self.device, self.backend) if self._is_split else None
        model = self._load(target, feature_layers, pieces.shard if pieces else self.ranks.shard)
        if builder:
            builder.load(model)

        width = len(feature_layers) * target.hidden_size
        own, small = self.ranks.shard.config(target), draft.model if draft else None
        sizes = slot_sizes(own, small, width * ops.dtype.itemsize, ops.kv_dtype)
        models = [own, small] if small else [own]
        headroom = self._headroom(model, draft, models, sizes) if self.device.is_gpu else 0
        num_slots, states, num_window_slots = self._pools(models, sizes, headroom)
        part = pieces.around(model) if pieces else model
        running = self.args.max_running_requests
        runner = self._runner(
            self.ranks.join(part), num_slots, states, running, pieces, num_window_slots
        )
        features = FeatureStore(self.device, ops, num_slots, width) if width else None
        attached = builder.attach(runner, states, features, self._runner) if builder else None
        speculation = speculation_factory(self.args, runner, attached)
        step_runner = StepRunner(runner, speculation, [features] if features else [])
        return Built(step_runner, states, features, attached)

    @property
    def _positions(self) -> int:
        """A tree may reach past the end of the context, and so may the passes that are timed."""
        steps = max(self.args.speculative_num_steps or 0, MAX_DRAFTS)
        return max(self.context_length + steps, MAX_MEASURED_ROWS)

    @property
    def _is_split(self) -> bool:
        return self.ranks.shard.size > 1

    def _load(self, target: ModelConfig, feature_layers: tuple[int, ...], shard: Shard) -> Decoder:
        quantization = target_precision(self.args, target)
        # Conversion runs passes, and PyTorch's products round otherwise.
        settings = self.args.pytorch_prefill
        entry = CacheEntry(self.backend, target, quantization, shard=shard, settings=settings)
        with entry.recording(self.ranks.largest) as recording:
            return Decoder(
                *(target, self.backend, self._positions),
                quantization=quantization,
                feature_layers=feature_layers,
                shard=shard,
                recording=recording,
            )

    def _headroom(
        self, model: Decoder, draft: DraftSource | None, models: list[ModelConfig], sizes: SlotSizes
    ) -> int:
        """Runs the largest pass, on all ranks at once and before there are pools."""
        args, device, ranks, own = self.args, self.device, self.ranks, models[0]
        ops = self.backend.ops
        device.release_memory()
        # No fewer than there will be.
        states = self._states(models, sum(sizes.one_pool), headroom=0)
        size = StepSize.largest(args, own, device.prefill_chunk, states)
        size = StepSize(ranks.largest(size.rows), ranks.largest(size.tree_rows))
        fitting = args.max_total_tokens or device.total_memory() // sum(sizes.beside_windows)
        longest = ranks.agree_on_size(lambda: min(self.context_length, fitting))
        try:
            caches = allocate_caches(device, own, ops.kv_dtype, 0, states._replace(num_states=0))
            step = measure_step(model, caches, ops, device, size, longest)
        except torch.OutOfMemoryError as error:
            raise LaunchError(
                f"The weights leave no memory for a pass of {size.rows} rows. Lower "
                "--chunked-prefill-size or --max-running-requests, or use a smaller model."
            ) from error
        del caches
        device.release_memory()
        graphs = size.graph_bytes(args, own, draft, ops.dtype.itemsize)
        logger.info("The largest step, of %d rows, takes %d MiB", size.rows, step >> 20)
        return step + graphs

    def _states(self, models: list[ModelConfig], slot_size: int, headroom: int) -> StatePool:
        """The target is first in `models`, and on every rank."""
        args, ranks = self.args, self.ranks

        def num_states() -> int:
            return choose_num_states(
                args, models, slot_size, tree_slots(args), self._room(headroom)
            )

        if models[0].recurrences:
            return StatePool.of(ranks.agree_on_size(num_states), ranks.largest(tree_slots(args)))
        return StatePool.of(num_states(), tree_slots(args)) if models[-1].recurrences else NO_STATES

    def _room(self, headroom: int) -> float:
        device = self.device
        if (room := room_for_pools(self.args, device, headroom)) is not None:
            return room
        return min(device.total_memory(), device.memory_limit) - device.own_memory() - headroom

    def _num_window_slots(
        self, target: ModelConfig, sizes: SlotSizes, headroom: int, taken: int
    ) -> int:
        """Rank 0 alone drafts, and other nodes may lack its flags, so needs are the largest."""
        args, device, ranks = self.args, self.device, self.ranks
        chunk = prefill_chunk(args, device.prefill_chunk, target)
        if (own := WindowNeeds.of(args, target, chunk, tree_slots(args))) is None:
            return 0
        needs = WindowNeeds(*map(ranks.largest, own))
        limit = device.max_allocation / max(sizes.windowed) - 1
        return ranks.agree_on_size(
            lambda: choose_num_window_slots(args, needs, sizes, self._room(headroom) - taken, limit)
        )

    def _pools(
        self, models: list[ModelConfig], sizes: SlotSizes, headroom: int
    ) -> tuple[int, StatePool, int]:
        """The KV slots, the states and the window slots."""
        args, states = self.args, self._states(models, sum(sizes.one_pool), headroom)
        max_useful, taken = args.max_running_requests * self._positions, states.size(models)
        num_window_slots = self._num_window_slots(models[0], sizes, headroom, taken)
        taken += num_window_slots * sum(sizes.windowed)
        own = sizes.beside_windows if num_window_slots else sizes.one_pool
        num_slots = self.ranks.agree_on_size(
            lambda: choose_num_slots(args, self.device, own, max_useful, taken, headroom)
        )
        if num_window_slots:
            logger.info("Layers with a window have %d slots of their own", num_window_slots)
        ratio = args.swa_full_tokens_ratio or 1
        if sizes.windowed and (num_window_slots or num_slots) > ratio * (num_slots + 1):
            logger.warning(
                "Going above --swa-full-tokens-ratio %g, which holds no window and chunk",
                ratio,
            )
        return num_slots, states, num_window_slots

    def _runner(
        self,
        model: Model,
        num_slots: int,
        states: StatePool,
        max_requests: int,
        pieces: Piecewise | None = None,
        num_window_slots: int = 0,
        lender: ModelRunner | None = None,
    ) -> ModelRunner:
        try:
            runner = ModelRunner(
                model, self.backend, self.device, num_slots, states, num_window_slots, lender
            )
        except (torch.OutOfMemoryError, OSError, OverflowError) as error:
            also = f" beside {states.num_states} recurrent states" if states.num_states else ""
            raise LaunchError(
                f"A KV pool of {num_slots} tokens does not fit in memory{also}. "
                f"Lower --max-total-tokens{' or --max-mamba-cache-size' if also else ''}."
            ) from error
        if runner.is_replayable and not self.args.disable_cuda_graph:
            max_requests = min(self.args.cuda_graph_max_bs or max_requests, max_requests)
            if not pieces:
                pad = self.device.pads_graphs
                max_rows = GRAPH_ROWS if pad else 1 + MAX_DRAFTS
                policy = GraphPolicy(max_requests, max_rows, max_graphs=64, pad=pad)
                runner.enable_graphs(policy, self.context_length)
            elif self.device.pads_graphs:  # a tape cannot be cut at the collectives
                pieces.capture(runner, max_requests, min(self.context_length, num_slots))
        return runner
