"""The KV that a draft with another tokenizer keeps in a pool of its own.

The draft is the target with other ids, so a rejected draft means a wrong entry or position.
"""

import re
from random import Random

import pytest
from msgspec.structs import replace

from srt.managers.messages import GenerateRequest
from srt.managers.worker import speculation_builder
from srt.models.heads.correction_factors import NO_FACTORS
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.model import draft_model
from srt.speculative.drafters.translation import pool, shadows
from srt.speculative.origin import Origin
from srt.speculative.planner import constants
from srt.speculative.planner.cost import Measurement
from support.as_on_a_gpu import BACKEND, act_as_a_gpu
from support.ci_register import register_cpu_ci, register_cuda_ci, register_xpu_ci, run_file
from support.in_process import InProcess, draft_args, tokenizer_of, tree_args
from support.openai_calls import chat, user
from support.server import running_server
from support.tiny_models import GEMMA4, QWEN35, write_blurred_copy, write_model
from support.two_tokenizers import (
    CHATS,
    byte_level,
    chat_ids,
    sentencepiece,
    write_reciter,
    write_renumbered_copy,
)

register_cpu_ci(est_time=45, suite="nightly-cpu", nightly=True)
register_xpu_ci(est_time=90, suite="nightly-xpu-1-gpu", nightly=True)
register_cuda_ci(est_time=90, suite="nightly-1-gpu", nightly=True)

STEPS = 4
GREEDY = SamplingParams(temperature=0, max_new_tokens=41)
FAMILIES = {"dense": {"head_dim": 64}, "hybrid": QWEN35 | {"head_dim": 64}, "windows": GEMMA4}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folders = {}

    def start(family="dense", tree=(STEPS, 1, STEPS + 1), **settings):
        if family not in folders:
            target = write_model(tmp_path_factory.mktemp(family), **FAMILIES[family])
            folders[family] = target, write_renumbered_copy(target, target.with_suffix(".draft"))
        target, draft = folders[family]
        settings = {"dtype": "float32", "max_total_tokens": 2048, **settings}
        flags = {"speculative_draft_model_quantization": "unquant", **draft_args(draft)}
        return Engine(target, **settings, **flags, **tree_args(*tree) if tree else {})

    return start


class Engine(InProcess):
    @property
    def drafter(self):
        return self.worker.step_runner.speculation.drafters[0]

    def check(self, *requests):
        """The answers, which are those without drafts and leave no slot of the draft's held."""
        answers = self.generate(*requests)
        plain = self.generate(*[(ids, replace(it, speculation=False)) for ids, it in requests])
        assert [it.token_ids for it in answers] == [it.token_ids for it in plain]
        self.assert_no_slot_is_held()
        return answers

    def assert_no_slot_is_held(self):
        assert self.worker.step_runner.faults.count == 0
        self.drafter.shadows.close_dropped()
        assert self.drafter.shadows.pool.num_available == self.drafter.own.model.runner.num_slots

    def rows_of(self, prompt, sampling=GREEDY):
        """The answer's ids, and the most rows that the draft computes in one of its rounds."""
        answer, rows = self.rounds_of(prompt, sampling)
        return answer.token_ids, max(rows)

    def rounds_of(self, prompt, sampling):
        step, rows = self.worker.step, [0]

        def counted_step(plan):
            result = step(plan)
            rows.append(sum(it.rows for it in self.drafter.passes))
            return result

        self.worker.step = counted_step
        [answer] = self.check((prompt, sampling))
        del self.worker.step
        return answer, rows


def prompt_of(length, seed=0):
    return Random(seed).choices(range(2, 258), k=length)


def make_drafting_pay(monkeypatch):
    times = iter([100, 1])  # of the target's passes, and the draft's
    monkeypatch.setattr(
        speculation_builder,
        "measure",
        lambda _: Measurement(constants.KNOT_ROWS, [next(times)] * 8, 0, 0),
    )
    monkeypatch.setattr(speculation_builder, "perf_counter", lambda: 0)


