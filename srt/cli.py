"""The `alula` command. A subcommand is imported only when it is run."""

import argparse
import os
import sys
from collections.abc import Callable
from pkgutil import resolve_name

from srt import __version__
from srt.errors import LaunchError
from srt.utils.resources import thread_pool_variables

# name: (a function from the other words to an exit status, summary)
COMMANDS = {
    "serve": ("srt.launch_server:serve", "serve a model over HTTP"),
    "train": ("srt.training.command:main", "train a draft head"),
    "bench": ("srt.bench.command:main", "compare plain and speculative decoding, or any servers"),
    "doctor": ("srt.doctor.command:main", "check the kernels on this machine"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="alula", epilog="`alula COMMAND --help` lists a command's flags."
    )
    parser.add_argument("--version", action="version", version=f"alula {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    os.environ.update(thread_pool_variables())
    return exit_status(lambda: resolve_name(command)(argv[1:]))


def exit_status(command: Callable[[], int | None]) -> int:
    """Runs `command`, and shows its LaunchError as one line."""
    try:
        return command() or 0
    except LaunchError as error:
        print(f"alula: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
