"""`alula bench --url`, against a real HTTP server that speaks other servers' dialects."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from srt.bench.command import main
from srt.errors import LaunchError
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=3, suite="base-a-test-cpu")

USAGE = '"usage": {"prompt_tokens": 7, "completion_tokens": 3}'
HELLO = '{"choices": [{"delta": {"content": "Hello"}}]}'
# By the first part of the path.
STREAMS = {
    "v1": f'data: {HELLO}\n\ndata: {{"choices": [], {USAGE}}}\n\ndata: [DONE]\n\n',
    "terse": ': ping\r\n\r\ndata:{"choices":[{"delta":{"reasoning_content":"Hm"}}]}\r\n\r\n'
    f'data:{{{USAGE}}}\r\n\r\ndata:{{"choices":[{{"delta":null}}],"usage":null}}\r\n\r\n',
    "uncounted": f"data: {HELLO}\n\ndata: [DONE]\n\n",
    "unstreamed": f'{{"choices": [], {USAGE}}}',
    "garbled": "data: <html>\n\n",
    "failing": 'data: {"error": "out of \\u001b[2J memory"}\n\n',
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.add((body["model"], self.headers["Authorization"]))
        self.reply(STREAMS[self.path.split("/")[1]])

    def reply(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.asked = ["only"], set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_servers_are_compared_with_the_first(server, tmp_path, capsys):
    output, chart = tmp_path / "out.json", tmp_path / "out.svg"
    urls = [server.url, f"again={server.url}/v1/", f"<b>&={server.url}/terse"]
    flags = [f"--output={output}", f"--chart={chart}", "--per-group=1", "--api-key", "secret"]
    assert main([*flags, *(f"--url={url}" for url in urls)]) == 0
    assert server.asked == {("only", "Bearer secret")}
    assert "secret" not in output.read_text() + capsys.readouterr().out

    runs = json.loads(output.read_text())["runs"]
    assert [run["name"] for run in runs] == [server.url.removeprefix("http://"), "again", "<b>&"]
    assert [len(run["differing_questions"]) for run in runs[1:]] == [0, 6]
    answer = runs[2]["measurement"]["answers"][0]
    assert (answer["text"], answer["prompt_tokens"], answer["completion_tokens"]) == ("Hm", 7, 3)

    svg = ElementTree.parse(chart)
    assert [text.text for text in svg.findall("{*}text")].count("<b>&") == 3
    speeds = [run["measurement"]["decode_speed"] for run in runs]
    bars = [float(bar.get("width")) for bar in svg.findall("{*}rect")[1:4]]
    assert bars == pytest.approx([max(bars) * speed / max(speeds) for speed in speeds], abs=1)


@pytest.mark.parametrize(
    ("dialect", "cause"),
    [
        ("uncounted", "streamed no token counts"),
        ("unstreamed", "streamed no token counts"),
        ("garbled", "not in OpenAI's format"),
        ("failing", r"out of \x1b[2J memory"),
    ],
)
def test_a_server_that_fails_is_named_and_the_others_are_measured(server, capsys, dialect, cause):
    assert main([f"--url=bad={server.url}/{dialect}", f"--url=good={server.url}"]) == 1
    *table, verdict = capsys.readouterr().out.splitlines()
    assert verdict.startswith("FAILED: bad: ")
    assert cause in verdict
    assert any(line.startswith("good") for line in table)


def test_one_of_several_models_must_be_named(server):
    server.models = ["first", "second"]
    with pytest.raises(LaunchError, match=r"lists 2 models\. Name one with --model"):
        main(["--url", server.url])
    assert main(["--url", server.url, "--model", "second"]) == 0
    assert server.asked == {("second", None)}


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
