"""Every route, on a server whose draft is the target itself: stops fall inside accepted runs."""

import contextlib
import functools
import json

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, LogitsProcessorList

from srt import __version__
from srt.weights.hub import fetch_model
from support.ci_register import register_cpu_ci, run_file
from support.openai_calls import chat, complete, user
from support.server import SMALL_MODEL, running_server, self_draft, wait_for

register_cpu_ci(est_time=70, suite="base-b-test-cpu")

STEPS, CONTEXT, SLOTS, VOCABULARY = 8, 2048, 4096, 49152
CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
COUNTING = "1, 2, 3, 4,"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server():
    with running_server(
        *self_draft(STEPS, 1, STEPS + 1),
        *("--dtype", "float32", "--context-length", CONTEXT, "--max-total-tokens", SLOTS),
        *("--max-running-requests", 2, "--max-queued-requests", 200),
    ) as server:
        yield server
        server.assert_no_slot_leaks()
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def greedy(tokenizer):
    """transformers' continuation of a text, as ids."""
    model = AutoModelForCausalLM.from_pretrained(fetch_model(SMALL_MODEL), dtype=torch.float32)

    @functools.cache
    def generate(prompt, count, *processors, **options):
        inputs = tokenizer(prompt, return_tensors="pt")
        options["logits_processor"] = LogitsProcessorList(processors)
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
        return output[0, inputs.input_ids.shape[1] :].tolist()

    return generate


