"""The bench's turns, arithmetic and verdicts, against scripted servers and a scripted clock."""

import contextlib
import functools
import json
import types

import httpx2
import msgspec
import pytest

from srt.bench.command import main
from srt.errors import LaunchError
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

BACKENDS = "--attention-backends=cpu,triton"
CPU_TREES = "--attention-backends=cpu"
GB = 10**9


class ScriptedServers:
    """An answer has 9 tokens. The first takes 2 s, and each round after it takes 1 s.

    A server goes by (backend, topk). Each takes 1 GB.
    """

    def __init__(self):
        self.now = 0.0
        self.memory = 10 * GB
        self.faults = {}  # how a server goes wrong, at launch or on the prompt "two"
        self.slowness = lambda server: 1
        self.up = {}  # by port
        self.launched, self.asked = [], []

    @contextlib.contextmanager
    def launch(self, args):
        key = args.attention_backend, args.speculative_eagle_topk
        server = types.SimpleNamespace(key=key, args=args, fault=self.faults.get(key), pool=4096)
        server.state = {"rounds": 0, "round_tokens": 0, "verify_seconds": 0}
        self.launched.append(key)
        if server.fault == "launch" or (server.fault == "big" and self.up):
            raise LaunchError("It did not start.")
        if server.fault == "cramped" and self.up:
            server.pool = 64
        self.up[port := len(self.launched)] = server
        try:
            yield types.SimpleNamespace(
                url=f"http://127.0.0.1:{port}",
                launch_seconds=7,
                gate=None,
                peak_memory=lambda: GB,
                wait_until_idle=lambda: server.fault != "spin",
            )
        finally:
            del self.up[port]

    def reply(self, request):
        server = self.up[request.url.port]
        if request.url.path == "/v1/models":
            return httpx2.Response(200, json={"data": [{"id": "only"}]})
        if request.url.path == "/server_info":
            info = msgspec.structs.asdict(server.args) | {"max_total_num_tokens": server.pool}
            if server.fault == "planned":
                sizes = ("num_steps", "eagle_topk", "num_draft_tokens")
                info |= {f"speculative_{size}": None for size in sizes}
            info |= {"device": "cpu", "internal_states": [server.state]}
            return httpx2.Response(200, json=info)
        prompt = json.loads(request.content)["messages"][0]["content"]
        if prompt in ("one", "two"):
            self.asked.append((server.key[1], prompt, len(self.up)))
        fault = server.fault if prompt == "two" else None
        if fault == "refuse":
            return httpx2.Response(400, text="too long")
        if fault == "starved" and len(self.up) > 1:
            return httpx2.Response(500, text="out of memory")
        events = self.answer(server, prompt, fault)
        return httpx2.Response(
            200, content=(f"data: {json.dumps(it)}\n\n".encode() for it in events)
        )

    def answer(self, server, prompt, fault):
        def chunk(text):
            return {"choices": [{"delta": {"content": text}}], "usage": None}

        yield chunk("")
        self.now += 2
        yield chunk("?" if fault == "differ" else prompt)
        is_warm_up = prompt not in ("one", "two")
        per_round = 1 if is_warm_up else {None: 1, 1: 2, 4: 4}[server.key[1]]
        for _ in range(8 // per_round):
            self.now += self.slowness(server)
            server.state["rounds"] += 1
            server.state["round_tokens"] += per_round
            yield chunk("." * per_round)
        if fault == "error":
            yield {"error": {"message": "the worker died"}}
        if fault != "cut":
            yield {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 9}}


@pytest.fixture
def servers(monkeypatch):
    servers = ScriptedServers()
    clock = types.SimpleNamespace(perf_counter=lambda: servers.now)
    client = functools.partial(httpx2.Client, transport=httpx2.MockTransport(servers.reply))
    monkeypatch.setattr("httpx2.Client", client)
    monkeypatch.setattr("srt.bench.turns.running_server", servers.launch)
    monkeypatch.setattr("srt.bench.turns.total_memory", lambda: servers.memory)
    monkeypatch.setattr(
        "srt.bench.turns.available_memory", lambda: servers.memory - GB * len(servers.up)
    )
    monkeypatch.setattr("srt.bench.client.time", clock)
    return servers


@pytest.fixture
def bench(servers, tmp_path, capsys):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "out.json"
    rows = [{"question_id": text, "group": text, "turns": [text]} for text in ("one", "two")]
    prompts.write_text("\n".join(map(json.dumps, rows)))

    def run(*flags):
        status = main([f"--prompts={prompts}", f"--output={output}", *flags])
        lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        return status, lines, {run["name"]: run for run in json.loads(output.read_text())["runs"]}

    return run


def test_speeds_leave_out_the_first_token_and_the_warm_up(servers, bench):
    status, lines, runs = bench(BACKENDS)
    assert status == 0
    assert "triton plain triton - 1.0 - 1.00 15 0.9 -" in lines
    assert "triton topk 1 triton 5/1/6 2.0 2.00x 2.00 15 1.5 same" in lines
    assert "triton topk 4 triton 5/4/12 4.0 4.00x 4.00 15 2.2 same" in lines
    assert "two 1.0 2.0 4.0 1.0 2.0 4.0" in lines
    assert lines[-1] == "Every text is the same as plain decoding's."
    assert runs["cpu topk 4"]["measurement"]["overall_speed"] == 18 / 8
    assert [prompt for _, prompt, _ in servers.asked] == ["one"] * 6 + ["two"] * 6


