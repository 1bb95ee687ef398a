"""What a rank will hold, worked out before any weight is read."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import msgspec
import torch

from srt.args.server_args import ServerArgs
from srt.errors import LaunchError
from srt.layers.rope_tables import rotation_bytes
from srt.managers.messages import WorkerConfig
from srt.managers.worker.headroom import StepSize, prefill_chunk, tree_slots
from srt.managers.worker.memory_advice import Cure, find_cures
from srt.managers.worker.window_pool import WindowNeeds, choose_num_window_slots
from srt.model_executor.device import DRIVER_RESERVE, GIB, Cpu, Device, resolve_dtype
from srt.model_executor.kv_pool import (
    SlotSizes,
    head_size_unfit_for_int8,
    pool_share,
    resolve_kv_dtype,
    slot_sizes,
)
from srt.model_executor.state_pool import NO_STATES, StatePool, choose_num_states
from srt.models.config import ModelConfig
from srt.models.shard import WHOLE, Shard
from srt.models.weight_sizes import AS_STORED, HOLDINGS, weight_bytes
from srt.utils.resources import memory_limit

logger = logging.getLogger(__name__)

MIN_TOKENS = 512  # a smaller pool is of no use, unless it is asked for


@dataclass(frozen=True)
class Memory:
    total: int
    free: int
    kv_share: float
    is_gpu: bool  # then each further rank brings as much again
    backend: str  # the device's default

    @classmethod
    def of(cls, device: Device, config: WorkerConfig) -> Self:
        args, total = config.args, device.total_memory()
        free = total if _skips_query(args) else device.free_memory()
        return cls(total, free, device.kv_share, device.is_gpu, device.backends[0])


@dataclass(frozen=True)
class MemoryPlan:
    config: WorkerConfig
    memory: Memory
    rank: int = 0
    # Shared with the plans that advice tries, since counting takes a walk over every matrix.
    _counted: dict[object, int] = field(default_factory=dict, compare=False, repr=False)

    @property
    def weights(self) -> int:
        return self._weight_bytes(self.config.target, self.config.args.quantization, self._shard)

    @cached_property
    def draft(self) -> int:
        if (draft := self.config.draft) is None:
            return 0
        # No backend is open yet to ask for its `quantizations`.
        fast = "intel_xpu" if self.memory.is_gpu else "cpu"
        default = "sym_int8" if self._backend == fast else None
        quantization = self.config.args.speculative_draft_model_quantization or default
        if draft.head:
            return draft.head.weight_bytes(draft.model, self._dtype.itemsize, quantization)
        return self._weight_bytes(draft.model, quantization, WHOLE)

    @property
    def slot(self) -> int:
        """Bytes for each token, apart from a window slot's."""
        return sum(self._sizes.beside_windows if self.window_slots else self._sizes.one_pool)

    @cached_property
    def window_slots(self) -> int:
        args, target = self.config.args, self.config.target
        chunk = prefill_chunk(args, (Device if self.memory.is_gpu else Cpu).prefill_chunk, target)
        needs = WindowNeeds.of(args, target, chunk, tree_slots(args))
        return choose_num_window_slots(args, needs, self._sizes, self._kv_room) if needs else 0

    @property
    def windows(self) -> int:
        return self.window_slots * sum(self._sizes.windowed)

    @cached_property
    def _sizes(self) -> SlotSizes:
        target, *drafts = self._models
        features = self._feature_width * self._dtype.itemsize
        kv_dtype = resolve_kv_dtype(self.config.args, self._dtype, self._models)
        draft_slots = draft.own_slots(self.config.args) if (draft := self.config.draft) else 0
        return slot_sizes(
            target,
            next(iter(drafts), None),
            features,
            kv_dtype,
            draft_slots,
            self.config.args.max_running_requests,
        )

    @cached_property
    def scratch(self) -> int:
        """For the tables of rotations, and a GPU's largest step. The launch measures the latter."""
        args, target = self.config.args, self._models[0]
        positions = args.context_length or target.max_positions
        tables = sum(rotation_bytes(model.attentions, positions) for model in self._models)
        if not self.memory.is_gpu:
            return tables
        step = self._largest_step.step_bytes(target, self._dtype.itemsize, self._feature_width)
        return step + tables

    @property
    def graphs(self) -> int:
        if not self.memory.is_gpu:
            return 0
        sizing = (self._models[0], self.config.draft, self._dtype.itemsize)
        return self._largest_step.graph_bytes(self.config.args, *sizing)

    @cached_property
    def states(self) -> StatePool:
        return self._states_in(self._room(self.scratch + self.graphs))

    @cached_property
    def tokens(self) -> int:
        """How many there is room for. `choose_num_slots` does this again with measured sizes."""
        return max(int((self._kv_room - self.windows) / self.slot), 0)

    @property
    def takes_int8_kv(self) -> bool:
        return not any(map(head_size_unfit_for_int8, self._models))

    @property
    def _kv_room(self) -> float:
        taken = self.states.size(self._models) + self._sizes.draft_pool + self._sizes.correction
        return self._room(self.scratch + self.graphs) - taken

    @cached_property
    def _models(self) -> list[ModelConfig]:
        draft = self.config.draft
        return [self._shard.config(self.config.target), *([draft.model] if draft else [])]

    @cached_property
    def _largest_step(self) -> StepSize:
        # Or advice on that flag would move its own aim.
        unsized = self.with_flags(max_total_tokens=None)
        states = unsized._states_in(unsized._room(headroom=0))
        return StepSize.largest(self.config.args, self._models[0], Device.prefill_chunk, states)

    @property
    def _feature_width(self) -> int:
        head = self.config.draft and self.config.draft.head
        return len(head.feature_layers) * self.config.target.hidden_size if head else 0

    def _states_in(self, room: float) -> StatePool:
        args, slot = self.config.args, sum(self._sizes.one_pool)
        count = choose_num_states(args, self._models, slot, tree_slots(args), room)
        return StatePool.of(count, tree_slots(args)) if count else NO_STATES

    def _room(self, headroom: int) -> float:
        args, memory, held = self.config.args, self.memory, self.weights + self.draft
        free = memory.free - headroom - memory.is_gpu * DRIVER_RESERVE
        if args.mem_fraction_static is not None:
            return min(memory.total * args.mem_fraction_static, free) - held
        return (free - held) * (1 if args.max_total_tokens else pool_share(args, memory.kv_share))

    def describe(self) -> str:
        args = self.config.args
        parts = [f"weights {_size(self.weights)}"]
        parts += [f"draft {_size(self.draft)}"] if self.draft else []
        parts += [f"its KV {_size(pool)}"] if (pool := self._sizes.draft_pool) else []
        parts += [f"its logit correction {_size(size)}"] if (size := self._sizes.correction) else []
        if self.memory.is_gpu:
            parts += [f"steps {_size(self.scratch)}"]
            parts += [f"graphs {_size(self.graphs)}"] if self.graphs else []
            parts += [f"the driver {_size(DRIVER_RESERVE)}"]
        else:
            parts += [f"RoPE tables {_size(self.scratch)}"]
        if (states := self.states).num_states:
            parts += [f"{states.num_states} recurrent states {_size(states.size(self._models))}"]
            if self.config.target.recurrences and states.max_requests < args.max_running_requests:
                parts[-1] += f" (which limit running requests to {states.max_requests})"
        tokens = min(self.tokens, args.max_total_tokens or self.tokens)
        if self.window_slots:
            parts += [f"sliding windows of {self.window_slots} tokens in all {_size(self.windows)}"]
        parts += [f"room for {tokens} tokens of KV at {_size(self.slot)} each"]
        where = f" for rank {self.rank}" if args.tp_size > 1 else ""
        return f"Memory plan{where}, in {_size(self.memory.free)}: {', '.join(parts)}"

    def check(self) -> None:
        """Log the plan, or raise LaunchError with the flags that would make it fit."""
        if self.holds(MIN_TOKENS):
            logger.info("%s", self.describe())
            self._tell_of_short_pool()
            return
        pool = self.with_flags(max_total_tokens=None).tokens
        smaller_pool = [Cure({"max_total_tokens": pool}, pool)] if pool else []
        cures = "; ".join(map(str, [*smaller_pool, *find_cures(self, MIN_TOKENS)]))
        advice = f"It would fit with: {cures}." if cures else "Free memory, or use a smaller model."
        if not self.memory.is_gpu and (limit := memory_limit()):
            advice += f" This process's cgroup (its container or service) allows {_size(limit)}."
        raise LaunchError(f"{self.config.target.name} does not fit. {self.describe()}. {advice}")

    def _tell_of_short_pool(self) -> None:
        if (context := self.config.args.context_length) and not self.holds(context):
            cures = "; ".join(map(str, find_cures(self, context)))
            logger.warning(
                "There is room for %d tokens, fewer than --context-length %d.%s",
                *(self.tokens, context, cures and f" It would fit with: {cures}."),
            )

    @property
    def _shard(self) -> Shard:
        return Shard(self.rank, self.config.args.tp_size)

    @property
    def _backend(self) -> str:
        return self.config.args.attention_backend or self.memory.backend

    def _weight_bytes(self, model: ModelConfig, quantization: str | None, shard: Shard) -> int:
        sizing = (self._dtype.itemsize, quantization, shard, HOLDINGS.get(self._backend, AS_STORED))
        if (key := (model.folder, *sizing)) not in self._counted:
            self._counted[key] = weight_bytes(model, *sizing)
        return self._counted[key]

    @property
    def _dtype(self) -> torch.dtype:
        return resolve_dtype(self.config.args.dtype, self.config.target)

    @property
    def fixed_tokens(self) -> int | None:
        """The size of a pool that is not cut down to fit."""
        return self.config.args.max_total_tokens if _skips_query(self.config.args) else None

    def holds(self, tokens: int) -> bool:
        args = self.config.args
        if self.fixed_tokens:
            return self.tokens >= self.fixed_tokens
        context = args.context_length or self.config.target.max_positions
        return self.tokens >= min(tokens, context, args.max_total_tokens or tokens)

    def with_flags(self, **flags: Any) -> Self:
        args = msgspec.structs.replace(self.config.args, **flags)
        return replace(self, config=msgspec.structs.replace(self.config, args=args))

    def with_share(self, kv_share: float) -> Self:
        return replace(self, memory=replace(self.memory, kv_share=kv_share))

    def without_draft(self) -> Self:
        return replace(self, config=msgspec.structs.replace(self.config, draft=None))


def _skips_query(args: ServerArgs) -> bool:
    """Some drivers fail to say what is free, and a pool's size is the way around them."""
    return args.max_total_tokens is not None and args.mem_fraction_static is None


def _size(size: int) -> str:
    if size >= GIB:
        return f"{size / GIB:.2f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 10 << 20 else f"{size / 2**10:.1f} KiB"
