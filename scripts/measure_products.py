"""Times the CPU's matrix products at each precision, on the shapes of a model's layers.

Prints the median milliseconds for all its layers, by number of rows. Beside each are the shares
that it reaches of the memory's speed and of the CPU's peak of multiply-adds. Precisions and those
two limits take turns. A precision may also be FP8 or a GGUF type, such as Q4_K.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from random import Random
from statistics import median
from time import perf_counter
from timeit import timeit

import torch

from srt.backends.cpu import chosen_instruction_set
from srt.backends.cpu.memory import WeightArena
from srt.backends.cpu.ops import CpuOps
from srt.backends.matrix_ops import Weight
from srt.backends.random_weights import random_quantized
from srt.weights.layouts import GGUF_LAYOUTS, fp8_layout
from srt.weights.quantized import HostMatrix

# The layers, and the outputs and inputs of each one's matrices.
MODELS = {
    "SmolLM2-1.7B": (24, [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]),
    "SmolLM3-3B": (36, [(3072, 2048), (2048, 2048), (22016, 2048), (2048, 11008)]),
    "SmolLM2-135M": (30, [(960, 576), (576, 576), (3072, 576), (576, 1536)]),
}
STORED = GGUF_LAYOUTS | {"FP8": fp8_layout(128)}
IN_FLOATS = ("bfloat16", "FP8")
WEIGHTS_HELD = 400e6  # even at 4 bits, several times a last-level cache
PEAK_STEPS = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-1.7B")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 6, 8, 12, 16, 256])
    parser.add_argument("--precisions", nargs="+", default=["bfloat16", *CpuOps.quantizations])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    ops, (layers, shapes) = CpuOps(torch.device("cpu"), torch.bfloat16), MODELS[args.model]
    layer = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    layer_size = sum(matrix.numel() for matrix in layer)
    held = min(layers, ceil(WEIGHTS_HELD / layer_size))
    weights, converting = {}, []
    for name in args.precisions:
        matrices: Sequence[HostMatrix] = layer
        if name in STORED:
            matrices = [random_quantized(Random(0), STORED[name], *shape) for shape in shapes]
        start, quantization = perf_counter(), None if name in ("bfloat16", *STORED) else name
        weights[name] = [ops.pack_weight(it, quantization) for it in [*matrices] * held]
        converting.append(perf_counter() - start)
    memory = WeightArena().allocate((int(WEIGHTS_HELD),), torch.uint8).fill_(1)

    def read_memory() -> int:
        ops.native.read_memory(memory)
        return len(memory)

    peaks = (ops.native.multiply_bytes, ops.native.multiply_bfloat16)
    limits: list[Callable[[], int]] = [read_memory, *(partial(it, PEAK_STEPS) for it in peaks)]

    def show(label: object, cells: Sequence[str]) -> None:
        print(f"{label!s:<12}", *(f"{cell:>19}" for cell in cells), flush=True)

    def milliseconds(seconds: float) -> str:
        return f"{1000 * seconds * layers / held:.1f}"

    show(chosen_instruction_set(), [*weights, "GB/s, G int, float"])
    show("loading", [*map(milliseconds, converting)])
    for rows in args.rows:
        inputs = {width: torch.randn(rows, width) for _, width in shapes}

        def run(packed: list[Weight], inputs: dict = inputs) -> None:
            for weight in packed:
                ops.linear(inputs[weight.inputs], weight)

        passes = [ops.record(partial(run, packed)) for packed in weights.values()]
        turns = [
            [*(timeit(replay, number=1) for replay in passes), *map(rate_of, limits)]
            for _ in range(args.repeats)
        ]
        *times, bandwidth, integer_peak, float_peak = map(median, zip(*turns, strict=True))
        cells = []
        for (name, packed), seconds in zip(weights.items(), times, strict=True):
            read = sum(weight.panels.nbytes for weight in packed) / seconds
            multiplied = rows * held * layer_size / seconds
            peak = float_peak if name in IN_FLOATS else integer_peak
            shares = f"{read / bandwidth:4.0%} {multiplied / peak:4.0%}"
            cells.append(f"{milliseconds(seconds)} {shares}")
        rates = f"{bandwidth / 1e9:.1f} {integer_peak / 1e9:4.0f} {float_peak / 1e9:4.0f}"
        show(rows, [*cells, rates])


def rate_of(work: Callable[[], int]) -> float:
    """work: returns how much it did"""
    start = perf_counter()
    return work() / (perf_counter() - start)


if __name__ == "__main__":
    main()
