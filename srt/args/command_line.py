"""Parses the words of a command line, and spells named values as such words. No I/O is done."""

import argparse
import itertools
import json
import re
from typing import Any, NoReturn

from srt.args import unknown_flags
from srt.args.foreign_flags import FOREIGN_FLAGS
from srt.args.pasted_flags import IN_FORCE_FLAGS, PASTED_FLAGS
from srt.args.server_args import SERVER_FLAGS
from srt.args.sglang_flags import IGNORED_FLAGS, SGLANG_FLAGS
from srt.args.values import FILE, Flag, flag_names
from srt.errors import LaunchError

_CONFIG = Flag("flags in YAML; the command line wins", FILE)
_OTHERS = FOREIGN_FLAGS | PASTED_FLAGS | SGLANG_FLAGS | IGNORED_FLAGS
_FLAGS = {"config": _CONFIG} | SERVER_FLAGS | _OTHERS
SPELLINGS = {it: flag for name, flag in _FLAGS.items() for it in (flag_names(name), *flag.aliases)}
_TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def parse_words(words: list[str]) -> dict[str, Any]:
    """The values of the flags that are given, by field. ServerArgs alone holds the defaults."""
    words = [re.sub(r"^--[\w-]+", lambda it: it[0].replace("_", "-"), word) for word in words]
    unknown_flags.refuse_unknown_flags(words, SPELLINGS)
    parsed, strays = _parser().parse_known_args(words)
    # None is another server's way to ask for the default.
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    # A stray word is the model, unless it may be a key, which an error would then show.
    if strays and "model_path" not in given:
        before = itertools.takewhile(strays[0].__ne__, words)
        if not unknown_flags.may_hold_a_key([*before]):
            given["model_path"] = strays.pop(0)
    unknown_flags.refuse_stray_words(strays, words)
    if empty := [name for name, value in given.items() if value in ([], [[]])]:
        raise LaunchError(f"{flag_names(*empty)}: `--` is no value.")  # argparse drops it
    return given


def option_words(name: str, value: Any) -> list[str]:
    """An entry of a config file, or an Engine's keyword. None leaves the flag out."""
    word = flag_names(name)
    if (flag := SPELLINGS.get(word)) is None:  # a name is never taken for a prefix
        raise unknown_flags.not_supported([unknown_flags.describe(word, SPELLINGS)])
    if flag.never_empty and value in (None, "", [], ()):
        raise LaunchError(f"{word} is empty. Give a value, or leave it out.")
    if value is None:
        return []
    if flag.value is None:
        if (is_on := _TRUTH.get(str(value).lower())) is None:
            raise LaunchError(f"{word} is a switch. Give true or false.")
        return [word] if is_on else []
    if isinstance(value, list | tuple):
        if not flag.many:
            raise LaunchError(f"{word} takes one value, not a list.")
        if any(item is None or isinstance(item, list | tuple | dict) for item in value):
            raise LaunchError(f"{word} has an item that is empty, or is no plain value.")
        return [f"{word}={item}" for item in value]
    if isinstance(value, dict):
        if flag.never_empty:
            raise LaunchError(f"{word} takes no mapping.")
        try:
            value = json.dumps(value)
        except (TypeError, ValueError) as error:
            raise LaunchError(f"{word}: {error}.") from error
    return [f"{word}={value}"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes a value that it cannot place, which may be a key.
        message = re.sub(r"(?s)=.*(?= could match )|(?<=ignored explicit argument) .*", "", message)
        raise LaunchError(message.removeprefix("argument "))

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """The flags of which this is a prefix."""
        exact = [word for word, flag in SPELLINGS.items() if flag.exact]
        return [it for it in super()._get_option_tuples(option_string) if it[1] not in exact]


def _parser() -> _Parser:
    parser = _Parser(
        prog="alula serve",
        usage="%(prog)s MODEL [flags]",
        description="Serve a model over the OpenAI API. Most flags may be cut to a unique prefix.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    for name, flag in _FLAGS.items():
        if flag.heading:
            add = parser.add_argument_group(flag.heading).add_argument
        summary = (
            argparse.SUPPRESS if name in IGNORED_FLAGS or name in IN_FORCE_FLAGS else flag.help
        )
        options = _argparse_options(flag)
        add(flag_names(name), *flag.aliases, dest=flag.field or name, help=summary, **options)
    return parser


def _argparse_options(flag: Flag) -> dict[str, Any]:
    if flag.value is None:
        return {"action": "store_true"}
    options = {"type": flag.value, "metavar": flag.value.metavar}
    if flag.may_be_bare:
        return options | {"nargs": "?", "const": "on"}
    if flag.many:
        return options | {"action": "extend", "nargs": "+"}
    return options | {"action": "append" if flag is _CONFIG else "store"}
