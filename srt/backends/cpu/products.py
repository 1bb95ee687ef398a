"""Packing weights, and the products that read them."""

from collections.abc import Iterable
from copy import copy
from functools import partial
from itertools import accumulate
from math import ceil
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from srt.backends.cpu import instruction_set_of, slower_modules
from srt.backends.cpu.calls import NativeOps, call
from srt.backends.cpu.memory import WeightArena
from srt.backends.matrix_ops import OUTPUT_RUN_MULTIPLE, MixedWeight, Weight
from srt.weights.layouts import Layout
from srt.weights.quantized import HostMatrix, MixedMatrix, QuantizedMatrix
from srt.weights.quantizers import scheme_named

_PRODUCTS = ("linear", "logits", "experts")


class PackedWeight(NamedTuple):
    panels: Tensor  # csrc/weights.h describes the layout
    outputs: int
    inputs: int


class QuantizedWeight(NamedTuple):
    panels: Tensor  # csrc/codes.h describes how they are filled
    outputs: int
    inputs: int
    layout: Layout
    order: Tensor | None


class PackedExperts(NamedTuple):
    tables: Any  # by native module, its table, which points into the weights
    weights: list[PackedWeight | QuantizedWeight | MixedWeight]


class ProductOps(NativeOps):
    quantizations = ("sym_int8", "sym_int4", "asym_int4")

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._arena = WeightArena()
        self._byte_bits: int = self.native.FAST_BYTE_BITS  # outlasts a fall-back, as weights do

    def _use(self, native: ModuleType) -> None:
        super()._use(native)
        of_bfloat16, of_floats, *of_integers = native.tile_heights()
        heights = {of_bfloat16 if self.dtype == torch.bfloat16 else of_floats, *of_integers}
        self.tile_heights = tuple(sorted(heights))

    def fall_back(self, op: str) -> bool:
        """To the next instruction set that packs weights alike. Only their products differ."""

        def packing(native: ModuleType) -> tuple[int, bool]:
            return native.PANEL_WIDTH, native.PACKS_PAIRS and self.dtype == torch.bfloat16

        if op not in _PRODUCTS:
            return False
        alike = (it for it in slower_modules(self.native) if packing(it) == packing(self.native))
        if (native := next(alike, None)) is None:
            return False
        self._use(native)
        self.fallback_name = f"body for {instruction_set_of(native)}"
        return True

    def for_passing_weights(self) -> Self:
        ops = copy(self)
        ops._arena = WeightArena()  # which frees nothing while any of its weights lives
        return ops

    @property
    def packing_variant(self) -> str:
        return f"{self.native.__name__}, bytes of {self._byte_bits} bits"

    def detach(self, part: Any) -> Any:
        return part._replace(tables=None) if isinstance(part, PackedExperts) else part

    def attach(self, part: Any) -> Any:
        return self._experts_of(part.weights) if isinstance(part, PackedExperts) else part

    def pack_weight(
        self, weight: HostMatrix, quantization: str | None = None, importance: Tensor | None = None
    ) -> Weight:
        if isinstance(weight, MixedMatrix):
            return super().pack_weight(weight, quantization, importance)
        if isinstance(weight, QuantizedMatrix):
            layout, columns, order = weight.layout, weight.codes.shape[1], weight.order
        elif quantization is not None:
            layout, columns, order = self._layout_of(quantization), weight.shape[1], None
        else:
            panels = self._arena.allocate(self.native.panels_shape(*weight.shape), self.dtype)
            call(self._kernels.pack, weight.to(self.dtype).contiguous(), panels)
            return PackedWeight(panels, *weight.shape)

        outputs, inputs = weight.shape
        shape_of = partial(self.native.quantized_shape, layout)
        panels = unfilled = self._arena.allocate(shape_of(outputs, columns), torch.uint8)
        for slab in self._quantized_slabs(weight, quantization, importance):
            codes, scales, zeros, minimums, multiples = slab.stored_parts()
            count = shape_of(*codes.shape)[0]
            parts = (codes, scales, minimums if layout.is_nested else zeros, multiples)
            call(self._kernels.pack_codes, layout, *parts, unfilled[:count])
            unfilled = unfilled[count:]
        order = None if order is None else order.clone(memory_format=torch.contiguous_format)
        return QuantizedWeight(panels, outputs, inputs, layout, order)

    def pack_experts(
        self,
        matrices: Iterable[HostMatrix],
        quantization: str | None = None,
        importance: Tensor | None = None,
    ) -> PackedExperts:
        return self._experts_of(super().pack_experts(matrices, quantization, importance))

    def _experts_of(self, weights: list[Weight]) -> PackedExperts:
        experts = PackedExperts({}, weights)
        self._table_of(experts)
        return experts

    def _table_of(self, experts: PackedExperts) -> Any:
        if self.native not in experts.tables:
            table = self.native.ExpertTable()
            for weight in experts.weights:
                table.add(self._product_of(weight))
            experts.tables[self.native] = table
        return experts.tables[self.native]

    def _product_of(self, weight: Weight) -> Any:
        kinds = self.native.Product
        if isinstance(weight, MixedWeight):
            return kinds.mixed([self._product_of(run) for run in weight.runs])
        return (
            kinds.plain(*weight) if isinstance(weight, PackedWeight) else kinds.quantized(*weight)
        )

    def output_run(
        self, weight: PackedWeight | QuantizedWeight, rows: slice
    ) -> PackedWeight | QuantizedWeight:
        start, stop, _ = rows.indices(weight.outputs)
        if start % OUTPUT_RUN_MULTIPLE:
            raise ValueError(f"a run of outputs must start at a multiple of {OUTPUT_RUN_MULTIPLE}")
        count, _, width = self.native.panels_shape(stop - start, weight.inputs)
        return weight._replace(panels=weight.panels[start // width :][:count], outputs=stop - start)

    def quantize(
        self, weight: Tensor, quantization: str, importance: Tensor | None = None
    ) -> QuantizedMatrix:
        bits, size, has_zeros, *_ = scheme_named(quantization)
        outputs, inputs = weight.shape
        scales = torch.empty(outputs, ceil(inputs / size), dtype=torch.float16)
        zeros = torch.empty_like(scales) if has_zeros else None
        codes = torch.empty(outputs, scales.shape[1] * size, dtype=torch.uint8)
        source = (weight if weight.itemsize in (2, 4) else weight.float()).contiguous()
        importance = torch.ones(inputs) if importance is None else importance
        layout = self._layout_of(quantization)
        call(self._kernels.quantize, source, importance, layout, codes, scales, zeros)
        return QuantizedMatrix(codes[:, :inputs], scales, zeros, bits, size)

    def _layout_of(self, quantization: str) -> Layout:
        """Without dot products, sym_int8 uses 7 of its bits: csrc/integer_format.h says why."""
        layout = scheme_named(quantization)
        return layout._replace(bits=min(layout.bits, self._byte_bits))

    def embed(self, token_ids: Tensor, weight: PackedWeight | QuantizedWeight) -> Tensor:
        kernels = self._kernels
        kernel = kernels.embed if isinstance(weight, PackedWeight) else kernels.quantized_embed
        return self._run(kernel, (token_ids.shape[0], weight.inputs), token_ids, *weight)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if not isinstance(weight, MixedWeight):
            return self._run(
                self._linear_of(weight), (x.shape[0], weight.outputs), x, *weight, None
            )
        *firsts, outputs = accumulate((run.outputs for run in weight.runs), initial=0)
        out = self._new_activations((x.shape[0], outputs))
        for run, first in zip(weight.runs, firsts, strict=True):
            call(self._linear_of(run), x, *run, first, out)
        return out

    def _linear_of(self, weight: PackedWeight | QuantizedWeight) -> Any:
        kernels = self._kernels
        return kernels.linear if isinstance(weight, PackedWeight) else kernels.quantized_linear
