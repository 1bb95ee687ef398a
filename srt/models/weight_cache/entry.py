"""Decides whether a model's packed weights are read from the cache, or made and kept there."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import msgspec
import torch

import srt
from srt.backends import cpu
from srt.backends.base import AttentionBackend
from srt.models.config import ModelConfig
from srt.models.shard import WHOLE, Shard
from srt.models.weight_cache.entry_file import EntryWriter, read_entry
from srt.models.weight_cache.folder import CacheFolder
from srt.models.weight_cache.plain_data import flatten, unflatten
from srt.models.weight_cache.recording import (
    NO_RECORDING,
    Announcement,
    Playback,
    Recorder,
    Recording,
)
from srt.weights.hub import head_files, mtp_files, weight_files

logger = logging.getLogger(__name__)


class CacheEntry:
    """Its *name* says which model it is and how it is packed. Its *stamp* adds all that could have
    changed since, so that a stale entry is replaced and does not linger."""

    def __init__(
        self,
        backend: AttentionBackend,
        model: ModelConfig,
        quantization: str | None,
        *,
        shard: Shard = WHOLE,
        target: ModelConfig | None = None,
        paths: Sequence[Path] = (),
        settings: object = None,
    ) -> None:
        """Make it before any of the weights are read.

        target: of a draft, which may borrow from it
        paths: further files, or heads' folders, that the weights are made from
        settings: whatever else they depend on
        """
        self._backend, self._model_name, ops = backend, model.name, backend.ops
        # Weights in floating point are packed as fast as they could be read back.
        self._saves_time = bool(quantization or model.quantized)
        self._folder = CacheFolder.of_user() if self._saves_time else None
        self._models = models = [model, target] if target else [model]
        self._paths = [path.resolve() for path in (*(Path(it.folder) for it in models), *paths)]
        packing = (type(ops).__name__, ops.packing_variant, ops.device.type, str(ops.dtype))
        identity = ([*map(bytes, self._paths)], packing, quantization, shard.rank, shard.size)
        self._name = _digest(identity).hex()
        configs = [msgspec.structs.replace(it, name="", folder="") for it in models]
        self._settings = (self._name, configs, settings, str(torch.__version__))
        self._stamp = self._current_stamp() if self._folder else b""

    @contextmanager
    def recording(self, largest: Callable[[int], int] = lambda own: own) -> Iterator[Recording]:
        """For the load within the block. No fault of the cache fails it.

        largest: over all ranks. A conversion runs passes, so they all convert or none does.
        """
        if not self._saves_time:
            yield NO_RECORDING
            return
        kept = self._read(self._folder) if self._folder else None
        if not largest(int(kept is None)) and kept:
            results, announcements = kept
            if check := self._backend.before_packing:
                for announcement in announcements:
                    check(*announcement)
            yield Playback(results)
        elif self._folder and not kept:
            yield (recorder := Recorder())
            self._write(self._folder, recorder)
        else:
            del kept
            yield NO_RECORDING

    def _read(self, folder: CacheFolder) -> tuple[list[Any], list[Announcement]] | None:
        ops, started = self._backend.ops, perf_counter()
        if self._stamp != self._current_stamp():
            return None
        try:
            with folder.reading(self._name) as descriptor:
                if (found := read_entry(descriptor, self._stamp, ops.device)) is None:
                    logger.info("The cached weights of %s are out of date", self._model_name)
                    return None
            results, announcements = unflatten(*found, ops.attach)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
            logger.warning("Not using the cached weights of %s: %s", self._model_name, _why(error))
            return None
        logger.info(
            "Read the packed weights of %s from %s in %.1f s",
            *(self._model_name, folder.path, perf_counter() - started),
        )
        return results, announcements

    def _write(self, folder: CacheFolder, recorder: Recorder) -> None:
        if self._stamp != self._current_stamp():  # its files changed while they were read
            return
        kept = (recorder.results, [*recorder.announcements.values()])
        try:
            writer = EntryWriter(self._stamp, *flatten(kept, self._backend.ops.detach))
            with folder.writing(self._name, writer.size) as descriptor:
                writer.write(descriptor)
        except BlockingIOError:
            logger.info("Another launch is caching the weights of %s", self._model_name)
        except (OSError, TypeError) as error:
            logger.warning(
                "The next launch will convert %s again, since it cannot be kept in %s: %s",
                *(self._model_name, folder.path, _why(error)),
            )
        else:
            logger.info(
                "Kept the packed weights of %s (%d MiB) for the next launch, in %s",
                *(self._model_name, writer.size >> 20, folder.path),
            )

    def _current_stamp(self) -> bytes:
        return _digest((self._settings, source_stamp(self._models, self._paths)))


def source_stamp(models: Sequence[ModelConfig], paths: Sequence[Path]) -> bytes:
    """Changes with the weights in these files and folders, and with this package's code."""
    stamps = [_file_stamp(file) for path in paths for file in _source_files(path)]
    return _digest((_code_digest(), stamps, [*map(_sample, models)]))


def _source_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted({*weight_files(path), *head_files(path), *mtp_files(path)})


def _file_stamp(path: Path) -> tuple[bytes, int, int, int] | None:
    """A copy can keep its source's time of change, but not that of its status."""
    with suppress(OSError):
        status = path.stat()
        return bytes(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def _sample(model: ModelConfig) -> str | None:
    """In images and buckets, all files may have the same times."""
    with suppress(OSError):  # a head in PyTorch's format
        return model.fingerprint
    return None


@cache
def _code_digest() -> bytes:
    """Of this package and its kernels, so that nobody has to remember to raise a version."""
    roots = (Path(srt.__file__).parent, *map(Path, cpu.__path__))  # `pip install -e` parts them
    found = {it for root in roots for it in root.rglob("*") if it.suffix in (".py", ".so")}
    files = sorted(filter(Path.is_file, found))
    return _digest([hashlib.sha256(file.read_bytes()).digest() for file in files])


def _digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()


def _why(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
