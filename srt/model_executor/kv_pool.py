"""The KV pool: how many slots fit, and the tensors that hold them."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from srt.args.server_args import ServerArgs
from srt.backends.int8_kv import KV_GROUP, new_pool, pool_widths
from srt.errors import LaunchError
from srt.layers.attention import KVCache, SharedKV
from srt.model_executor.device import GIB, Device
from srt.model_executor.state_pool import NO_STATES, StatePool, allocate_states
from srt.model_executor.window_table import ENTRY_BYTES
from srt.models.config import ModelConfig
from srt.models.heads.correction_factors import correction_bytes
from srt.models.interface import LayerCache

logger = logging.getLogger(__name__)

_LEARNING_SHARE = 0.8  # training the head needs the rest


def head_size_unfit_for_int8(model: ModelConfig) -> int | None:
    return next((it.head_size for it in model.attentions if it.head_size % KV_GROUP), None)


def resolve_kv_dtype(
    args: ServerArgs, dtype: torch.dtype, models: Sequence[ModelConfig]
) -> torch.dtype:
    """`dtype` is that of the weights."""
    if args.kv_cache_dtype == "auto":
        return dtype
    for model in models:
        if size := head_size_unfit_for_int8(model):
            raise LaunchError(
                f"--kv-cache-dtype int8 needs a head size that is a multiple of {KV_GROUP}, and "
                f"{model.name}'s is {size}. Leave the flag out."
            )
    return torch.int8


def allocate_caches(
    device: Device,
    config: ModelConfig,
    dtype: torch.dtype,
    num_slots: int,
    states: StatePool = NO_STATES,
    num_window_slots: int = 0,
) -> list[LayerCache]:
    """Slots 1 to num_slots, after the padding slot, or for a layer with a window
    `num_window_slots` if there are any. One tensor for each layer's keys or values keeps
    allocations below the limits of some GPUs."""
    caches: list[LayerCache] = []
    input_rows = [device.zeros((num_slots + 1,), torch.int64)] if config.recurrences else []
    for cache in (layer.mixer.cache for layer in config.layers):
        if isinstance(cache, KVCache):
            count = num_window_slots if cache.window and num_window_slots else num_slots
            shape = (cache.num_heads, count + 1, cache.head_size)
            caches.append(tuple(new_pool(device.zeros, shape, dtype) for _ in range(2)))
        elif isinstance(cache, SharedKV):
            caches.append(caches[cache.layer])
        else:
            caches.append((*allocate_states(device, cache, states), *input_rows))
    return caches


class SlotSizes(NamedTuple):
    """The bytes that a token takes in each tensor with an entry a slot."""

    target: list[int]  # in this rank's share of the layers with no window
    windowed: list[int]  # and of the others
    drafting: list[int]  # the draft's KV, which may catch up at any time, and a head's features
    draft_pool: int = 0  # the bytes in all of a draft's KV that is not at the target's slots
    correction: int = 0  # and of what its logit correction keeps

    @property
    def one_pool(self) -> list[int]:
        return [*self.target, *self.windowed, *self.drafting]

    @property
    def beside_windows(self) -> list[int]:
        """Of a slot, where `windowed` are a window slot's."""
        return [*self.target, *self.drafting, ENTRY_BYTES]


def slot_sizes(
    target: ModelConfig,
    draft: ModelConfig | None,
    feature_bytes: int,
    dtype: torch.dtype,
    draft_slots: int = 0,
    max_requests: int = 0,
) -> SlotSizes:
    """`dtype` is KV's. A draft with `draft_slots` has a pool of its own."""

    def sizes(caches: Iterable[KVCache]) -> list[int]:
        return 2 * [
            size for it in caches for size in pool_widths(it.num_heads * it.head_size, dtype)
        ]

    draft_kv = sizes(draft.kv_caches if draft else ())
    return SlotSizes(
        sizes(it for it in target.kv_caches if not it.window),
        sizes(it for it in target.kv_caches if it.window),
        [*([] if draft_slots else draft_kv), feature_bytes],
        draft_slots * sum(draft_kv),
        correction_bytes(max_requests, draft.vocab_size) if draft else 0,
    )


def pool_share(args: ServerArgs, kv_share: float) -> float:
    return min(kv_share, _LEARNING_SHARE) if args.speculative_online_learning else kv_share


def room_for_pools(
    args: ServerArgs, device: Device, headroom: int, kv_share: float | None = None
) -> float | None:
    """In bytes, or None if the flags leave nothing to choose. Call it with the weights loaded."""
    if args.mem_fraction_static is not None:
        share = device.total_memory() * args.mem_fraction_static - device.own_memory()
        return min(share, device.free_memory() - headroom)
    if args.max_total_tokens is None:
        return (device.free_memory() - headroom) * pool_share(args, kv_share or device.kv_share)
    return None


def choose_num_slots(
    args: ServerArgs,
    device: Device,
    sizes: Sequence[int],
    max_useful: int,
    taken: int,
    headroom: int,
    kv_share: float | None = None,
) -> int:
    """`sizes` are a slot's. Recurrent states and window slots have `taken` some of the room, and
    steps need `headroom` beside it."""
    max_possible = device.max_allocation / max(sizes) - 1
    if (asked := args.max_total_tokens) is not None:
        if asked > max_possible:
            raise LaunchError(
                f"--max-total-tokens {asked} needs tensors above this device's limit of "
                f"{device.max_allocation / 2**20:.0f} MiB for one allocation. "
                f"Use {int(max_possible)} or fewer."
            )
        max_useful = asked
    if (room := room_for_pools(args, device, headroom, kv_share)) is None:
        fitting = (device.memory_limit - device.own_memory() - headroom - taken) / sum(sizes)
        if max_useful > fitting:
            raise LaunchError(
                f"--max-total-tokens {asked} does not fit beside the {headroom / GIB:.2f} GiB that "
                f"steps and graphs need. There is room for {max(int(fitting), 0)} tokens."
            )
        return max_useful

    num_slots = int(min((room - taken) / sum(sizes), max_possible, max_useful))
    if num_slots < 1:
        pools = f" and {taken / GIB:.1f} GiB of recurrent states or windows" if taken else ""
        raise LaunchError(
            f"The weights{pools} leave no memory for KV ({device.own_memory() / GIB:.1f} of "
            f"{device.total_memory() / GIB:.1f} GiB are taken). Raise --mem-fraction-static, "
            "close other programs or use a smaller model."
        )
    if asked is not None and num_slots < asked:
        logger.warning(
            "--mem-fraction-static leaves room for %d of the tokens asked for", num_slots
        )
    return num_slots
