"""Runs our decoder, and transformers', over a text."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import torch

from srt.backends.cpu import load_native_module
from srt.model_executor.batch import Segment, StateUse, build_batch
from srt.model_executor.device import open_device
from srt.model_executor.kv_pool import allocate_caches
from srt.model_executor.runner import ModelRunner
from srt.model_executor.state_pool import StatePool
from srt.models.config import load_model_config
from srt.models.decoder import Decoder
from srt.models.shard import Shard

DEVICE = open_device("cpu")
POSITIONS = 256
STATES = StatePool(8, POSITIONS)
TOKENS = np.random.default_rng(0).integers(258, size=150).tolist()
INT8_STEP = 2 ** (8 - load_native_module().FAST_BYTE_BITS)  # twice as wide without VNNI


def load(model, dtype=torch.float32, backend_name="cpu", **options):
    _, backend = DEVICE.open_backend(backend_name, dtype, deterministic=False)
    llama = Decoder(load_model_config(str(model)), backend, POSITIONS, **options)
    return ModelRunner(llama, backend, DEVICE, POSITIONS, STATES)


def trunk(length):
    return POSITIONS - np.arange(length)


def segment(config, token_ids, start=0, wants_logits=0, nodes=0):
    """A recurrent model keeps every token's inputs, and so folds in all that came before."""
    end = len(token_ids)
    state = StateUse(input_rows=range(1 + start, 1 + end + nodes)) if config.recurrences else None
    return Segment(trunk(end), token_ids[start:], wants_logits, state)


def run(runner, token_ids, start=0):
    """The output of every position from `start` on. Earlier ones must have been run."""
    batch = build_batch(DEVICE, [segment(runner.config, token_ids, start)])
    return runner.forward(replace(batch, output_rows=torch.arange(len(batch.token_ids))))


def split_logits(model, size):
    """The logits after TOKENS, from `size` shards that each run on a thread."""
    config, barrier, partials = load_model_config(str(model)), Barrier(size, timeout=60), {}

    def run_rank(rank):
        def all_reduce(partial):
            partials[rank] = partial
            barrier.wait()
            total = sum(partials.values())
            barrier.wait()
            return total

        shard = Shard(rank, size, all_reduce)
        _, backend = DEVICE.open_backend("torch_native", torch.float32, deterministic=False)
        kv = allocate_caches(DEVICE, shard.config(config), torch.float32, POSITIONS, STATES)
        batch = build_batch(DEVICE, [segment(config, TOKENS, wants_logits=1)])
        return Decoder(config, backend, POSITIONS, shard=shard).forward(batch, kv).logits[0]

    with ThreadPoolExecutor(size) as ranks:
        return torch.cat([*ranks.map(run_rank, range(size))])


def logits_of(reference, token_ids):
    return reference(torch.tensor([token_ids])).logits[0].float()


def error_of(model, expected, backend_name="torch_native", **options):
    """How far our logits for TOKENS are from `expected`, as a share of their size."""
    actual = run(load(model, backend_name=backend_name, **options), TOKENS).logits
    return float((actual - expected).norm() / expected.norm())
