"""How much memory a decoder's weights take once loaded, before any is read."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import ceil, gcd, prod
from typing import NamedTuple

from srt.backends.cpu import memory as cpu_memory
from srt.backends.intel_xpu import formats as xpu_formats
from srt.layers.layer import Layer
from srt.models.config import ModelConfig
from srt.models.mtp_weights import MtpWeights
from srt.models.shard import WHOLE, Shard
from srt.models.weight_counts import copies
from srt.weights.layouts import GROUP_MULTIPLE, SYM_INT8, Layout
from srt.weights.quantizers import SCHEMES
from srt.weights.spec import TensorSpec
from srt.weights.stored_layouts import stored_layout


class Holding(NamedTuple):
    """How a backend holds matrices."""

    matrix_bytes: Callable[[Layout, int, int], int] = Layout.matrix_bytes
    plain_multiple: int = 1  # to which it pads the inputs of one in floating point


AS_STORED = Holding()
HOLDINGS = {  # of the backends that differ from that
    "cpu": Holding(cpu_memory.held_bytes),
    "intel_xpu": Holding(xpu_formats.held_bytes, xpu_formats.STEP),
}


class _Sizer(NamedTuple):
    config: ModelConfig
    itemsize: int
    quantization: str | None
    holding: Holding = AS_STORED

    def layer(
        self,
        layer: Layer,
        named: Callable[[TensorSpec], TensorSpec],
        shard: Shard = WHOLE,
        active: bool = False,
    ) -> int:
        """Of vectors, only experts' biases are enough to count."""
        total = 0
        for spec in layer.weights():
            for piece in shard.pieces(spec) if spec.is_matrix or spec.experts else ():
                runs = [range(length)[at] for length, at in zip(spec.shape, piece, strict=True)]
                size = 4 * len(runs[0])
                if spec.is_matrix:
                    size = self.matrix(named(spec), runs[0], runs[1])
                total += size * copies(layer, spec, active)
        return total

    def table(self, spec: TensorSpec, tokens: int) -> int:
        return self.matrix(spec, range(tokens), range(spec.shape[1]), is_table=True)

    def matrix(
        self, spec: TensorSpec, outputs: range, inputs: range, is_table: bool = False
    ) -> int:
        """Follows LayerLoader."""
        stored, layout, columns = self.config.quantized, None, len(inputs)
        if stored and not spec.is_precise:
            layout = stored_layout(self.config.index, stored, spec)
        asked = None if spec.is_precise else SCHEMES.get(self.quantization or "")
        if asked and (is_table or spec.is_table):
            layout = layout or SYM_INT8
        elif asked and (layout is None or layout.bits > asked.bits):
            layout = asked
        elif stored and layout and columns < spec.shape[1]:
            is_scattered = any(part.endswith("g_idx") for part in stored.required_parts)
            cut = _scattered(layout, spec, inputs) if is_scattered else _cut(layout, inputs)
            layout, columns = cut
        if layout is None:
            return len(outputs) * (columns + -columns % self.holding.plain_multiple) * self.itemsize
        return self.holding.matrix_bytes(layout, len(outputs), columns)


def layer_bytes(
    config: ModelConfig,
    itemsize: int,
    quantization: str | None,
    shard: Shard = WHOLE,
    active: bool = False,
    holding: Holding = AS_STORED,
) -> int:
    sizer = _Sizer(config, itemsize, quantization, holding)
    if not config.quantized:  # so like layers have one size
        counts = Counter(config.layers).items()
        return sum(n * sizer.layer(layer, lambda spec: spec, shard, active) for layer, n in counts)
    return sum(
        sizer.layer(layer, partial(TensorSpec.in_layer, index=index), shard, active)
        for index, layer in enumerate(config.layers)
    )


def mtp_bytes(target: ModelConfig, itemsize: int, quantization: str | None) -> int:
    """Of the head in the target's checkpoint, which has no tables of its own."""
    head, sizer = MtpWeights(target), _Sizer(target, itemsize, quantization)
    outputs, inputs = head.fc.shape
    return sizer.matrix(head.fc, range(outputs), range(inputs)) + sum(
        sizer.layer(layer, partial(head.in_layer, index=index))
        for index, layer in enumerate(target.mtp_layers)
    )


def table_bytes(
    config: ModelConfig,
    itemsize: int,
    quantization: str | None,
    tokens: int,
    holding: Holding = AS_STORED,
) -> int:
    """Of the output matrix, for this many tokens."""
    table = config.embedding if config.quantized and _is_tied(config) else config.lm_head
    return _Sizer(config, itemsize, quantization, holding).table(table, tokens)


def matrix_bytes(
    shape: tuple[int, ...], itemsize: int, quantization: str | None, is_table: bool = False
) -> int:
    """Of one that is stored in floating point, and is no part of a layer."""
    if quantization not in SCHEMES:
        return prod(shape) * itemsize
    return (SYM_INT8 if is_table else SCHEMES[quantization]).matrix_bytes(*shape)


def read_bytes(
    config: ModelConfig, itemsize: int, quantization: str | None, shard: Shard = WHOLE
) -> int:
    """What a pass of one row reads: its share of the layers, and the output matrix."""
    sizing = (config, itemsize, quantization)
    return layer_bytes(*sizing, shard, active=True) + table_bytes(*sizing, _tokens(config, shard))


def weight_bytes(
    config: ModelConfig,
    itemsize: int,
    quantization: str | None,
    shard: Shard = WHOLE,
    holding: Holding = AS_STORED,
) -> int:
    sizing = (config, itemsize, quantization)
    total = layer_bytes(*sizing, shard, holding=holding)
    total += table_bytes(*sizing, _tokens(config, shard), holding)
    if shard.size == 1 and _is_tied(config):
        return total
    return total + _Sizer(*sizing, holding).table(config.embedding, config.vocab_size)


def _is_tied(config: ModelConfig) -> bool:
    """Quantizers and trainers often write the output matrix out, and leave the config as it was."""
    return config.tied_embeddings and config.lm_head not in config.index


def _cut(layout: Layout, inputs: range) -> tuple[Layout, int]:
    """The layout and the columns that `QuantizedMatrix.input_range` gives."""
    size = layout.block_size
    starts = range(inputs.start - inputs.start % size, inputs.stop, size)
    if layout.is_nested:
        return layout, len(starts) * size
    ends = pairwise((inputs.start, *starts[1:], inputs.stop))
    lengths = [_padded(stop - start) for start, stop in ends]
    return layout._replace(group_size=gcd(*lengths)), sum(lengths)


def _scattered(layout: Layout, spec: TensorSpec, inputs: range) -> tuple[Layout, int]:
    """With act-order a rank has some of every group, each padded by half a multiple on average."""
    groups = ceil(spec.shape[1] / layout.group_size)
    columns = max(len(inputs) + groups * GROUP_MULTIPLE // 2, groups * GROUP_MULTIPLE)
    return layout._replace(group_size=GROUP_MULTIPLE), columns


def _padded(length: int) -> int:
    return length + -length % GROUP_MULTIPLE


def _tokens(config: ModelConfig, shard: Shard) -> int:
    run = shard.vocabulary(config)
    count: int = run.stop - run.start
    return count
