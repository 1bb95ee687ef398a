"""STANDALONE drafts: what they get accepted, what they leave alone, and ones that fit badly."""

import logging
from itertools import product

import pytest
import torch

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.models.heads.correction_factors import NO_FACTORS
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.model import draft_model
from support.chi_square import SIGNIFICANCE, fit
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.tiny_models import load_reference, write_blurred_copy, write_edited_copy, write_model
from support.two_tokenizers import write_renumbered_copy

register_cpu_ci(est_time=20, suite="base-a-test-cpu")

PROMPT = [3, 4, 5, 2]
EXACT_DRAFT = {"speculative_draft_model_quantization": "unquant"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def blurred(model, tmp_path_factory):
    return write_blurred_copy(model, tmp_path_factory.mktemp("blurred") / "model")


def start(target, draft=None, shape=(4, 3, 10), **settings):
    speculation = {**draft_args(draft), **tree_args(*shape)} if draft else {}
    return InProcess(
        target, **{"dtype": "float32", "max_total_tokens": 4096, **speculation, **settings}
    )


def greedy(prompt, length):
    return prompt, SamplingParams(max_new_tokens=length, temperature=0)


def assert_plain_text(engine, target, *requests):
    answers = engine.generate(*requests)
    assert [len(a.token_ids) for a in answers] == [params.max_new_tokens for _, params in requests]
    assert [a.token_ids for a in answers] == [
        a.token_ids for a in start(target).generate(*requests)
    ]
    return answers


def probs_of_three_tokens(folder, temperature):
    """[6, 6, 6], by running transformers on every pair."""
    texts = torch.tensor([[*PROMPT, *pair] for pair in product(range(6), repeat=2)])
    logits = load_reference(folder)(texts).logits[:, -3:].double()
    first, second, third = (logits / temperature).softmax(-1).view(6, 6, 3, 6).unbind(2)
    return first[0, 0, :, None, None] * second[:, 0, :, None] * third


@pytest.mark.parametrize("shape", [(2, 1, 3), (2, 3, 7)], ids=["chain", "tree"])
def test_sampled_text_follows_the_target_and_not_the_draft(tmp_path, shape):
    target = write_model(tmp_path / "target", vocab_size=6)
    draft = write_blurred_copy(target, tmp_path / "draft", blur=0.3)
    params = [SamplingParams(max_new_tokens=3, temperature=2.0, seed=seed) for seed in range(4000)]
    engine = start(target, draft, shape, max_running_requests=200)
    answers = engine.generate(*((PROMPT, each) for each in params))
    # The second token is drawn at a root. The third is drawn at a node if a draft was right.
    assert 400 < sum(answer.stats.accepted_drafts for answer in answers) < 3600

    drawn = torch.tensor([answer.token_ids for answer in answers])
    expected, codes = probs_of_three_tokens(target, 2.0), drawn @ torch.tensor([36, 6, 1])
    assert fit(drawn[:, 1], expected.sum((0, 2))) > SIGNIFICANCE
    assert fit(drawn[:, 2], expected.sum((0, 1))) > SIGNIFICANCE
    assert fit(codes, expected.flatten()) > SIGNIFICANCE
    assert fit(codes, probs_of_three_tokens(draft, 2.0).flatten()) < SIGNIFICANCE


def test_penalties_count_the_tokens_accepted_in_the_same_round(tmp_path):
    """With four tokens, a tree can hold every continuation."""
    target = write_model(tmp_path, vocab_size=4)
    reference, prompt, expected = load_reference(target), [2, 3, 3], []
    for _ in range(41):
        logits = reference(torch.tensor([prompt + expected])).logits[0, -1]
        counts = torch.tensor([expected.count(token) for token in range(4)])
        expected.append(int((logits - 1.5 * counts - 2.0 * (counts > 0)).argmax()))
    params = SamplingParams(
        max_new_tokens=41, temperature=0, frequency_penalty=1.5, presence_penalty=2.0
    )
    [answer] = start(target, target, (2, 4, 21)).generate((prompt, params))
    assert (answer.token_ids, answer.stats.rounds) == (expected, 14)


@pytest.mark.parametrize("chunk", [7, -1])
@pytest.mark.parametrize("shape", [(5, 1, 6), (2, 3, 13)], ids=["chain", "full tree"])
def test_the_target_as_its_own_draft_is_always_right(model, shape, chunk):
    """Wrong KV or positions in the draft leave the text alone, and show only here."""
    settings = {"chunked_prefill_size": chunk, "max_total_tokens": 1300, **EXACT_DRAFT}
    engine, stem = start(model, model, shape, **settings), [*range(200)] * 3
    evicting = [stem[::-1], PROMPT]  # so that slots with the draft's KV go to other tokens
    for prompts in ([stem, PROMPT], [stem, [*stem[:300], 7], [*stem[:301], 8]], evicting):
        for answer in engine.generate(*(greedy(prompt, 61) for prompt in prompts)):
            assert answer.stats.rounds == 60 // (shape[0] + 1)


def test_under_a_fixed_tree_a_draft_reads_all_chunks_of_a_prompt_but_the_last(model):
    engine = start(model, model, chunked_prefill_size=16)
    draft = engine.worker.step_runner.speculation.drafters[0].model
    engine.generate(greedy([*range(40)], 1))
    assert draft._is_current.sum() == 32


def test_a_tree_accepts_what_a_search_with_transformers_says(model, blurred, monkeypatch):
    """Each step expands the topk likeliest leaves, and every candidate is verified."""
    monkeypatch.setattr(draft_model, "SMALL_MODEL_FACTORS", NO_FACTORS)
    steps, topk, reference = 3, 2, load_reference(blurred)
    [answer] = start(model, blurred, (steps, topk, 11), **EXACT_DRAFT).generate(greedy(PROMPT, 80))

    def candidates(context):
        found, leaves = set(), {(): 1.0}
        for _ in range(steps):
            logits = reference(torch.tensor([[*context, *leaf] for leaf in leaves])).logits[:, -1]
            best = (logits / SCORE_TEMPERATURE).softmax(-1).topk(topk)
            children = {
                (*leaf, int(best.indices[row, rank])): leaves[leaf] * best.values[row, rank]
                for (row, leaf), rank in product(enumerate(leaves), range(topk))
            }
            found |= children.keys()
            leaves = dict(sorted(children.items(), key=lambda item: -item[1])[:topk])
        return found

    text, done, rounds = answer.token_ids, 1, 0
    while done < len(text):
        found = candidates(PROMPT + text[:done])
        done += 1 + sum(tuple(text[done : done + depth + 1]) in found for depth in range(steps))
        rounds += 1
    [chain] = start(model, blurred, (steps, 1, 4), **EXACT_DRAFT).generate(greedy(PROMPT, 80))
    assert rounds == answer.stats.rounds < chain.stats.rounds


def test_the_cache_does_not_change_what_is_drafted(model, blurred):
    stem, warm = [*range(20, 60)], start(model, blurred, chunked_prefill_size=16)
    warm.generate(*(greedy([*stem[:end], 7], 10) for end in range(30, 40)))
    [cached] = warm.generate(greedy(stem, 100))
    [cold] = start(model, blurred, disable_radix_cache=True).generate(greedy(stem, 100))
    assert cached.stats.cached_tokens == 39
    assert (cached.token_ids, cached.stats.rounds) == (cold.token_ids, cold.stats.rounds)


@pytest.mark.parametrize("padded_one", ["draft", "target"])
def test_vocabularies_may_differ_by_padding(model, tmp_path, padded_one):
    def pad(llama):
        llama.resize_token_embeddings(258 + 128, mean_resizing=False)
        for table in (llama.model.embed_tokens, llama.lm_head):
            table.weight.data[258:] = -table.weight[:128]  # as likely as any other token

    padded = write_edited_copy(model, tmp_path / "padded", pad)
    target, draft = (model, padded) if padded_one == "draft" else (padded, model)
    requests = greedy(PROMPT, 60), (PROMPT, SamplingParams(max_new_tokens=60, seed=1))
    for answer in assert_plain_text(start(target, draft), target, *requests):
        assert (max(answer.token_ids) >= 258) == (padded_one == "target")
        assert answer.stats.accepted_drafts > 0


def test_a_draft_with_other_ids_for_the_same_bytes_is_as_good(model, tmp_path):
    draft = write_renumbered_copy(model, tmp_path / "draft")
    engine = start(model, draft, (4, 1, 5), **EXACT_DRAFT)
    [answer] = assert_plain_text(engine, model, greedy(PROMPT, 41))
    assert answer.stats.accepted_drafts == 32


def test_a_draft_goes_on_past_its_own_context(model, tmp_path, caplog):
    draft = write_model(tmp_path, max_position_embeddings=64)
    with caplog.at_level(logging.INFO, "srt"):
        requests = greedy([*range(200)], 20), greedy([*range(50)], 50)
        answers = assert_plain_text(start(model, draft), model, *requests)
    assert all(answer.stats.accepted_drafts > 0 for answer in answers)
    assert caplog.text.count("knows 64 positions") == 1


@pytest.mark.parametrize("pool", [80, 4096])
@pytest.mark.parametrize("shape", [(8, 1, 9), (12, 4, 32)], ids=["chain", "tree"])
def test_requests_may_end_at_the_context_limit(model, shape, pool):
    engine = start(model, model, shape, context_length=80, max_total_tokens=pool)
    requests = [greedy([*range(80 - room)], room) for room in (1, 2, 3, 9, 10, 11, 79)]
    assert_plain_text(engine, model, *requests)
    [refused] = engine.generate(greedy([*range(70)], 11))
    assert "context length of 80" in refused.finish.message


def test_a_measured_tree_gives_the_plain_text(model, blurred):
    engine = InProcess(model, dtype="float32", max_total_tokens=512, **draft_args(blurred))
    assert_plain_text(engine, model, greedy(PROMPT, 30), greedy([9], 30))


def test_a_draft_that_gives_nan_changes_nothing(model, tmp_path):
    draft = write_edited_copy(model, tmp_path / "d", lambda m: m.model.norm.weight.fill_(torch.nan))
    assert_plain_text(start(model, draft, **EXACT_DRAFT), model, greedy(PROMPT, 20))


def test_a_token_that_gives_nan_fails_only_the_requests_that_reach_it(model, tmp_path):
    text = start(model).generate(greedy(PROMPT, 8))[0].token_ids
    poison = text[-1]
    assert poison not in PROMPT + text[:-1]
    target = write_edited_copy(
        model, tmp_path / "t", lambda m: m.model.embed_tokens.weight[poison].fill_(torch.nan)
    )
    engine = start(target, model, chunked_prefill_size=8)
    [poisoned] = engine.generate(greedy([*PROMPT, poison, *range(10)], 5))
    assert (poisoned.token_ids, poisoned.finish.reason) == ([], "error")
    # These share the poisoned prompt's cached prefix, and the poison is among their drafts.
    short, long = engine.generate(greedy(PROMPT, 8), greedy(PROMPT, 20))
    assert (short.token_ids, short.finish.reason) == (text, "length")
    assert (long.token_ids, long.finish.reason) == (text, "error")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
