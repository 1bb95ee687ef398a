"""The exploring budget from a cold start, in bursts as HTTP clients make them."""
# ruff: noqa: F811

import random

import pytest

from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.ngram.drafter import NgramDrafter
from srt.speculative.planner import account, constants
from srt.speculative.planner.cache import CACHE_VARIABLE
from srt.speculative.verifier import Drafts
from support.ci_register import register_cpu_ci, run_file
from support.simulated_machine import machine, models, requests  # noqa: F401

register_cpu_ci(est_time=40, suite="nightly-cpu", nightly=True)


@pytest.fixture(autouse=True)
def _like_a_small_server(machine):
    machine.free_rows, machine.draft_share = 8, 0.1


def bursts(machine, draft, clients, prompts, answers, temperature=0, count=2):
    """The seconds of each. A prompt has one of the lengths given, and an answer one between."""
    rng, engine, seconds = random.Random(clients), machine.start(draft), []
    for _ in range(count):
        work = [
            requests(1, 128, rng.choice(prompts), rng.random(), temperature=temperature)[0]
            for _ in range(clients)
        ]
        seconds.append(machine.burst(engine, work, [rng.randint(*answers) for _ in work]))
    return seconds


@pytest.mark.parametrize("draft", ["good", "useless"])
@pytest.mark.parametrize(
    "load",
    [
        (16, [30], (8, 64)),
        (16, [30, 30, 200], (4, 40)),
        (16, [30], (30, 64), 1.2),
        (4, [200], (100, 128), 1.2),
        (48, [20], (4, 32)),
    ],
    ids=str,
)
def test_a_cold_server_is_at_most_about_two_percent_behind(machine, draft, load):
    plain, own = bursts(machine, None, *load), bursts(machine, draft, *load)
    assert plain[0] / own[0] > 0.975
    assert sum(plain) / sum(own) > 0.98


def test_one_client_has_the_full_speed_in_its_first_answer(machine):
    cold = warm = 0
    for seed in (0, 2, 3, 4):  # one answer's rounds vary by several percent
        work = requests(1, answer=128, prompt=400, seed=seed)
        cold += machine.run(machine.start("good"), work)[0]
        machine.run(engine := machine.start("good"), requests(1, answer=400, seed=1))
        warm += machine.run(engine, work)[0]
    assert cold < 1.05 * warm


def test_short_answers_to_long_prompts_soon_get_no_catch_up(machine):
    plain = bursts(machine, None, 1, [400], (3, 6), count=12)
    assert sum(plain) / sum(bursts(machine, "good", 1, [400], (3, 6), count=12)) > 0.98


@pytest.mark.parametrize(("limit", "is_read"), [(128, False), (4, True)])
def test_one_short_answer_puts_off_the_next_catch_up_unless_it_was_cut(machine, limit, is_read):
    machine.burst(engine := machine.start("good"), requests(1, limit, prompt=400), [4])
    machine.burst(engine, requests(1, 128, prompt=400, seed=1), [6])
    assert (sum(machine.rows("draft")) >= 400) == is_read


def test_nothing_is_asked_or_tried_where_every_row_is_paid_in_full(machine, monkeypatch):
    machine.charge(monkeypatch, NgramDrafter, "draft", lambda *_: 1)
    work = requests(16, answer=200)
    assert machine.run(machine.start("good"), work) == machine.run(machine.start(), work)


@pytest.mark.parametrize("seconds", [0.03, 0.2])
def test_a_cost_that_no_offer_names_stays_within_the_budget(machine, monkeypatch, seconds):
    """Rows are as dear as with experts, and a tree takes the host more time than it saves."""
    machine.free_rows, machine.draft_share = 2, 0.45
    machine.charge(monkeypatch, NgramDrafter, "draft", lambda *_: seconds)
    machine.charge(monkeypatch, Drafts, "of", lambda *_: 20 * seconds)
    assert machine.run(machine.start("good"), requests(1, answer=600))[0] < 600 / 0.98


def test_keeping_features_is_charged(machine, monkeypatch):
    charged, settle = [], account.Account.settle

    def watched(own, plain, gained, upkeep):
        charged.append(upkeep)
        settle(own, plain, gained, upkeep)

    monkeypatch.setattr(account.Account, "settle", watched)
    monkeypatch.setattr(FeatureStore, "observe", lambda *_: None)
    machine.charge(monkeypatch, FeatureStore, "observe", lambda *_: 0.25)
    engine = machine.start("ngram")
    engine.worker.step_runner.observers.append(object.__new__(FeatureStore))
    machine.run(engine, requests(1, answer=4))
    assert min(charged) == pytest.approx(0.25)


@pytest.mark.parametrize("free_rows", [8, 1])
def test_a_launch_on_a_busy_machine_does_not_keep_a_good_draft_off_in_the_next(
    machine, monkeypatch, tmp_path, free_rows
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    work = requests(1, answer=128)
    unspoilt = machine.run(machine.start("good"), work)[0]
    monkeypatch.delenv(CACHE_VARIABLE)
    machine.free_rows, machine.draft_share = free_rows, 0.9
    machine.run(machine.start("good"), requests(1, answer=constants.ROUNDS_BETWEEN_SAVES, seed=1))
    assert [*tmp_path.glob("alula/planner/*")]
    machine.free_rows, machine.draft_share = 8, 0.1
    assert machine.run(machine.start("good"), work)[0] < 1.15 * unspoilt


def test_a_draft_that_the_cache_calls_useless_comes_into_use(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(CACHE_VARIABLE)
    engine = machine.start("good")
    [drafter, _] = engine.worker.step_runner.speculation.drafters
    state = drafter.state_dict()
    state["greedy.trials"] += 1e6
    state["greedy.seen"] += 1e6
    machine.run(engine, requests(1, answer=20, speculation=False))

    engine = machine.start("good")
    seconds = [machine.run(engine, requests(1, answer=100, seed=it))[0] for it in range(6)]
    assert seconds[0] > 90
    assert seconds[-1] < 100 / 1.5


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
