"""N-gram drafting: the index against brute force, and whole requests against plain decoding."""

import random

import pytest

from srt.managers.worker.requests import Request
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.ngram.recycling import Recycler
from srt.speculative.drafters.ngram.suffixes import SuffixIndex
from srt.speculative.origin import Origin
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.tiny_models import SMOLLM, write_blurred_copy, write_model

register_cpu_ci(est_time=20, suite="base-a-test-cpu")

NGRAM = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), vocab_size=500, eos_token_id=None)


def start(model, **settings):
    return InProcess(model, **{"dtype": "float32", "max_total_tokens": 2048, **settings})


def greedy(length, **more):
    return SamplingParams(max_new_tokens=length, temperature=0, **more)


def watched_progress(engine):
    seen, step = [], engine.worker.step

    def watched_step(plan):
        seen.extend((result := step(plan)).progress)
        return result

    engine.worker.step = watched_step
    return seen


@pytest.mark.parametrize(("shortest", "longest"), [(1, 16), (3, 5), (1, 1)])
def test_matches_are_those_of_a_search(shortest, longest):
    rng, lengths_seen = random.Random(0), set()
    for _ in range(150):
        text = rng.choices(range(12), k=20)
        text += text[rng.randrange(15) :][: rng.randrange(12)]
        expected = {}
        for place in range(1, len(text)):
            sizes = range(shortest, min(longest, place) + 1)
            if same := [n for n in sizes if text[place - n : place] == text[-n:]]:
                expected[text[place]] = max(expected.get(text[place], 0), *same)
        index = SuffixIndex(shortest, longest, ())
        index.extend(text)
        found = {token: it.length for token, it in index.followers(tuple(text[-longest:])).items()}
        assert found == expected or text.count(text[-1]) > 6  # only the latest places are kept
        lengths_seen.update(found.values())
    assert {shortest, min(longest, 8)} <= lengths_seen


def test_the_recycler_is_bounded_and_keeps_salts_apart():
    recycler = Recycler(capacity=10)
    for token in range(100):
        recycler.note("ours", 7, token, ((token + 1, 3),))
    assert len(recycler) == 10
    assert recycler.followers("ours", (7, 99)) == (((100, 3),), True)
    assert recycler.followers("ours", (8, 99)) == (((100, 3),), False)
    assert recycler.followers("ours", (7, 0)) == recycler.followers("", (7, 99)) == ((), False)


def note_tokens(recycler, salt, tokens):
    for token in tokens:
        recycler.note(salt, 7, token, ((token + 1, 3),))


def known_tokens(recycler, salt, tokens):
    return sum(bool(recycler.followers(salt, (7, token))[0]) for token in tokens)


def test_a_salt_that_floods_the_recycler_takes_only_its_share():
    recycler = Recycler(capacity=100)
    note_tokens(recycler, "small", range(10))
    note_tokens(recycler, "large", range(40))
    note_tokens(recycler, "flood", range(1000))
    known = [known_tokens(recycler, salt, range(1000)) for salt in ("small", "large", "flood")]
    assert (known, len(recycler)) == ([10, 20, 20], 100)


def test_salts_that_are_idle_or_too_many_make_room():
    now = 0
    recycler = Recycler(100, lambda: now)
    note_tokens(recycler, "idle", range(10))
    now = 601
    note_tokens(recycler, "busy", range(50))
    assert [known_tokens(recycler, salt, range(50)) for salt in ("idle", "busy")] == [0, 50]

    recycler = Recycler(capacity=200_000)
    for salt in range(5000):
        note_tokens(recycler, str(salt), [1])
    assert len(recycler) == 2 * 4096


@pytest.mark.slow
def test_a_real_model_copies_a_text_in_few_rounds():
    passage = "The lighthouse keeper climbed ninety steps each evening to light the great lamp. "
    engine = start(SMOLLM, **NGRAM)
    request = engine.tokenizer.encode(passage * 2 + "The").ids, greedy(40)
    [answer], [plain] = engine.generate(request), start(SMOLLM).generate(request)
    assert answer.token_ids == plain.token_ids
    assert answer.stats.rounds <= 8


def test_what_one_request_taught_helps_the_next_with_the_same_salt(model):
    def rounds(salt):
        [answer] = engine.generate(([5, 6, 7], greedy(40, cache_salt=salt)))
        return answer.stats.rounds

    engine = start(model, **NGRAM)
    first = rounds("a")
    assert rounds("a") < 0.75 * first
    assert rounds("b") >= first - 2


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.2, "seed": 4}])
def test_a_prediction_with_an_edit_is_picked_up_again(model, sampling):
    [plain] = start(model).generate(([5, 6, 7], SamplingParams(max_new_tokens=80, **sampling)))
    edited = (*plain.token_ids[:30], 1, 1, 1, *plain.token_ids[34:])
    progress = watched_progress(engine := start(model, **NGRAM))
    params = SamplingParams(max_new_tokens=80, prediction_ids=edited, **sampling)
    [answer] = engine.generate(([5, 6, 7], params))
    assert answer.token_ids == plain.token_ids
    assert answer.stats.rounds < 20
    accepted = [origin for each in progress for origin in each.accepted_origins]
    assert 55 < accepted.count(Origin.PREDICTION) <= 76


def test_a_respelled_file_is_drafted_from_but_is_no_prediction(model):
    [plain] = start(model).generate(([5, 6, 7], greedy(80)))
    progress = watched_progress(engine := start(model, **NGRAM))
    params = greedy(80, respelled_ids=((9, 9, 9), tuple(plain.token_ids)))
    [answer] = engine.generate(([5, 6, 7], params))
    assert answer.token_ids == plain.token_ids
    assert answer.stats.rounds < 15
    assert {origin for each in progress for origin in each.accepted_origins} == {Origin.NGRAM}


def test_the_tree_flags_bound_an_ngram_tree(model):
    limits = {"speculative_num_steps": 3, "speculative_eagle_topk": 2}
    progress = watched_progress(engine := start(model, **NGRAM, **limits))
    engine.generate(([2, 3, 2, 4, 2, 5, 3, 4, 3, 5, 4, 5] * 2, greedy(120)))
    assert max(len(each.draft_depths) for each in progress) == 11
    assert max(depth for each in progress for depth in each.draft_depths) == 3
    assert max(each.draft_depths.count(1) for each in progress) == 2


def test_shared_noise_lets_a_draft_guess_sampled_tokens(model, tmp_path, monkeypatch):
    draft = draft_args(write_blurred_copy(model, tmp_path / "draft", blur=0.02))
    requests = [
        ([5, 6], SamplingParams(max_new_tokens=60, temperature=0.8, seed=seed)) for seed in range(3)
    ]
    requests.append(([5, 6], greedy(60)))
    answers = start(model, **draft, **tree_args(3, 1, 4)).generate(*requests)
    assert [a.token_ids for a in answers] == [a.token_ids for a in start(model).generate(*requests)]

    monkeypatch.setattr(Request, "is_sampled", False)
    unaided = start(model, **draft, **tree_args(3, 1, 4)).generate(*requests)
    *sampled, alone = (
        (a.stats.rounds, b.stats.rounds) for a, b in zip(answers, unaided, strict=True)
    )
    assert all(with_noise < 0.7 * without for with_noise, without in sampled)
    assert alone[0] == alone[1]  # a greedy neighbour's drafts get no noise


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
