"""The command line: SGLang's spellings work, and all else is refused by name."""

import asyncio
import contextlib
import json
import re
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from srt import cli
from srt.args.command_line import SPELLINGS
from srt.args.parser import parse_flags
from srt.args.server_args import ServerArgs
from srt.entrypoints.port import claim_port, open_port
from srt.errors import LaunchError
from support.ci_register import register_cpu_ci, run_file
from support.paths import ROOT

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

EAGLE = "--speculative-algorithm EAGLE"
NGRAM = "--speculative-algorithm NGRAM"


def parse(line):
    return parse_flags(["--model-path", "m", *shlex.split(line)])


def vllm(**config):
    return f"--speculative-config {shlex.quote(json.dumps(config))}"


def tree(steps, topk, nodes):
    return (
        f"{EAGLE} --speculative-num-steps {steps} --speculative-eagle-topk {topk} "
        f"--speculative-num-draft-tokens {nodes}"
    )


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("", {"host": "127.0.0.1", "port": 30000, "speculative_algorithm": None}),
        ("--api-key a b --api c", {"api_key": ("a", "b", "c")}),
        ("--trust --enable-cache", {"trust_remote_code": True}),
        (
            "--allowed-origins HTTPS://Chat.example:443/ http://[::1]:8080 app://notes.md",
            {"allowed_origins": ("https://chat.example", "http://[::1]:8080", "app://notes.md")},
        ),
        ("--model other", {"model_path": "other"}),
        ("--mem-frac 0.5 --port=0", {"mem_fraction_static": 0.5, "port": 0}),
        ("--tp 1 --dp 1 --pipeline-parallel-size 1 --page-size 1 --kv-cache-dtype auto", {}),
        ("--cuda-graph-backend-prefill disabled --disable-overlap-schedule", {}),
        (f"{EAGLE} --speculative-accept-threshold-acc 1", {"speculative_algorithm": "EAGLE"}),
        (
            "--tp 4 --nnodes 2 --node-rank 1 --dist-init-addr h:1",
            {"tp_size": 4, "nnodes": 2, "node_rank": 1, "dist_init_addr": "h:1"},
        ),
        ("--load-in-low-bit sym_int4", {"quantization": "sym_int4"}),
        ("--quantization awq_marlin", {"quantization": "awq"}),
        ("--tool-call-parser qwen25", {"tool_call_parser": "hermes"}),
        ("--dtype half", {"dtype": "float16"}),
        ("--dtype float", {"dtype": "float32"}),
        ("--dtype bf16", {"dtype": "bfloat16"}),
        ("--chunked-prefill-size -1", {"chunked_prefill_size": -1}),
        (
            "--trust-remote-code --log-level ERROR",
            {"trust_remote_code": True, "log_level": "error"},
        ),
        ("--speculative-algo nextn", {"speculative_algorithm": "EAGLE"}),
        (
            "--speculative-algorithm Standalone --speculative-draft-model d",
            {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "d"},
        ),
        ("--language-model-only --enable-auto-tool-choice --enable-prefix-caching", {}),
        ("--mamba-ssm-dtype float32 --max-mamba-cache-size 9", {"max_mamba_cache_size": 9}),
        ("--disable-cuda-graph", {"disable_cuda_graph": True}),
        ("--cuda-graph-backend-decode disabled", {"disable_cuda_graph": True}),
        ("--cuda-graph-backend-decode full --cuda-graph-max-bs 4", {"cuda_graph_max_bs": 4}),
        ("--cuda-graph-max-bs-decode 4", {"cuda_graph_max_bs": 4}),
        (
            """--cuda-graph-config '{"decode": {"backend": "full", "max_bs": 8}}' """
            "--disable-cuda-graph --cuda-graph-max-bs 2",
            {"disable_cuda_graph": False, "cuda_graph_max_bs": 8},
        ),
    ],
)
def test_accepted(line, fields):
    assert parse(line) == ServerArgs(**{"model_path": "m"} | fields)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "--enable-lora --lora-paths=a b",
            "--enable-lora (merge the adapter into the model); --lora-",
        ),
        ("stray", "stray"),
        ("--speculative-num 3", "ambiguous"),
        ("--speculative-algorithm MEDUSA", "EAGLE, EAGLE3, STANDALONE"),
        ("--speculative-eagle-topk 4", "--speculative-eagle-topk cannot be used without"),
        (f"{EAGLE} --speculative-num-steps 3", "Missing: --speculative-eagle-topk"),
        (f"{EAGLE} --speculative-draft-model-revision r", "--speculative-draft-model-path"),
        (tree(3, 2, 12), "from 2 to 11"),
        (tree(3, 2, 1), "from 2 to 11"),
        (tree(0, 2, 2), "--speculative-num-steps"),
        (f"{NGRAM} --speculative-draft-model d", "-path cannot be used with NGRAM"),
        (f"{NGRAM} --speculative-draft-model-quantization unquant", "-quantization cannot"),
        (f"{NGRAM} --speculative-token-map f --speculative-online-learning d", "-map, --spec"),
        (f"{NGRAM} --speculative-num-draft-tokens 1", "at least 2"),
        (f"{tree(2, 3, 14)} {NGRAM}", "from 2 to 13"),
        (f"{NGRAM} --ngram-prompt-lookup-min 17", "-max-match, which is 16"),
        (f"{NGRAM} --speculative-ngram-match-type BFS", "Give PROB"),
        (f"{NGRAM} --speculative-ngram-external-corpus-path=f", "`prediction`"),
        (f"{tree(3, 2, 8)} --speculative-ngram-capacity 9", "-capacity cannot be used with a"),
        (f"{tree(3, 2, 8)} --speculative-adaptive", "--speculative-adaptive cannot"),
        (f"{EAGLE} --speculative-ngram-max-bfs-breadth 2", "Use --speculative-eagle-topk"),
        (f"{tree(3, 1, 4)} --draft-max 5", "--speculative-num-steps 5, and another flag gives 3"),
        ("--num-speculative-tokens 3", "--num-speculative-tokens cannot be used without"),
        ("--speculative-model [ngram] --spec-type draft-eagle3", "EAGLE3 and NGRAM"),
        ("--speculative-config {", "--speculative-config"),
        (vllm(), "a method or a model"),
        (vllm(method="medusa"), "eagle, eagle3, draft_model, ngram"),
        (vllm(method="ngram", num_speculative_tokens=0), "num_speculative_tokens"),
        (vllm(method="ngram", enforce_eager=True), "'enforce_eager' is not supported"),
        (vllm(method="eagle", quantization="fp8"), "Use --speculative-draft-model-quantization"),
        (vllm(method="ngram", model="d"), "cannot be used with NGRAM"),
        ("--tp 2 --nnodes 2", "--dist-init-addr"),
        ("--enable-prefix-caching --disable-radix-cache", "contradicts"),
        ("--mamba-ssm-dtype int8", "--mamba-ssm-dtype"),
        ("--tp 0", "--tp-size"),
        ("--pp 2", "--pp-size"),
        ("--quantization hqq", "sym_int8, sym_int4, asym_int4, awq"),
        ("--quantization awq --load-in-low-bit sym_int4", "contradicts"),
        ("--page-size 0", "--page-size"),
        ("--api-key ''", "--api-key"),
        ("--api-key a --log-requests true", "belongs to no flag"),
        ("--admin-api-key ' '", "--admin-api-key"),
        ("--host ''", "--host"),
        ("--allowed-origins chat.example", "such as https://chat.example"),
        ("--allowed-origins null", "such as https://chat.example"),
        ("--allowed-origins https://chat.example/app", "such as https://chat.example"),
        ("--allowed-hosts llm.example:443", "no scheme or port"),
        ("--trusted-proxies proxy.example", "such as 10.0.0.0/8"),
        ("--trusted 10.0.0.1", "Not supported: --trusted"),
        ("--log-requests-level", "--log-requests-level: expected one argument"),
        ("--speculative-accept-threshold-single 0.9", "--speculative-accept-threshold-single"),
        ("--attention-backend fast", "torch_native"),
        ("--dtype int8", "--dtype"),
        ("--port 65536", "--port"),
        ("--mem-fraction-static nan", "--mem-fraction-static"),
        ("--max-total-tokens 99999999999999999999", "--max-total-tokens"),
        ("--chunked-prefill-size 0", "--chunked-prefill-size"),
        ("--cuda-graph-backend-decode breakable", "--cuda-graph-backend-decode"),
        ("--cuda-graph-backend-prefill full", "--cuda-graph-backend-prefill"),
        ("--cuda-graph-backend-decode full --disable-cuda-graph", "contradicts"),
        ("--cuda-graph-config {", "--cuda-graph-config"),
        ("""--cuda-graph-config '{"decode": {"bs": [1]}}'""", "`bs`"),
        ("""--cuda-graph-config '{"prefill": {"backend": "full"}}'""", "prefill.backend"),
        ("--model-path ''", "--model-path is required"),
    ],
)
def test_refused(line, message):
    with pytest.raises(LaunchError, match=re.escape(message)):
        parse(line)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (f"{NGRAM} --speculative-num-steps 3", {"algorithm": "NGRAM", "num_steps": 3}),
        (
            f"{NGRAM} --speculative-num-draft-tokens 12 --speculative-ngram-max-bfs-breadth 10 "
            "--speculative-ngram-max-trie-depth 18 --speculative-ngram-min-bfs-breadth 1",
            {"algorithm": "NGRAM", "num_draft_tokens": 12, "eagle_topk": 10, "ngram_max_match": 18},
        ),
        (
            f"{EAGLE} --speculative-adaptive --speculative-ngram-capacity 9",
            {"algorithm": "EAGLE", "ngram_capacity": 9},
        ),
        (
            "--speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-min 2 "
            "--speculative-max-model-len 99",
            {"algorithm": "NGRAM", "num_steps": 5, "eagle_topk": 1}
            | {"ngram_min_match": 2, "max_model_len": 99},
        ),
        (
            vllm(method="ngram", prompt_lookup_min=2, prompt_lookup_max=4, quantization=None),
            {"algorithm": "NGRAM", "ngram_min_match": 2, "ngram_max_match": 4},
        ),
        (
            vllm(method="eagle3", model="d", revision="r", max_model_len=99),
            {"algorithm": "EAGLE3", "draft_model_path": "d"}
            | {"draft_model_revision": "r", "max_model_len": 99},
        ),
        *((vllm(method=it), {"algorithm": "MTP"}) for it in ("qwen3_next_mtp", "qwen3_5_mtp")),
        (
            vllm(method="mtp", num_speculative_tokens=2),
            {"algorithm": "MTP", "num_steps": 2, "eagle_topk": 1, "num_draft_tokens": 3},
        ),
        ("--spec-type draft-mtp", {"algorithm": "MTP"}),
        ("-md d.gguf", {"algorithm": "STANDALONE", "draft_model_path": "d.gguf"}),
        (
            "-md d --spec-type draft-simple --draft-max 3",
            {"algorithm": "STANDALONE", "draft_model_path": "d"}
            | {"num_steps": 3, "eagle_topk": 1, "num_draft_tokens": 4},
        ),
    ],
)
def test_ngram_flags_and_other_servers_spellings(line, fields):
    named = {f"speculative_{name}": value for name, value in fields.items()}
    assert parse(line) == ServerArgs(model_path="m", **named)


