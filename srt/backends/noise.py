"""Counter-based Gumbel noise: a pure function of (seed, index in the answer, token id).

cpu/csrc/noise.h computes the same bits. A change here changes every seeded answer.
"""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def _mix(bits: Tensor) -> Tensor:
    """A 32-bit avalanche, held in int64. The multipliers are under 2**31, so nothing overflows."""
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _LOW_32
    bits = ((bits ^ (bits >> 15)) * 0x735A2D97) & _LOW_32
    return bits ^ (bits >> 15)


def gumbel_noise(counters: Tensor, vocab_size: int) -> Tensor:
    """int64 [rows, 2] of (seed, index) to float32 [rows, vocab_size]."""
    seed, index = counters[:, :, None].unbind(1)
    token_ids = torch.arange(vocab_size, device=counters.device)
    return gumbel_noise_of(noise_keys(seed, index), token_ids)


def noise_keys(seed: Tensor, index: Tensor) -> Tensor:
    """[2, ...]: the work that all tokens share, for int64 tensors that broadcast together."""
    inner = _mix(_mix(_mix(seed + 0x9E3779B9) ^ (seed >> 32)) + index)
    return torch.stack([inner, _mix(_mix(index + 0x85EBCA6B) ^ seed)])


def gumbel_noise_of(keys: Tensor, token_ids: Tensor) -> Tensor:
    inner, outer = keys
    bits = _mix(_mix(token_ids ^ inner) + outer)
    # Winning draws come from values near 0, where float32 keeps all 32 bits.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))
