"""Fetching models with the real hub client, from a hub that the test runs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from gguf_export import export_gguf
from srt.errors import LaunchError
from srt.models.config import load_model_config
from srt.models.hub import fetch_model
from support.ci_register import register_cpu_ci, run_file
from support.refusals import assert_refused
from support.tiny_models import write_model

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """Has owner/model, owner/model-GGUF and owner/gated."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.asked.append(self.path)
        _, owner, name, action, revision, *rest = (
            self.path.partition("?")[0].removeprefix("/api/models").split("/")
        )
        if name == "gated" and action == "resolve":
            return self.reply(401, error="GatedRepo")
        if owner != "owner" or name not in ("model", "model-GGUF", "gated"):
            return self.reply(401, error="RepoNotFound")
        if revision not in ("main", COMMIT):
            return self.reply(404, error="RevisionNotFound")
        paths = self.server.folder.iterdir()
        files = {it.name: it for it in paths if (it.suffix == ".gguf") == name.endswith("GGUF")}
        if action == "resolve":
            return self.reply(200, files[rest[0]].read_bytes())
        listed = [
            {"type": "file", "path": key, "size": it.stat().st_size, "oid": tag(it.read_bytes())}
            for key, it in files.items()
        ]
        about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
        return self.reply(200, json.dumps(listed if action == "tree" else about).encode())

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{tag(body)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("published"))
    for name in ("one.gguf", "other.gguf"):
        export_gguf(load_model_config(str(folder)), folder / name, "gpt-2")
    return folder


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.asked = published, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    real, address = huggingface_hub.snapshot_download, f"http://127.0.0.1:{server.server_port}"

    def snapshot_download(name, **options):
        return real(name, endpoint=address, cache_dir=tmp_path / "hub", token=False, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield server
    unplug(server)


def unplug(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("owner/modle", ["owner/modle", "spelling"]),
        ("owner/no such", ["owner/no such", "spelling"]),
        ("owner/gated", ["owner/gated is gated", "terms", "hf auth login"]),
        ("owner/model-GGUF", ["owner/model-GGUF/FILE.gguf"]),
        ("owner/model-GGUF/none.gguf", ["no none.gguf", "spelling"]),
    ],
)
def test_names_that_give_no_model(hub, name, said):
    assert_refused(name, *said)


def test_an_unknown_revision(hub):
    with pytest.raises(LaunchError, match="no revision v2"):
        fetch_model("owner/model", "v2")


@pytest.mark.parametrize("name", ["owner/model", "owner/model-GGUF/one.gguf"])
def test_a_cached_model_starts_without_asking_the_hub(hub, name):
    config = load_model_config(name)
    assert hub.asked
    assert not any("other.gguf" in path for path in hub.asked)
    hub.asked.clear()
    assert load_model_config(name) == config
    assert not hub.asked


def test_an_incomplete_copy_is_completed_or_blamed_on_the_network(hub):
    weights = fetch_model("owner/model") / "model.safetensors"
    weights.unlink()
    assert fetch_model("owner/model") == weights.parent
    weights.unlink()
    unplug(hub)
    with pytest.raises(LaunchError, match=r"Cannot download owner/model.*network"):
        fetch_model("owner/model")


def test_no_network_and_no_copy(hub):
    unplug(hub)
    assert_refused("owner/model", "Cannot download owner/model", "network", "give a folder")


def test_cached_weights_that_are_cut_short(hub):
    weights = (fetch_model("owner/model") / "model.safetensors").resolve()
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_refused("owner/model", "model.safetensors", "cut short", f"delete {weights}")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
