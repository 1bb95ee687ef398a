"""The command lines that 0.1.0 documents still mean the same. Each takes a launch, or PyTorch."""

import json
import shlex

import pytest

from support.ci_register import register_cpu_ci, run_file
from support.released_commands import SETTINGS, assert_stops_at, run
from support.server import running_server
from support.tiny_models import write_model

register_cpu_ci(est_time=90, suite="nightly-cpu", nightly=True)

QUESTION = '{"question_id": 1, "group": "qa", "turns": ["Why is the sky blue?"]}\n'
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), intermediate_size=128)


@pytest.mark.parametrize(("flags", "settings"), SETTINGS.values(), ids=SETTINGS)
def test_flags_give_the_same_settings(model, flags, settings):
    words = [word.replace("DRAFT", str(model)) for word in shlex.split(flags)]
    with running_server(*words, model=model) as server:
        info = server.json("/server_info")
    assert {name: info[name] for name in settings} == {
        name: str(model) if value == "DRAFT" else value for name, value in settings.items()
    }
    assert "api_key" not in info


def test_a_draft_alone_chooses_the_algorithm(model):
    with running_server("--speculative-model", model, model=model) as server:
        assert server.json("/server_info")["speculative_algorithm"] == "STANDALONE"


@pytest.mark.parametrize(
    ("line", "missing"),
    [
        ("alula train --model-path MODEL --sibling SMALL_MODEL", "MODEL"),
        (
            "alula train --model-path MODEL --kind graft --sibling SMALL_MODEL --minutes 120 "
            "--output head",
            "MODEL",
        ),
        (
            "alula train --model-path MODEL --kind eagle3 --minutes 60 --data chats.jsonl "
            "--output head",
            "MODEL",
        ),
        (
            "alula train --model-path MODEL --kind eagle --examples 8 --epochs 2 --device cpu",
            "MODEL",
        ),
        (
            "alula doctor --model-path MODEL --device xpu --dtype bfloat16 "
            "--attention-backend triton --enable-deterministic-inference --timeout 60",
            "MODEL",
        ),
        ("alula bench", DEFAULT_MODEL),
        (
            "alula bench --prompts question.jsonl --per-group 4 --output bench.json "
            "--chart bench.svg",
            DEFAULT_MODEL,
        ),
        (
            "alula bench --device xpu --attention-backends triton,intel_xpu "
            "--enable-deterministic-inference",
            "did not start",
        ),
        (
            "alula serve --model-path MODEL --tp-size 4 --nnodes 2 "
            "--dist-init-addr 127.0.0.1:5000 --node-rank 1",
            "MODEL",
        ),
    ],
)
def test_a_command_gets_as_far_as_its_model(line, missing, tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n')
    (tmp_path / "question.jsonl").write_text(QUESTION)
    assert_stops_at(missing, line, tmp_path)


def test_bench_compares_its_own_servers(model, tmp_path):
    (tmp_path / "question.jsonl").write_text(QUESTION)
    line = "alula bench --prompts question.jsonl --max-tokens 8 --output bench.json"
    result = run(f"{line} --model-path {model} --speculative-algorithm NGRAM", tmp_path)
    assert result.returncode == 0, result.stderr
    plain, speculative = json.loads((tmp_path / "bench.json").read_text())["runs"]
    assert plain["measurement"]["server_info"]["speculative_algorithm"] is None
    assert speculative["measurement"]["server_info"]["speculative_algorithm"] == "NGRAM"
    assert speculative["differing_questions"] == []


def test_doctor_passes_on_a_cpu(tmp_path):
    result = run("alula doctor --device cpu --attention-backend cpu", tmp_path)
    assert result.returncode == 0, result.stdout


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
