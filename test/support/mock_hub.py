"""A Hugging Face hub on loopback, for the real client. ROOT/NAME is the repository owner/NAME."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

COMMIT = "1" * 40


class MockHub(HTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.revisions = ["main", COMMIT]
        self.tokens = []  # those that were sent

    def unplug(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def running_hub(root):
    hub = MockHub(root)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.unplug()


def cache_by_hand(repository, cache, files):
    """As programs leave it that fetch files one by one: with no list of the repository's."""
    stored = cache / f"models--owner--{repository.name}"
    (snapshot := stored / "snapshots" / COMMIT).mkdir(parents=True)
    (stored / "refs").mkdir()
    (stored / "refs/main").write_text(COMMIT)
    for file in files:
        (snapshot / file).write_bytes((repository / file).read_bytes())
    return snapshot


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.tokens += self.headers.get_all("Authorization", [])
        if self.path == "/api/agent-harnesses":  # which the client asks for once a day
            return self.reply(404)
        self.server.asked.append(self.path)
        path = unquote(self.path.partition("?")[0]).removeprefix("/api/models")
        _, owner, name, action, revision, *rest = path.split("/")
        repository = self.server.root / name
        if owner != "owner" or not repository.is_dir():
            return self.reply(401, error="RepoNotFound")
        if name == "gated" and action == "resolve":
            return self.reply(401, error="GatedRepo")
        if revision not in self.server.revisions:
            return self.reply(404, error="RevisionNotFound")
        paths = (it for it in repository.rglob("*") if it.is_file())
        files = {str(it.relative_to(repository)): it.read_bytes() for it in paths}
        if action == "resolve":
            found = (file := "/".join(rest)) in files
            return self.reply(200, files[file]) if found else self.reply(404, error="EntryNotFound")
        listed = [
            {"type": "file", "path": key, "size": len(it), "oid": _tag(it)}
            for key, it in files.items()
        ]
        about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
        return self.reply(200, json.dumps(listed if action == "tree" else about).encode())

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{_tag(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def _tag(content):
    return hashlib.sha1(content).hexdigest()