def render(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


# Answers


def test_chat_matches_transformers(server, tokenizer, greedy):
    prompt = render(tokenizer, user(QUESTION))
    expected = greedy(prompt, 40)
    assert expected[-1] == tokenizer.eos_token_id
    reply = chat(server, user(QUESTION))
    [choice] = reply.choices
    assert choice.message.content == tokenizer.decode(expected[:-1])
    assert (choice.finish_reason, choice.matched_stop) == ("stop", tokenizer.eos_token_id)
    length = len(tokenizer.encode(prompt))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (length, len(expected))
    assert reply.usage.total_tokens == length + len(expected)

    again = chat(server, user(QUESTION), max_completion_tokens=3, max_tokens=99)
    assert again.choices[0].message.content == tokenizer.decode(expected[:3])
    assert again.choices[0].finish_reason == "length"
    assert again.usage.prompt_tokens_details.cached_tokens == length - 1


def test_a_chat_stream_has_one_role_one_finish_and_then_usage(server):
    whole = chat(server, user(QUESTION))
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(server, user(QUESTION), **options)
    choices, rest = [chunk.choices[0] for chunk in chunks], [None] * (len(chunks) - 1)
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert [c.delta.role for c in choices] == ["assistant", *rest]
    assert [c.finish_reason for c in choices] == [*rest, "stop"]
    assert {(c.id, c.object, c.usage) for c in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert all(chunk.choices for chunk in chat(server, user(QUESTION), stream=True, max_tokens=1))


def test_a_prompt_may_be_text_or_ids_or_a_batch_of_one(server, tokenizer, greedy):
    ids, expected = tokenizer.encode(COUNTING), greedy(COUNTING, 32)
    assert complete(server, COUNTING).choices[0].text == tokenizer.decode(expected[:16])
    for prompt in (ids, [ids], [COUNTING]):
        reply = complete(server, prompt, max_tokens=3)
        assert reply.choices[0].text == tokenizer.decode(expected[:3])


def test_generate_streams_the_whole_answer_so_far(server, tokenizer, greedy):
    expected = greedy(COUNTING, 32)[:20]
    sampling = {"temperature": 0, "max_new_tokens": 20}
    events = server.events(NATIVE, {"text": COUNTING, "sampling_params": sampling, "rid": "é\n"})
    assert len(events) > 1
    for event in events:
        ids = expected[: event["meta_info"]["completion_tokens"]]
        assert (event["output_ids"], event["text"]) == (ids, tokenizer.decode(ids))
        assert event["meta_info"]["id"] == "é\n"
    *unfinished, finish = (event["meta_info"]["finish_reason"] for event in events)
    assert not any(unfinished)
    assert finish == {"type": "length", "length": 20}


def test_a_character_split_over_tokens_is_streamed_whole(server, tokenizer, greedy):
    ids = greedy("🦜" * 8, 9)
    assert (tokenizer.decode(ids[:1]), tokenizer.decode(ids)[0]) == ("\ufffd", "🦜")
    chunks = complete(server, "🦜" * 8, max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == tokenizer.decode(ids)


def test_message_forms_give_the_same_prompt(server, tokenizer):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    plain = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi"},
    ]
    ids = tokenizer.encode(render(tokenizer, plain))
    server.generate(ids, max_new_tokens=1)
    for messages in (
        plain,
        [plain[0] | {"role": "developer"}, *plain[1:]],
        [message | {"content": parts(message["content"])} for message in plain],
        [plain[0] | {"content": parts("Be brief.", "Be kind.")}, *plain[1:]],
        [*plain[:2], plain[2] | {"refusal": None, "tool_calls": None, "annotations": []}],
    ):
        usage = chat(server, messages, max_tokens=1).usage
        # Only the very same tokens are found in the cache.
        assert usage.prompt_tokens_details.cached_tokens + 1 == usage.prompt_tokens == len(ids)


@pytest.mark.parametrize("field", ["cache_salt", "extra_key", "prompt_cache_key"])
def test_a_salt_has_three_names(server, field):
    def cached(salt):
        reply = complete(server, COUNTING, max_tokens=1, extra_body={field: f"{field} {salt}"})
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(salt) for salt in "aab"] == [False, True, False]


# Stops


@pytest.mark.parametrize("stop", [" 6", " 7", " 8", " 9", ", 12"])
def test_a_stop_string_cuts_an_accepted_run(server, tokenizer, greedy, stop):
    ids = greedy(COUNTING, 32)
    count = next(n for n in range(33) if stop in tokenizer.decode(ids[:n]))
    expected = tokenizer.decode(ids).partition(stop)[0]
    reply = complete(server, COUNTING, max_tokens=32, stop=stop)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, choice.matched_stop) == (expected, "stop", stop)
    assert reply.usage.completion_tokens == count
    chunks = list(complete(server, COUNTING, max_tokens=32, stop=["never", stop], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_stop_token_cuts_an_accepted_run(server, tokenizer, greedy):
    ids = greedy(COUNTING, 32)
    for token in set(ids[:10]):
        reply = server.generate(COUNTING, temperature=0, stop_token_ids=[token])
        before = ids[: ids.index(token)]
        assert (reply["output_ids"], reply["text"]) == ([*before, token], tokenizer.decode(before))
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": token}


def test_the_stop_can_be_kept(server):
    reply = complete(server, COUNTING, stop=" 6", extra_body={"no_stop_trim": True})
    assert reply.choices[0].text == " 5, 6"
    kept = {"no_stop_trim": True, "skip_special_tokens": False}
    reply = chat(server, user(QUESTION), extra_body=kept)
    assert reply.choices[0].message.content.endswith("<|im_end|>")


def test_the_end_token_can_be_ignored_or_put_off(server, tokenizer, greedy):
    prompt = render(tokenizer, user(QUESTION))
    assert len(greedy(prompt, 40)) < 12
    reply = chat(server, user(QUESTION), max_tokens=20, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (20, "length")
    reply = chat(server, user(QUESTION), max_tokens=12, extra_body={"min_tokens": 12})
    expected = tokenizer.decode(greedy(prompt, 12, min_new_tokens=12))
    assert reply.choices[0].message.content == expected


# Sampling fields reach the sampler


def story(server, **fields):
    body = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 2} | fields
    return server.json(TEXT, body)["choices"][0]["text"]


def test_any_integer_is_a_seed(server):
    texts = [story(server, seed=seed) for seed in (0, -1, 10**30)]
    assert story(server, seed=10**30) == texts[-1]
    assert len({*texts, story(server), story(server)}) == 5
    native = server.generate("Once upon a time", max_new_tokens=8, temperature=2, sampling_seed=0)
    assert native["text"] == texts[0]


@pytest.mark.parametrize(
    "field", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-300}]
)
def test_the_narrowest_filter_is_greedy(server, tokenizer, greedy, field):
    assert story(server, **field) == tokenizer.decode(greedy("Once upon a time", 8))


def test_a_bias_forces_or_bans_a_token(server, tokenizer, greedy):
    [the] = tokenizer.encode(" the")
    assert story(server, logit_bias={the: 100}) == " the" * 8
    [comma] = tokenizer.encode(",")  # the draft knows nothing of the ban, and keeps proposing it
    assert comma in greedy(COUNTING, 32)[:12]
    reply = server.generate(COUNTING, temperature=0, max_new_tokens=12, logit_bias={comma: -100})
    assert reply["output_ids"] == greedy(COUNTING, 12, suppress_tokens=(comma,))


