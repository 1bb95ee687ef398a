"""The folder of `alula train --output`. Nothing in it that Alula did not make is ever touched."""

import os
from pathlib import Path

from srt.errors import LaunchError
from srt.models.heads.learning_folder import LEARNING_MARK
from srt.models.heads.ownership import own_head_kind, remove_partial_head
from srt.models.heads.tensor_files import HEAD_FILES
from srt.training.run_state import OTHER_OUTPUT, MadeFrom, RunState, find_run
from srt.utils.files import naming_errors, write_together

WORK = "work"


class OutputFolder:
    def __init__(self, path: Path, made_from: MadeFrom) -> None:
        self.path = path
        self.work = path / WORK
        self.runner_up = self.work / "runner-up"  # the worse of the last two heads
        self._made_from = made_from

    def open_run(self) -> RunState:
        """A folder that is refused is left as it was."""
        with naming_errors("use", self.path):
            self._has_head()
            is_resumed = find_run(self.work, self._made_from) is not None
            state = RunState(self.work, self._made_from)
            if is_resumed:
                remove_partial_head(self.path)
                remove_partial_head(self.runner_up)
        return state

    def place_for_new_head(self) -> Path:
        """Checked again, since other files may have come in the hours of a run."""
        with naming_errors("use", self.path):
            folder = self.runner_up if self._has_head() else self.path
            folder.mkdir(exist_ok=True)
        return folder

    def swap_heads(self) -> None:
        """The earlier head is put away first, since the run can make the new one again."""
        moves = ((self.path, self.runner_up), (self.runner_up, self.path))
        with naming_errors("use", self.path):
            write_together(
                {to / name: (at / name).read_bytes() for at, to in moves for name in HEAD_FILES}
            )

    def _has_head(self) -> bool:
        """Refuses a folder whose head this run may not replace."""
        if (self.path / LEARNING_MARK).exists():
            raise LaunchError(
                f"{self.path} is a server's --speculative-online-learning folder. {OTHER_OUTPUT}"
            )
        if os.path.lexists(self.runner_up) and not self.runner_up.is_dir():
            raise LaunchError(f"{self.runner_up} is in the way of a folder. {OTHER_OUTPUT}")
        self._holds_own_head(self.runner_up)
        return self._holds_own_head(self.path)

    def _holds_own_head(self, folder: Path) -> bool:
        kind = own_head_kind(folder, self._made_from["--model-path"], OTHER_OUTPUT)
        if not any((folder / name).exists() for name in HEAD_FILES):
            return False
        if find_run(self.work, self._made_from) is None:
            held = f"a head, and {self.work} has no run to go on with"
        elif kind and kind != self._made_from["--kind"]:
            held = f"a head of --kind {kind}"
        else:
            return kind is not None
        raise LaunchError(f"{folder} already holds {held}. {OTHER_OUTPUT}")
