"""The planner's decisions, on a simulated machine: each pass moves the clock by a known cost."""
# ruff: noqa: F811

import random
import weakref
from collections import Counter

import numpy as np
import pytest

from srt.model_executor.device import Cpu
from srt.model_executor.runner import ModelRunner
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.calibration import Calibration
from srt.speculative.drafters.model.draft_model import DraftModel
from srt.speculative.drafters.model.drafter import ModelDrafter
from srt.speculative.planner import measure
from srt.speculative.planner.account import Funds
from srt.speculative.planner.cost import CostModel, Measurement, Pass, knot_rows
from srt.speculative.planner.offer import Offer
from srt.speculative.planner.planner import Load, choose, plan_round
from srt.speculative.verifier import Drafts
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, tree_args
from support.simulated_machine import VOCAB_SIZE, machine, models, requests  # noqa: F401
from support.tiny_models import GRANITE_MOE, write_model

register_cpu_ci(est_time=30, suite="base-a-test-cpu")

KNOT_ROWS = knot_rows((6, 14))


@pytest.fixture(params=["cpu", "as on a gpu"])
def either_device(request, monkeypatch):
    monkeypatch.setattr(Cpu, "shares_memory", request.param == "cpu")


@pytest.mark.parametrize("draft", ["good", "useless", "ngram"])
@pytest.mark.parametrize(
    ("clients", "work"),
    [
        (1, {"answer": 200}),
        (1, {"answer": 200, "temperature": 1.2}),
        (4, {}),
        (16, {"answer": 20}),
        (4, {"prompt": 400, "answer": 8}),
    ],
    ids=str,
)
def test_never_slower_and_the_same_text(machine, draft, clients, work):
    plain_seconds, plain_texts = machine.run(machine.start(), requests(clients, **work))
    seconds, texts = machine.run(machine.start(draft), requests(clients, **work))
    assert texts == plain_texts
    assert plain_seconds / seconds > (1.5 if (draft, clients) == ("good", 1) else 0.97)


@pytest.mark.slow
@pytest.mark.usefixtures("either_device")
@pytest.mark.parametrize(("free_rows", "draft_share"), [(6, 0.04), (14, 0.15)])
def test_as_fast_as_the_best_fixed_tree(machine, free_rows, draft_share):
    machine.free_rows, machine.draft_share, work = free_rows, draft_share, requests(1, answer=150)
    shapes = [(3, 1, 4), (5, 1, 6), (4, 2, 6), (3, 4, 14), (6, 2, 14)]
    best = min(machine.run(machine.start("good", **tree_args(*it)), work)[0] for it in shapes)
    assert machine.run(machine.start("good"), work)[0] < 1.05 * best


@pytest.mark.usefixtures("either_device")
def test_trees_share_the_free_rows_then_give_way_to_load_and_come_back(machine):
    engine = machine.start("good")
    for seed, clients in enumerate([1, 3, 24, 1]):
        machine.run(engine, requests(clients, answer=24, seed=seed))
        usual_rows = Counter(machine.rows("target")).most_common(1)[0][0]
        assert usual_rows == max(clients, 12)
        has_read_the_prompts = sum(machine.rows("draft")) >= 6 * clients
        assert has_read_the_prompts == (clients < 12)


def test_a_useless_draft_is_soon_switched_off_and_is_tried_again(machine, caplog):
    machine.run(engine := machine.start("useless"), requests(1, answer=100, temperature=1.0))
    machine.run(engine, requests(1, answer=600, seed=1, temperature=1.0))
    assert 0 < len(machine.rows("draft")) < 150
    assert caplog.text.count("Likely causes") == 1


@pytest.mark.usefixtures("either_device")
@pytest.mark.parametrize("draft", ["good", "useless"])
def test_a_draft_is_tried_on_short_requests_before_it_reads_a_whole_batch(machine, draft):
    machine.free_rows = 24  # with 12, the gain is about the least that a batch borrows for
    work = requests(3, answer=120, prompt=700) + requests(4, answer=120, seed=1)
    plain_seconds, plain_texts = machine.run(machine.start(), work)
    seconds, texts = machine.run(machine.start(draft), work)
    assert texts == plain_texts
    assert machine.rows("draft")
    assert (sum(machine.rows("draft")) > 3 * 700) == (draft == "good")
    assert plain_seconds / seconds > (1.2 if draft == "good" else 0.98)