PENALTIES = {
    "frequency_penalty": lambda scores, counts: scores - 2 * counts,
    "presence_penalty": lambda scores, counts: scores - 2 * (counts > 0),
    "repetition_penalty": lambda scores, counts: scores / 2 ** ((counts > 0) * scores.sign()),
}


@pytest.mark.slow
@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_penalty_counts_the_answer_and_not_the_prompt(server, tokenizer, greedy, penalty):
    prompt = "red, green, blue, red,"

    def penalize(ids, scores):
        answer = ids[0, len(tokenizer.encode(prompt)) :]
        return PENALTIES[penalty](scores, answer.bincount(minlength=VOCABULARY))

    expected = greedy(prompt, 12, penalize)
    assert expected != greedy(prompt, 12)
    reply = server.generate(prompt, temperature=0, max_new_tokens=12, **{penalty: 2})
    assert reply["output_ids"] == expected


# Counters and slots


def test_server_info_and_models(server):
    info = server.json("/server_info")
    assert (info["version"], info["max_total_num_tokens"]) == (__version__, SLOTS)
    assert (info["dtype"], info["speculative_num_steps"]) == ("float32", STEPS)
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == (SMALL_MODEL, CONTEXT)
    assert server.client.models.retrieve(SMALL_MODEL) == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_speculation_counters_add_up_to_usage(server):
    before = server.state()
    lengths = (1, 2, 7, 1 + 2 * (STEPS + 1))
    metas = [
        server.generate(COUNTING, temperature=0, max_new_tokens=n)["meta_info"] for n in lengths
    ]
    after = server.state()
    # The first token comes from the prefill. A round adds its drafts and one more.
    assert [meta["spec_verify_ct"] for meta in metas] == [0, 1, 1, 2]
    assert [meta["spec_num_correct_drafts"] for meta in metas] == [0, 0, 5, 2 * STEPS]
    assert [meta.get("spec_accept_length") for meta in metas] == [None, 2, 7, lengths[-1] / 2]
    assert (metas[-1]["spec_num_proposed_drafts"], metas[-1]["spec_accept_rate"]) == (2 * STEPS, 1)
    assert after["rounds"] - before["rounds"] == 4
    assert after["round_tokens"] - before["round_tokens"] == sum(lengths) - len(lengths)
    assert after["avg_spec_accept_length"] == after["round_tokens"] / after["rounds"]
    server.assert_no_slot_leaks()


def test_a_client_that_leaves_aborts_its_request(server):
    def wait_for_load(running, waiting):
        def load():
            state = server.state()
            return state["running_requests"], state["waiting_requests"]

        wait_for(lambda: load() == (running, waiting))

    before = server.state()
    connections = []
    for count in range(1, 7):
        body = {
            "prompt": COUNTING,
            "max_tokens": 2000,
            "ignore_eos": True,
            "stream": count % 2 == 0,
        }
        connections.append(server.send(TEXT, body))
        wait_for_load(min(count, 2), max(count - 2, 0))
    wait_for(lambda: server.state()["rounds"] > before["rounds"])
    for connection in connections[2:]:
        connection.close()
    wait_for_load(2, 0)
    for connection in connections[:2]:
        connection.close()
    server.assert_no_slot_leaks()
    assert server.state()["round_tokens"] - before["round_tokens"] < 1000  # none ran to its end
    assert complete(server, COUNTING, max_tokens=2).choices[0].text == " 5"


# Bad requests

