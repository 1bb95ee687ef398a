"""The small models that can draft for a target which has no head."""

from contextlib import suppress
from math import prod
from pathlib import Path

import msgspec

from srt.models.config import ModelConfig
from srt.models.weight_counts import layer_weight_count
from srt.weights import pinned
from srt.weights.pinned import Pin

# A round has about four passes of the draft, which then cost at most half of the target's one.
# Counting only the experts in use also leaves out small mixtures, whose further rows are not free.
MIN_WEIGHT_RATIO = 8
_QWEN_TURN_TOKEN = (151644, "<|im_start|>")


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def small_models(target: ModelConfig) -> list[Pin]:
    """Those that are cheap enough to pay, the best first. Nothing is downloaded.

    Qwen's is much the larger, and is worth that only where it has the target's tokenizer.
    """
    active = layer_weight_count(target, active=True) + prod(target.lm_head.shape)
    cheap = [it for it in pinned.PINS.values() if active >= MIN_WEIGHT_RATIO * it.num_weights]
    qwen = [it for it in cheap if it.name == pinned.QWEN3.name]
    others = [it for it in cheap if it not in qwen]
    return qwen + others if qwen and _has_qwen_tokenizer(target) else others


def _has_qwen_tokenizer(target: ModelConfig) -> bool:
    with suppress(OSError, ValueError):
        stored = Path(target.folder, "tokenizer.json").read_bytes()
        added = msgspec.json.decode(stored, type=_TokenizerFile).added_tokens
        return _QWEN_TURN_TOKEN in ((it.id, it.content) for it in added)
    return False
