"""Runs the user's command in a scratch folder, and finds the checkpoints that it leaves there."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, StorageError, UsageError
from restpoint._foreign.locate import find
from restpoint._format.integrity import Depth
from restpoint._format.reader import Reader
from restpoint._native.attempts import read_attempts
from restpoint._ops.drill.processes import run_until
from restpoint._stores import store_at

PLACEHOLDER = "{run}"
_DEPTH = 3


class CheckpointKey(NamedTuple):
    """Identifies the same checkpoint in two passes of the drill."""

    step: int
    run: str
    """The run's path from the folder that the command was given, since a script may keep it further down."""


class Sandbox:
    """The scratch folder of a drill.

    Every pass runs at the same path and is then moved aside, so that a path in the state makes no difference.
    """

    def __init__(self, folder: Path, command: Sequence[str], *, verbose: bool) -> None:
        self.folder = folder
        self.live = folder / "run"
        self._command = [word.replace(PLACEHOLDER, str(self.live)) for word in command]
        self._flag = folder / "paused"
        self._verbose = verbose
        self._log: Path | None = None

    def start(self, name: str, *, kill_at: int | None = None) -> int | None:
        """Run the command, and kill it once it has saved step `kill_at`. Returns its exit status, or None if killed."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RESTPOINT_DRILL_")}
        environment |= {"RESTPOINT_DRILL_KEEP": "1", "PYTHONUNBUFFERED": "1"}
        if kill_at is not None:
            environment |= {"RESTPOINT_DRILL_PAUSE": str(kill_at), "RESTPOINT_DRILL_FLAG": str(self._flag)}
        self._log = None if self._verbose else self.folder / f"{name}.log"
        with self._log.open("ab") if self._log else nullcontext(sys.stderr) as output:
            try:
                return run_until(self._command, environment, output.fileno(), self._reached(kill_at))
            except (FileNotFoundError, PermissionError) as error:
                raise UsageError(f"Cannot start {shlex.quote(self._command[0])}: {error.strerror}.") from None
            finally:
                self._flag.unlink(missing_ok=True)
                if kill_at is not None and output.isatty():
                    print(file=sys.stderr)  # A killed progress bar does not end its line.

    def set_aside(self, name: str) -> dict[CheckpointKey, Reader]:
        """Move what the command wrote to the folder `name`, and return the checkpoints in it."""
        with suppress(FileNotFoundError):  # It saved nothing, which the caller reports.
            self.live.rename(self.folder / name)
        return checkpoints_in(self.folder / name)

    def output_tail(self) -> str:
        """Return the last lines that the command printed."""
        if self._log is None:
            return ""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 3000))
            return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-12:])

    def resumed_at(self, key: CheckpointKey) -> bool:
        """Tell whether the run's own record says that its latest attempt resumed from this step."""
        attempts = read_attempts(store_at(self.live / key.run))
        return bool(attempts) and attempts[-1].step == key.step

    def _reached(self, step: int | None) -> Callable[[], bool]:
        """Make a test of whether the command has saved `step`.

        A Run waits there and creates the flag file. For any other script, the folder is polled, which is a race.
        """
        next_poll = 0.0

        def reached() -> bool:
            nonlocal next_poll
            if step is None or self._flag.exists():
                return step is not None
            if (now := time.monotonic()) < next_poll:
                return False
            seen = any(key.step >= step for key in checkpoints_in(self.live))
            next_poll = now + 10 * (time.monotonic() - now)  # Watching takes a tenth of a core at the most.
            return seen

        return reached


def checkpoints_in(folder: Path) -> dict[CheckpointKey, Reader]:
    """Find the newest complete checkpoint at each step, among those that record their step."""
    return {
        CheckpointKey(reader.step, os.path.relpath(run, folder)): reader
        for run, reader in _readers(folder, _DEPTH)
        if reader.step is not None and _is_complete(reader)
    }


def written_at(reader: Reader) -> tuple[str, int]:
    """Return a stamp that changes if the checkpoint is saved again."""
    return reader.location, max(os.stat(str(blob)).st_mtime_ns for blob in reader.files.values())


def _is_complete(reader: Reader) -> bool:
    """Tell whether all files are there, since other tools' checkpoints can be seen while half written."""
    try:
        reader.integrity(Depth.FILES)
    except (DamagedError, NotFoundError):
        return False
    return True


def _readers(folder: Path, depth: int) -> Iterator[tuple[Path, Reader]]:
    try:
        readers = [reader for reader in find(folder).checkpoints if reader.step is not None]
    except StorageError:
        raise
    except CheckpointError:  # Nothing is here, or it is half written.
        readers = []
    yield from ((folder, reader) for reader in readers)
    if depth and not readers:
        for name in store_at(folder).list().folders:
            yield from _readers(folder / name, depth - 1)