def test_the_order_rotates_and_each_repeat_has_fresh_servers(servers, bench):
    bench(CPU_TREES, "--repeats=2")
    assert [topk for _, topk in servers.launched] == [4, 1, None, 1, None, 4]
    order = [topk for topk, _, _ in servers.asked]
    assert order == [*(4, 1, None), *(1, None, 4), *(1, None, 4), *(None, 4, 1)]


def test_the_speed_up_is_the_median_of_ratios_that_are_paired_by_repeat(servers, bench):
    def slowness(server):
        """The machine slows with each repeat, and in the second it stalls the widest tree."""
        repeat = len(servers.launched) // 3
        return repeat * (4 if (repeat, server.key[1]) == (2, 4) else 1)

    servers.slowness = slowness
    _, lines, runs = bench(CPU_TREES, "--repeats=3")
    assert runs["cpu topk 4"]["ratios"]["decode"] == pytest.approx([4, 1, 4])
    assert runs["cpu topk 4"]["speedup"] == pytest.approx(4)
    assert "cpu topk 4, decode 4.000 1.000 4.000" in lines
    assert "cpu topk 1, decode 2.000 2.000 2.000" in lines


def test_a_different_text_is_reported_loudly(servers, bench):
    servers.faults["cpu", 4] = "differ"
    _, lines, runs = bench(BACKENDS, "--repeats=2")
    assert "cpu topk 4 cpu 5/4/12 4.0 4.00x 4.00 15 2.2 1 DIFFER" in lines
    assert "TEXTS DIFFER: cpu topk 4 and plain decoding, on questions ['two']" in lines
    assert not any(line.startswith("Every text") for line in lines)
    assert runs["cpu topk 4"]["differing_questions"] == ["two"]
    assert runs["cpu topk 1"]["differing_questions"] == []


def test_a_planned_tree_shows_as_auto(servers, bench):
    servers.faults["cpu", 4] = "planned"
    _, lines, _ = bench(BACKENDS)
    assert any(line.startswith("cpu topk 4 cpu auto ") for line in lines)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("launch", "It did not start."),
        ("refuse", "Question 'two': The server answered 400: too long"),
        ("error", "Question 'two': the worker died"),
        ("cut", "Question 'two': The server's answer broke off."),
    ],
)
def test_a_failing_server_does_not_cost_the_others_their_results(servers, bench, fault, message):
    servers.faults["cpu", 1] = fault
    status, lines, runs = bench(BACKENDS)
    assert status == 1
    assert lines[-1] == f"FAILED: cpu topk 1: {message}"
    assert runs["cpu topk 1"]["speedup"] is None
    assert runs["cpu topk 4"]["speedup"] == runs["triton topk 4"]["speedup"] == 4


def test_plain_decoding_is_not_started_if_the_draft_is_unusable(servers, bench):
    servers.faults["cpu", 4] = servers.faults["cpu", 1] = "launch"
    with pytest.raises(LaunchError, match="cpu topk 4: It did not start"):
        bench(CPU_TREES)
    assert servers.launched == [("cpu", 4), ("cpu", 1)]


@pytest.mark.parametrize("fault", ["big", "cramped", "spin", "starved"])
def test_a_server_that_cannot_share_the_machine_gets_it_alone(servers, bench, fault):
    servers.faults["cpu", 1] = fault
    status, lines, runs = bench(CPU_TREES)
    assert (status, runs["cpu topk 1"]["speedup"], runs["cpu topk 4"]["speedup"]) == (0, 2, 4)
    assert servers.asked[-3:].count((1, "two", 1)) == 1
    assert (4, "two", 2) in servers.asked  # the other two still take turns
    assert any(line.startswith("NOTE: cpu topk 1 ran alone") for line in lines)


def test_no_more_are_launched_at_once_than_fit(servers, bench):
    servers.memory = 2.5 * GB
    status, lines, runs = bench(CPU_TREES)
    assert (status, runs["cpu topk 4"]["speedup"]) == (0, 4)
    assert [num_up for _, _, num_up in servers.asked] == [2, 2, 2, 2, 1, 1]
    assert "NOTE: cpu plain ran after the others, for lack of memory." in lines


@pytest.fixture
def journal(servers, bench, tmp_path):
    """Of a run whose first server failed on its second prompt, and that can therefore go on."""
    servers.faults["cpu", 4] = "refuse"
    assert bench(CPU_TREES)[0] == 1
    servers.faults.clear()
    servers.asked.clear()
    return tmp_path / "out.json.journal"


def test_the_same_command_goes_on_and_then_starts_afresh(servers, bench, journal):
    status, _, runs = bench(CPU_TREES)
    assert (status, runs["cpu topk 4"]["speedup"], servers.asked) == (0, 4, [(4, "two", 1)])
    assert not journal.exists()
    bench(CPU_TREES)
    assert len(servers.asked) == 1 + 6


def test_a_journal_of_other_work_is_refused_and_kept(bench, journal):
    stored = journal.read_text()
    with pytest.raises(LaunchError, match=r"out\.json\.journal is from another command: alula"):
        bench(BACKENDS)
    for text, cause in [
        (stored.replace('"two"', '"2"'), "other prompts"),
        (stored.replace('"format_version":1', '"format_version":2'), "format_version"),
        (stored[:-9], "no journal of this version"),
    ]:
        journal.write_text(text)
        with pytest.raises(LaunchError, match=rf"out\.json\.journal .*{cause}"):
            bench(CPU_TREES)
        assert journal.read_text() == text


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
