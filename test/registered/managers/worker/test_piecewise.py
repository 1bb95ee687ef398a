"""A rank's graphs change neither its logits nor the collectives that the other ranks wait in."""

from types import SimpleNamespace

import pytest
import torch

from srt.args.server_args import ServerArgs
from srt.backends.tree_ops import TreeOps
from srt.distributed.ranks import Ranks
from srt.managers.worker import piecewise
from srt.managers.worker.build import WorkerBuilder
from srt.model_executor.batch import build_batch, with_states
from srt.model_executor.device import open_device
from srt.model_executor.staging import indices
from srt.models.config import load_model_config
from srt.models.shard import Shard
from srt.speculative.rehearsal import made_up_jobs, made_up_states, made_up_trees
from srt.speculative.tree import Tree, node_rows
from support.as_on_a_gpu import BACKEND, act_as_a_gpu
from support.backends import load_backend
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.device_work import Launches
from support.split_models import write_target
from support.tiny_models import QWEN35_MOE

register_cpu_ci(est_time=5, suite="base-c-test-cpu")
register_xpu_ci(est_time=30, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=30, suite="base-b-test-1-gpu-small")

SLIDING = {"family": "mistral", "sliding_window": 2}


class OneOfTwo(Ranks):
    """The other rank's products are half of this one's."""

    def __init__(self):
        self.summed = []
        self.shard = Shard(0, 2, lambda it: self.summed.append(it.shape) or 1.5 * it)

    def join(self, part):
        return SimpleNamespace(config=self.shard.config(part.config), forward=part.forward)


def passes(runner):
    """Gives the logits, the features and the kernels that Python launched, of passes that are
    padded in every way, and at last of one that is too large for a graph."""
    device, vocab_size = runner.device, runner.config.vocab_size
    for lengths, drafts in ([1, 1, 1], 0), ([1, 2], 5), ([1], 2), ([20], 0):
        jobs, nodes = made_up_jobs(lengths, [drafts] * len(lengths), vocab_size), None
        segments = [job.segment() for job in jobs]
        if runner.states.num_states:
            segments = with_states(segments, made_up_states([1 + drafts] * len(jobs)))
        if drafts:
            tree = Tree.upload(device, made_up_trees(len(jobs), 1 + drafts, vocab_size))
            slots = device.upload(indices([job.spare_slots for job in jobs]))
            nodes = node_rows(TreeOps(), tree.indices, tree.max_depth, slots)
        batch = build_batch(device, segments, nodes)
        with Launches() as launches:
            output = runner.forward(batch)
        [features] = output.features
        yield output.logits.clone(), features.clone(), {it.name for it in launches.seen}


@pytest.mark.parametrize("config", [{}, QWEN35_MOE, SLIDING], ids=["dense", "hybrid", "sliding"])
def test_a_rank_captures_alone_and_sums_as_it_would_without_graphs(tmp_path, monkeypatch, config):
    act_as_a_gpu(monkeypatch)
    monkeypatch.setattr(piecewise, "_MAX_ROWS", 16)
    target = load_model_config(str(write_target(tmp_path, **config | {"head_dim": 64})))
    device, backend = open_device(TEST_DEVICE), load_backend(BACKEND, torch.float32, True)
    results, summed = [], []
    for disabled in (False, True):
        settings = {"max_total_tokens": 64, "max_running_requests": 4, "chunked_prefill_size": 20}
        settings["swa_full_tokens_ratio"] = 0.5
        args = ServerArgs(model_path=target.folder, disable_cuda_graph=disabled, **settings)
        builder = WorkerBuilder(args, device, backend, 64, ranks := OneOfTwo())
        runner = builder.build(target, None, feature_layers=(1,)).step_runner.target
        assert all(rows > 16 for rows, _ in ranks.summed)  # a card's largest pass, for its memory
        ranks.summed.clear()
        if config is SLIDING:
            runner.windows.assign({slot: 33 - slot for slot in range(1, 33)})
            runner.windows.upload()
        results.append([*passes(runner)])
        summed.append(ranks.summed)

    assert summed[0] == summed[1] != []
    assert ["attend" in launched for *_, launched in results[0]] == [False, False, False, True]
    for graphed, plain in zip(*results, strict=True):
        assert all(map(torch.equal, graphed[:2], plain[:2]))


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
