"""Rounding a matrix to few bits, in plain PyTorch. cpu/csrc/quantizers.cpp does the same, faster.

At 4 bits, each group tries several grids, fits its scale (and zero) to the codes by least
squares, and keeps the grid with the least error. An error counts for more in a large weight, and
in a column whose input is known to be large.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from srt.weights.layouts import SYM_INT8, Layout
from srt.weights.quantized import QuantizedMatrix

SCHEMES = {
    "sym_int8": SYM_INT8,
    "sym_int4": Layout(4, 32),
    "asym_int4": Layout(4, 32, has_zeros=True),
}

# The grids tried: this many steps, more or fewer, between the ends of a group's range.
_STRETCHES = [step / 8 for step in range(-8, 9)]
_MIN_IMPORTANCE = 0.4  # a zero weight's; the group's largest has 1 more
_MIN_SPREAD = 0.1  # below this, all codes are the same and no line can be fitted
_TINY = 1e-30


def scheme_named(name: str) -> Layout:
    if name not in SCHEMES:
        raise ValueError(f"Unknown quantization {name}. Choose from {', '.join(SCHEMES)}.")
    return SCHEMES[name]


def quantize(
    weight: Tensor, quantization: str, importance: Tensor | None = None
) -> QuantizedMatrix:
    """Works on the weight's device, in several float32 copies of it. The result is on the host.

    importance: float32 [inputs], each from 1 to a few hundred: what an error in its column costs
    """
    bits, size, has_zeros, *_ = scheme_named(quantization)
    inputs = weight.shape[1]
    groups = F.pad(weight.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    importance = torch.ones(inputs) if importance is None else importance
    importance = F.pad(importance.to(weight.device), (0, -inputs % size)).view(-1, size)
    zeros = None
    if bits == 8:
        steps = groups.abs().amax(-1, keepdim=True) / 127
        scales = (steps * (1 + 2**-10) + 2**-25).half()  # float16 must not round it down
    elif has_zeros:
        scales, zeros = _fit_scales_and_zeros(groups, importance * _prominence(groups))
    else:
        scales = _fit_scales(groups, importance * _prominence(groups))
    steps = torch.where(scales == 0, 0, groups / scales)
    codes = (steps + (1 << bits - 1 if zeros is None else zeros)).round().clamp(0, (1 << bits) - 1)
    return QuantizedMatrix(
        codes.flatten(1)[:, :inputs].to("cpu", torch.uint8),
        scales[..., 0].cpu(),
        None if zeros is None else zeros[..., 0].cpu(),
        bits,
        size,
    )


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _prominence(groups: Tensor) -> Tensor:
    magnitudes = groups.abs()
    return magnitudes / magnitudes.amax(-1, keepdim=True).clamp(min=_TINY) + _MIN_IMPORTANCE


def _fit_scales(groups: Tensor, importance: Tensor) -> Tensor:
    # Levels run from -8 to 7, so the scale takes the sign that puts the extreme weight at -8.
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    shares = torch.where(extreme == 0, 0, groups / extreme)
    best, scales = torch.zeros_like(extreme), extreme / -8
    for stretch in _STRETCHES:
        levels = (shares * -(8 + stretch)).round().clamp(-8, 7)
        weighted = levels * importance
        product = _total(groups * weighted)
        fitted = product / _total(levels * weighted).clamp(min=_TINY)
        explained = fitted * product
        best, scales = best.maximum(explained), torch.where(explained > best, fitted, scales)
    return scales.half()


def _fit_scales_and_zeros(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True)
    width = (high.clamp(min=0) - low).clamp(min=_TINY)
    shares = (groups - low) / width - 0.5
    mass = _total(importance)
    mean = _total(groups * importance) / mass
    best, scales, zeros = torch.zeros_like(low), width / 15, -low / width * 15
    for stretch in _STRETCHES:
        levels = (shares * (15 + stretch) + 7.5).round().clamp(0, 15)
        weighted = levels * importance
        middle = _total(weighted) / mass
        product, spread = _total((groups - mean) * weighted), _total((levels - middle) * weighted)
        fitted = product / spread
        zero, explained = middle - mean / fitted, fitted * product
        near = (zero - 8).abs() < 16  # float16 would blur a far zero
        better = (spread > _MIN_SPREAD) & (explained > best) & near
        best, scales = torch.where(better, explained, best), torch.where(better, fitted, scales)
        zeros = torch.where(better, zero, zeros)
    return scales.half(), zeros.half()
