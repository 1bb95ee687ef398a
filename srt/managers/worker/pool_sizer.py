"""How large the pools are, by the memory that is free once the weights are loaded."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from srt.args.server_args import ServerArgs
from srt.distributed.ranks import Ranks
from srt.managers.worker.headroom import prefill_chunk, tree_slots
from srt.managers.worker.window_pool import WindowNeeds, choose_num_window_slots
from srt.model_executor.device import Device
from srt.model_executor.kv_pool import SlotSizes, choose_num_slots, room_for_pools
from srt.model_executor.state_pool import NO_STATES, StatePool, choose_num_states
from srt.models.config import ModelConfig

logger = logging.getLogger(__name__)


class Pools(NamedTuple):
    num_slots: int
    states: StatePool
    num_window_slots: int


@dataclass(frozen=True)
class PoolSizer:
    """Every rank makes the same calls, and gets the same sizes."""

    args: ServerArgs
    device: Device
    ranks: Ranks
    models: list[ModelConfig]  # this rank's share of the target, and any draft with a pool
    sizes: SlotSizes
    positions: int
    headroom: int = 0
    kv_share: float | None = None  # in place of the device's

    def pools(self) -> Pools:
        args, sizes, states = self.args, self.sizes, self.states()
        max_useful = args.max_running_requests * self.positions
        taken = states.size(self.models) + sizes.draft_pool + sizes.correction
        num_window_slots = self._num_window_slots(taken)
        taken += num_window_slots * sum(sizes.windowed)
        own = sizes.beside_windows if num_window_slots else sizes.one_pool
        sizing = (own, max_useful, taken, self.headroom, self.kv_share)
        num_slots = self.ranks.agree_on_size(lambda: choose_num_slots(args, self.device, *sizing))
        return Pools(num_slots, states, num_window_slots)

    def states(self) -> StatePool:
        args, ranks, models = self.args, self.ranks, self.models

        def num_states() -> int:
            slot_size = sum(self.sizes.one_pool)
            return choose_num_states(args, models, slot_size, tree_slots(args), self._room())

        if models[0].recurrences:
            return StatePool.of(ranks.agree_on_size(num_states), ranks.largest(tree_slots(args)))
        return StatePool.of(num_states(), tree_slots(args)) if models[-1].recurrences else NO_STATES

    def log_windows(self, pools: Pools) -> None:
        num_slots, _, num_window_slots = pools
        if num_window_slots:
            logger.info("Layers with a window have %d slots of their own", num_window_slots)
        ratio = self.args.swa_full_tokens_ratio or 1
        if self.sizes.windowed and (num_window_slots or num_slots) > ratio * (num_slots + 1):
            logger.warning(
                "Going above --swa-full-tokens-ratio %g, which holds no window and chunk", ratio
            )

    def _room(self) -> float:
        device, headroom = self.device, self.headroom
        if (room := room_for_pools(self.args, device, headroom, self.kv_share)) is not None:
            return room
        return min(device.total_memory(), device.memory_limit) - device.own_memory() - headroom

    def _num_window_slots(self, taken: int) -> int:
        """Rank 0 alone drafts, and other nodes may lack its flags, so needs are the largest."""
        args, device, ranks, sizes = self.args, self.device, self.ranks, self.sizes
        chunk = prefill_chunk(args, device.prefill_chunk, target := self.models[0])
        if (own := WindowNeeds.of(args, target, chunk, tree_slots(args))) is None:
            return 0
        needs = WindowNeeds(*map(ranks.largest, own))
        limit = device.max_allocation / max(sizes.windowed) - 1
        return ranks.agree_on_size(
            lambda: choose_num_window_slots(args, needs, sizes, self._room() - taken, limit)
        )
