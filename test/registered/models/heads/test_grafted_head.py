"""A grafted head drafts, through the real worker, what transformers drafts with it hooked in."""

import json
from collections import defaultdict

import pytest
from safetensors.torch import load_file, save_file

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.errors import LaunchError
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.plain_graft import PlainGraft
from support.tiny_models import write_model
from support.watched_head import VOCAB_SIZE, WatchedHead, request, write_target

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

PROMPT = [3, 9, 4, 12, 7, 7, 15, 2, 8, 5, 11, 6, 14, 10, 13]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shape = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 3}
    return PlainGraft(write_target(folder / "target"), write_model(folder / "sibling", **shape))


def check(head, server, *requests, recalls=True):
    server.proposals.clear()
    answers = server.generate(*requests)
    plain = InProcess(head.target, dtype="float32", max_total_tokens=256).generate(*requests)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in plain]
    assert server.proposals
    roots, revisions, revised = defaultdict(list), defaultdict(dict), 0
    for proposal in server.proposals:
        for index, token_ids in enumerate(proposal.token_ids):
            prompt = max((it for it, _ in requests if token_ids[: len(it)] == it), key=len)
            roots[*prompt].append(len(token_ids))
            recalled = head.recalled(token_ids, roots[*prompt]) * recalls
            probs = proposal.tree.probs[index].tolist()
            drafted = dict(zip(proposal.paths(index), probs, strict=True))
            for parent in proposal.expanded(index):
                logits = head.guesses(token_ids, parent) + recalled
                if (last := [*token_ids, *parent][-1]) in revisions[*prompt]:
                    logits, revised = logits + revisions[*prompt][last], revised + 1
                expected = (logits / SCORE_TEMPERATURE).softmax(0)
                for token in expected.topk(2).indices.tolist():
                    wanted = drafted[parent] * float(expected[token])
                    assert drafted[*parent, token] == pytest.approx(wanted, rel=2e-3)
            if recalls:
                nodes = proposal.rejected(index), proposal.expanded(index)
                revisions[*prompt] = head.revisions(token_ids, *nodes)
    assert bool(revised) == recalls
    return answers


@pytest.mark.parametrize("chunk", [pytest.param(-1, marks=pytest.mark.slow), 4])
def test_each_feature_reaches_the_head_at_the_right_position(head, tmp_path, chunk):
    server = WatchedHead(head.target, head.write(tmp_path), chunked_prefill_size=chunk)
    [cold] = check(head, server, request(PROMPT, 20))
    assert cold.stats.accepted_drafts  # so later rounds read features that tree nodes left

    branching, going_on, _ = check(
        head,
        server,
        request([*PROMPT[:9], 1, 1], 5),
        request([*PROMPT, *cold.token_ids[:16], 2], 5),
        request([5], 5),
    )
    assert branching.stats.cached_tokens == 9
    assert going_on.stats.cached_tokens >= len(PROMPT) + 16


def test_a_head_of_version_1_drafts_as_it_did(head, tmp_path):
    tensors = load_file(weights := head.write(tmp_path) / "model.safetensors")
    del tensors["hindsight.recall"]
    save_file(tensors, weights)
    with pytest.raises(LaunchError, match=r"no hindsight\.recall"):
        WatchedHead(head.target, tmp_path)

    config = tmp_path / "config.json"
    settings = json.loads(config.read_text()) | {"format_version": 1}
    del settings["rejection_share"]
    config.write_text(json.dumps(settings))
    check(head, WatchedHead(head.target, tmp_path), request(PROMPT, 10), recalls=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format version 4.*Upgrade"),
        ({"target_hidden_size": 128}, "layers of width 128"),
        ({"graft_layer": 3}, "graft_layer 3"),
        ({"feature_layers": [1, 2, 9]}, r"layers \[1, 2, 9\]"),
        ({"update_rank": 5}, r"layers\.0\.\w+\.\w+ of shape"),
        ({"rejection_share": -1}, "rejection_share"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(head, tmp_path, change, message):
    path = head.write(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(LaunchError, match=message):
        WatchedHead(head.target, tmp_path)


def test_a_renamed_tensor_is_refused(head, tmp_path):
    tensors = load_file(path := head.write(tmp_path) / "model.safetensors")
    tensors["projection.offset"] = tensors.pop("projection.bias")
    save_file(tensors, path)
    with pytest.raises(LaunchError, match=r"no projection\.bias; has projection\.offset"):
        WatchedHead(head.target, tmp_path)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
