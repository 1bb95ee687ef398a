"""The key, the limit on a body's size, and draining at SIGTERM."""

import contextlib
import http.client
import json
import signal

import openai
import pytest

from srt.entrypoints.guards.bodies import MAX_BODY_BYTES
from support.ci_register import register_cpu_ci, run_file
from support.server import running_server, wait_for

register_cpu_ci(est_time=20, suite="base-b-test-cpu")

KEY = "sk-a-key-for-tests"
OPEN = {"/health", "/health_generate", "/ready", "/metrics"}


@pytest.fixture(scope="module")
def server():
    flags = ("--api-key", KEY, "--enable-metrics", "--log-level", "debug")
    with running_server(*flags, "--shutdown-timeout", 600) as server:
        yield server


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60))


def test_every_route_needs_the_key_but_health_and_metrics(server):
    paths = {*server.json("/openapi.json")["paths"], "/openapi.json", "/page/state", "/no-route"}
    assert {"/generate", "/v1/models", *OPEN} < paths
    for path in paths:
        status, text = server.request(path, headers={})
        if path in OPEN:
            assert status == 200
        else:
            assert status == 401, path
            if not path.startswith("/v1/messages"):  # whose errors have Anthropic's shape
                assert json.loads(text) == {"error": "Unauthorized"}, path
            assert server.request(path, {}, headers={})[0] == 401


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"bearer  {KEY}", 200),
        (KEY, 401),
        (f"Basic {KEY}", 401),
        (f"Bearer {KEY[:-1]}", 401),
        (f"Bearer {KEY}s", 401),
        ("Bearer ", 401),
        ("Bearer clé", 401),
    ],
)
def test_the_header(server, header, status):
    assert server.request("/v1/models", headers={"Authorization": header})[0] == status


def test_the_openai_client(server):
    assert server.client.completions.create(model="m", prompt="a", max_tokens=1).choices
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


def test_the_key_is_shown_nowhere(server):
    for path in ("/server_info", "/get_server_info", "/model_info", "/metrics", "/openapi.json"):
        status, text = server.request(path)
        assert (status, KEY in text) == (200, False)
    assert KEY not in server.log()


def test_a_declared_size_is_refused_before_the_body_is_sent(server):
    with connect(server) as connection:
        headers = server.headers | {"Content-Length": MAX_BODY_BYTES + 1}
        connection.request("POST", "/generate", headers=headers)
        assert connection.getresponse().status == 413


def test_a_body_in_chunks_is_refused_before_its_end(server):
    with connect(server) as connection:
        headers = server.headers | {"Transfer-Encoding": "chunked"}
        connection.request("POST", "/tokenize", headers=headers)
        connection.send(b"%x\r\n%s\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1)))
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    ("headers", "status"), [(None, 413), ({}, 401), ({"Origin": "https://other.example"}, 403)]
)
def test_a_client_that_sends_before_it_reads_sees_the_refusal(server, headers, status):
    """urllib asks for the connection to be closed after the reply."""
    assert server.request("/generate", b" " * (MAX_BODY_BYTES + 1), headers)[0] == status


def open_stream(server, max_tokens):
    stream = server.client.completions.create(
        model="m", prompt="a", stream=True, max_tokens=max_tokens, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def test_sigterm_lets_requests_finish_and_a_second_ends_them(server):
    """This stops the server, so it comes last."""
    endless, short = open_stream(server, 8000), open_stream(server, 60)
    server.process.send_signal(signal.SIGTERM)
    wait_for(lambda: not server.is_healthy())
    assert "open requests: 2" in server.log()
    assert list(short)[-1].choices[0].finish_reason == "length"
    assert server.process.poll() is None
    server.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(endless)
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log()


@pytest.mark.slow
def test_draining_has_a_time_limit():
    with running_server("--shutdown-timeout", 0.5) as server:
        endless = open_stream(server, 8000)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 0


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
