"""Gemma 4's assistant drafts, through the real worker, what transformers' drafts."""

import shutil

import pytest
import torch

from srt.args.parser import parse_flags
from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.errors import LaunchError
from srt.models.config import load_model_config
from srt.speculative.drafters.model.source import find_draft
from support.assistant_reference import ReferenceAssistant, write_assistant
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args
from support.tiny_models import GEMMA4, GEMMA4_SMALL, edit_json, edit_tensors, write_model
from support.watched_head import VOCAB_SIZE, WatchedHead, request

register_cpu_ci(est_time=8, suite="base-a-test-cpu")

SMALL = {"vocab_size": VOCAB_SIZE, "eos_token_id": None, "sliding_window": 8}
DENSE, SHARING = GEMMA4 | SMALL, GEMMA4_SMALL | SMALL
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 4, "centroid_intermediate_top_k": 2}
PROMPT = [3, 9, 4, 12, 7, 7, 15, 2, 8, 5, 11, 6, 14, 10, 13]
# So hot that a random assistant is often right.
ASKED = request(PROMPT, 12, temperature=20), request(PROMPT[:1], 12, temperature=20)


def write_pair(folder, settings, **config):
    target = write_model(folder / "target", **settings)
    return target, write_assistant(folder / "assistant", settings, **config)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("dense"), DENSE)


@pytest.fixture(scope="module")
def clustered(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("clustered"), SHARING, **CLUSTERS)


def check(reference, server, *requests):
    """Each node of each tree has the token and the prob that the reference's logits give it."""
    server.proposals.clear()
    answers = server.generate(*requests)
    assert max(proposal.tree.max_depth for proposal in server.proposals) == 3
    for proposal in server.proposals:
        for index, text in enumerate(proposal.token_ids):
            probs = {(): 1.0}
            for parent in proposal.expanded(index):
                logits = reference.guesses(text, parent)
                if (logits == logits.min()).sum() > 1:  # its stand-in for the tokens not scored
                    logits = logits.where(logits > logits.min(), -torch.inf)
                for prob, token in zip(
                    *(logits / SCORE_TEMPERATURE).softmax(0).topk(2), strict=True
                ):
                    probs[*parent, int(token)] = probs[parent] * float(prob)
            drafted = zip(proposal.paths(index), proposal.tree.probs[index].tolist(), strict=True)
            assert dict(drafted) == pytest.approx(probs, rel=2e-3)
    return answers


@pytest.mark.parametrize("pair", ["dense", "clustered"])
def test_every_node_of_a_tree_within_and_past_the_window(pair, request, monkeypatch):
    monkeypatch.setattr("srt.models.heads.assistant._GATHERED_ROWS", 3)
    target, assistant = request.getfixturevalue(pair)
    server = WatchedHead(target, assistant, chunked_prefill_size=6, max_running_requests=2)
    assert server.worker.info.num_window_slots
    answers = check(ReferenceAssistant(target, assistant), server, *ASKED)
    assert any(it.stats.accepted_drafts for it in answers)  # so it read KV that nodes left
    plain = InProcess(target, dtype="float32", max_total_tokens=256)
    assert [it.token_ids for it in answers] == [it.token_ids for it in plain.generate(*ASKED)]


def test_it_has_no_cache_and_runs_no_prefill(dense):
    server = WatchedHead(*dense)
    runner = server.worker.step_runner.speculation.drafters[0].model.runner
    assert runner.caches is server.worker.target.caches
    forward, rows = runner.forward, []
    runner.forward = lambda batch: rows.append(len(batch.token_ids)) or forward(batch)
    [first] = server.generate(request(PROMPT, 4))
    [again] = check(ReferenceAssistant(*dense), server, request([*PROMPT, *first.token_ids, 2], 3))
    assert again.stats.cached_tokens
    assert set(rows) == {1, 2}  # a root, and a level


def test_planned_trees_over_8_bit_kv_change_no_text(clustered):
    target, assistant = clustered
    lossy = {"dtype": "bfloat16", "kv_cache_dtype": "int8", "max_total_tokens": 256}
    server = InProcess(target, **draft_args(assistant, "MTP"), **lossy)
    asked = request(PROMPT, 24)
    [answer], [expected] = (it.generate(asked) for it in (server, InProcess(target, **lossy)))
    assert answer.token_ids == expected.token_ids
    assert server.worker.step_runner.speculation.drafters[0].model.has_kv is False


def test_online_learning_is_refused_before_any_weights_load(dense, tmp_path, monkeypatch):
    monkeypatch.delattr("srt.managers.worker.build.WorkerBuilder.build")
    with pytest.raises(LaunchError, match="assistant can be served, but not trained"):
        WatchedHead(*dense, speculative_online_learning=str(tmp_path))


def draft_of(target, assistant, *flags):
    args = parse_flags([str(target), "--speculative-draft-model-path", str(assistant), *flags])
    return find_draft(args, load_model_config(str(target)))


def test_refusals(dense, clustered, tmp_path):
    target, assistant = dense
    assert draft_of(target, assistant).head_kind == "assistant"
    with pytest.raises(LaunchError, match="--tp-size divides"):
        draft_of(target, assistant, "--tp-size", "2")
    with pytest.raises(LaunchError, match=r"is for a Gemma 4 .* is a llama"):
        draft_of(write_model(tmp_path / "llama", vocab_size=VOCAB_SIZE), assistant)
    with pytest.raises(LaunchError, match=r"sliding layer with \d heads of 32"):
        draft_of(target, write_assistant(tmp_path / "narrow", DENSE, {"head_dim": 32}))

    target, broken = clustered[0], shutil.copytree(clustered[1], tmp_path / "broken")
    edit_tensors(broken, {"masked_embedding.token_ordering": torch.arange(1, 1 + VOCAB_SIZE)})
    source = draft_of(target, broken)
    with pytest.raises(LaunchError, match="names tokens outside"):
        source.head.read_weights(broken, source.model)
    edit_json(broken / "config.json", num_centroids=5)
    with pytest.raises(LaunchError, match="must divide its 16 tokens"):
        draft_of(target, broken)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