@pytest.mark.parametrize(
    "line",
    [
        *("--api-key=a secret", "--admin-api-key a secret", "--api-key a -secret", "--a=secret"),
        *("-api-key secret", "'--api-key secret'", "--api-key:secret", "--api-keysecret"),
        *("--api-kye=secret", "--api-key 'secret x'", "--api-key a --enable-metrics secret"),
    ],
)
def test_no_error_shows_a_key(line):
    with pytest.raises(LaunchError) as caught:
        parse(line)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("value", ["", "secret\n"])
def test_a_variable_that_holds_no_key_is_refused(value):
    with pytest.raises(LaunchError, match="ALULA_API_KEY: give") as caught:
        parse_flags(["--model-path", "m"], {"ALULA_API_KEY": value})
    assert "secret" not in str(caught.value)


def test_sglangs_tuning_flags_are_ignored_aloud(caplog):
    flags = ["--enable-torch-compile", "--sampling-backend=pytorch", "--cuda-graph-bs 1 2"]
    flags += ["--page-size 64", "--schedule-policy lpm", "--attention-backend fa3"]
    flags.insert(-1, "--mamba-ssm-dtype bfloat16")
    flags[:0] = ["--mamba-scheduler-strategy extra_buffer", "--mamba-full-memory-ratio 0.9"]
    assert parse(f"{' '.join(flags)} --tokenizer t") == ServerArgs(
        model_path="m", tokenizer_path="t"
    )
    named = [re.match(r"Ignoring (--[a-z-]+)", message)[1] for message in caplog.messages]
    assert named == [re.match(r"[a-z-]+", flag)[0] for flag in flags]


