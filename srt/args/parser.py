"""Makes checked ServerArgs from all their sources. Nothing heavy is imported, so errors are quick.

Parsing and resolving do no I/O. The environment, config files and the draft are read around them.
"""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import msgspec

from srt.args.command_line import option_words, parse_words
from srt.args.config_file import read_config
from srt.args.pasted_flags import translate_pasted_flags
from srt.args.server_args import SECRET_FIELDS, ServerArgs
from srt.args.sglang_flags import drop_ignored_flags, translate_graph_flags
from srt.args.speculative import resolve_speculative_flags
from srt.args.values import flag_names
from srt.distributed.topology import check_topology
from srt.errors import LaunchError

KEY_VARIABLES = {f"ALULA_{name.upper()}": flag_names(name) for name in SECRET_FIELDS}


def parse_flags(
    argv: list[str],
    environment: MutableMapping[str, str] | None = None,
    default_algorithm: str | None = None,
) -> ServerArgs:
    """environment: gives the keys that no flag does, and loses them
    default_algorithm: where no flag says how to speculate
    """
    from_argv = parse_words(argv)
    # Each source replaces what the earlier ones gave, lists too.
    given = _take_keys(environment or {})
    for path in from_argv.pop("config", []):
        given |= read_config(Path(path))
    args = _resolve(given | from_argv, default_algorithm)
    if (draft := args.speculative_draft_model_path) and not args.speculative_algorithm:
        algorithm = _detect_algorithm(args, draft)
        return msgspec.structs.replace(args, speculative_algorithm=algorithm)
    return args


def parse_options(options: Mapping[str, Any]) -> ServerArgs:
    """The flags as keywords: `{"tp_size": 2}` is `--tp-size 2`."""
    return parse_flags([word for item in options.items() for word in option_words(*item)])


def _take_keys(environment: MutableMapping[str, str]) -> dict[str, Any]:
    """They leave `environment`, so that no child process inherits them."""
    given: dict[str, Any] = {}
    for variable, flag in KEY_VARIABLES.items():
        if variable in environment:
            try:
                given |= parse_words([f"{flag}={environment.pop(variable)}"])
            except LaunchError as error:
                raise LaunchError(str(error).replace(flag, variable)) from None
    return given


def _resolve(given: dict[str, Any], default_algorithm: str | None) -> ServerArgs:
    """Puts other servers' flags into our terms, and refuses flags that do not go together."""
    if not given.get("model_path"):
        raise LaunchError(
            "--model-path is required, or `alula serve MODEL`: a folder, or a hub name."
        )
    translate_pasted_flags(given)
    drop_ignored_flags(given)
    translate_graph_flags(given)
    resolve_speculative_flags(given, default_algorithm)
    args = msgspec.convert(given, ServerArgs)  # which passes over the flags that have no field
    shortest, longest = args.speculative_ngram_min_match, args.speculative_ngram_max_match
    if shortest > longest:
        raise LaunchError(
            f"--speculative-ngram-min-match is {shortest}, "
            f"more than --speculative-ngram-max-match, which is {longest}."
        )
    check_topology(args)
    return args


def _detect_algorithm(args: ServerArgs, draft: str) -> str:
    if draft == args.model_path:  # as SGLang's users name its MTP head
        from srt.models.config import load_model_config

        return "EAGLE" if load_model_config(draft, args.revision).mtp_layers else "STANDALONE"
    # These are slow to import, and few command lines need them.
    from srt.models.heads.folder import is_head
    from srt.weights.hub import fetch_head, is_gguf

    if is_gguf(draft):
        return "STANDALONE"
    folder = fetch_head(draft, args.speculative_draft_model_revision)
    return "EAGLE" if is_head(folder) else "STANDALONE"
