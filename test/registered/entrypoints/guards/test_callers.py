"""What one caller of a real server can do to another, and what a web page can do to it."""

import contextlib
import itertools
import json
import random
import resource
import socket
import time

import psutil
import pytest

from support.ci_register import register_cpu_ci, run_file
from support.server import LAUNCH_SERVER, running_server, wait_for
from support.tiny_models import write_model

register_cpu_ci(est_time=25, suite="base-b-test-cpu")

ENDLESS = {"max_new_tokens": 60000, "ignore_eos": True}
_PROMPT_NUMBERS = itertools.count()


def with_file_limit(options):
    return ("bash", "-c", f'ulimit {options} && exec "$@"', "bash", *LAUNCH_SERVER)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=65536)


@pytest.fixture(scope="module")
def server(model):
    """Defaults, on a machine that allows few open files."""
    flags = ("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", 4)
    options = {"env": {"FORWARDED_ALLOW_IPS": "*"}, "program": with_file_limit("-n 1024")}
    with running_server(*flags, "--max-running-requests", 2, model=model, **options) as server:
        yield server


@pytest.fixture(scope="module")
def keyed_server(model):
    flags = ("--api-key", "key-a", "key-b", "--trusted-proxies", "127.0.0.2")
    flags += ("--allowed-origins", "https://chat.example")
    options = {"env": {"ALULA_ADMIN_API_KEY": "key-admin"}, "program": with_file_limit("-Sn 1024")}
    with running_server(*flags, model=model, **options) as server:
        yield server


def key(name):
    return {"Authorization": f"Bearer key-{name}"}


def new_prompt():
    return random.Random(next(_PROMPT_NUMBERS)).randbytes(16).hex()


def cached_tokens(
    server, prompt, path="/v1/completions", headers=None, address="127.0.0.1", **body
):
    if path == "/generate":
        body |= {"text": prompt, "sampling_params": {"max_new_tokens": 1}}
    elif path == "/v1/completions":
        body |= {"model": "m", "prompt": prompt, "max_tokens": 1}
    else:
        body |= {"model": "m", "messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
    reply = server.call("POST", path, body, headers, address)
    assert reply.status == 200, reply.text
    answer = json.loads(reply.text)
    return (answer.get("meta_info") or answer["usage"]["prompt_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/generate"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"user": "a"}, {"user": "b"}),
        ({"user": "a"}, {}),
        ({"user": "a", "safety_identifier": "b"}, {"user": "a", "safety_identifier": "c"}),
        ({"user": "a"}, {"cache_salt": "a"}),
        ({"cache_salt": "a\0b"}, {"cache_salt": "a", "extra_key": "b"}),
        ({}, {"address": "127.0.0.2"}),
        ({}, {"address": "127.0.0.2", "headers": {"X-Forwarded-For": "127.0.0.1"}}),
    ],
)
def test_callers_share_no_prefix_and_keep_their_own(server, path, first, second):
    prompt = new_prompt()
    cached_tokens(server, prompt, path, **first)
    # A chat's template is in the cache of every caller that has chatted.
    assert cached_tokens(server, prompt, path, **second) < 16
    assert cached_tokens(server, prompt, path, **first) >= 31


def test_a_caller_keeps_its_hits_across_routes(server):
    cached_tokens(server, prompt := new_prompt(), user="a")
    assert cached_tokens(server, prompt, "/generate", safety_identifier="a") == 31


def test_callers_share_no_ngrams(server):
    def rounds(user):
        body = {"model": "m", "prompt": "abcdefgh", "max_tokens": 40, "temperature": 0}
        before = server.state()["rounds"]
        server.json("/v1/completions", body | {"user": user, "ignore_eos": True})
        return server.state()["rounds"] - before

    first = rounds("c")
    assert min(rounds("c") for _ in range(3)) < first * 0.6 < rounds("d")


def test_the_pages_visitor_is_no_way_into_anothers_cache(server):
    body = {"messages": [{"role": "user", "content": new_prompt()}], "visitor": "v"}

    def hits(address):
        before = server.state()["cached_tokens"]
        reply = server.call(
            "POST", "/page/chat", body | {"json_schema": '{"const": 1}'}, {}, address
        )
        assert reply.status == 200, reply.text
        return server.state()["cached_tokens"] - before

    assert [hits(f"127.0.0.{last}") > 0 for last in (1, 2, 1)] == [False, False, True]


