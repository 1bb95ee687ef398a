"""Other servers' flags for drafts: put into our terms, or refused with ours named."""

import argparse
import logging
from typing import Annotated, Any

import msgspec

from srt.args.server_args import AUTO, OFF
from srt.args.values import COUNT, MAX_COUNT, MODEL, Choice, Flag, Value, flag_names
from srt.errors import LaunchError
from srt.speculative.drafters import DRAFTERS

logger = logging.getLogger(__name__)

_KEY_ADVICE = {  # for --speculative-config
    "disable_by_batch_size": "Leave it out: the server decides each round how much to draft.",
    "quantization": "Use --speculative-draft-model-quantization.",
    "speculative_token_tree": "Use --speculative-num-steps, --speculative-eagle-topk and "
    "--speculative-num-draft-tokens.",
}

_VLLM_METHODS = {
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "draft_model": "STANDALONE",
    "ngram": "NGRAM",
    **dict.fromkeys(("mtp", "qwen3_next_mtp", "qwen3_5_mtp"), "MTP"),
    "dflash": "DFLASH",
}
_NGRAM_MODELS = ("[ngram]", "ngram")  # vLLM takes these in place of a draft's path
_SPEC_TYPES = {
    "none": OFF,
    "draft-dflash": "DFLASH",
    "draft-simple": "STANDALONE",
    "draft-eagle3": "EAGLE3",
    "draft-mtp": "MTP",
    **{f"ngram-{kind}": "NGRAM" for kind in ("simple", "cache", "map-k", "map-k4v", "mod")},
}

_Count = Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]


class _VllmConfig(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: _Count | None = None
    prompt_lookup_min: _Count | None = None
    prompt_lookup_max: _Count | None = None
    max_model_len: _Count | None = None
    draft_tensor_parallel_size: _Count | None = None


def _vllm_config(text: str) -> _VllmConfig:
    try:
        settings = msgspec.json.decode(text, type=dict[str, Any])
        config = msgspec.convert(settings, _VllmConfig)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(f"{error}.") from error
    known = _VllmConfig.__struct_fields__
    for key, value in settings.items():
        if key not in known and value is not None:
            advice = _KEY_ADVICE.get(key, f"The keys are {', '.join(known)}.")
            raise argparse.ArgumentTypeError(f"{key!r} is not supported. {advice}")
    if config.method not in (None, *_VLLM_METHODS):
        raise argparse.ArgumentTypeError(
            f"the method {config.method!r} is not supported. "
            f"Choose from {', '.join(_VLLM_METHODS)}."
        )
    if not (config.method or config.model):
        raise argparse.ArgumentTypeError("give a method or a model.")
    return config


FOREIGN_FLAGS = {
    "speculative_config": Flag(
        "vLLM's", Value("JSON", _vllm_config), heading="for drafts, of other servers"
    ),
    "speculative_model": Flag(
        "any draft, or [ngram]", MODEL, aliases=["-md", "--model-draft", "--spec-draft-model"]
    ),
    "spec_type": Flag("llama.cpp's", Choice(*_SPEC_TYPES)),
    "num_speculative_tokens": Flag(
        "a chain of N drafts", COUNT, aliases=["--spec-draft-n-max", "--draft-max", "--draft"]
    ),
    "speculative_adaptive": Flag("in force unless a tree is given"),
    "speculative_ngram_max_bfs_breadth": Flag("NGRAM's --speculative-eagle-topk", COUNT),
    "speculative_dflash_block_size": Flag("DFLASH: a chain of N - 1 drafts", COUNT),
}


def translate_drafter(given: dict[str, Any]) -> None:
    """Rewrites the flags that say what drafts."""
    if config := given.pop("speculative_config", None):
        fields = {
            "speculative_model": config.model,
            "speculative_draft_model_revision": config.revision,
            "num_speculative_tokens": config.num_speculative_tokens,
            "speculative_ngram_min_match": config.prompt_lookup_min,
            "speculative_ngram_max_match": config.prompt_lookup_max,
            "speculative_max_model_len": config.max_model_len,
            # vLLM's command lines give a size for n-grams too, which have no model.
            "speculative_draft_tensor_parallel_size": (
                None
                if config.method == "ngram" or config.model in _NGRAM_MODELS
                else config.draft_tensor_parallel_size
            ),
        }
        for field, value in fields.items():
            if value is not None:
                _set(given, field, value, "--speculative-config")

    methods = set()
    if config and config.method:
        methods.add(_VLLM_METHODS[config.method])
    if spec_type := given.pop("spec_type", None):
        methods.add(_SPEC_TYPES[spec_type])
    if (model := given.pop("speculative_model", None)) in _NGRAM_MODELS:
        methods.add("NGRAM")
    elif model is not None:
        _set(given, "speculative_draft_model_path", model, "--speculative-model")
    if len(methods) > 1:
        raise LaunchError(f"The flags ask for {' and '.join(sorted(methods))}. Choose one.")
    if methods:
        # Not an error, since a wrapper may put a default algorithm first.
        method = methods.pop()
        if (ours := given.get("speculative_algorithm", method)) not in (method, AUTO):
            logger.warning("Using %s, not --speculative-algorithm %s", method, ours)
        given["speculative_algorithm"] = method


def translate_tree(given: dict[str, Any]) -> None:
    """Rewrites the flags that shape the tree, whose meaning depends on the algorithm."""
    _translate_block(given)
    is_ngram = given.get("speculative_algorithm") in DRAFTERS
    if breadth := given.pop("speculative_ngram_max_bfs_breadth", None):
        source = "--speculative-ngram-max-bfs-breadth"
        if not is_ngram:
            raise LaunchError(f"{source} is for NGRAM. Use --speculative-eagle-topk.")
        _set(given, "speculative_eagle_topk", breadth, source)
    if length := given.pop("num_speculative_tokens", None):
        source = f"A chain of {length} speculative tokens"
        _set(given, "speculative_num_steps", length, source)
        _set(given, "speculative_eagle_topk", 1, source)
        if not is_ngram:  # whose chains are shorter where little matches
            _set(given, "speculative_num_draft_tokens", length + 1, source)


def _translate_block(given: dict[str, Any]) -> None:
    """SGLang gives DFlash a block size, with the root, and always has 1 for its steps and topk."""
    flag, is_dflash = "--speculative-dflash-block-size", given["speculative_algorithm"] == "DFLASH"
    if size := given.pop("speculative_dflash_block_size", None):
        if not is_dflash:
            raise LaunchError(f"{flag} is for --speculative-algorithm DFLASH.")
        _set(given, "speculative_num_draft_tokens", size, flag)
    size = given.get("speculative_num_draft_tokens")
    is_chain = given.get("speculative_num_steps", 1) == given.get("speculative_eagle_topk", 1) == 1
    if is_dflash and size and is_chain:
        if size < 2:
            raise LaunchError("DFlash's block counts the root, so give at least 2.")
        given |= {"speculative_num_steps": size - 1, "speculative_eagle_topk": 1}


def _set(given: dict[str, Any], field: str, value: object, source: str) -> None:
    if given.setdefault(field, value) != value:
        raise LaunchError(
            f"{source} means {flag_names(field)} {value}, and another flag gives {given[field]}."
        )
