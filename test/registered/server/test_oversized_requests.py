"""A request is refused before it takes memory out of proportion to the limits."""

import json
import re
from pathlib import Path

import pytest

from support.ci_register import register_cpu_ci, run_file
from support.oversized import OVERSIZED, oversized_request
from support.server import running_server
from support.tiny_models import write_model

register_cpu_ci(est_time=20, suite="base-b-test-cpu")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
    with running_server("--max-total-tokens", 8192, model=model) as server:
        yield server


def mebibytes(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{name}:\s*(\d+)", status)[1]) / 1024


@pytest.mark.parametrize("name", OVERSIZED)
def test_it_is_refused_within_200_mib(server, name):
    path, field, body = oversized_request(name)
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = mebibytes(server, "VmRSS")
    status, text = server.request(path, body)
    error = json.loads(text)
    assert (status, error.get("error", error)["param"]) == (400, field)
    assert mebibytes(server, "VmHWM") - before < 200


def test_punctuation_in_a_text_is_not_counted_as_json(server):
    note = '[{\\":,' * 2**20
    body = {"prompt": "a", "max_tokens": 1, "metadata": {"note": note}}
    assert server.json("/v1/completions", body)["usage"]["completion_tokens"] == 1


def test_a_default_length_shrinks_to_the_limit_on_logprobs(server):
    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 64}
    body |= {"n": 8, "logit_bias": {"0": 100}}  # the end token
    assert len(server.json("/v1/chat/completions", body)["choices"]) == 8
    status, text = server.request("/v1/chat/completions", body | {"max_tokens": 8000})
    assert (status, json.loads(text)["param"]) == (400, "max_tokens")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
