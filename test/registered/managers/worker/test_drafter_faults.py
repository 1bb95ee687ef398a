"""A drafter that fails changes no text, is seen, and comes back as good as new."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

from srt.managers.messages import GenerateRequest
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.model.drafter import ModelDrafter
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.ngram.drafter import NgramDrafter
from srt.speculative.speculation import FixedTree
from support.ci_register import register_cpu_ci, run_file
from support.engines import Engines
from support.in_process import draft_args, tree_args
from support.paths import ROOT
from support.plain_eagle import PlainHead
from support.server import running_server, wait_for

register_cpu_ci(est_time=15, suite="base-b-test-cpu")

pytestmark = pytest.mark.usefixtures("expected_faults")

TESTS = ROOT / "test"
EXACT = {"speculative_draft_model_quantization": "unquant"}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return Engines(tmp_path_factory.mktemp("models"))


class Clock:
    """Stands still until a test moves it."""

    def __init__(self, engine):
        self.now = 0.0
        engine.worker.step_runner.clock = lambda: self.now


def greedy(first=5, length=40):
    return [first, 6, 7], SamplingParams(max_new_tokens=length, temperature=0)


def fail(monkeypatch, owner, name, when):
    """The method does its work, and then raises if `when` says so of that call's number."""
    sound, calls = getattr(owner, name), []

    def unsound(*arguments):
        calls.append(result := sound(*arguments))
        if when(len(calls)):
            raise RuntimeError("out of order")
        return result

    monkeypatch.setattr(owner, name, unsound)


@pytest.mark.parametrize("method", ["draft", "inspect", "finish", "release"])
def test_a_drafter_that_raises_once_rests_and_comes_back(engines, method, monkeypatch):
    engine = engines.start("self-draft", **EXACT)
    clock = Clock(engine)
    fail(monkeypatch, FixedTree, method, lambda call: call == 2)
    expected = [it.token_ids for it in engines.shared("plain").generate(greedy(5), greedy(9))]
    rounds = []
    for clock.now in 0, 0.9, 1.1:
        answers = engine.generate(greedy(5), greedy(9))
        assert [it.token_ids for it in answers] == expected
        rounds.append(answers[0].stats.rounds)
    assert rounds[1:] == [39, 5]


def test_the_wait_grows_to_a_limit_and_a_long_calm_resets_it(engines, monkeypatch, caplog):
    engine, tries = engines.start("self-draft"), []
    clock = Clock(engine)
    fail(
        monkeypatch, FixedTree, "draft", lambda _: clock.now != 1200 and not tries.append(clock.now)
    )
    for clock.now in [*range(33), 62, 63, 126, 127, 254, 255, 510, 511, 810, 811, 1200]:
        engine.generate(greedy(length=1))
    assert [b - a for a, b in pairwise(tries)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300]
    for clock.now in 1600, 1601:
        engine.generate(greedy(length=1))
    assert tries[-2:] == [1600, 1601]
    assert caplog.text.count("A drafter failed") == engine.scheduler.status().drafter.failures == 13
    assert caplog.text.count("Traceback") == 1


def test_slots_that_changed_hands_meanwhile_do_not_spoil_the_drafts(engines, monkeypatch):
    """The target drafts for itself, so a single rejection would show a stale entry."""
    engine = engines.start("self-draft", disable_radix_cache=True, **EXACT)
    clock, scheduler = Clock(engine), engine.scheduler
    engine.generate(greedy(5, 80))
    fail(monkeypatch, ModelDrafter, "propose", lambda call: call == 1)
    scheduler.add(GenerateRequest(100, *greedy(9, 80)))
    for _ in range(20):
        scheduler.apply(engine.worker.step(scheduler.plan()))
    clock.now = 2
    while plan := scheduler.plan():
        scheduler.apply(engine.worker.step(plan))
    outputs = scheduler.take_outputs()
    assert [len(it.token_ids) for it in outputs] == [1] * 20 + [9] * 6 + [6]
    [plain] = engines.shared("plain").generate(greedy(9, 80))
    assert [token for it in outputs for token in it.token_ids] == plain.token_ids