def share_accepted(answers):
    stats = [it.stats for it in answers]
    return sum(it.accepted_drafts for it in stats) / sum(it.proposed_drafts for it in stats)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_draft_is_right_in_a_batch_and_from_the_cache(start, family):
    engine, prompt = start(family), prompt_of(70)
    requests = [(prompt, GREEDY), (prompt[:50] + prompt_of(9, 1), GREEDY), ([5], GREEDY)]
    for _ in range(2):
        assert share_accepted(engine.check(*requests)) > 0.97


def test_a_sampled_token_is_guessed_with_the_targets_noise(start):
    sampled = [(prompt_of(9, it), replace(GREEDY, temperature=0.6, seed=it)) for it in range(4)]
    assert share_accepted(start().check(*sampled)) > 0.85


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_the_next_turn_is_read_from_where_the_last_one_ended(start, family):
    engine, prompt = start(family), prompt_of(200)
    answer, rows = engine.rows_of(prompt)
    assert rows == 200 + STEPS
    assert engine.rows_of(prompt + answer + prompt_of(10, 1))[1] < 60


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_it_reads_a_prompt_only_after_the_first_token(start, family):
    answer, rows = start(family, chunked_prefill_size=64).rounds_of(prompt_of(200), GREEDY)
    assert not any(rows[:5])  # in the prompt's four steps
    assert rows[5] >= 200 + STEPS
    assert max(rows[6:]) < 20
    assert share_accepted([answer]) > 0.97


def test_its_trees_are_those_of_the_same_model_with_the_targets_ids(tmp_path):
    """The first one too, which is corrected by the logits that the prompt ended with."""
    target = write_model(tmp_path / "target", vocab_size=258)
    blurred = write_blurred_copy(target, tmp_path / "blurred")
    settings = {"dtype": "float32", "max_total_tokens": 512, **tree_args(2, 4, 21)}
    settings["speculative_draft_model_quantization"] = "unquant"

    def drafts(folder):
        engine = InProcess(target, **settings, **draft_args(folder))
        traced = replace(GREEDY, max_new_tokens=12, trace=True)
        [answer] = engine.generate((prompt_of(20), traced))
        return [sorted(it.tree.token_ids[1:]) for it in answer.traces[:3]]

    assert drafts(write_renumbered_copy(blurred, tmp_path / "other")) == drafts(blurred)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_words_that_it_retokenizes_leave_no_stale_entry(tmp_path, monkeypatch, family):
    """The target writes letter by letter what the draft's tokens then merge."""
    monkeypatch.setattr(draft_model, "SMALL_MODEL_FACTORS", NO_FACTORS)  # it has a memory
    target = write_model(tmp_path / "target")
    draft = write_model(tmp_path / "draft", vocab_size=360, **FAMILIES[family])
    byte_level().save_pretrained(draft)
    letters = {tokenizer_of(target).token_to_id(it): 50.0 for it in "theĠ"}
    sampling = SamplingParams(max_new_tokens=150, temperature=4, logit_bias=letters, trace=True)
    engine = Engine(target, max_total_tokens=512, **draft_args(draft), **tree_args(3, 3, 8))
    kept, rows = engine.rounds_of(prompt_of(100), sampling)
    assert sorted(rows)[-2] < 60  # only the first round reads the whole text
    assert len(byte_level().encode(kept.text)) < 0.9 * len(kept.token_ids)

    begin = engine.drafter.begin
    engine.drafter.begin = lambda round: (engine.drafter.own.model.reset(), begin(round))
    [fresh] = engine.check((prompt_of(100), sampling))
    assert [it.tree for it in kept.traces] == [it.tree for it in fresh.traces]