def test_a_sampled_batch_is_not_judged_by_probes_of_its_one_greedy_request(machine, monkeypatch):
    probed, propose = [], ModelDrafter.propose

    def watched_propose(drafter, jobs, *rest):
        probed.extend(job.request.is_sampled for job in jobs)
        return propose(drafter, jobs, *rest)

    monkeypatch.setattr(ModelDrafter, "propose", watched_propose)
    sampled = requests(23, answer=100, prompt=30, temperature=1.0)
    machine.run(machine.start("good"), sampled + requests(1, answer=100, seed=1))
    assert set(probed) == {True}


def test_time_saved_up_for_probes_is_not_spent_on_a_whole_batch(machine):
    machine.run(engine := machine.start("good"), requests(24, answer=200, prompt=40))
    assert 0 < max(machine.rows("draft")) <= 40 + 200
    machine.run(engine, requests(24, answer=20, prompt=10, seed=1))
    assert sum(machine.rows("draft")) <= 2 * (10 + 20)


def test_a_tree_shrinks_when_rows_turn_out_dearer_than_at_launch(machine):
    engine = machine.start("good")
    machine.free_rows = 3
    machine.run(engine, requests(1, answer=200))
    assert np.median(machine.rows("target")[-20:]) <= 6


@pytest.mark.slow
@pytest.mark.usefixtures("either_device")
def test_a_draft_that_was_timed_on_a_busy_machine_comes_into_use(machine):
    machine.draft_share = 1.2
    engine = machine.start("good")
    machine.draft_share = 0.04
    machine.run(engine, requests(1, answer=900))
    machine.run(engine, requests(1, answer=60, seed=1))  # short enough for the savings to probe
    assert machine.run(engine, requests(1, answer=100, seed=2))[0] < 100 / 1.8


@pytest.mark.usefixtures("either_device")
def test_a_draft_that_becomes_too_dear_is_dropped(machine):
    machine.run(engine := machine.start("good"), requests(1, answer=100))
    machine.draft_share = 0.9
    machine.run(engine, requests(1, answer=40, seed=1))
    assert machine.run(engine, requests(1, answer=200, seed=2))[0] < 200 / 0.97


def test_one_stall_does_not_keep_a_good_draft_off(machine, monkeypatch):
    stalls = iter([0, 200])
    machine.charge(monkeypatch, DraftModel, "observe", lambda *_: next(stalls, 0))
    assert machine.run(machine.start("good"), requests(1, answer=200))[0] - 200 < 200 / 1.9


def test_a_draft_that_only_cost_time_under_load_comes_back_at_once(machine, monkeypatch):
    machine.charge(monkeypatch, DraftModel, "observe", lambda _, outcomes, __: 0.02 * len(outcomes))
    machine.run(engine := machine.start("good"), requests(32, answer=60))
    assert machine.run(engine, requests(1, answer=100, seed=3))[0] < 100 / 1.9


def test_the_hosts_work_on_a_tree_counts_where_the_device_runs_behind(machine, monkeypatch):
    monkeypatch.setattr(Cpu, "shares_memory", False)
    machine.draft_share = 0.3
    machine.charge(monkeypatch, Drafts, "of", lambda *_: 1)
    seconds, _ = machine.run(machine.start("good"), requests(1, answer=300, temperature=1.0))
    assert seconds < 300 / 0.97


def test_no_drafter_keeps_a_request_that_has_ended(machine):
    engine, ended = machine.start("good"), []
    engine.worker.on_finish.append(lambda request: ended.append(weakref.ref(request)))
    machine.run(engine, requests(3, answer=30))
    assert [request() for request in ended] == [None] * 3


def test_a_long_match_spares_the_draft_its_passes(machine):
    [(prompt, _)] = work = requests(1, answer=120)
    _, [text] = machine.run(machine.start(), work)
    predicted = SamplingParams(max_new_tokens=120, temperature=0, prediction_ids=tuple(text))
    seconds, texts = machine.run(machine.start("good"), [(prompt, predicted)])
    assert texts == [text]
    assert seconds < 120 / 7
    assert len(machine.rows("draft")) < len(machine.rows("target"))


@pytest.mark.parametrize(
    ("draft", "settings", "sampling"),
    [("good", {}, {}), ("ngram", {}, {}), ("good", tree_args(4, 4, 16), {"speculation": False})],
)
def test_idle_speculation_costs_no_cache_hit(machine, draft, settings, sampling):
    kept, crowd = requests(1, answer=1, prompt=300), requests(48, answer=20, seed=1, **sampling)
    engine = machine.start(draft, max_total_tokens=300 + 48 * 26, **settings)
    machine.run(engine, kept)
    assert not any(it.stats.proposed_drafts for it in engine.generate(*crowd))
    assert engine.generate(*kept)[0].stats.cached_tokens == 299


