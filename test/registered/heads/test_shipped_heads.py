"""The heads in the package. They are also the record of version 1 of the stored formats."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from srt.models.config import load_model_config
from srt.models.heads.catalog import SHIPPED_HEADS
from srt.models.heads.folder import read_head_config
from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, tree_args
from support.tiny_models import SMOLLM, write_model

register_cpu_ci(est_time=25, suite="base-a-test-cpu")

GRAFT = SHIPPED_HEADS / "SmolLM2-1.7B-Instruct-graft"
QUESTIONS = ["How do vaccines work?", "Give me three tips for a job interview.", "What is a lake?"]


@pytest.mark.parametrize(
    "tree",
    [pytest.param(tree_args(4, 4, 16), marks=pytest.mark.slow), {}],
    ids=["fixed tree", "planned"],
)
def test_the_eagle3_head_is_found_and_gives_the_plain_text(tree):
    chat = PreTrainedTokenizerFast.from_pretrained(SMOLLM).apply_chat_template
    turns = [[{"role": "user", "content": question}] for question in QUESTIONS]
    requests = [
        (chat(turn, add_generation_prompt=True)["input_ids"], params)
        for turn, temperature in zip(turns, (0, 0, 0.7), strict=True)
        for params in [SamplingParams(max_new_tokens=48, temperature=temperature)]
    ]
    engine = InProcess(SMOLLM, max_total_tokens=512, speculative_algorithm="EAGLE", **tree)
    answers = engine.generate(*requests)
    plain = InProcess(SMOLLM, max_total_tokens=512).generate(*requests)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in plain]
    if tree:  # a planned one depends on the machine's speed
        assert 3 * 47 / sum(answer.stats.rounds for answer in answers) > 1.7


def test_the_graft_opens_whole_and_is_small(tmp_path):
    """Its real target is too large for this suite, and only that one's shape matters here."""
    shape = {"hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    target = load_model_config(str(write_model(tmp_path, **shape, **heads)))
    head, sibling = read_head_config(GRAFT, target)
    tensors = head.read_weights(GRAFT, sibling)
    assert (head.target.name, sibling.name) == ("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOLLM)
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors.values())
    assert json.loads((GRAFT / "config.json").read_text())["format_version"] == 2
    assert sum(path.stat().st_size for path in GRAFT.iterdir()) < 10_000_000


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