def test_a_server_keeps_it_over_a_chats_turns(tmp_path):
    target = write_reciter(tmp_path / "target", byte_level())
    draft = write_reciter(tmp_path / "draft", sentencepiece())
    flags = ["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", draft]
    flags += [it for name, value in tree_args(6, 2, 10).items() for it in (_flag(name), value)]
    with running_server(*flags, "--log-level", "debug", model=target) as server:

        def ask(messages):
            reply = chat(server, messages, temperature=0, max_tokens=100)
            counts = re.findall(r"The draft has (\d+) of (\d+) tokens cached", server.log())
            return reply.choices[0].message.content, *map(int, counts[-1])

        said, _, first = ask(messages := user("Greet"))
        assert said == CHATS["Greet"]
        messages += [{"role": "assistant", "content": said}, *user("Order")]
        _, cached, length = ask(messages)
        answer_length = len(chat_ids(sentencepiece(), "Greet")[1])
        assert first + answer_length <= cached < length
        server.request("/flush_cache", {})
        assert ask(messages)[1] == 0
        server.assert_no_slot_leaks()


def _flag(name):
    return "--" + name.replace("_", "-")


def test_what_is_not_to_be_shared_is_read_anew(start):
    engine, prompt = start(), prompt_of(200)
    engine.rows_of(prompt)
    assert engine.rows_of(prompt)[1] < 30
    assert engine.rows_of(prompt, replace(GREEDY, cache_salt="other"))[1] == 200 + STEPS
    assert engine.rows_of(prompt, replace(GREEDY, trace=True))[1] == 200 + STEPS
    engine.scheduler.flush_cache()
    assert engine.rows_of(prompt)[1] == 200 + STEPS
    uncached = start(disable_radix_cache=True)
    assert min(uncached.rows_of(prompt)[1] for _ in range(2)) == 200 + STEPS


def test_of_a_long_text_it_reads_a_window(start, monkeypatch):
    monkeypatch.setattr(shadows, "_WINDOW", 32)
    _, rows = start().rows_of(prompt_of(400))
    assert 16 < rows < 48


def test_a_full_pool_means_fewer_drafts(start, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_SLOTS", 150)
    answers = start().check(*[(prompt_of(40, it), GREEDY) for it in range(6)])
    assert share_accepted(answers) > 0.97
    assert min(it.stats.rounds for it in answers) < 12 < max(it.stats.rounds for it in answers)


def test_retractions_and_aborts_leave_no_slot_held(start):
    engine = start(max_total_tokens=128)
    long = replace(GREEDY, max_new_tokens=90)
    answers = engine.check(*[(prompt_of(10, it), long) for it in range(4)])
    assert sum(it.stats.retractions for it in answers) > 0
    engine.scheduler.add(GenerateRequest(-1, prompt_of(20), long))
    for _ in range(3):
        engine.scheduler.apply(engine.worker.step(engine.scheduler.plan()))
    assert engine.drafter.shadows.pool.num_available < 256 - 20
    engine.scheduler.abort(-1)
    while plan := engine.scheduler.plan():
        engine.scheduler.apply(engine.worker.step(plan))
    engine.assert_no_slot_is_held()


@pytest.mark.parametrize("tree", [(STEPS, 2, 8), None], ids=["fixed", "planned"])
def test_its_passes_are_a_gpus_graphs(start, monkeypatch, caplog, tree):
    act_as_a_gpu(monkeypatch)
    make_drafting_pay(monkeypatch)
    monkeypatch.setattr(constants, "WIDE_GRAPHS", [(1, 4), (STEPS, 4)])
    engine = start(tree=tree, attention_backend=BACKEND, max_running_requests=2)
    assert "Going on without" not in caplog.text
    graphs, plain_runs = engine.drafter.own.model.graphs, []
    run_plainly = graphs._run_plainly
    graphs._run_plainly = lambda *given: plain_runs.append(given) or run_plainly(*given)
    answers = engine.check(([5, 6], GREEDY), ([7], replace(GREEDY, temperature=0.6)))
    assert all(it.stats.accepted_by_origin[Origin.MODEL] > 20 for it in answers)
    assert len(plain_runs) <= 2  # trees that the end of an answer cuts short


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