def test_a_pool_full_of_cold_cache_costs_no_draft(machine):
    filler, work = requests(4, answer=1, prompt=100, seed=1), requests(1, answer=150)
    results = []
    for pool in 400, 8192:
        engine = machine.start("good", max_total_tokens=pool)
        machine.run(engine, filler)
        assert engine.scheduler.status().free_slots == pool - 400
        texts, passes = machine.run(engine, work)[1], machine.rows("target")
        # The filler comes again, to read what the drafts have left of its KV.
        results.append((texts, passes, machine.run(engine, filler)[1]))
    assert results[0] == results[1]
    assert len(passes) < 150 / 2


def test_a_request_can_turn_speculation_off(machine):
    for settings in ({}, tree_args(3, 2, 6)):
        machine.run(machine.start("good", **settings), requests(1, answer=10, speculation=False))
        assert machine.passes == [("target", 6), *[("target", 1)] * 9]


def test_long_requests_get_no_drafts_past_the_length_given(machine):
    machine.run(machine.start("good", speculative_max_model_len=20), requests(1, answer=50))
    assert machine.rows("target")[1] > 1
    assert set(machine.rows("target")[-20:]) == {1}


def test_a_draft_reads_a_long_prompt_only_if_the_answer_can_repay_it(machine):
    for answer, is_read in [(3, False), (60, True)]:
        machine.run(machine.start("good"), requests(1, answer=answer, prompt=1500))
        assert (sum(machine.rows("draft")) >= 1500) == is_read


def test_a_large_pass_is_not_taken_to_repeat_the_fixed_cost_of_a_small_one(machine, monkeypatch):
    target = machine.start().worker.target

    def forward(batch):
        machine.now += 1 + len(batch.token_ids) / 16

    monkeypatch.setattr(target, "forward", forward)
    costs = CostModel(measure.measure(target), None)
    assert costs.target(np.array([1, 16, 32]), 0, 1) == pytest.approx([17 / 16, 2, 3])


def flat_costs(free_rows):
    return CostModel(
        Measurement(KNOT_ROWS, [max(1, n / free_rows) for n in KNOT_ROWS[:9]], 1e-3, 1e-5), None
    )


def verified(costs, probs, seconds=0):
    """How many of each request's drafts."""
    load = Load(len(probs), len(probs), 0, len(probs))
    return choose(load, costs, Offer.of_drafts(probs, seconds)).counts


def test_the_drafts_that_pay_for_their_rows_are_verified():
    costs = flat_costs(free_rows=6)
    assert verified(costs, [[0.1] * 20]) == [5]
    assert verified(costs, [[0.001] * 20]) == [0]
    assert verified(costs, [[0.9] * 11 + [0.2] * 9], seconds=0.5) == [11]
    assert verified(costs, [[0.9]] * 16) == [0] * 16


def test_a_small_gain_is_taken_for_one_request_and_not_for_a_batch():
    costs = flat_costs(free_rows=12)
    assert verified(costs, [[0.04] * 2]) == [2]
    assert verified(costs, [[0.04] * 2] * 4) == [0] * 4
    assert verified(costs, [[0.1] * 2] * 4) == [2] * 4


def test_one_lucky_request_does_not_slow_the_others_down():
    costs = CostModel(
        Measurement(KNOT_ROWS, [1 + n / 40 for n in KNOT_ROWS if n <= 32], 0, 0), None
    )
    sure = [0.98] * 16
    assert verified(costs, [sure, *[[]] * 15]) == [0] * 16
    assert verified(costs, [[0.9, -1]] * 16) == [1] * 16
    assert verified(costs, [sure]) == [16]


def forecast(tokens, **more):
    """Of a model for four requests, whose one way takes 0.1 s and gives each of them one draft."""
    counts, trials = np.array([[0] * 4, [1] * 4]), {"trial_seconds": [0.5, 0.7, 3, 9]}
    return Offer(counts, 4 * np.array([[1, tokens]]), np.array([0.1]), [(1, 1)], **trials | more)


