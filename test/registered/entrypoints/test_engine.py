"""`srt.Engine`, against transformers, from threads and event loops."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import srt
from support.ci_register import TEST_DEVICE, register_cpu_ci, run_file
from support.server import SMALL_MODEL, wait_for

register_cpu_ci(est_time=30, suite="base-b-test-cpu")

PROMPTS = ["1, 2, 3, 1, 2, 3, 1,", "The capital of France is"]
GREEDY = {"temperature": 0, "max_new_tokens": 6}
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Name a colour."}]


def children():
    return set(psutil.Process().children())


@pytest.fixture(scope="module")
def engine():
    before = children()
    flags = {"speculative_algorithm": "NGRAM", "dtype": "float32", "device": TEST_DEVICE}
    with srt.Engine(model_path=SMALL_MODEL, **flags) as engine:
        engine.processes = children() - before
        yield engine
    assert children() == before
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate("a")


@pytest.fixture(scope="module")
def expected(tokenizer):
    """transformers' answers to PROMPTS, and then to CHAT."""
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    return [
        tokenizer.decode(
            model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :],
            skip_special_tokens=True,
        )
        for ids in (*tokenizer(PROMPTS).input_ids, chat)
    ]


def wait_until_idle(engine):
    wait_for(lambda: not (it := engine.statistics())["used_slots"] + it["waiting_requests"], 10)


def test_one_prompt_and_a_batch_with_its_progress_bar(engine, expected, tokenizer, capsys):
    assert engine.generate(PROMPTS[0], GREEDY)["text"] == expected[0]
    arrays = [np.array(ids) for ids in tokenizer(PROMPTS).input_ids]
    replies = engine.generate(input_ids=arrays, sampling_params=GREEDY, use_tqdm=False)
    assert [reply["text"] for reply in replies] == expected[:2]
    assert "Generating" not in capsys.readouterr().err
    assert [reply["text"] for reply in engine.generate(PROMPTS, GREEDY)] == expected[:2]
    assert "2/2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_batch_may_be_larger_than_a_servers_queue(engine):
    replies = engine.generate(input_ids=[[1]] * 4200, sampling_params={"max_new_tokens": 0})
    assert len(replies) == 4200


def test_chat(engine, expected):
    assert engine.chat(CHAT, GREEDY)["text"] == expected[2]
    assert [reply["text"] for reply in engine.chat([CHAT, CHAT], GREEDY)] == [expected[2]] * 2


def test_a_strict_tool_is_only_shown_and_a_warning_says_so(engine, caplog):
    def text(strict, **options):
        tool = {"function": {"name": "paint", "strict": strict}}
        return engine.chat(CHAT, GREEDY | options, tools=[tool])["text"]

    plain = text(False, ignore_eos=True)
    assert "strict" not in caplog.text
    assert text(True, ignore_eos=True) == plain
    assert "does not enforce `strict`" in caplog.text
    assert text(True, regex="red|blue") in ("red", "blue")


def test_events_hold_the_answer_so_far_and_do_not_change(engine, expected):
    events = list(engine.generate(PROMPTS[1], GREEDY, stream=True))
    assert events[-1]["text"] == expected[1]
    assert len(events) > 1
    for before, after in itertools.pairwise(events):
        assert after["text"].startswith(before["text"])
        assert len(before["output_ids"]) < len(after["output_ids"])


def test_under_running_event_loops_and_from_threads(engine, expected):
    async def cell():
        plain = engine.generate(PROMPTS[0], GREEDY)
        both = await asyncio.gather(
            engine.async_generate(PROMPTS[1], GREEDY), engine.async_chat(CHAT, GREEDY)
        )
        events = [it async for it in await engine.async_generate(PROMPTS[0], GREEDY, stream=True)]
        return [reply["text"] for reply in (plain, *both, events[-1])]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(asyncio.run, [cell(), cell()])) == [[*expected, expected[0]]] * 2


def test_leaving_a_request_aborts_it(engine):
    for _ in engine.generate("a", ENDLESS, stream=True):
        assert not engine.flush_cache()
        break
    engine.generate("a", ENDLESS, stream=True)  # never read

    async def give_up():
        await anext(await engine.async_generate("a", ENDLESS, stream=True))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.async_generate(["a", "b"], ENDLESS), 0.1)

    asyncio.run(give_up())
    wait_until_idle(engine)
    assert engine.flush_cache()


def test_statistics_add_up(engine):
    before = engine.statistics()
    info = engine.generate(PROMPTS[0], GREEDY)["meta_info"]
    after = engine.statistics()
    for name in ("prompt_tokens", "completion_tokens", "spec_num_correct_drafts"):
        assert after[name] - before.get(name, 0) == info[name]
    assert engine.get_server_info()["speculative_algorithm"] == "NGRAM"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": "a", "sampling_params": {"max_tokens": 1}}, "max_tokens: is not a known field"),
        ({"prompt": ["a", ""], "stream": True}, r"text\[1\]: is empty"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": {"a"}}, "A set cannot"),
    ],
)
def test_a_bad_request_is_a_value_error(engine, arguments, message):
    with pytest.raises(ValueError, match=message):
        engine.generate(**arguments)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp_sise": 2}, "did you mean --tp-size"),
        ({"port": 1, "api_key": "k"}, "--port, --api-key cannot be used with an Engine"),
        ({}, "has no config.json"),
    ],
)
def test_a_failed_launch_leaves_no_process(tmp_path, flags, message):
    before = children()
    with pytest.raises(srt.LaunchError, match=message):
        srt.Engine(model_path=tmp_path, **flags)
    assert children() == before


def test_a_dead_child_is_an_error_and_ends_the_others(engine):
    """This stops the engine, so it comes last."""
    stream = engine.generate("a", ENDLESS, stream=True)
    next(stream)
    next(iter(engine.processes)).kill()
    with pytest.raises(RuntimeError, match="died of signal 9"):
        list(stream)
    with pytest.raises(RuntimeError, match="died of signal 9"):
        engine.generate("a")
    wait_for(lambda: not engine.processes & children())


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
