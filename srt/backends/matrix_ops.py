"""The reference ops that pack matrices and read them."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from srt.backends.low_bit import LowBitWeight
from srt.weights.quantized import HostMatrix, MixedMatrix, QuantizedMatrix, UniformMatrix, row_slabs
from srt.weights.quantizers import quantize

Weight = Any  # whatever pack_weight returned; only the ops that packed it look inside
OUTPUT_RUN_MULTIPLE = 32  # whole panels on any CPU, and aligned rows on a GPU


class MixedWeight(NamedTuple):
    """A MixedMatrix, packed run by run."""

    runs: tuple[Weight, ...]


class MatrixOps:
    # All ops take every scheme. These should be faster than none here, the best for a draft first.
    quantizations: tuple[str, ...] = ()
    tile_heights: tuple[int, ...] = ()  # rows that a product takes at a time, if they are few
    fallback_name = "portable body"  # what an op has once it has fallen back

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights and KV
        self.activation_dtype = dtype

    def for_passing_weights(self) -> Self:
        """A copy of these ops, for weights whose memory must be freed when they are dropped."""
        return copy(self)

    @property
    def packing_variant(self) -> str:
        """What decides the bytes of a packed weight, beside the code and the dtype."""
        return ""

    def detach(self, part: Any) -> Any:
        """A packed weight, or a part of one, with plain data for any native object in it."""
        return part

    def attach(self, part: Any) -> Any:
        """Undoes `detach`. The parts inside it are attached already."""
        return part

    def pack_weight(
        self, weight: HostMatrix, quantization: str | None = None, importance: Tensor | None = None
    ) -> Weight:
        """Copy a host matrix [outputs, inputs] into the form that `linear` and `embed` read.

        quantization: a key of quantizers.SCHEMES. A quantized matrix stays as it is.
        importance: as for quantizers.quantize
        """
        if isinstance(weight, MixedMatrix):
            runs = (self.pack_weight(run, quantization, importance) for run in weight.runs)
            return MixedWeight(tuple(runs))
        if isinstance(weight, Tensor) and quantization is None:
            return weight.to(self.device, self.dtype, copy=True).contiguous()
        return LowBitWeight.of(self._quantized_slabs(weight, quantization, importance), self.device)

    def pack_experts(
        self,
        matrices: Iterable[HostMatrix],
        quantization: str | None = None,
        importance: Tensor | None = None,
    ) -> Weight:
        """Likewise one matrix of each expert, for `experts`. They have one shape, may differ in
        their formats, and are read one at a time."""
        return [self.pack_weight(matrix, quantization, importance) for matrix in matrices]

    def output_run(self, weight: Weight, rows: slice) -> Weight:
        """Some outputs of a packed table, for `linear`, with no copy. `rows` starts at a multiple
        of OUTPUT_RUN_MULTIPLE, and stops at one or at the matrix's end."""
        return weight[rows]

    def quantize(
        self, weight: Tensor, quantization: str, importance: Tensor | None = None
    ) -> QuantizedMatrix:
        return quantize(weight.to(self.device), quantization, importance)

    def _quantized_slabs(
        self, weight: UniformMatrix, quantization: str | None, importance: Tensor | None
    ) -> Iterator[QuantizedMatrix]:
        for rows in row_slabs(*weight.shape):
            slab = weight[rows]
            if isinstance(slab, Tensor):
                slab = self.quantize(slab, str(quantization), importance)
            yield slab

    def embed(self, token_ids: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, LowBitWeight):
            return weight.embed(token_ids, self.dtype)
        return F.embedding(token_ids, weight)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if isinstance(weight, MixedWeight):
            return torch.cat([self.linear(x, run) for run in weight.runs], dim=1)
        return weight.multiply(x) if isinstance(weight, LowBitWeight) else F.linear(x, weight)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        """`linear` with a float32 result. In 16 bits, the likeliest tokens would often tie."""
        if self.activation_dtype == torch.float32:
            return self.linear(x, weight)
        if isinstance(weight, MixedWeight):
            return torch.cat([self.logits(x, run) for run in weight.runs], dim=1)
        if isinstance(weight, LowBitWeight):
            return weight.multiply(x.float())
        if x.is_cuda:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        slabs = row_slabs(*weight.shape)
        return torch.cat([F.linear(x.float(), weight[rows].float()) for rows in slabs], dim=1)
