"""Progress of a job that is measured in bytes: the callback, and the one bar that shows it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from restpoint._log import printable

ProgressCallback = Callable[[int], None]
"""Receives the number of bytes dealt with since its last call. It may be called from any thread."""

ProgressFactory = Callable[[str, int | None], AbstractContextManager[ProgressCallback]]
"""Starts the display of one job, given its label and its total bytes (None if unknown)."""


def no_progress(count: int) -> None:
    """Ignore progress: the default `ProgressCallback`."""


def no_bar(label: str, total: int | None) -> AbstractContextManager[ProgressCallback]:
    """Show nothing: the default `ProgressFactory`."""
    return nullcontext(no_progress)


@contextmanager
def byte_bar(label: str, total: int | None) -> Iterator[ProgressCallback]:
    """Show a progress bar on stderr, if that is a terminal, and erase it at the end."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield no_progress
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=printable(label), total=total, unit="B", unit_scale=True, leave=False, dynamic_ncols=True) as bar:

        def on_progress(count: int) -> None:
            with lock:
                bar.update(count)

        yield on_progress
