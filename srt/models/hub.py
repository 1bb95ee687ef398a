"""Finds a model's files: in a folder, in the local cache, or on the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path

from srt.errors import LaunchError
from srt.models.formats.gguf_index import read_index

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_INDEX = "model.safetensors.index.json"
_SAFETENSORS, _PICKLED = "model*.safetensors", "pytorch_model.bin"

_Needed = Callable[[Path], list[Path]]  # the files that a complete folder has


class _Incomplete(LaunchError):
    pass


def fetch_model(name: str, revision: str | None = None) -> Path:
    """The folder that holds `name`'s config, tokenizer and weights."""
    if _is_gguf(name):
        return _fetch_gguf(name, revision)
    patterns = [*_TOKENIZER_FILES, _SAFETENSORS]
    return _fetch(name, revision, patterns, lambda at: [at / "config.json", *weight_files(at)])


def fetch_head(name: str, revision: str | None = None) -> Path:
    """The folder that holds a draft head's config and weights."""

    def needed(folder: Path) -> list[Path]:
        return [folder / "config.json", *head_files(folder)]

    if _is_gguf(name):
        return _fetch_gguf(name, revision)
    patterns = [*_TOKENIZER_FILES, _SAFETENSORS]
    try:
        return _fetch(name, revision, patterns, needed)
    except _Incomplete:  # many repositories hold both formats, and one is enough
        return _fetch(name, revision, [*patterns, _PICKLED], needed)


def fetch_tokenizer(name: str, revision: str | None = None) -> Path:
    if _is_gguf(name):
        return _fetch_gguf(name, revision)
    return _fetch(name, revision, _TOKENIZER_FILES, lambda at: [at / "tokenizer_config.json"])


def fetch_file(name: str, revision: str | None = None) -> Path:
    """A local file, or one on the hub, named as OWNER/REPOSITORY/FILE."""
    path = Path(name).expanduser()
    if path.is_file():
        if revision:
            raise LaunchError(f"A revision ({revision}) applies to hub files, and {name} is local.")
        return path
    if path.exists() or name.startswith(("/", ".", "~")) or name.count("/") != 2:
        raise LaunchError(f"{name} is not a file. Give its path, or OWNER/REPOSITORY/FILE.")
    repository, _, file = name.rpartition("/")
    return _fetch(repository, revision, [file], lambda at: [at / file]) / file


def head_files(folder: Path) -> list[Path]:
    """As `weight_files`, but many published heads come only as PyTorch's own format."""
    if read_index(folder) is not None:  # GGUF, which is never a head
        return []
    files = weight_files(folder)
    return [folder / _PICKLED] if not files[0].exists() and (folder / _PICKLED).exists() else files


def weight_files(folder: Path) -> list[Path]:
    """The files that the checkpoint in `folder` should have."""
    if (gguf_index := read_index(folder)) is not None:
        return sorted({Path(entry.file) for entry in gguf_index.values()})
    index = folder / _INDEX
    if not index.exists():
        return [folder / "model.safetensors"]
    try:
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / shard for shard in sorted(shards)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LaunchError(f"{index} is not a safetensors index: {error!r}") from error


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).expanduser().is_dir()


def _fetch_gguf(name: str, revision: str | None) -> Path:
    from srt.models.formats.gguf_folder import folder_for  # slow to import

    names = [name]
    if part := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", name):
        numbers = range(1, max(int(part[2]), 1) + 1)
        names = [f"{part[1]}-{number:05}-of-{part[2]}{part[3]}" for number in numbers]
    return folder_for([fetch_file(each, revision) for each in names])


def _fetch(name: str, revision: str | None, patterns: list[str], needed: _Needed) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise LaunchError(f"{name} is not a folder. Give a model's folder or its hub name.")
        folder = _download(name, revision, patterns, needed)
    elif revision:
        raise LaunchError(f"A revision ({revision}) applies to hub models, and {name} is a folder.")
    if missing := _missing_files(folder, needed):
        raise _Incomplete(f"{name} has no {', '.join(missing)}.{_cure(name, folder, missing)}")
    return folder


def _cure(name: str, folder: Path, missing: list[str]) -> str:
    if _is_gguf(missing[0]):
        return " Check the spelling against the repository's list of files."
    if files := sorted(folder.glob("*.gguf")):
        return f" For GGUF, name the file: {name.rstrip('/')}/{files[0].name}"
    if name.lower().endswith("gguf"):
        return f" For GGUF, name one of its files: {name}/FILE.gguf"
    if "model.safetensors" in missing:
        return " Weights must be in safetensors or GGUF."
    return " If a download was interrupted, fetch it again."


def _missing_files(folder: Path, needed: _Needed) -> list[str]:
    return [path.name for path in needed(folder) if not path.exists()]


def _download(name: str, revision: str | None, patterns: list[str], needed: _Needed) -> Path:
    from huggingface_hub import errors, snapshot_download

    def snapshot(offline: bool) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                local_files_only=offline,
            )
        )

    try:
        # A complete copy in the cache starts at once, and with no network.
        try:
            if not _missing_files(cached := snapshot(offline=True), needed):
                return cached
        except FileNotFoundError:
            pass
        logger.info("Downloading %s", name)
        return snapshot(offline=False)
    except errors.GatedRepoError as error:
        raise LaunchError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise LaunchError(
            f"{name} has no revision {revision}. Give a branch, a tag or a commit of it."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise LaunchError(
            f"{name} is neither a folder nor a model on the hub. Check the spelling. If it is "
            "private, run `hf auth login`."
        ) from error
    except Exception as error:  # network errors come from whichever HTTP library the hub uses
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LaunchError(
            f"Cannot download {name}: {cause}. Check the name and the network, or give a folder."
        ) from error
