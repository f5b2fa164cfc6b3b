"""What restpoint says to people: the logger, and the wording of numbers, lists and untrusted text."""

import logging
import sys
from collections.abc import Callable, Iterable

ProgressCallback = Callable[[int], None]
"""Told of each further run of bytes that a long job has dealt with. It may be called from any thread."""


def no_progress(count: int) -> None:
    """The `Advance` of a job that nobody watches."""


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, so that text from a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in text)


def listed(items: Iterable[object], most: int = 6) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def size_text(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}" if size < 10 * scale else f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def number_text(value: float) -> str:
    """Four decimals, or an exponent where those would hide the value."""
    if isinstance(value, int):
        return str(value)
    return f"{value:.2e}" if value and not 1e-3 <= abs(value) < 1e7 else f"{value:.4f}"


def say(line: str) -> None:
    """Print to stderr, above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr)


class _Stderr(logging.Handler):
    """Prints only while the program has set up no logging of its own, so that nothing is said twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.getLogger().handlers):
            level = "warning: " if record.levelno >= logging.WARNING else ""
            say(f"restpoint: {level}{printable(record.getMessage(), lines=True)}")


log = logging.getLogger("restpoint")
log.addHandler(_Stderr())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
