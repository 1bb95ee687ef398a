"""Servers that are already running, named by --url."""

import argparse
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from srt.bench.client import OpenAIClient
from srt.errors import LaunchError


class Remote(NamedTuple):
    name: str
    url: str

    @classmethod
    def parse(cls, text: str) -> "Remote":
        """[NAME=]URL. A URL with no path gets /v1."""
        name, url = found.groups() if (found := re.match(r"([^:=]+)=(.*)", text)) else ("", text)
        try:
            parts = urlsplit(url.strip().rstrip("/"))
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        is_plain = is_usable and not (parts.query or parts.fragment)
        if not (is_plain and re.fullmatch(r"[!-~]*", parts.path)):
            raise argparse.ArgumentTypeError(f"{url!r} is not like http://127.0.0.1:8080/v1")
        if "@" in parts.netloc:
            raise argparse.ArgumentTypeError("give the key with --api-key, and not in the URL")
        return cls(
            name or parts.netloc + parts.path.removesuffix("/v1"),
            parts._replace(path=parts.path or "/v1").geturl(),
        )

    def connect(self, settings: argparse.Namespace) -> OpenAIClient:
        client = OpenAIClient(self.url, settings.api_key, settings.model)
        if client.model is None:
            if len(models := client.served_models()) != 1:
                raise LaunchError(f"It lists {len(models)} models. Name one with --model.")
            [client.model] = models
        return client


def parse_settings(flags: list[str]) -> argparse.Namespace:
    """The few of a server's flags that also mean something to a client."""
    parser = argparse.ArgumentParser(prog="alula bench --url", allow_abbrev=False)
    parser.add_argument("--model")
    parser.add_argument("--api-key")
    parser.add_argument("--random-seed", type=int, default=0)
    settings, others = parser.parse_known_args(flags)
    if others:
        flag = others[0].partition("=")[0]  # its value may be a key
        raise LaunchError(f"{flag} cannot be used with --url, which starts no server.")
    if not re.fullmatch(r"[ -~]*", settings.api_key or ""):
        raise LaunchError("--api-key has characters that a header cannot hold.")
    return settings


def without_key(argv: list[str]) -> list[str]:
    """Reports get passed around."""
    return [
        "KEY" if before == "--api-key" else re.sub(r"^--api-key=.*", "--api-key=KEY", word)
        for before, word in zip(["", *argv], argv, strict=False)
    ]
