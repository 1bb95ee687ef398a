"""Which servers to compare."""

import argparse
import re
import shlex
import shutil
from typing import Any

import httpx2
import msgspec
from msgspec.structs import asdict, fields, replace

from srt.args.command_line import option_words
from srt.args.parser import parse_flags
from srt.args.server_args import ServerArgs
from srt.args.values import flag_names
from srt.errors import LaunchError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PORT = "{port}"  # in a command
# These go first, so that the user's flags win.
_DEFAULT_FLAGS = [f"--model-path={DEFAULT_MODEL}", "--log-level=warning", "--port=0"]
_ACCESS_FIELDS = ("admin_api_key", "allowed_origins", "allowed_hosts", "trusted_proxies")
_STEPS, _TOPK, _NODES = 5, 4, 12


class Server(msgspec.Struct, frozen=True):
    """One that is running at `url`, or that is launched from our settings or from a command."""

    name: str
    url: str | None = None
    launch: ServerArgs | list[str] = []
    baseline: int | None = None  # the place in the lineup of the server that it is compared with
    is_reference: bool = False  # plain decoding, which is measured only to be compared with


def parse_url(text: str) -> Server:
    """[NAME=]URL. A URL with no path gets /v1."""
    name, address = found.groups() if (found := re.match(r"([^:=]+)=(.*)", text)) else ("", text)
    try:
        url = httpx2.URL(address.strip().rstrip("/"))
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.userinfo:
        raise argparse.ArgumentTypeError("give the key with --api-key, and not in the URL")
    has_address = url.host and (url.port is None or 0 < url.port < 65536)
    if url.scheme not in ("http", "https") or not has_address or url.query or url.fragment:
        raise argparse.ArgumentTypeError(f"{address!r} is not like http://127.0.0.1:8080/v1")
    path = url.path.rstrip("/")
    name = name or url.netloc.decode() + path.removesuffix("/v1")
    return Server(name, str(url.copy_with(path=path or "/v1")))


def parse_setting(text: str) -> tuple[str, list[str]]:
    """NAME=WORDS, which are split as a shell would."""
    name, equals, words = text.partition("=")
    if not (name and equals) or name.startswith("-") or " -" in name:
        raise argparse.ArgumentTypeError("it must begin with a name and =")
    try:
        return name, shlex.split(words)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}") from error


def parse_command(text: str) -> Server:
    name, words = parse_setting(text)
    if PORT not in text or not words:
        raise argparse.ArgumentTypeError(f"{name} must have {PORT} where its port goes")
    if not shutil.which(words[0]):
        raise argparse.ArgumentTypeError(f"{name}: there is no program {words[0]!r}")
    return Server(name, launch=words)


def line_up_given(given: list[Server | tuple[str, list[str]]], flags: list[str]) -> list[Server]:
    """Each is compared with the first. A setting's own flags win over the shared ones."""
    servers = [
        it if isinstance(it, Server) else Server(it[0], launch=_parse(flags + it[1]))
        for it in given
    ]
    return [servers[0], *(replace(server, baseline=0) for server in servers[1:])]


def line_up_default(flags: list[str], backends: list[str]) -> list[Server]:
    """Plain decoding and speculation, on each of the backends if any are listed."""
    args = _parse(flags, "EAGLE" if backends else "auto")  # fixed trees need a model
    if args.speculative_algorithm is None:
        raise LaunchError("With no speculation there is nothing to compare. List a --setting.")
    if not backends:
        speculative = Server(str(args.speculative_algorithm), launch=args, baseline=0)
        return [Server("plain", launch=_plain(args), is_reference=True), speculative]
    if args.attention_backend:
        raise LaunchError("Give --attention-backend or --attention-backends, not both.")
    has_ngram_flags = any(flag.startswith("--speculative-ngram") for flag in to_flags(args))
    if has_ngram_flags and args.speculative_algorithm != "NGRAM":
        raise LaunchError("--attention-backends runs fixed trees, which take no n-gram flags.")
    if args.speculative_eagle_topk == 1:
        raise LaunchError(
            "--attention-backends runs a chain anyway. Give a --speculative-eagle-topk above 1."
        )
    servers: list[Server] = []
    for name in backends:
        servers += _plain_chain_and_tree(replace(args, attention_backend=name), len(servers))
    return servers


def to_flags(args: ServerArgs) -> list[str]:
    """A command line that gives `args`."""
    values = asdict(args)
    given = (field.name for field in fields(args) if values[field.name] != field.default)
    return [word for name in given for word in option_words(name, values[name])]


def _parse(flags: list[str], default_algorithm: str | None = None) -> ServerArgs:
    if any(flag.partition("=")[0] == "--config" for flag in flags):
        raise LaunchError("--config cannot be used: give the bench the flags themselves.")
    args = parse_flags(_DEFAULT_FLAGS + flags, None, default_algorithm)
    if args.api_key or args.dp_size > 1 or args.nnodes > 1:
        raise LaunchError(
            "--api-key, --dp-size and --nnodes cannot be used: the bench starts one server here."
        )
    if access := flag_names(*filter(asdict(args).get, _ACCESS_FIELDS)):
        raise LaunchError(f"{access} cannot be used: the bench is its servers' only client.")
    if (args.host, args.port) != ("127.0.0.1", 0):
        raise LaunchError("--host and --port cannot be used: the bench takes free loopback ports.")
    if args.random_seed is not None:
        raise LaunchError("--random-seed seeds the requests. Give it to the bench, and in full.")
    return args


def _plain(args: ServerArgs) -> ServerArgs:
    defaults: dict[str, Any] = {
        field.name: field.default for field in fields(args) if field.name.startswith("speculative_")
    }
    return replace(args, **defaults)


def _plain_chain_and_tree(args: ServerArgs, place: int) -> list[Server]:
    steps, topk = args.speculative_num_steps or _STEPS, args.speculative_eagle_topk or _TOPK
    tree = replace(
        args,
        speculative_num_steps=steps,
        speculative_eagle_topk=topk,
        speculative_num_draft_tokens=args.speculative_num_draft_tokens or _NODES,
    )
    chain = replace(tree, speculative_eagle_topk=1, speculative_num_draft_tokens=steps + 1)
    return [
        Server(f"{args.attention_backend} plain", launch=_plain(args), is_reference=True),
        Server(f"{args.attention_backend} topk 1", launch=chain, baseline=place),
        Server(f"{args.attention_backend} topk {topk}", launch=tree, baseline=place),
    ]
