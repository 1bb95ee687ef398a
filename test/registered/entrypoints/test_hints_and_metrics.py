"""`speculation`, `prediction`, `cache_salt` and the figures, on a tiny model with NGRAM."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.ci_register import register_cpu_ci, run_file
from support.server import running_server, wait_for
from support.tiny_models import write_model

register_cpu_ci(est_time=30, suite="base-b-test-cpu")

CHAT, TEXT, GENERATE = ROUTES = "/v1/chat/completions", "/v1/completions", "/generate"
MESSAGES = [{"role": "user", "content": "hello"}]
# An answer in letters tokenizes back to the same ids.
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(2, 28)), 100), "temperature": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"))
    flags = ("--speculative-model", "[ngram]", "--speculative-num-draft-tokens", 8)
    with running_server(*flags, "--enable-metrics", "--max-total-tokens", 4096, model=model) as it:
        yield it
        it.assert_no_slot_leaks()


def body(route, length=40, **fields):
    if route == GENERATE:
        sampling = LETTERS | {"max_new_tokens": length, "sampling_seed": 1}
        return {"text": "hello", "sampling_params": sampling} | fields
    prompt = {"messages": MESSAGES} if route == CHAT else {"prompt": "hello"}
    options = {"max_tokens": length, "seed": 1, "return_spec_tokens_details": True}
    return prompt | LETTERS | options | fields


def ask(server, route, **fields):
    """The text, and all of the reply's counts in one dict."""
    reply = server.json(route, body(route, **fields))
    if route == GENERATE:
        return reply["text"], reply["meta_info"]
    [choice], usage = reply["choices"], reply["usage"]
    counts = usage | usage["prompt_tokens_details"] | usage.get("completion_tokens_details", {})
    text = choice["message"]["content"] if route == CHAT else choice["text"]
    return text, counts | reply["sglext"]["spec_tokens_details"]


def predicted(content):
    return {"type": "content", "content": content}


@pytest.mark.parametrize("route", ROUTES)
def test_hints_change_the_rounds_and_not_the_text(server, route):
    text, plain = ask(server, route, speculation=False, cache_salt=f"plain {route}")
    assert (plain["spec_num_proposed_drafts"], plain["spec_verify_ct"]) == (0, 39)
    assert "accepted_prediction_tokens" not in plain

    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    again, right = ask(server, route, prediction=predicted(parts), cache_salt=f"right {route}")
    assert again == text
    assert 20 <= right["accepted_prediction_tokens"] <= right["spec_num_correct_drafts"]

    edited = predicted(text[:20] + "#" * 20)
    again, wrong = ask(server, route, prediction=edited, cache_salt=f"wrong {route}")
    assert again == text
    assert wrong["accepted_prediction_tokens"] < 20
    assert wrong["rejected_prediction_tokens"] > 0


@pytest.mark.parametrize("route", ROUTES)
def test_salts_keep_cached_prompts_apart(server, route):
    replies = [ask(server, route, length=1, cache_salt=route + salt)[1] for salt in "aba"]
    assert [r["cached_tokens"] for r in replies] == [0, 0, replies[0]["prompt_tokens"] - 1]


def test_the_openai_client_streams_the_details_and_then_the_usage(server):
    text, _ = ask(server, CHAT)
    *_, details, last = server.client.chat.completions.create(
        model="any",
        messages=MESSAGES,
        prediction=predicted(text),
        stream=True,
        stream_options={"include_usage": True},
        extra_body=body(CHAT, cache_salt="streamed"),
    )
    accepted = details.sglext["spec_tokens_details"]["spec_num_correct_drafts"]
    assert details.choices == []
    assert 0 < last.usage.completion_tokens_details.accepted_prediction_tokens <= accepted


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"speculation": "no"}, "speculation"),
        ({"cache_salt": 5}, "cache_salt"),
        ({"cache_salt": "s" * 1025}, "cache_salt"),
        ({"prediction": "text"}, "prediction"),
        ({"prediction": {"content": "text"}}, "prediction.type"),
        ({"prediction": predicted([{"type": "image_url"}])}, "prediction.content[0].type"),
        ({"prediction": predicted("a" * 513)}, "prediction"),
        ({"prediction": predicted("a" * 10**6)}, "prediction"),
    ],
)
def test_a_bad_hint_is_named(server, route, fields, param):
    status, text = server.request(route, body(route, **fields))
    reply = json.loads(text)
    assert (status, reply.get("error", reply)["param"]) == (400, param)


@pytest.mark.slow
def test_a_plain_server_names_its_limit_and_the_flags_that_it_lacks(tmp_path):
    with running_server("--max-total-tokens", 200, model=write_model(tmp_path)) as plain:
        assert plain.json("/v1/models")["data"][0]["max_model_len"] == 200
        assert plain.json("/tokenize", {"prompt": "a"})["max_model_len"] == 200
        plain.json(CHAT, body(CHAT, prediction=predicted("a"), max_tokens=1))
        assert "launch it with --speculative-algorithm" in plain.log()
        status, text = plain.request("/metrics")
        assert (status, "--enable-metrics" in text) == (404, True)
        ask(plain, CHAT)
        wait_for(lambda: "Plain decoding: emitted 39 tokens. A step took" in plain.log())


def scrape(server):
    """Each sample's name, with the sum over its labels."""
    sums = {}
    for family in text_string_to_metric_families(server.request("/metrics")[1]):
        for sample in family.samples:
            name = sample.name.partition(":")[2]
            sums[name] = sums.get(name, 0) + sample.value
    return sums


def test_counters_add_up_to_usage(server):
    text, _ = ask(server, CHAT)
    before = scrape(server)
    # Short answers, so that the limit often falls inside a run of accepted drafts.
    replies = [ask(server, CHAT, length=n, prediction=predicted(text))[1] for n in range(1, 21)]
    after = scrape(server)
    grown = {name: after[name] - before.get(name, 0) for name in after}

    tokens = sum(reply["completion_tokens"] for reply in replies)
    assert grown["generation_tokens_total"] == tokens == 210
    assert grown["prompt_tokens_total"] == sum(reply["prompt_tokens"] for reply in replies)
    assert grown["cached_tokens_total"] == sum(reply["cached_tokens"] for reply in replies) > 0
    accepted, rounds = grown["spec_accepted_tokens_total"], grown["spec_verify_calls_total"]
    assert accepted == grown["spec_accepted_tokens_by_depth_total"] > 0
    assert accepted + rounds == grown["spec_emitted_tokens_total"] == tokens - 20
    drafted = sum(reply["spec_num_proposed_drafts"] for reply in replies)
    assert grown["spec_drafted_tokens_total"] == drafted
    assert grown["spec_drafted_tokens_by_depth_total"] == drafted
    assert grown["num_requests_total"] == grown["time_to_first_token_seconds_count"] == 20
    assert grown["inter_token_latency_seconds_count"] == tokens - 20
    per_round = after["spec_emitted_tokens_total"] / after["spec_verify_calls_total"]
    assert after["spec_accept_length"] == pytest.approx(per_round)
    wait_for(lambda: "tokens a round" in server.log())


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
