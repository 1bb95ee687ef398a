"""--dp-size, with the real sglang-router. The tests share one launch, and the last two end it."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.ci_register import register_cpu_ci, run_file
from support.processes import is_alive, listening, socket_folder
from support.sdk_agents import anthropic_client
from support.server import LAUNCH_TIMEOUT, Server, free_port, starting_server, wait_for
from support.tiny_models import write_model

register_cpu_ci(est_time=25, suite="base-b-test-cpu")

KEY = "a-key-for-this-test"
CHAT = "/v1/chat/completions"
ENDLESS = {"max_new_tokens": 30000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)
    flags = "--dp", 2, "--api-key", KEY, "--enable-metrics"
    with starting_server(*flags, model=model, env={"OMP_NUM_THREADS": "1"}) as server:
        wait_for(lambda: server.process.poll() or "2 replicas" in server.log(), LAUNCH_TIMEOUT)
        assert server.process.poll() is None, server.log()
        yield server


@pytest.fixture(scope="module")
def replicas(server):
    """Each is a whole server on its own port."""
    ports = re.search(r"on ports (\d+), (\d+)", server.log()).groups()
    children = {listening(it).pop()[1]: it for it in psutil.Process(server.process.pid).children()}
    replicas = [Server(children[int(port)], int(port), None, KEY) for port in ports]
    yield replicas
    for replica in replicas:
        replica.client.close()


def chat(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": "m", "messages": messages, "max_tokens": 8, "temperature": 0, **fields}


def running(replicas):
    return [replica.state()["running_requests"] for replica in replicas]


def occupy_both(server, replicas, **fields):
    """Opens an endless stream on each replica: a new text goes to the less busy one."""
    connections = []
    for count, letter in enumerate("yz", 1):
        body = {"text": letter * 100, "sampling_params": ENDLESS, "stream": True, **fields}
        connections.append(server.send("/generate", body))
        wait_for(lambda count=count: sum(running(replicas)) == count)
    assert running(replicas) == [1, 1]
    return connections


def test_a_logit_bias_in_generate_is_applied(server):
    reply = server.generate("a", max_new_tokens=4, temperature=0, logit_bias={"77": 100})
    assert reply["output_ids"] == [77] * 4


@pytest.mark.parametrize("field", ["cache_salt", "user"])
def test_callers_are_kept_apart_and_each_keeps_its_hits(server, field):
    def is_cached(name):
        usage = server.json(CHAT, chat(field * 20, **{field: name}))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [*map(is_cached, "abab")] == [False, False, True, True]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat("a", prediction={"type": "other", "content": "b"})),
        ("/v1/messages", chat("a", no_such_field=1)),
        ("/v1/messages/count_tokens", chat("a")),
        (CHAT, chat("a", no_such_field=1)),
        (CHAT, b"{"),
        ("/tokenize", {"prompt": "abc"}),
        ("/", None),
        ("/openapi.json", None),
        ("/model_info", None),
        ("/workers", None),
    ],
)
def test_a_reply_is_one_servers(server, replicas, path, body):
    assert server.request(path, body) == replicas[0].request(path, body)


def test_a_stored_response_is_found_on_whichever_replica_has_it(server, replicas):
    path, short = "/v1/responses", {"max_output_tokens": 2, "logit_bias": {"5": 100}}
    for replica in replicas:
        first = replica.json(path, {"input": "a"} | short)
        assert server.json(f"{path}/{first['id']}") == first
        reference = {"type": "item_reference", "id": first["output"][0]["id"]}
        for named in ({"previous_response_id": first["id"], "input": "b"}, {"input": [reference]}):
            later = server.json(path, named | short)
            assert replica.json(f"{path}/{later['id']}") == later


def test_a_message_streams_with_anthropics_key_header(server):
    with anthropic_client(server) as client:
        options = {"model": "m", "messages": chat("a")["messages"], "max_tokens": 3}
        with client.messages.stream(**options, extra_body={"logit_bias": {"5": 100}}) as stream:
            assert stream.get_final_text() == "ddd"


def test_lists_of_texts_and_token_ids_are_taken(server, replicas):
    def answers(server):
        params = {"max_new_tokens": 6, "temperature": 0}
        texts = server.json("/generate", {"text": ["ab", "cd"], "sampling_params": params})
        ids = server.json("/v1/completions", {"model": "m", "prompt": [5, 6], "temperature": 0})
        return [it["output_ids"] for it in texts], ids["choices"]

    assert answers(server) == answers(replicas[1])


def test_the_guards_are_one_servers(server):
    parent = psutil.Process(server.process.pid)
    assert {address for address, _ in listening(parent)} == {"127.0.0.1"}
    assert not any(KEY in " ".join(it.cmdline()) for it in parent.children(recursive=True))
    for path in ("/v1/models", "/get_server_info", "/flush_cache", "/workers"):
        assert server.request(path, headers={})[0] == 401
    assert server.request("/health", headers={})[0] == 200
    for header in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
        assert server.request("/generate", {"text": "a"}, server.headers | header)[0] == 403


def test_routes_of_the_whole_server_reach_every_replica(server, replicas):
    connections = occupy_both(server, replicas)
    info = server.json("/server_info")
    assert (info["port"], info["dp_size"], info["threads"]) == (server.port, 2, 1)
    assert [state["running_requests"] for state in info["internal_states"]] == [1, 1]
    loads = server.json("/v1/loads")["loads"]
    assert [(load["dp_rank"], load["num_running_reqs"]) for load in loads] == [(0, 1), (1, 1)]
    assert [load["num_reqs"] for load in server.json("/get_load")] == [1, 1]
    assert server.json("/page/state")["running_requests"] == 2
    metrics = {it.name: it for it in text_string_to_metric_families(server.request("/metrics")[1])}
    samples = metrics["sglang:num_running_reqs"].samples
    assert [(it.labels["dp_rank"], it.value) for it in samples] == [("0", 1), ("1", 1)]
    assert server.request("/flush_cache")[0] == 400

    assert server.request("/abort_request", {"abort_all": True})[0] == 200
    for connection in connections:
        with connection.getresponse() as stream:
            assert b'"abort"' in stream.read()[-2000:]
    wait_for(lambda: running(replicas) == [0, 0])
    assert all(replica.state()["cached_slots"] for replica in replicas)
    assert server.request("/flush_cache?timeout=60") == (200, "Cache flushed.\n")
    assert not any(replica.state()["cached_slots"] for replica in replicas)


def test_a_client_that_leaves_is_aborted(server, replicas):
    before = [replica.state()["completion_tokens"] for replica in replicas]
    for connection in occupy_both(server, replicas, stream=False):
        connection.close()
    for replica, tokens in zip(replicas, before, strict=True):
        replica.assert_no_slot_leaks()
        assert replica.state()["completion_tokens"] - tokens < ENDLESS["max_new_tokens"]


def test_a_users_own_router_can_stand_before_a_server(replicas):
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--api-key", KEY]
    command += ["--worker-urls", replicas[0].url, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with subprocess.Popen(command, env=os.environ | {"NO_PROXY": "127.0.0.1"}) as process:
        router = Server(process, port, None, KEY)

        def is_cached(**fields):
            usage = router.json(CHAT, chat("own router", **fields))["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > 0

        try:
            wait_for(lambda: router.is_healthy() and router.request("/readiness")[0] == 200)
            for field in ("safety_identifier", "prompt_cache_key"):
                assert [is_cached(**{field: name}) for name in "aba"] == [False, False, True]
        finally:
            router.client.close()
            process.kill()


def test_one_replica_goes_on_when_the_other_is_killed(server, replicas):
    answer = server.json(CHAT, chat("k" * 100))["choices"]
    before = [replica.state()["prompt_tokens"] for replica in replicas]
    server.json(CHAT, chat("k" * 100))
    [used] = [
        it for it, old in zip(replicas, before, strict=True) if it.state()["prompt_tokens"] > old
    ]
    folder = socket_folder(used.process)
    used.process.kill()
    assert server.json(CHAT, chat("k" * 100))["choices"] == answer
    wait_for(lambda: "Going on without replica" in server.log() and not folder.exists())
    assert len(server.json("/v1/loads")["loads"]) == 1


def test_a_signal_to_every_process_loses_no_open_request(server):
    parent = psutil.Process(server.process.pid)
    everyone = [*parent.children(recursive=True), parent]
    body = {"model": "m", "prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}
    data = json.dumps(body).encode()
    arriving = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
    length = {"Content-Length": str(len(data))}
    arriving.request("POST", "/v1/completions", data[:10], server.headers | length)
    running = server.send("/v1/completions", body).getresponse()
    for process in everyone:
        process.send_signal(signal.SIGTERM)
    wait_for(lambda: "for open requests" in server.log())
    arriving.send(data[10:])
    for stream in (running, arriving.getresponse()):
        with stream:
            *_, last, done, _ = stream.read().decode().split("\n\n")
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
    assert server.process.wait(60) == 0
    wait_for(lambda: not any(map(is_alive, everyone)))
    assert KEY not in server.log()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
