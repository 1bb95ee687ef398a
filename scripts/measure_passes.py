"""Times whole passes of models on the CPU, by their number of rows. Models and sizes take turns.

A pass is a round's: a root and a binary tree of drafts, with varied tokens, after a context. With
drafts, recurrent layers first fold in three accepted tokens, and otherwise one.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import chain, product
from random import Random
from statistics import median
from timeit import timeit

import numpy as np
import torch

from srt.backends import int8_kv
from srt.model_executor.batch import Segment, StateUse, build_batch
from srt.model_executor.device import open_device
from srt.model_executor.graphs import GraphPolicy
from srt.model_executor.runner import ModelRunner
from srt.model_executor.state_pool import StatePool
from srt.models.config import load_model_config
from srt.models.decoder import Decoder
from srt.speculative.tree import HostTree, Tree, node_rows

DEVICE = open_device("cpu")


def passes(name: str, kv_type: str, args: argparse.Namespace) -> list[Callable[[], object]]:
    config, context, length = load_model_config(name), args.context, args.context + max(args.rows)
    _, backend = DEVICE.open_backend("cpu", torch.bfloat16, deterministic=False)
    if kv_type == "int8":
        backend.ops.kv_dtype = torch.int8
    model = Decoder(config, backend, length, quantization=args.quantization)
    runner = ModelRunner(model, backend, DEVICE, length, StatePool(3, length))
    token_ids, slots = Random(0).choices(range(10_000), k=length), np.arange(1, length + 1)
    state = StateUse(saves={context - 1: 1, context - 3: 2}, input_rows=range(1, context + 1))
    if config.recurrences:
        prompt = Segment(slots[:context], token_ids[:context], 0, state)
        runner.forward(build_batch(DEVICE, [prompt]))
    else:  # the time does not depend on the keys, and a long prefill takes minutes
        heads = {pool.shape: torch.randn(pool.shape) for pool, _ in runner.caches}
        for pool in chain.from_iterable(runner.caches):
            int8_kv.store(pool, torch.arange(pool.shape[1]), heads[pool.shape])
    runner.enable_graphs(GraphPolicy(1, max(args.rows), len(args.rows), pad=False), length)

    def round_of(rows: int) -> Callable[[], object]:
        tree, own = HostTree.root(), slots[context : context + rows]
        for node in range(1, rows):
            tree.add(token_ids[context + node], (node - 1) // 2, 1.0, 0)
        read = (2, context - 3) if rows > 1 else (1, context - 1)
        state = StateUse(*read, {context: 3}, own.tolist())
        root = Segment(slots[: context + 1], [token_ids[context]], 1, state)
        drafts, spare = Tree.upload(DEVICE, [tree]), DEVICE.upload(own[None, 1:])
        nodes = node_rows(backend.ops, drafts.indices, drafts.max_depth, spare)
        return partial(runner.forward, build_batch(DEVICE, [root], nodes if rows > 1 else None))

    return [round_of(rows) for rows in args.rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 6])
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", nargs="+", choices=["auto", "int8"], default=["auto"])
    parser.add_argument("--repeats", type=int, default=30)
    args = parser.parse_args()

    variants = [*product(args.models, args.kv_cache_dtype)]
    by_model = [passes(*variant, args) for variant in variants]
    turns = [
        [[timeit(run, number=1) for run in own] for own in by_model]
        for _ in range(args.repeats + 1)
    ]
    by_variant = np.transpose(turns[1:], (1, 2, 0))  # [variants, sizes, turns]
    for (name, kv_type), seconds in zip(variants, by_variant, strict=True):
        print(f"{name}, KV {kv_type}")
        for rows, own, first in zip(args.rows, seconds, by_variant[0], strict=True):
            ratios = f"{median(own / seconds[0]):5.2f}x its first size {median(own / first):5.2f}x"
            print(f"{rows:>4} rows {1000 * median(own):8.1f} ms {ratios} the first model")


if __name__ == "__main__":
    main()
