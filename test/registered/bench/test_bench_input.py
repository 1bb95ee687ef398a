"""Prompt files and flags: read as meant, or refused before any server starts."""

import pytest

from srt.args.parser import parse_flags
from srt.bench.command import main
from srt.bench.lineup import DEFAULT_MODEL, line_up_default, line_up_given, parse_setting, to_flags
from srt.bench.prompts import BUILT_IN, Prompt, pick, read_prompts
from srt.errors import LaunchError
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

FIRST = '{"question_id": 1, "group": "qa", "turns": ["Grüße\u2028🦜", "unused"]}'
SECOND = '{"question_id": "b", "category": "math", "turns": ["1+1?"], "reference": ["2"]}'
PROMPTS = [Prompt(1, "qa", "Grüße\u2028🦜"), Prompt("b", "math", "1+1?")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prompts.jsonl"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_line_ends_and_blank_lines(path, encoding, newline):
    path.write_bytes(newline.join(["", FIRST, "  ", SECOND]).encode(encoding))
    assert read_prompts(path) == PROMPTS


def test_files_joined_with_their_byte_order_marks(path):
    path.write_bytes(f"{FIRST}\n".encode("utf-8-sig") + SECOND.encode("utf-8-sig"))
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"question_id": 2, "group": "qa", "turns": ["a', "truncated"),
        (b'{"question_id": 2, "group": "qa", "turns": "a"}', r"\$\.turns"),
        (b'{"question_id": 2, "group": "qa", "turns": []}', r"\$\.turns"),
        (b'{"question_id": 2, "group": "qa", "turns": [" "]}', "first turn is empty"),
        (b'{"question_id": 2, "turns": ["a"]}', "no `group`"),
        (b'{"group": "qa", "turns": ["a"]}', "field `question_id`"),
        (b'{"question_id": 2, "group": "qa", "turns": ["caf\xe9"]}', "Save the file as UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_its_line(path, row, cause):
    path.write_bytes(f"{FIRST}\r\n\r\n".encode("utf-8-sig") + row)
    with pytest.raises(LaunchError, match=f"line 3: .*{cause}"):
        read_prompts(path)


def test_picks_are_spread_over_each_group_and_take_turns():
    prompts = [Prompt(i, "long" if i < 9 else "short", f"text {i}") for i in range(10)]
    assert [prompt.question_id for prompt in pick(prompts, 3)] == [0, 9, 3, 6]


def test_a_repeated_prompt_is_sent_once(caplog):
    assert pick([*PROMPTS, Prompt(7, "qa", "1+1?")], 5) == PROMPTS
    assert "question 7" in caplog.text


def test_the_default_picks_every_built_in_prompt():
    prompts = read_prompts(BUILT_IN)
    assert sorted(pick(prompts, 2), key=lambda prompt: prompt.question_id) == prompts


def test_server_flags_reach_both_servers_and_draft_flags_only_one():
    shared = ["--dtype", "fp32", "--disable-radix", "--chunked-prefill-size", "-1"]
    shared += ["--reasoning", "off", "--temp", "0.5"]  # which set flags that take JSON
    draft = ["--speculative-algo=standalone", "--speculative-draft-model", "my draft"]
    comparison = {server.name: server.launch for server in line_up_default(shared + draft, [])}
    plain = ["--model-path", DEFAULT_MODEL, "--port", "0", "--log-level", "warning", *shared]
    expected = {"plain": parse_flags(plain), "STANDALONE": parse_flags(plain + draft)}
    assert comparison == expected
    for args in comparison.values():
        assert parse_flags(to_flags(args)) == args


def test_with_no_flags_auto_is_compared_with_plain_decoding():
    algorithms = {it.name: it.launch.speculative_algorithm for it in line_up_default([], [])}
    assert algorithms == {"plain": None, "auto": "auto"}


def test_a_setting_is_plain_by_default_and_its_flags_win_over_the_shared_ones():
    settings = ["a=", "b, c=--dtype=fp16 --model-path 'my model' --speculative-algorithm NGRAM"]
    a, b = line_up_given([*map(parse_setting, settings)], ["--dtype", "fp32", "--threads", "3"])
    assert (a.launch.dtype, a.launch.speculative_algorithm) == ("float32", None)
    assert (b.launch.dtype, b.launch.speculative_algorithm) == ("float16", "NGRAM")
    assert (b.name, b.baseline, b.launch.model_path, b.launch.threads) == ("b, c", 0, "my model", 3)


def tree_flags(steps, topk, nodes):
    names = ["num-steps", "eagle-topk", "num-draft-tokens"]
    return [f"--speculative-{n}={v}" for n, v in zip(names, (steps, topk, nodes), strict=True)]


@pytest.mark.parametrize(
    ("flags", "chain", "tree"),
    [([], (5, 1, 6), (5, 4, 12)), (tree_flags(3, 2, 7), (3, 1, 4), (3, 2, 7))],
)
def test_each_backend_runs_plain_a_chain_and_a_tree(flags, chain, tree):
    backends = ["triton", "cpu"]
    servers = line_up_default(flags, backends)
    assert [server.baseline for server in servers] == [None, 0, 0, None, 3, 3]
    for backend, first in zip(backends, (0, 3), strict=True):
        comparison = [server.launch for server in servers[first : first + 3]]
        assert {args.attention_backend for args in comparison} == {backend}
        assert [
            (a.speculative_num_steps, a.speculative_eagle_topk, a.speculative_num_draft_tokens)
            for a in comparison
        ] == [(None, None, None), chain, tree]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--port", "30000"], "--port cannot be used"),
        (["--config", "a.yaml"], "--config cannot be used"),
        (["--api-key", "k"], "--api-key cannot be used without --url"),
        (["--setting", "a=--api-key k"], "--api-key, --dp-size and --nnodes cannot"),
        (["--setting", "a=--random-seed 1"], "Give it to the bench"),
        (["--setting", "a=--no-such-flag"], "--no-such-flag"),
        (["--setting=--dtype=fp32"], "must begin with a name"),
        (["--setting", "a=--model 'b"], "No closing quotation"),
        (["--command", "a=sh --port 80"], "must have {port}"),
        (["--command", "a=./absent {port}"], "no program './absent'"),
        (["--command", "a=sh {port}", "--dtype", "fp32"], "--dtype cannot be used"),
        (["--admin-api-key", "k"], "--admin-api-key cannot"),
        (["--attention-backends", "cpu", "--attention-backend", "cpu"], "not both"),
        (["--attention-backends", "cpu", *tree_flags(3, 1, 4)], "topk above 1"),
        (["--attention-backends", "cpu", "--ngram-prompt-lookup-min", "2"], "no n-gram flags"),
        (["--attention-backends", "cpu,flash"], "'flash' is not one of"),
        (["--attention-backends", "cpu,CPU"], "listed twice"),
        (["--max-tokens", "0"], "--max-tokens: '0'"),
        (["--temperature", "nan"], "--temperature: 'nan'"),
        (["--prompts", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["--prompts", "empty.jsonl"], "has no prompts"),
        (["--output", "absent/out.json"], "cannot be written"),
        (["--output", "."], "cannot be written"),
        (["--prompts", "one.jsonl", "--output", "./one.jsonl"], "overwrite the prompts"),
        (["--chart", "chart.png"], "ends in .svg"),
        (["--chart", "a.svg", "--output", "./a.svg"], "overwrite the file of --output"),
        (["--url", "localhost:8080"], "is not like http://"),
        (["--url", "file:///v1"], "is not like http://"),
        (["--url", "http://127.0.0.1:port"], "is not like http://"),
        (["--url", "http://me:key@127.0.0.1:1"], "with --api-key"),
        (["--url", "http://127.0.0.1:1", "--api-key", "a\nb"], "a header cannot hold"),
        (["--url", "http://127.0.0.1:1", "--dtype", "fp32"], "--dtype cannot be used with --url"),
        (["--url", "http://127.0.0.1:1", "--attention-backends", "cpu"], "not allowed with"),
    ],
)
def test_bad_flags_are_refused_at_once(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("srt.bench.turns.running_server", lambda _: pytest.fail("launched"))
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "one.jsonl").write_text(SECOND)
    with pytest.raises((LaunchError, SystemExit)) as caught:
        main(flags)
    assert cause in f"{caught.value} {capsys.readouterr().err}"


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