PLANS = {
    "better": (forecast(1.9), 0, 0, ("model", 0)),
    "better, a little overdrawn": (forecast(1.9), -5, 0, ("model", 0)),
    "better, far overdrawn": (forecast(1.9), -6, 0, (None, 0)),
    "worse": (forecast(1.3), 7, 0.4, ("ngram", 0)),
    "worse, with savings": (forecast(1.3), 7, 0.6, ("ngram", 1)),
    "far behind": (forecast(1.9, catch_up=40), 7, 0, ("ngram", 0)),
    "untried": (forecast(1.9, catch_up=2, is_tried=False), 5, 0, ("model", 0)),
    "untried, and dear to try": (forecast(1.9, catch_up=9, is_tried=False), 5, 0, ("ngram", 2)),
    "untried, with no funds": (forecast(1.9, is_tried=False), 0, 0, ("ngram", 0)),
}


@pytest.mark.parametrize(("model", "seconds", "saved", "expected"), PLANS.values(), ids=PLANS)
def test_a_plan_takes_the_best_offer_that_the_funds_cover(model, seconds, saved, expected):
    offers = {"model": model, "ngram": Offer.of_drafts([[0.3]] * 4)}
    funds = Funds(seconds, saved, tokens_left=400)
    plan = plan_round(Load(4, 4, 0, 4), flat_costs(free_rows=12), offers, funds)
    assert (plan.winner and plan.winner[0], plan.trials.get("model", 0)) == expected


@pytest.mark.parametrize(
    ("tokens", "seconds", "is_taken"), [(1.35, 3, True), (1.35, 1, False), (1.9, 1, True)]
)
def test_a_batch_borrows_for_a_catch_up_only_if_the_gain_is_clear(tokens, seconds, is_taken):
    offers, funds = {"model": forecast(tokens, catch_up=2)}, Funds(seconds, 0, tokens_left=400)
    plan = plan_round(Load(4, 4, 0, 4), flat_costs(free_rows=12), offers, funds)
    assert bool(plan.winner) == is_taken


def test_costs_are_learned_by_rows_and_context_through_noise_and_stalls():
    def truth(rows, keys):
        return 2 * max(1, rows / 8) + keys * (4e-3 + 1e-5 * rows)

    rng, costs = random.Random(0), flat_costs(free_rows=14)
    for turn in range(600):
        rows, keys = rng.choice([1, 6, 8, 12, 14, 16]), rng.randrange(1000)
        stall = 30 if turn % 50 == 7 else 1
        costs.learn([Pass(rows, keys)], [], truth(rows, keys) * rng.gauss(1, 0.03) * stall)
    for rows, keys in [(1, 0), (8, 0), (12, 0), (16, 200), (1, 900)]:
        assert costs.target(rows, keys, 1) == pytest.approx(truth(rows, keys), rel=0.1)


def test_costs_that_are_never_seen_keep_their_place_beside_the_one_that_is():
    rng, costs = random.Random(0), flat_costs(free_rows=12)
    for _ in range(20_000):
        costs.learn([Pass(1, 0)], [], rng.gauss(3, 0.15) * (9 if rng.random() < 0.02 else 1))
    assert costs.target(np.array([1, 24]), 0, 1) == pytest.approx([3, 6], rel=0.15)


def test_calibration_finds_each_kinds_rate_and_judges_unseen_kinds_by_the_rest():
    rng, calibration = random.Random(0), Calibration(np.array([0.8, 0.8, 0.8]), 1000)
    for _ in range(800):
        calibration.learn([0, 1], [kind for kind in (0, 1) if rng.random() < (0.5, 0.1)[kind]])
    assert calibration.probs == pytest.approx([0.5, 0.1, 0.3], abs=0.05)


def test_the_first_rows_of_a_model_with_experts_are_priced_as_they_cost(tmp_path, monkeypatch):
    def seconds(distinct_tokens):  # each reads a quarter of the experts
        return 1 + 8 * (1 - 0.75**distinct_tokens)

    def forward(runner, batch):
        clock.append(seconds(len(batch.token_ids.unique())))

    clock, model = [], write_model(tmp_path, **GRANITE_MOE, vocab_size=VOCAB_SIZE)
    target = InProcess(model, max_total_tokens=512).worker.target
    monkeypatch.setattr(ModelRunner, "forward", forward)
    monkeypatch.setattr(measure, "perf_counter", lambda: sum(clock))
    dense_draft = Measurement((1, 6), [0.1, 0.2], 0, 0)
    costs = CostModel(measure.measure(target), dense_draft)
    assert costs.target(np.arange(1, 4), 0, 1) == pytest.approx([*map(seconds, (1, 2, 3))])
    assert costs.draft(3, 0, 1) == pytest.approx(0.14)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
