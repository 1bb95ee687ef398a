"""Whole models give the same logits on any number of threads."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from srt.backends.tree_ops import TreeOps
from srt.model_executor.batch import Segment, StateUse, build_batch
from srt.model_executor.runner import ModelRunner
from srt.model_executor.state_pool import StatePool
from srt.models.config import load_model_config
from srt.models.decoder import Decoder
from srt.speculative.tree import HostTree, Tree, node_rows
from support.ci_register import register_cpu_ci, run_file
from support.logits import DEVICE
from support.tiny_models import GEMMA4, GPT_OSS, QWEN3_MOE, QWEN35, write_model

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

PROMPT, NODES = 530, 7  # long enough for attention to split its keys
LENGTH = PROMPT + 1 + NODES
TOKENS = np.random.default_rng(0).integers(258, size=LENGTH).tolist()
MODELS = {
    "dense": ({}, "sym_int4"),
    "hybrid": (QWEN35, None),
    "experts": (QWEN3_MOE, "sym_int8"),
    "windows and a soft cap": (GEMMA4, None),
    "windows and sinks": (GPT_OSS, None),
}


def logits_of_a_prompt_and_a_round(model, backend):
    runner, slots = (
        ModelRunner(model, backend, DEVICE, LENGTH, StatePool(2, LENGTH)),
        np.arange(1, LENGTH + 1),
    )
    is_recurrent = bool(runner.config.recurrences)
    state = StateUse(saves={PROMPT - 2: 1}, input_rows=range(1, PROMPT + 1))
    prompt = Segment(slots[:PROMPT], TOKENS[:PROMPT], 0, state if is_recurrent else None)
    batch = replace(build_batch(DEVICE, [prompt]), output_rows=torch.arange(PROMPT))
    first = runner.forward(batch).logits.clone()

    tree = HostTree.root()
    for node in range(1, NODES + 1):
        tree.add(TOKENS[PROMPT + node], (node - 1) // 2, 1.0, 0)
    drafts = Tree.upload(DEVICE, [tree])
    nodes = node_rows(
        TreeOps(), drafts.indices, drafts.max_depth, DEVICE.upload(slots[None, PROMPT + 1 :])
    )
    state = StateUse(1, PROMPT - 2, {PROMPT: 2}, slots[PROMPT:].tolist())
    root = Segment(slots[: PROMPT + 1], [TOKENS[PROMPT]], 1, state if is_recurrent else None)
    return torch.cat([first, runner.forward(build_batch(DEVICE, [root], nodes)).logits])


@pytest.mark.parametrize("name", MODELS)
def test_logits_have_the_same_bits(tmp_path, name):
    settings, quantization = MODELS[name]
    folder = write_model(tmp_path, **settings, max_position_embeddings=1024)
    _, backend = DEVICE.open_backend("cpu", torch.bfloat16, deterministic=False)
    model = Decoder(load_model_config(str(folder)), backend, LENGTH, quantization=quantization)
    results = []
    for threads in (64, 7, 2, 1):
        backend.ops.native.set_num_threads(threads)
        results.append(logits_of_a_prompt_and_a_round(model, backend))
    assert len(results[0]) == LENGTH
    assert all(torch.equal(result, results[0]) for result in results)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
