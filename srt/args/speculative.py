"""Which of the flags for speculation go together."""

import logging
from typing import Any

from srt.args.foreign_flags import translate_drafter, translate_tree
from srt.args.server_args import AUTO, OFF, TREE_FIELDS
from srt.args.values import flag_names
from srt.errors import LaunchError
from srt.speculative.drafters import DRAFTERS

logger = logging.getLogger(__name__)

_MODEL_PREFIXES = ("speculative_draft_", "speculative_token_map", "speculative_online_")


def resolve_speculative_flags(given: dict[str, Any], default_algorithm: str | None) -> None:
    """With a draft's path and no algorithm, the draft's files are left to decide."""
    translate_drafter(given)
    path = given.get("speculative_draft_model_path")
    if path == "":
        raise LaunchError("--speculative-draft-model-path is empty.")
    algorithm = given.pop("speculative_algorithm", default_algorithm)
    others = [name for name in given if "speculative_" in name]
    if algorithm == OFF:
        _refuse(others, f"with --speculative-algorithm {OFF}")
    elif algorithm is None and path is None:
        _refuse(others, "without --speculative-algorithm")
    if given.get("speculative_draft_tensor_parallel_size") == 1:  # which asks for no draft model
        del given["speculative_draft_tensor_parallel_size"]
    if algorithm == OFF or (algorithm == AUTO and path):
        algorithm = None
    elif algorithm == AUTO and "speculative_token_map" in given:
        algorithm = "EAGLE"  # only a head takes one
    given["speculative_algorithm"] = algorithm
    translate_tree(given)

    has_tree = any(name in given for name in TREE_FIELDS)
    if has_tree:
        _refuse(
            _starting(given, "speculative_adaptive"),
            "with a tree or a number of speculative tokens. Leave those out, and the tree adapts",
        )
    if algorithm in DRAFTERS:
        _refuse(_starting(given, *_MODEL_PREFIXES), f"with {algorithm}, which has no draft model")
        _check_ngram_tree(*map(given.get, TREE_FIELDS))
    elif has_tree:
        _refuse(
            _starting(given, "speculative_ngram_"),
            "with a draft model's fixed tree, which takes no n-grams. Leave out the tree flags",
        )
        _resolve_model_tree(given)
    if "speculative_draft_model_revision" in given and path is None:
        raise LaunchError(
            "--speculative-draft-model-revision needs --speculative-draft-model-path."
        )


def _starting(given: dict[str, Any], *prefixes: str) -> list[str]:
    return [name for name in given if name.startswith(prefixes)]


def _refuse(fields: list[str], circumstance: str) -> None:
    if fields:
        raise LaunchError(f"{flag_names(*fields)} cannot be used {circumstance}.")


def _check_ngram_tree(steps: int | None, topk: int | None, nodes: int | None) -> None:
    if nodes == 1:
        raise LaunchError("--speculative-num-draft-tokens counts the root, so give at least 2.")
    if steps and topk and nodes:
        # With two children a node, 32 levels hold any count that a flag can give.
        full = steps + 1 if topk == 1 else sum(topk**depth for depth in range(min(steps, 32) + 1))
        _check_nodes(steps, topk, nodes, full)


def _resolve_model_tree(given: dict[str, Any]) -> None:
    if missing := [name for name in TREE_FIELDS if name not in given]:
        raise LaunchError(
            f"Give all of {flag_names(*TREE_FIELDS)}, or none. Missing: {flag_names(*missing)}."
        )
    steps, topk, nodes = (given[name] for name in TREE_FIELDS)
    drafted = 1 + topk + (steps - 1) * topk**2
    if topk == 1 and nodes != drafted:
        logger.warning(
            "With topk 1, --speculative-num-draft-tokens is steps + 1: using %d, not %d",
            drafted,
            nodes,
        )
        given["speculative_num_draft_tokens"] = drafted
    else:
        _check_nodes(steps, topk, nodes, drafted)


def _check_nodes(steps: int, topk: int, nodes: int, max_nodes: int) -> None:
    if not 2 <= nodes <= max_nodes:
        raise LaunchError(
            f"--speculative-num-draft-tokens is {nodes}. It counts the root, so with {steps} steps "
            f"and topk {topk} it must be from 2 to {max_nodes}."
        )
