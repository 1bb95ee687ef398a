"""Completes a repository's copy in the Hugging Face cache. A complete one needs no network."""

import glob
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from srt.errors import LaunchError
from srt.weights.download_log import bar_class
from srt.weights.pinned import UNASKED, pinned_copy

logger = logging.getLogger(__name__)
# We ask for no file to get a repository's list, and name a missing one ourselves.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)

# Given the files that a folder has so far, those that it must have.
Required = Callable[[Path], list[Path]]

_TEMPLATE = "chat_template.jinja"
# Nearly every repository has these, and answers can go wrong without them.
_EXPECTED = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")


def download(name: str, revision: str | None, optional: Sequence[str], required: Required) -> Path:
    """The copy's folder, with those of the files that the repository has. `optional`: patterns."""
    if unasked := UNASKED.get():
        return unasked.fetch(name, revision)

    def snapshot(**options: Any) -> Path:
        options |= {"revision": revision, "tqdm_class": bar_class(name)}
        return Path(huggingface_hub.snapshot_download(name, **options))

    cached = None
    try:
        with suppress(FileNotFoundError):
            cached = snapshot(ignore_patterns="*", local_files_only=True)
        if cached and not _lacking(name, cached, optional, required):
            return cached
        copy = pinned_copy(name) if revision is None else None
        if copy and not _lacking(name, copy, optional, required):
            return copy
        logger.info("Downloading %s", name)
        folder = snapshot(allow_patterns=[*optional])
        if (listing := _listing(name, folder)) is None:  # the client has fallen back on the cache
            raise ConnectionError("the hub did not list its files")
        # Only the index, which has just come, names the shards.
        lacking = _lacking(name, folder, optional, required)
        shards = [glob.escape(file) for file in lacking if file in listing]
        return snapshot(allow_patterns=[*optional, *shards]) if shards else folder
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
    except LaunchError:
        raise
    except Exception as error:  # network errors come from whichever HTTP library the hub uses
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")

    message = f"Cannot download {name}: {cause}. Check the name and the network, or give a folder."
    if cached is None or not (lacking := _lacking(name, cached, optional, required)):
        raise LaunchError(message)
    if lacking == [_TEMPLATE] and _listing(name, cached) is None:
        return cached  # base models have none, and without one a chat is refused
    raise LaunchError(f"{message} The copy in {cached} lacks {', '.join(lacking)}.")


def list_files(
    name: str, revision: str | None, are_enough: Callable[[list[str]], bool]
) -> list[str]:
    """The repository's files. The hub is asked unless those that the cache knows are enough."""

    def known(folder: Path) -> list[str]:
        return _listing(name, folder) or [str(it.relative_to(folder)) for it in folder.rglob("*")]

    def required(folder: Path) -> list[Path]:
        return [] if are_enough(known(folder)) else [folder / "such a file"]

    return known(download(name, revision, (), required))


def _lacking(name: str, folder: Path, optional: Sequence[str], required: Required) -> list[str]:
    """Files that are required, or that the repository has, or that it may well have."""
    if (listing := _listing(name, folder)) is None:
        listing = _likely_files(name, folder)
    wanted = [os.path.relpath(path, folder) for path in required(folder)]
    wanted += [it for it in listing if any(fnmatchcase(it, pattern) for pattern in optional)]
    return [file for file in dict.fromkeys(wanted) if not (folder / file).exists()]


def _listing(name: str, folder: Path) -> list[str] | None:
    """The repository's files. Programs that fetch them one by one leave no such list."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [it.path for it in huggingface_hub.get_cached_repo_tree(name, **_commit(folder))]
    return None


def _likely_files(name: str, folder: Path) -> list[str]:
    """Less those for which the cache remembers that the hub answered 404."""
    config = folder / "tokenizer_config.json"
    has_template = config.exists() and b'"chat_template"' in config.read_bytes()
    likely = _EXPECTED if has_template else (*_EXPECTED, _TEMPLATE)
    look_up, commit = huggingface_hub.try_to_load_from_cache, _commit(folder)
    return [
        it for it in likely if look_up(name, it, **commit) is not huggingface_hub._CACHED_NO_EXIST
    ]


def _commit(folder: Path) -> dict[str, Any]:
    return {"revision": folder.name, "cache_dir": folder.parents[2]}
