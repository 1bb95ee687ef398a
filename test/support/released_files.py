"""The tiny models, heads and work folder of fixtures/releases, for tests of what is on disk."""

import os
import shutil
from pathlib import Path

from srt.cli import main

RELEASES = Path(__file__).parents[1] / "fixtures/releases"


def enter_a_copy(tmp_path, monkeypatch):
    """Their names are relative, so the copy becomes the working folder."""
    monkeypatch.chdir(shutil.copytree(RELEASES, tmp_path / "releases"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def train(flags):
    """The exit status of the command that made `unfinished-1`, with `flags` taking precedence."""
    usual = "--model-path target --device cpu --data texts.jsonl --examples 5 --epochs 4"
    return main(f"train {usual} {flags}".split())


def plant(path, content="the user's own"):
    """A Path as `content` is copied."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())


def snapshot(folder):
    """The mode and the content or destination of all that is under `folder`."""

    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

    return {path: (path.lstat().st_mode, content(path)) for path in Path(folder).rglob("*")}
