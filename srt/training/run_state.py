"""What a training run keeps on disk, so that the same command goes on after a kill."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from srt.errors import LaunchError
from srt.models.heads.base import Tensors
from srt.models.heads.tensor_files import safetensors_names
from srt.training.examples import EXAMPLE_NAME, ExampleFolder
from srt.utils.files import is_plain_file, lock_file, partial_files, write_atomically

MOMENTUM = "momentum/"  # how the names of the optimizer's tensors begin, among the weights
OTHER_OUTPUT = "Choose another --output."

_FORMAT_VERSION = 1
_PROGRESS, _WEIGHTS, _EXAMPLES, _LOCK = "progress.json", "weights.safetensors", "examples", "lock"

MadeFrom = dict[str, str | None]  # what the examples and the weights depend on, by flag


class RunProgress(msgspec.Struct, kw_only=True):
    format_version: int = _FORMAT_VERSION
    made_from: MadeFrom
    writing_seconds: float = 0
    learning_seconds: float = 0
    examples_learned: int = 0  # with repeats


class RunState:
    """Holds its folder against other runs. Files of other names than its own are left alone."""

    def __init__(self, folder: Path, made_from: MadeFrom) -> None:
        """`find_run` must have passed the folder."""
        self.folder = folder
        self.examples = ExampleFolder(folder / _EXAMPLES)
        self._weights_path = folder / _WEIGHTS
        (folder / _EXAMPLES).mkdir(parents=True, exist_ok=True)
        try:
            self._lock = lock_file(folder / _LOCK)
        except BlockingIOError as error:
            raise LaunchError(f"Another `alula train` is at work in {folder}.") from error
        progress = find_run(folder, made_from)  # which no other run can change now
        if progress is None:
            self.examples.clear()
        leftovers = partial_files(folder, r"progress\.json|weights\.safetensors")
        for leftover in leftovers + partial_files(folder / _EXAMPLES, EXAMPLE_NAME):
            leftover.unlink()
        self._make_private()
        self.progress = progress or RunProgress(made_from=made_from)
        self.save()

    def close(self) -> None:
        self._lock.close()

    def save(self, weights: Tensors | None = None) -> None:
        if weights is not None:
            on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
            write_atomically(self._weights_path, save(on_host), private=True)
        write_atomically(self.folder / _PROGRESS, msgspec.json.encode(self.progress), private=True)

    def saved_weights(self) -> Tensors:
        try:
            return load_file(self._weights_path) if self._weights_path.exists() else {}
        except (SafetensorError, OSError) as error:
            raise LaunchError(f"Cannot read {self._weights_path}: {error}") from error

    def _make_private(self) -> None:
        """Examples hold the user's texts. A linked folder is the user's, and keeps its mode."""
        for path in (self.folder, self.folder / _EXAMPLES, *_own_files(self.folder)):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & ~0o077)


def find_run(folder: Path, made_from: MadeFrom) -> RunProgress | None:
    """The run to go on with, or None if too little was done to hold to. Writes nothing.

    Refuses a folder that is another run's, or not Alula's.
    """
    files, weights = _own_files(folder), folder / _WEIGHTS
    for path in files:
        if not is_plain_file(path):
            raise _foreign(path)
    if folder / _PROGRESS not in files:  # which a run writes before anything else
        _check_unused(folder)
        return None
    progress = _read_progress(folder / _PROGRESS)
    if weights in files:
        if not any(name.startswith(MOMENTUM) for name in safetensors_names(weights)):
            raise _foreign(weights)
    elif len(ExampleFolder(folder / _EXAMPLES).numbers()) < 2:
        return None
    for flag, value in made_from.items():
        if progress.made_from.get(flag) != value:
            raise LaunchError(f"The run in {folder} had another {flag}. {OTHER_OUTPUT}")
    return progress


def kind_of_run(folder: Path) -> str | None:
    """The --kind of the run in `folder`, if one can be read there."""
    with suppress(OSError, LaunchError):
        if is_plain_file(folder / _PROGRESS):
            return _read_progress(folder / _PROGRESS).made_from.get("--kind")
    return None


def _own_files(folder: Path) -> list[Path]:
    """Whatever bears the name of one."""
    named = (folder / name for name in (_PROGRESS, _WEIGHTS, _LOCK))
    return [*filter(os.path.lexists, named), *ExampleFolder(folder / _EXAMPLES).paths()]


def _check_unused(folder: Path) -> None:
    """It may hold what a run makes before its first save."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise _foreign(folder)
    for path in sorted({*folder.glob("*")} - {*partial_files(folder, r"progress\.json")}):
        is_empty_lock = path.name == _LOCK and not path.stat().st_size
        is_empty_folder = path.name == _EXAMPLES and path.is_dir() and not any(path.iterdir())
        if not is_empty_lock and not is_empty_folder:
            raise _foreign(path)


def _read_progress(path: Path) -> RunProgress:
    try:
        progress = msgspec.json.decode(path.read_bytes(), type=RunProgress)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _foreign(path) from error
    if "--model-path" not in progress.made_from:
        raise _foreign(path)
    if progress.format_version != _FORMAT_VERSION:
        raise LaunchError(f"{path.parent} was written by a later release. {OTHER_OUTPUT}")
    return progress


def _foreign(path: Path) -> LaunchError:
    return LaunchError(
        f"{path} is in the way: Alula did not make it, or it is damaged. {OTHER_OUTPUT}"
    )
