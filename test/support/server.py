"""Real server processes for tests."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai

from srt.weights.hub import fetch_model
from support.ci_register import TEST_DEVICE

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCH_SERVER = (sys.executable, "-m", "srt.launch_server")
LAUNCH_TIMEOUT = 600  # a first launch may download the model and compile kernels

# Requests go straight to the test's own server, whatever proxy the environment names.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, process, port, log_path, api_key=None):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.headers = {"Content-Type": "application/json"}
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key or "unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self._log_path = log_path

    def log(self):
        """All that the three processes have written so far."""
        return self._log_path.read_text(errors="replace")

    def request(self, path, body=None, headers=None):
        """GET, or POST a body given as bytes or as a JSON value. Returns (status, text)."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, self.headers if headers is None else headers
        )
        try:
            reply = _OPENER.open(request, timeout=600)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def call(self, method, path, body=None, headers=None, address="127.0.0.1"):
        """With exactly these headers, from a loopback `address`. The reply has its `text`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 600, (address, 0))
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers or {})
            reply = connection.getresponse()
            reply.text = reply.read().decode()
        return reply

    def json(self, path, body=None):
        """The reply to a request that must succeed."""
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def generate(self, prompt, **sampling_params):
        """/generate on text or token ids."""
        field = "text" if isinstance(prompt, str) else "input_ids"
        return self.json("/generate", {field: prompt, "sampling_params": sampling_params})

    def state(self):
        """The scheduler's request and slot counts."""
        return self.json("/server_info")["internal_states"][0]

    def events(self, path, body):
        """A finished stream's events, without the closing [DONE]."""
        status, text = self.request(path, body | {"stream": True})
        assert status == 200, text
        *events, done, rest = text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        sent = (event for event in events if event not in ("", ": keep-alive"))
        return [json.loads(event.removeprefix("data: ")) for event in sent]

    def send(self, path, body):
        """Send a request and return its connection, for the test to read or to abandon."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.request("POST", path, json.dumps(body), self.headers)
        return connection

    def wait_for_a_round(self):
        """Or until nothing runs. An aborted request keeps its slots until its step ends."""
        before = self.state()["rounds"]
        wait_for(lambda: (now := self.state())["rounds"] > before or not now["running_requests"])

    def assert_no_slot_leaks(self):
        wait_for(
            lambda: not (state := self.state())["running_requests"] + state["waiting_requests"]
        )
        info = self.json("/server_info")
        [state] = info["internal_states"]
        assert state["used_slots"] == state["used_states"] == state["used_window_slots"] == 0
        assert state["free_slots"] + state["cached_slots"] == info["max_total_num_tokens"]

    def is_healthy(self):
        try:
            return self.request("/health")[0] == 200
        except OSError:
            return False

    def wait_until_ready(self):
        wait_for(lambda: self.process.poll() is not None or self.is_healthy(), LAUNCH_TIMEOUT)
        assert self.process.poll() is None, f"The server did not start:\n{self.log()}"


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"Still waiting after {timeout} s"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def starting_server(*flags, model=SMALL_MODEL, env=None, program=LAUNCH_SERVER):
    """A server that has only just been launched. `env` adds to the environment."""
    port = free_port()
    command = [*program, "--model-path", str(model)]
    command += ["--port", str(port), "--device", TEST_DEVICE, *map(str, flags)]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        api_key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
        server = Server(process, port, Path(log.name), api_key)
        try:
            yield server
        finally:
            server.client.close()
            process.send_signal(signal.SIGINT)  # SIGTERM would wait for open requests
            try:
                process.wait(30)
            finally:
                process.kill()
                print(server.log())  # pytest shows it if the test failed


@contextlib.contextmanager
def running_server(*flags, **options):
    """A server that is ready for requests."""
    with starting_server(*flags, **options) as server:
        server.wait_until_ready()
        yield server


def linked_model(folder, without=()):
    """Fill `folder` with links to SMALL_MODEL's files, so that a test can supply the others."""
    for path in fetch_model(SMALL_MODEL).iterdir():
        if path.name not in without:
            (folder / path.name).symlink_to(path)
    return folder


def self_draft(steps, topk, nodes):
    """Flags that make SMALL_MODEL its own exact draft, which gives long accepted runs."""
    return (
        *("--speculative-algorithm", "STANDALONE"),
        *("--speculative-draft-model-path", SMALL_MODEL),
        *("--speculative-draft-model-quantization", "unquant"),
        *("--speculative-num-steps", steps),
        *("--speculative-eagle-topk", topk),
        *("--speculative-num-draft-tokens", nodes),
    )