def test_keys_and_forwarded_addresses_are_callers(keyed_server):
    prompt = new_prompt()

    def hits(name, client):
        headers = key(name) | {"X-Forwarded-For": client}
        return cached_tokens(keyed_server, prompt, headers=headers, address="127.0.0.2")

    callers = [("a", "192.0.2.1"), ("b", "192.0.2.1"), ("a", "192.0.2.2"), ("a", "192.0.2.1")]
    assert [hits(*caller) for caller in callers] == [0, 0, 0, 31]
    assert "192.0.2.2:0 - " in keyed_server.log()


def test_a_caller_aborts_its_own_and_the_admin_anyones(keyed_server):
    def open_after_abort(name, **body):
        assert keyed_server.call("POST", "/abort_request", body, key(name)).status == 200
        keyed_server.wait_for_a_round()
        return keyed_server.state()["running_requests"]

    with contextlib.ExitStack() as stack:
        for count, rid in enumerate("xy", 1):
            body = {"text": "a", "rid": rid, "sampling_params": ENDLESS}
            stack.callback(keyed_server.send("/generate", body).close)
            wait_for(lambda count=count: keyed_server.state()["running_requests"] == count)
        assert open_after_abort("b", rid="x") == open_after_abort("b", abort_all=True) == 2
        assert open_after_abort("a", rid="x") == 1
        assert open_after_abort("admin", abort_all=True) == 0


def test_only_the_admin_flushes(keyed_server):
    refusal = keyed_server.call("POST", "/flush_cache", headers=key("a"))
    assert (refusal.status, "--admin-api-key" in refusal.text) == (403, True)
    assert keyed_server.call("POST", "/flush_cache", headers=key("admin")).status == 200


def test_no_key_is_shown_or_inherited(keyed_server):
    children = psutil.Process(keyed_server.process.pid).children(recursive=True)
    assert len(children) >= 2
    shown = [keyed_server.request("/server_info"), keyed_server.log()]
    shown += [(child.environ(), child.cmdline()) for child in children]
    assert not any(name in str(shown) for name in ("key-a", "key-b", "key-admin"))


@pytest.mark.parametrize(
    ("method", "path", "headers", "flag"),
    [
        ("POST", "/abort_request", {"Origin": "https://other.example"}, "--allowed-origins"),
        ("GET", "/flush_cache", {"Sec-Fetch-Site": "cross-site"}, "--allowed-origins"),
        ("GET", "/v1/models", {"Host": "other.example"}, "--allowed-hosts"),
    ],
)
def test_other_sites_are_refused(server, method, path, headers, flag):
    reply = server.call(method, path, {"abort_all": True}, headers | {"Content-Type": "text/plain"})
    assert (reply.status, flag in reply.text) == (403, True)


def test_an_allowed_site_can_read_streams_and_errors(keyed_server):
    origin = {"Origin": "https://chat.example"}
    stream = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 2}}
    for status, body, headers in [
        (200, stream, key("a")),
        (400, {"a": 1}, key("a")),
        (401, {}, {}),
    ]:
        reply = keyed_server.call("POST", "/generate", body, origin | headers)
        assert reply.status == status
        assert reply.headers["Access-Control-Allow-Origin"] == origin["Origin"]


def test_no_header_reaches_the_log(server):
    for address in ("\x1b[31mforged", "192.0.2.7"):
        server.call("GET", "/health?mark", headers={"X-Forwarded-For": address})
    assert server.log().count("/health?mark") == 2
    assert not any(text in server.log() for text in ("\x1b", "forged", "192.0.2.7"))


def test_the_soft_limit_on_files_is_raised(keyed_server):
    soft, hard = psutil.Process(keyed_server.process.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft == min(hard, 65536)


def request_bytes(body):
    return b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200\r\n\r\n" + body


@contextlib.contextmanager
def many_connections(server):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        yield [stack.enter_context(socket.create_connection(address, 60)) for _ in range(1100)]


def test_a_burst_that_connects_before_it_writes_is_answered_in_full(server):
    with many_connections(server) as connections:
        time.sleep(3)  # long enough to pass for idle
        for connection in connections:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "sent",
    [
        b"GET /",
        request_bytes(b"{"),
        request_bytes(json.dumps({"text": "a", "sampling_params": ENDLESS}).encode().ljust(200)),
    ],
    ids=["no head", "no body", "whole"],
)
def test_more_connections_than_files_leave_the_server_healthy(server, sent):
    with many_connections(server) as connections:
        for connection in connections:
            connection.sendall(sent)
        assert server.is_healthy()
    server.assert_no_slot_leaks()
    assert server.generate("a", max_new_tokens=1)["meta_info"]["completion_tokens"] == 1
    assert not any(text in server.log() for text in ("Errno 24", "Traceback"))


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
