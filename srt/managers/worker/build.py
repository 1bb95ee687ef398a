"""Loads the target and the draft, and sizes their pools."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

import msgspec
import torch

from srt.args.server_args import ServerArgs
from srt.backends.base import AttentionBackend
from srt.distributed.ranks import ALONE, Ranks
from srt.errors import LaunchError
from srt.managers.worker.draft_builder import Draft, DraftBuilder
from srt.managers.worker.draft_chooser import Floor
from srt.managers.worker.headroom import (
    GRAPH_ROWS,
    StepSize,
    measure_step,
)
from srt.managers.worker.piecewise import Piecewise
from srt.managers.worker.pool_sizer import Pools, PoolSizer
from srt.managers.worker.speculation_builder import speculation_factory
from srt.managers.worker.step import StepRunner
from srt.model_executor.device import Device
from srt.model_executor.graphs import GraphPolicy
from srt.model_executor.kernel_checks.launch import checked_loading
from srt.model_executor.kv_pool import (
    allocate_caches,
    resolve_kv_dtype,
    slot_sizes,
)
from srt.model_executor.runner import ModelRunner
from srt.model_executor.state_pool import StatePool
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
    step_limit: StepSize | None  # where a step has no rows set aside for trees


@dataclass
class Headway:
    """What a build that fails leaves to the next, which has another draft."""

    is_stuck: bool = False  # the fault was the target's, or other ranks were in mid-step
    model: Decoder | None = None
    pieces: Piecewise | None = None
    # Other ranks do these once, and so must rank 0.
    step: tuple[StepSize, int] | None = None  # the largest, and its bytes
    pooled: tuple[ModelRunner, StatePool] | None = None

    @contextmanager
    def no_return(self, applies: bool = True) -> Iterator[None]:
        self.is_stuck = applies
        yield
        self.is_stuck = False


@dataclass(frozen=True)
class WorkerBuilder:
    args: ServerArgs
    device: Device
    backend: AttentionBackend
    context_length: int
    ranks: Ranks = ALONE
    headway: Headway = field(default_factory=Headway)
    sized_as_plain: bool = False  # trees then take only what a step and the pools leave over

    def build(
        self,
        target: ModelConfig,
        draft: DraftSource | None,
        feature_layers: tuple[int, ...],
        floor: Floor | None = None,
    ) -> Built:
        """Every rank calls this. With no speculation it runs no pass, which only rank 0 may."""
        ops, head = self.backend.ops, draft.head if draft else None
        builder = draft and DraftBuilder(self.args, draft, target, self.backend, self._positions)
        model = self.load_target(target)
        if floor and not self.device.is_gpu:
            floor = self._measured_floor(target, floor)
        model.feature_layers = head.feature_layers if head else feature_layers
        if builder:
            builder.load(model)

        width = len(model.feature_layers) * target.hidden_size
        runner, states = self.headway.pooled or self._pooled(model, draft, width, floor)
        features = FeatureStore(self.device, ops, runner.num_slots, width) if width else None
        attached = builder.attach(runner, states, features, self._runner) if builder else None
        limit = self._step_limit(target, states)
        speculation = speculation_factory(self.args, runner, attached, limit)
        step_runner = StepRunner(runner, speculation, [features] if features else [])
        return Built(step_runner, states, features, attached, limit)

    def checked(
        self, backend_name: str, target: ModelConfig, draft: DraftSource | None
    ) -> AbstractContextManager[None]:
        """Sets the backend up for these models. Load them within the block."""
        backend = self.backend
        models = [self.ranks.shard.config(target), *([draft.model] if draft else [])]
        backend.ops.kv_dtype = resolve_kv_dtype(self.args, backend.ops.dtype, models)
        return checked_loading(backend_name, backend, models, self.context_length)

    def load_target(self, target: ModelConfig) -> Decoder:
        headway, shard = self.headway, self.ranks.shard
        if headway.model is None:
            with headway.no_return():
                if self._is_split:
                    headway.pieces = Piecewise(shard, self.device, self.backend)
                    shard = headway.pieces.shard
                headway.model = self._load(target, shard)
        return headway.model

    @property
    def _positions(self) -> int:
        """A tree may reach past the end of the context, and so may the passes that are timed."""
        steps = max(self.args.speculative_num_steps or 0, MAX_DRAFTS)
        return max(self.context_length + steps, MAX_MEASURED_ROWS)

    @property
    def _is_split(self) -> bool:
        return self.ranks.shard.size > 1

    @property
    def _plain_args(self) -> ServerArgs:
        return msgspec.structs.replace(self.args, speculative_algorithm=None)

    def _step_limit(self, target: ModelConfig, states: StatePool) -> StepSize | None:
        if not (self.sized_as_plain and self.device.is_gpu):
            return None
        return StepSize.largest(self._plain_args, target, self.device.prefill_chunk, states)

    def _load(self, target: ModelConfig, shard: Shard) -> Decoder:
        quantization = target_precision(self.args, target)
        # Conversion runs passes, and PyTorch's products round otherwise.
        settings = self.args.pytorch_prefill
        entry = CacheEntry(self.backend, target, quantization, shard=shard, settings=settings)
        with entry.recording(self.ranks.largest) as recording:
            return Decoder(
                *(target, self.backend, self._positions),
                quantization=quantization,
                shard=shard,
                recording=recording,
            )

    def _measured_floor(self, target: ModelConfig, planned: Floor) -> Floor:
        """Now is when plain decoding would size its pool, and the plan may have been cautious."""
        args, own = self._plain_args, self.ranks.shard.config(target)
        sizes = slot_sizes(own, None, 0, self.backend.ops.kv_dtype)
        plain = PoolSizer(args, self.device, ALONE, [own], sizes, self._positions).pools()
        return planned._replace(tokens=min(plain.num_slots, self.context_length))

    def _pooled(
        self, model: Decoder, draft: DraftSource | None, feature_width: int, floor: Floor | None
    ) -> tuple[ModelRunner, StatePool]:
        args = self._plain_args if self.sized_as_plain else self.args
        ops, headway = self.backend.ops, self.headway
        own, small = self.ranks.shard.config(model.config), draft.model if draft else None
        features, draft_slots = (
            feature_width * ops.dtype.itemsize,
            draft.own_slots(args) if draft else 0,
        )
        sizes = slot_sizes(
            own, small, features, ops.kv_dtype, draft_slots, self.args.max_running_requests
        )
        models = [own, small] if small else [own]
        sizer = PoolSizer(args, self.device, self.ranks, models, sizes, self._positions)
        if self.device.is_gpu:
            with headway.no_return(self._is_split):
                size, step = headway.step or self._measure_step(model, sizer)
            headway.step = (size, step) if self._is_split else None
            graphs = size.graph_bytes(args, own, draft, ops.dtype.itemsize)
            sizer = replace(sizer, headroom=step + graphs)
        pools = None
        if floor:
            sizer, pools = _reach_floor(sizer, floor)

        with headway.no_return(self._is_split):
            if pools is None or self._is_split:
                pools = sizer.pools()
            sizer.log_windows(pools)
            part = pieces.around(model) if (pieces := headway.pieces) else model
            runner = self._runner(
                *(self.ranks.join(part), pools.num_slots, pools.states),
                *(args.max_running_requests, pieces, pools.num_window_slots),
            )
        headway.pooled = (runner, pools.states) if self._is_split else None
        return runner, pools.states

    def _measure_step(self, model: Decoder, sizer: PoolSizer) -> tuple[StepSize, int]:
        """Runs the largest pass, on all ranks at once and before there are pools."""
        args, device, ranks, ops = sizer.args, self.device, self.ranks, self.backend.ops
        own, sizes = sizer.models[0], sizer.sizes
        device.release_memory()
        states = sizer.states()  # with no headroom, so no fewer than there will be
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
        logger.info("The largest step, of %d rows, takes %d MiB", size.rows, step >> 20)
        return size, step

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
                if limit := self._step_limit(model.config, states):
                    max_rows = min(max_rows, limit.graph_rows)
                policy = GraphPolicy(max_requests, max_rows, max_graphs=64, pad=pad)
                runner.enable_graphs(policy, self.context_length)
            elif self.device.pads_graphs:  # a tape cannot be cut at the collectives
                pieces.capture(runner, max_requests, min(self.context_length, num_slots))
        return runner


def _reach_floor(sizer: PoolSizer, floor: Floor) -> tuple[PoolSizer, Pools]:
    """By this rank's memory alone, so that it can still give up its draft."""
    for share in floor.kv_shares:
        sizer = replace(sizer, kv_share=share)
        if (pools := replace(sizer, ranks=ALONE).pools()).num_slots >= floor.tokens:
            return sizer, pools
    raise LaunchError(floor.fault(pools.num_slots))
