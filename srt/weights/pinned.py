"""All that is ever downloaded without being asked for, and how: quickly, or not at all."""

import logging
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from threading import Thread
from time import monotonic
from typing import Any, NamedTuple

from srt.errors import LaunchError

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 3.0  # for the hub's first answer, with the look-up of its name
_STALL_SECONDS = 30.0  # the client reports progress in pieces of 10 MB
_SPARE_DISK = 2  # a download takes at most half of what is free
# Data alone: no code, and no pickles.
_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    "model.safetensors",
)


class Pin(NamedTuple):
    name: str
    commit: str
    licence: str
    megabytes: int  # to download
    num_weights: int

    def __str__(self) -> str:
        return f"{self.name} at {self.commit[:7]} ({self.licence}, {self.megabytes} MB)"


SMOLLM2 = Pin(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    *("Apache-2.0", 271, 134_500_000),
)
QWEN3 = Pin(
    "Qwen/Qwen3-0.6B",
    "c1899de289a04d12100db370d81485cdf75e47ca",
    *("Apache-2.0", 1515, 596_000_000),
)
PINS = {pin.name: pin for pin in (SMOLLM2, QWEN3)}


class Unasked:
    """Finds repositories that the user did not name. It downloads only those of `PINS`."""

    def __init__(self, admit: Callable[[Pin], None] = lambda _: None) -> None:
        """`admit` may raise, to prevent a download."""
        self.downloaded: list[Pin] = []
        self._admit = admit
        self._silence: str | None = None  # a hub that has kept us waiting is not asked again

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """For every fetch in the block, since a head's config can name a further model."""
        token = UNASKED.set(self)
        try:
            yield
        finally:
            UNASKED.reset(token)

    def fetch(self, name: str, revision: str | None) -> Path:
        if (pin := PINS.get(name)) is None or revision not in (None, pin.commit):
            if folder := _cached(name, revision):
                return folder
            flag = f" --revision {revision}" if revision else ""
            raise LaunchError(f"It is used once `hf download {name}{flag}` has fetched it.")
        if folder := pinned_copy(name) or _complete(name, revision):
            return folder
        self._admit(pin)
        try:
            folder = self._download(pin)
        except Exception as error:  # from whichever HTTP library the hub uses, or from the disk
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            cure = f"It is used once `hf download {name}` has fetched it."
            raise LaunchError(f"Cannot download {name}: {cause}. {cure}") from error
        self.downloaded.append(pin)
        return folder

    def _download(self, pin: Pin) -> Path:
        if self._silence:
            raise TimeoutError(self._silence)
        _check_disk(pin)
        download = _Download(pin)
        while not wait([download.folder], timeout=0.1).done:
            if download.gives_up():
                self._silence = f"the hub was silent for {download.patience:g} s"
                raise TimeoutError(self._silence)
        return download.folder.result()


UNASKED: ContextVar[Unasked | None] = ContextVar("unasked", default=None)


class _Download:
    """On a daemon thread, and file by file: no timeout of the client's bounds the look-up of a
    name or its retries, and its pool of threads would hold up the process's exit."""

    def __init__(self, pin: Pin) -> None:
        import huggingface_hub  # slow to import

        self._pin, self._hub = pin, huggingface_hub.HfApi(token=False)
        self._url = partial(huggingface_hub.hf_hub_url, pin.name, _FILES[0])
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE)
        self._blobs = cache / f"models--{pin.name.replace('/', '--')}" / "blobs"
        self._written, self._is_abandoned = self._last_write(), False
        self.folder: Future[Path] = Future()
        self._allow(_ANSWER_SECONDS)
        Thread(target=self._run, name="download", daemon=True).start()

    def gives_up(self) -> bool:
        """Another server may be fetching the same file, while this one waits for its lock."""
        if monotonic() > self._deadline:
            before, self._written = self._written, self._last_write()
            self._is_abandoned = self._written == before
            self._allow(self.patience)
        return self._is_abandoned

    def _last_write(self) -> int:
        with suppress(OSError):
            return max(it.stat().st_mtime_ns for it in [self._blobs, *self._blobs.iterdir()])
        return 0

    def _allow(self, seconds: float) -> None:
        self.patience, self._deadline = seconds, monotonic() + seconds

    def _run(self) -> None:
        try:
            revision = self._revision()
            self._note_progress()
            logger.info("Downloading %s, to draft with", self._pin)
            folders = {self._fetch(file, revision).parent for file in _FILES}
            for folder in folders:
                self._check_commit(folder.name)
            self.folder.set_result(folders.pop())
        except Exception as error:
            self.folder.set_exception(error)

    def _revision(self) -> str:
        """Some mirrors serve only the main branch. These requests are never retried."""
        from huggingface_hub.errors import HfHubHTTPError

        ask = partial(self._hub.get_hf_file_metadata, timeout=_STALL_SECONDS)
        with suppress(HfHubHTTPError):
            ask(url=self._url(revision=self._pin.commit))
            return self._pin.commit
        self._note_progress()
        self._check_commit(ask(url=self._url(revision="main")).commit_hash)
        return "main"

    def _check_commit(self, commit: str | None) -> None:
        if commit != self._pin.commit:
            raise LookupError(f"the hub does not serve its commit {self._pin.commit[:7]}")

    def _note_progress(self) -> None:
        if self._is_abandoned:  # or it would go on behind a server that has no use for it
            raise TimeoutError
        self._allow(_STALL_SECONDS)

    def _fetch(self, file: str, revision: str) -> Path:
        from tqdm.auto import tqdm

        from srt.weights.download_log import bar_class

        note_progress, pin = self._note_progress, self._pin
        base: Any = bar_class(pin.name) or tqdm

        class WatchedBar(base):
            def update(self, n: float | None = 1) -> None:
                note_progress()
                super().update(n)

        note_progress()
        options: dict[str, Any] = {"revision": revision, "tqdm_class": WatchedBar}
        return Path(self._hub.hf_hub_download(pin.name, file, **options))


def pinned_copy(name: str) -> Path | None:
    """Fetched by its commit, it is under no branch's name in the cache."""
    return _complete(name, pin.commit) if (pin := PINS.get(name)) else None


def _complete(name: str, revision: str | None) -> Path | None:
    folder = _cached(name, revision)
    return folder if folder and all((folder / it).exists() for it in _FILES) else None


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError):
        options: dict[str, Any] = {"ignore_patterns": "*", "local_files_only": True}
        return Path(snapshot_download(name, revision=revision, **options))
    return None


def _check_disk(pin: Pin) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(it for it in (cache, *cache.parents) if it.exists())).free
    if free < _SPARE_DISK * pin.megabytes * 10**6:
        raise OSError(f"it takes {pin.megabytes} MB, and {cache} has {free // 10**6} MB free")