def test_a_flush_while_the_drafter_is_off_is_not_lost(engines, monkeypatch):
    engine = engines.start("ngram")
    clock = Clock(engine)
    cold, warm = (engine.generate(greedy())[0].stats.rounds for _ in range(2))
    fail(monkeypatch, NgramDrafter, "draft", lambda call: call == 1)
    engine.generate(greedy(9))
    engine.scheduler.flush_cache()
    engine.generate(greedy(9))
    clock.now = 2
    [answer] = engine.generate(greedy())
    assert answer.stats.proposed_drafts
    assert answer.stats.rounds == cold > warm


def test_a_failure_to_keep_features_is_the_drafters(engines, tmp_path, monkeypatch):
    head = PlainHead(engines.target, "eagle").write(tmp_path)
    engine = engines.start("plain", **draft_args(head, "EAGLE") | tree_args(3, 3, 8))
    clock = Clock(engine)
    fail(monkeypatch, FeatureStore, "observe", lambda _: clock.now == 0)
    [plain] = engines.shared("plain").generate(greedy())
    for clock.now in 0, 2:
        [answer] = engine.generate(greedy())
        assert answer.token_ids == plain.token_ids
        assert bool(answer.stats.proposed_drafts) == bool(clock.now)


PLANTED = """
import os, sys
if "srt.managers.worker.run_worker" in sys.orig_argv:
    from srt.speculative.drafters.ngram.drafter import NgramDrafter
    draft = NgramDrafter.draft
    NgramDrafter.draft = lambda *it: 1 / 0 if os.path.exists({order!r}) else draft(*it)
"""


@pytest.mark.slow
def test_a_server_shows_the_failure_and_the_recovery(engines, tmp_path):
    order = tmp_path / "fail"
    (tmp_path / "sitecustomize.py").write_text(PLANTED.format(order=str(order)))
    flags = "--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4
    options = {"model": engines.target, "env": {"PYTHONPATH": str(tmp_path)}}
    with running_server(*flags, "--enable-metrics", **options) as server:

        def generate():
            return server.generate([5, 6, 7] * 4, temperature=0, max_new_tokens=8, ignore_eos=True)

        def shown():
            lines = server.request("/metrics")[1].splitlines()
            metrics = [float(it.split()[-1]) for it in lines if it.startswith("alula:spec_drafter")]
            state = server.state()
            assert metrics == [state["drafter_off"], state["drafter_failures"]]
            return state["drafter_off"], bool(state["drafter_failures"])

        order.touch()
        text, while_off = generate()["text"], server.state()
        order.unlink()
        wait_for(lambda: generate()["meta_info"]["spec_num_proposed_drafts"], timeout=20)
        assert while_off["drafter_off"]
        assert shown() == (False, True)
        assert generate()["text"] == text
        order.touch()
        generate()
        assert shown() == (True, True)
        assert server.log().count("ZeroDivisionError: division by zero") == 1


CARELESS_TESTS = '''
import os, subprocess, sys

FAULT = """
from srt.speculative.faults import DrafterFaults
try:
    1 / 0
except ZeroDivisionError as error:
    DrafterFaults().note(error, 0)
"""

def test_here(): exec(FAULT)
def test_in_a_server(): subprocess.run([sys.executable, "-c", FAULT])
def test_in_an_engine():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FAULT], env=env)
def test_expected(expected_faults): exec(FAULT)
def test_sound(): pass
'''


def test_a_fault_fails_any_test_that_does_not_expect_it(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_careless.py").write_text(CARELESS_TESTS)
    env = os.environ | {"PYTHONPATH": str(TESTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q"]
    run = subprocess.run(command, cwd=tmp_path, env=env, text=True, capture_output=True)
    assert run.stdout.startswith("FFF..")
    assert "A fault that the test did not expect" in run.stdout


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
