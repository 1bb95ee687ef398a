"""A server with a tiny KV pool, a model that has sampling defaults, and other optional flags."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.ci_register import register_cpu_ci, run_file
from support.server import linked_model, running_server, self_draft

register_cpu_ci(est_time=40, suite="base-b-test-cpu")

SLOTS, INTERVAL, RANDOM_SEED = 256, 12, 7
TEMPLATE = """{% for m in messages %}
{%- if m.role == 'assistant' %}{{ raise_exception('no assistant turns') }}{% endif %}
{%- if m.role == 'developer' %}NOTE {% endif %}{{ m.content }}{% endfor %}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = linked_model(tmp_path_factory.mktemp("model"), without=["generation_config.json"])
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    tokenizer = linked_model(tmp_path_factory.mktemp("tokenizer"))
    (tokenizer / "chat_template.jinja").write_text(TEMPLATE)
    with running_server(
        *self_draft(3, 4, 16),
        *("--max-total-tokens", SLOTS, "--stream-interval", INTERVAL),
        *("--random-seed", RANDOM_SEED, "--served-model-name", "small"),
        *("--tokenizer-path", tokenizer, "--enable-deterministic-inference"),
        model=model,
    ) as server:
        server.first_answer = server.generate("Once", temperature=2, max_new_tokens=6)["text"]
        yield server
        server.assert_no_slot_leaks()


def chat(server, content, role="user", **options):
    messages = [{"role": role, "content": content}]
    return server.client.chat.completions.create(model="any", messages=messages, **options)


def test_random_seed_decides_the_seeds_of_unseeded_requests(server):
    seed = random.Random(RANDOM_SEED).getrandbits(63)
    reply = server.generate("Once", temperature=2, max_new_tokens=6, sampling_seed=seed)
    assert reply["text"] == server.first_answer


def test_chat_takes_its_defaults_from_the_model(server):
    def answer(**options):
        return chat(server, "Once", max_tokens=6, seed=1, **options).choices[0].message.content

    greedy = server.generate("Once", temperature=0, max_new_tokens=6)["text"]
    assert answer(temperature=2) == greedy
    assert answer(temperature=2, extra_body={"top_k": -1}) != greedy


def test_the_tokenizers_own_template_is_used(server):
    reply = chat(server, "Hi", role="developer", max_tokens=1)
    expected = server.generate("NOTE Hi", max_new_tokens=1)["meta_info"]["prompt_tokens"]
    assert (reply.model, reply.usage.prompt_tokens) == ("small", expected)
    with pytest.raises(openai.BadRequestError, match="no assistant turns"):
        chat(server, "Hi", role="assistant")


def test_the_pool_limits_a_request(server):
    prompt = " the" * (SLOTS - 6)
    reply = chat(server, prompt, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (SLOTS, "length")
    assert len(server.generate(prompt, ignore_eos=True)["output_ids"]) == 6
    with pytest.raises(openai.BadRequestError, match=f"{SLOTS} tokens.*KV pool"):
        chat(server, prompt * 2)


@pytest.mark.slow
def test_streams_that_overfill_the_pool_finish_with_their_own_text(server):
    def stream(prompt):
        return server.events("/generate", {"input_ids": prompt, "sampling_params": sampling})

    sampling = {"max_new_tokens": 48, "temperature": 0, "ignore_eos": True}
    prompts = [list(range(start, start + 6)) for start in range(1000, 7000, 1000)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(stream, prompts))
    server.assert_no_slot_leaks()
    retracted = [i for i, s in enumerate(streams) if s[-1]["meta_info"]["num_retractions"]]
    assert retracted
    for i in retracted:
        assert streams[i][-1]["text"] == server.generate(prompts[i], **sampling)["text"]
    for events in streams:
        *counts, total = (len(event["output_ids"]) for event in events)
        assert total == 48
        assert counts
        assert all(b - a >= INTERVAL for a, b in itertools.pairwise([0, *counts]))


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
