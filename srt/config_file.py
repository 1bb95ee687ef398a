"""Reads `--config`: a YAML file with a flag on each line."""

from pathlib import Path
from typing import Any

import yaml

from srt.errors import LaunchError
from srt.text_files import read_pieces

_NULL_TAG = "tag:yaml.org,2002:null"


def read_config(path: Path) -> list[tuple[str, Any, str]]:
    """Each entry's name, value and place. No message quotes the file, which may hold the key."""
    text = "".join(read_pieces(path))
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise LaunchError(f"{path} must hold lines such as `model-path: MODEL`.")
        entries: dict[str, tuple[str, Any, str]] = {}
        for key, value in root.value:
            place = f"{path}, line {key.start_mark.line + 1}"
            name = str(key.value).removeprefix("--").replace("_", "-")
            if name in entries:
                raise LaunchError(f"{place}: {name} is given twice.")
            if name == "api-key" and value.value == "":  # a template's variable was not set
                raise LaunchError(f"{place}: api-key is empty. Give a key, or remove the line.")
            entries[name] = (name, _value(loader, value), place)
        return list(entries.values())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LaunchError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise LaunchError(f"{path}: not valid YAML: {cause}.") from None


def _value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """A scalar stays as it was typed: to YAML, the revision 0123 is 83 and the name `no` false."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL_TAG else node.value
    return loader.construct_object(node, deep=True)