def test_another_servers_method_replaces_a_default_algorithm_aloud(caplog):
    assert parse(f"{EAGLE} {vllm(model='ngram')}").speculative_algorithm == "NGRAM"
    assert "Using NGRAM, not --speculative-algorithm EAGLE" in caplog.text


@pytest.mark.parametrize(("tensor", "algorithm"), [("norm", "STANDALONE"), ("fc", "EAGLE")])
def test_a_draft_alone_gives_the_algorithm(tmp_path, tensor, algorithm):
    (tmp_path / "config.json").write_text("{}")
    save_file({f"model.{tensor}.weight": np.ones(1, np.float32)}, tmp_path / "model.safetensors")
    assert parse(f"-md {tmp_path}").speculative_algorithm == algorithm


def test_a_field_is_all_that_a_flag_needs(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--help"])
    manual = " ".join(capsys.readouterr().out.split())
    for field in ServerArgs.__struct_fields__:
        assert f" --{field.replace('_', '-')} " in manual
    assert "--max-running-requests N further requests wait; default: 48" in manual


def test_flags_are_checked_before_any_file_is_read(tmp_path):
    missing = tmp_path / "none"
    with pytest.raises(LaunchError, match="--port"):
        parse(f"--config {missing} --port many")
    with pytest.raises(LaunchError, match="Missing: --speculative-eagle-topk"):
        parse(f"-md {missing} --speculative-num-steps 3")


def test_a_tree_may_keep_every_node_that_it_drafts():
    assert parse(tree(3, 2, 11)).speculative_num_draft_tokens == 11


@pytest.mark.parametrize(("nodes", "warns"), [(2, True), (6, False), (64, True)])
def test_a_chain_has_one_node_per_step_and_a_root(nodes, warns, caplog):
    assert parse(tree(5, 1, nodes)).speculative_num_draft_tokens == 6
    assert ("using 6" in caplog.text) == warns


def test_every_flag_is_in_the_manual(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--help"])
    flags = set(re.findall(r"(?:^  |, )(--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    manual = (ROOT / "docs" / "flags.md").read_text()
    assert "--speculative-eagle-topk" in flags
    flags |= set(SPELLINGS)
    assert flags - {"--help"} <= set(re.findall(r"--?[A-Za-z0-9-]+", manual))


def test_alula_names_its_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["srve"])
    assert "serve" in capsys.readouterr().err


def run_alula(*argv):
    """Returns the process, with the modules that it imported as its output."""
    script = (
        "import sys; from srt.cli import main; status = main(); "
        "print(*sys.modules); sys.exit(status)"
    )
    command = [sys.executable, "-c", script, *argv]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def assert_fails_at_once(process, cause):
    assert process.returncode == 1
    [line] = process.stderr.splitlines()
    assert cause in line
    assert not {"torch", "transformers", "fastapi"} & set(process.stdout.split())


def test_a_bad_flag_is_one_line_before_any_heavy_import():
    assert_fails_at_once(run_alula("serve", "--model-path", "./none", "--tp", "0"), "--tp-size")


def test_a_port_is_taken_while_its_server_is_still_loading():
    with claim_port("127.0.0.1", 0) as loading:
        address = loading.getsockname()
        process = run_alula("serve", "--model-path", "./none", "--port", str(address[1]))
        assert_fails_at_once(process, f"port {address[1]}")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_a_port_can_be_used_again_straight_away():
    with claim_port("127.0.0.1", 0) as first:
        url, address = open_port(first), first.getsockname()
        with socket.create_connection(address):
            first.accept()[0].close()  # closing first leaves the server's end in TIME_WAIT
    with claim_port(*address) as second:
        assert open_port(second) == url


def test_small_writes_are_sent_at_once():
    async def accepted_nodelay(listener):
        accepted = asyncio.Queue()
        async with await asyncio.start_server(lambda _, w: accepted.put_nowait(w), sock=listener):
            with socket.create_connection(listener.getsockname()):
                writer = await accepted.get()
                with contextlib.closing(writer):
                    connection = writer.get_extra_info("socket")
                    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    with claim_port("127.0.0.1", 0) as listener:
        open_port(listener)
        assert asyncio.run(accepted_nodelay(listener))


@pytest.mark.parametrize("algorithm", ["NGRAM", "auto"])
def test_a_draft_on_one_rank_asks_for_no_draft_model(algorithm):
    flags = ["--model-path", "m", "--speculative-algorithm", algorithm]
    on_one_rank = parse_flags([*flags, "--speculative-draft-tensor-parallel-size", "1"])
    assert on_one_rank == parse_flags(flags)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
