"""`launch_server`, `python -m srt.launch_server` and `alula serve`."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from srt.args.parser import parse_flags
from srt.args.server_args import AUTO, ServerArgs
from srt.cli import exit_status
from srt.entrypoints.port import claim_port
from srt.errors import LaunchError
from srt.managers.supervision.children import Children
from srt.utils.logs import configure_logging
from srt.utils.resources import thread_pool_variables

if TYPE_CHECKING:
    from starlette.types import ASGIApp


def main(argv: list[str] | None = None) -> int:
    """As in SGLang, it speculates only when a flag says so."""
    return exit_status(lambda: _launch(sys.argv[1:] if argv is None else argv, None))


def serve(argv: list[str]) -> None:
    _launch(argv, AUTO)


def _launch(argv: list[str], default_algorithm: str | None) -> None:
    configure_logging("info")
    args = parse_flags(argv, os.environ, default_algorithm)
    configure_logging(args.log_level)
    os.environ.update(thread_pool_variables(args.threads))
    if args.dp_size > 1:
        _launch_replicas(args)
    else:
        launch_one(args)


def _launch_replicas(args: ServerArgs) -> None:
    if not (find_spec("sglang_router") and find_spec("aiohttp")):
        raise LaunchError("--dp-size needs sglang-router. Run `pip install 'sglang-router<0.4'`.")
    _hide_torch()
    from srt.entrypoints.replicas.supervisor import serve_replicas

    serve_replicas(args)


def launch_one(
    args: ServerArgs, own_guard: "Callable[[ASGIApp, ServerArgs], ASGIApp] | None" = None
) -> None:
    """A server, a replica with its `own_guard`, or a server's part on another node."""
    port = nullcontext() if args.node_rank else claim_port(args.host, args.port)
    with port as listener, Children(args) as children:

        def exit_now(*_: object) -> None:
            # An exception would not do: imports and downloads swallow it, or wait for threads.
            _on_stop_signals(signal.SIG_IGN)
            children.stop()
            os._exit(0)

        _on_stop_signals(exit_now)  # the HTTP server has its own handler while it runs
        try:
            if not args.trust_remote_code:  # a tokenizer's own code may need torch
                _hide_torch()
            if listener is None:
                from srt.managers.supervision.other_node import supervise_ranks

                supervise_ranks(args, children)
            # Each import comes as late as it can, to overlap with the children's work.
            from srt.managers.tokenizer.loading import start_loading

            model = start_loading(args, children)

            from srt.entrypoints import app
            from srt.entrypoints.guards.bodies import guard

            app.serve(args, model, children, listener, own_guard or guard)
        finally:
            _on_stop_signals(signal.SIG_IGN)


def _hide_torch() -> None:
    """transformers imports torch if it can: seconds and hundreds of MB, for no use here."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)  # Python's way to mark a module as absent
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that torch is missing


def _on_stop_signals(handler: "signal._HANDLER") -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


if __name__ == "__main__":
    sys.exit(main())
