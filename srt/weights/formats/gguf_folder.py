"""Makes a GGUF model look like any other: a cached folder with its tokenizer, an index of its
tensors, and a config.json that keeps GGUF's own keys. The weights stay where they are."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import msgspec
import numpy as np

from srt.errors import LaunchError
from srt.utils.files import cache_folder, write_atomically
from srt.weights.formats.gguf_header import read_header
from srt.weights.formats.gguf_index import (
    INDEX_FILE,
    NAMES_FILE,
    ROPE_DIVISORS,
    TOKENIZER_REFUSAL_FILE,
)
from srt.weights.formats.gguf_tokenizer import Vocabulary, tokenizer_files
from srt.weights.formats.stored import StoredTensor
from srt.weights.settings_files import Settings

logger = logging.getLogger(__name__)

_VERSION = 7  # part of a folder's name: raise it when the same file would give other contents
_CHECKSUMS_FILE = "checksums.json"
_UNAPPLIED_FILE = "unapplied-sampling.txt"
# Not `general.base_model`, which in a fine-tune is its parent.
_NAME_KEYS = ("general.name", "general.source.repo_url", "general.source.huggingface.repository")
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}

_Contents = dict[str, str]  # by file name


def model_folder(files: Sequence[Path]) -> Path:
    """`files`: the model's parts in order, usually one."""
    folder = _cached(files, "model", _describe_model)
    if unapplied := (folder / _UNAPPLIED_FILE).read_bytes().decode():
        logger.info("Of the sampling defaults in %s, not applied: %s", files[0].name, unapplied)
    return folder


def tokenizer_folder(file: Path) -> Path:
    """The file need not hold a model that could be served, or any tensor."""
    return _cached([file], "tokenizer", _describe_tokenizer)


def _cached(files: Sequence[Path], part: str, describe: Callable[[list[Path]], _Contents]) -> Path:
    paths = [path.absolute() for path in files]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    cache = cache_folder() / "gguf"
    folder = cache / _checksum(repr((_VERSION, part, stamps)).encode())
    if _is_intact(folder):
        return folder
    logger.info("Reading the header of %s", paths[0].name)
    contents = {name: text.encode() for name, text in describe(paths).items()}
    checksums = {name: _checksum(content) for name, content in contents.items()}
    try:
        # Two servers that do this at once write the same bytes. The checksums come last.
        for name, content in {**contents, _CHECKSUMS_FILE: msgspec.json.encode(checksums)}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content, durable=False)
    except (OSError, LaunchError) as error:
        raise LaunchError(
            f"Cannot write to {cache}: {error.__cause__ or error}. "
            "Set XDG_CACHE_HOME to another folder."
        ) from error
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        listed = msgspec.json.decode((folder / _CHECKSUMS_FILE).read_bytes(), type=dict[str, str])
        found = {name: _checksum((folder / name).read_bytes()) for name in listed}
    except (OSError, ValueError, msgspec.DecodeError):
        return False
    return bool(listed) and found == listed


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _describe_model(files: list[Path]) -> _Contents:
    headers = [read_header(path) for path in files]
    metadata = headers[0].metadata
    prefixes = ("general.architecture", f"{metadata.get('general.architecture')}.")
    config = {key: value for key, value in metadata.items() if key.startswith(prefixes)}
    index = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if divisors := index.pop(ROPE_DIVISORS, None):
        config[ROPE_DIVISORS] = _read_floats(divisors)
    try:
        generation_config = _generation_config(metadata)
    except (ValueError, TypeError) as error:
        raise LaunchError(f"{files[0]} is not supported: {error}.") from error
    sampling = (key for key in metadata if key.startswith("general.sampling."))
    return _tokenizer_or_refusal(files[0], metadata) | {
        "config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(generation_config, indent=2),
        INDEX_FILE: msgspec.json.encode(index).decode(),
        NAMES_FILE: "\n".join(str(metadata[key]) for key in _NAME_KEYS if key in metadata),
        _UNAPPLIED_FILE: ", ".join(key for key in sampling if key not in _SAMPLING.values()),
    }


def _read_floats(tensor: StoredTensor) -> list[float]:
    stored = np.fromfile(tensor.file, np.uint8, tensor.size, offset=tensor.offset)
    return list(gguf.dequantize(stored, gguf.GGMLQuantizationType[tensor.type]).tolist())


def _generation_config(metadata: Settings) -> Settings:
    # For llama.cpp, a temperature or a top_k below 0 means what 0 does.
    config = {ours: max(metadata[key], 0) for ours, key in _SAMPLING.items() if key in metadata}
    if metadata.get("general.sampling.penalty_last_n") == 0:
        config.pop("repetition_penalty", None)
    if config:
        config["do_sample"] = True
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        config["suppress_tokens"] = suppressed
    return config | {"eos_token_id": Vocabulary(metadata).end_ids() or None}


def _describe_tokenizer(files: list[Path]) -> _Contents:
    return _tokenizer_or_refusal(files[0], read_header(files[0]).metadata)


def _tokenizer_or_refusal(path: Path, metadata: Settings) -> _Contents:
    """The refusal waits until the tokenizer is asked for, since another may be given."""
    try:
        return tokenizer_files(metadata)
    except (ValueError, TypeError) as error:
        refusal = f"The tokenizer in {path} is not supported: {error}."
    logger.warning("%s", refusal)
    return {TOKENIZER_REFUSAL_FILE: refusal}
