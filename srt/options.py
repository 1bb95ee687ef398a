"""Named values, from a config file or an Engine's keywords, as the words of a command line."""

import argparse
import difflib
import json
from collections.abc import Iterable
from typing import Any

from srt.errors import LaunchError

_TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def option_words(name: str, value: Any, parsers: Iterable[argparse.ArgumentParser]) -> list[str]:
    """None leaves a flag out. A name is never taken for the prefix of another."""
    flag = "--" + name.replace("_", "-")
    actions = {
        known: action
        for parser in parsers
        for known, action in parser._option_string_actions.items()
        if action.dest != "help"
    }
    if flag not in actions:
        near = difflib.get_close_matches(flag, actions, 1, cutoff=0.75)
        advice = f"Did you mean {near[0]}?" if near else "`alula serve --help` lists the flags."
        raise LaunchError(f"Not supported: {flag}. {advice}")
    if value is None:
        return []
    if actions[flag].nargs == 0:
        if (is_on := _TRUTH.get(str(value).lower())) is None:
            raise LaunchError(f"{flag} is a switch. Give true or false.")
        return [flag] if is_on else []
    if isinstance(value, list | tuple):
        if actions[flag].nargs != "+":
            raise LaunchError(f"{flag} takes one value, not a list.")
        return [flag, *map(str, value)]
    if isinstance(value, dict):
        try:
            value = json.dumps(value)
        except (TypeError, ValueError) as error:
            raise LaunchError(f"{flag}: {error}.") from error
    return [f"{flag}={value}"]
