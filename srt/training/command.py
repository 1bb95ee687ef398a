"""`alula train`: make a draft head for a model."""

import argparse
import math
from pathlib import Path

from srt.args.server_args import LOW_BIT_TYPES
from srt.errors import LaunchError
from srt.training.trainers import TRAINERS
from srt.utils.logs import configure_logging


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "alula train",
        description="Train a draft head. After an interruption the same command goes on where it "
        "stopped, and with more --minutes it trains a finished head further.",
    )
    add = parser.add_argument
    add("--model-path", "--model", required=True, help="the target: a hub name or a folder")
    add(
        "--kind",
        type=str.lower,
        choices=TRAINERS,
        help="default: graft with --sibling, else the first of mtp, graft and eagle3 at hand",
    )
    add(
        "--sibling", help="for a graft: any small model; default: the one that a server drafts with"
    )
    add(
        "--quantization",
        choices=LOW_BIT_TYPES,
        help="of the target that makes the data; default: sym_int8 on a CPU, else none",
    )
    add("--minutes", type=float, default=60, help="to make data and learn (default: %(default)s)")
    add("--output", type=_path, help="the head's folder; default: in ~/.local/share/alula/heads")
    add("--data", type=_path, help="conversations or plain text; default: the target writes some")
    add("--examples", type=int, help="stop making data after this many texts")
    add("--epochs", type=int, help="stop learning after this many passes over them")
    add("--device", choices=("cpu", "xpu", "cuda"), help="default: a GPU if there is one")
    args = parser.parse_args(argv)

    args.kind = args.kind or ("graft" if args.sibling else None)
    if args.kind != "graft" and args.sibling:
        raise LaunchError(f"--sibling is for --kind graft, not {args.kind}.")
    for flag in ("minutes", "examples", "epochs"):
        if (value := vars(args)[flag]) is not None and not 0 < value < math.inf:
            raise LaunchError(f"--{flag} must be a number above 0, not {value}.")
    configure_logging("info")

    # PyTorch, which --help need not wait for
    from srt.model_executor.device import set_threads
    from srt.training.recipe import train_head

    set_threads()
    train_head(args)
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser()
