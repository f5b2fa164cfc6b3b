"""Writes one self-contained HTML page about a run."""

from dataclasses import dataclass

from restpoint._errors import UsageError
from restpoint._foreign.locate import find, moving_on
from restpoint._log import option
from restpoint._ops.report.facts import gather
from restpoint._ops.report.page import render
from restpoint._progress import ProgressFactory, no_bar
from restpoint._stores import Location, store_at


@dataclass(frozen=True)
class WrittenReport:
    """Where the page was written, and its size."""

    location: str
    bytes: int


def report(
    location: Location, output: Location | None = None, *, quick: bool = False, progress: ProgressFactory = no_bar
) -> WrittenReport:
    """Write the page to `output`, by default RUN-report.html in the current folder. `quick` reads no weights."""
    found = find(location)
    folder, name = store_at(output or f"{found.location.rstrip('/').rpartition('/')[2]}-report.html").split()
    if not name.lower().endswith((".html", ".htm")):  # A slip of the hand must not replace a checkpoint's file.
        raise UsageError(f"{option('output')} names the page's file, which must end in .html; got {output!r}.")
    unused = [found]

    def attempt() -> bytes:
        return render(gather(unused.pop() if unused else find(location), quick=quick, progress=progress)).encode()

    page = moving_on(attempt, location)
    folder.publish(name, page, replace=True)
    return WrittenReport(folder.locate(name), len(page))