VALID = {CHAT: {"messages": user("Hi")}, TEXT: {"prompt": "Hi"}, NATIVE: {"text": "Hi"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_TOOL = {"function": {"name": "f", "parameters": {"$ref": "#/nowhere"}, "strict": True}}
DEEP_CALL = {"name": "f", "arguments": '{"a": ' * 200 + "1" + "}" * 200}


def called(function):
    return [{"role": "assistant", "tool_calls": [{"function": function}]}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", 5]}, "prompt"),
        (TEXT, {"prompt": ["a", ""]}, "prompt"),
        (TEXT, {"prompt": [[5], [VOCABULARY]], "echo": True}, "prompt"),
        (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
        (TEXT, {"prompt": ["a"] * 2, "n": 128}, "prompt"),  # more than the queue ever holds
        (TEXT, {"prompt": "word " * 30_000}, "prompt"),
        (TEXT, {"prompt": [1.5]}, "prompt[0]"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [VOCABULARY]}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
        (TEXT, {"prompt": "\ud800"}, "prompt"),
        (TEXT, {"prompt": [5] * CONTEXT}, "prompt"),
        (TEXT, {"prompt": "word " * 10**6}, "prompt"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"max_tokens": True}, "max_tokens"),
        (TEXT, {"max_tokens": -2}, "max_tokens"),
        (TEXT, {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        (TEXT, {"temperature": "hot"}, "temperature"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"temperature": float("inf")}, "temperature"),
        (TEXT, {"temperature": 10**399}, "temperature"),
        (TEXT, {"top_p": 0}, "top_p"),
        (TEXT, {"min_p": 2}, "min_p"),
        (TEXT, {"seed": 1.5}, "seed"),
        (TEXT, {"presence_penalty": 3}, "presence_penalty"),
        (TEXT, {"repetition_penalty": 0}, "repetition_penalty"),
        (TEXT, {"logit_bias": {"the": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {5: float("nan")}}, "logit_bias"),
        (TEXT, {"stop": ["a", 1]}, "stop[1]"),
        (TEXT, {"stop": ["\udc00"]}, "stop"),
        (TEXT, {"stop_token_ids": [VOCABULARY]}, "stop_token_ids"),
        (TEXT, {"n": 0}, "n"),
        (TEXT, {"n": 129}, "n"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "."}, "suffix"),
        (TEXT, {"logprobs": 65}, "logprobs"),
        (TEXT, {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        (TEXT, {"metadata": json.loads('{"a": ' * 200 + "1" + "}" * 200)}, "metadata"),
        (TEXT, {"regex": "("}, "regex"),
        (TEXT, {"regex": "a", "ebnf": "root ::= a"}, "ebnf"),
        (TEXT, {"json_schema": "{"}, "json_schema"),
        (TEXT, {"temprature": 0}, "temprature"),
        (TEXT, {"\ud800": 0}, "\ud800"),
        (TEXT, {"stream_options": {"usage": True}}, "stream_options.usage"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": user(None)}, "messages[0].content"),
        (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": user("Hi") * 20_000}, "messages"),
        (CHAT, {"messages": [user("Hi")[0] | {"tool_calls": [TOOL]}]}, "messages[0].tool_calls"),
        (CHAT, {"messages": called({})}, "messages[0].tool_calls[0].function.name"),
        (CHAT, {"messages": called(DEEP_CALL)}, "messages[0].tool_calls[0].function.arguments"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs.tokenize"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        (CHAT, {"tools": [BAD_TOOL], "tool_choice": "required"}, "tools[0].function.parameters"),
        (CHAT, {"tools": [TOOL], "tool_choice": "required", "regex": "a"}, "regex"),
        (CHAT, {"tools": [TOOL], "json_schema": "[]"}, "json_schema"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice.function.name"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (CHAT, {"tools": [{"function": {"name": "f", "stict": True}}]}, "tools[0].function.stict"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        (NATIVE, {"text": None}, "text"),
        (NATIVE, {"input_ids": [5]}, "text"),
        (NATIVE, {"text": None, "input_ids": []}, "input_ids"),
        (NATIVE, {"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_is_named(server, path, fields, named):
    status, text = server.request(path, VALID[path] | fields)
    error = json.loads(text)["error"] if path == NATIVE else json.loads(text)
    assert (status, error["object"], error["code"], error["param"]) == (400, "error", 400, named)
    assert error["message"].startswith(f"{named}: ")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'"\xff"', b"[" * 10**5, b"9" * 10**5], ids=lambda b: ascii(b[:4])
)
def test_a_bad_body_is_a_400(server, body):
    status, text = server.request(CHAT, body)
    assert (status, json.loads(text)["param"]) == (400, "body")


def test_a_huge_body_is_a_413(server):
    with contextlib.closing(server.send(TEXT, {"prompt": "a" * 2**25})) as connection:
        assert connection.getresponse().status == 413


def test_the_client_raises_the_right_errors(server):
    with pytest.raises(openai.BadRequestError, match="context length is 2048"):
        chat(server, user("Hi " * CONTEXT))
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model=SMALL_MODEL, input="Hi")


def test_fields_that_ask_for_nothing_are_accepted(server):
    body = {"messages": user(QUESTION), "temperature": 0, "max_tokens": 3}
    extras = {
        **{"n": 1, "logprobs": False, "tools": [], "tool_choice": "none", "stop": None},
        **{"response_format": {"type": "text"}, "top_k": 10**30, "model": "default"},
        **{"user": "u", "metadata": {"a": "b"}, "store": False},
        **{"return_hidden_states": False, "stream_reasoning": True, "reasoning_effort": "none"},
    }
    assert server.json(CHAT, body | extras)["choices"] == server.json(CHAT, body)["choices"]


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
