"""Sets up the logger, and formats numbers, lists, options and untrusted text for messages."""

import logging
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


def printable(text: str, *, lines: bool = False) -> str:
    """Spell out control characters, so that text from a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or (lines and c == "\n") else ascii(c)[1:-1] for c in text)


def listed(items: Iterable[object], most: int = 6) -> str:
    """Join the first `most` items with commas, and say how many more there are."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def distinct(labels: Iterable[str]) -> Iterator[str]:
    """Yield the labels, with a number after each that has come before: "loss", "loss (2)"."""
    counts: dict[str, int] = {}
    for label in labels:
        free = label
        while free in counts:
            counts[label] += 1
            free = f"{label} ({counts[label]})"
        counts[free] = 1
        yield free


def size_text(size: float) -> str:
    """Format a number of bytes in decimal units, such as "1.50 GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}" if size < 10 * scale else f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def number_text(value: float) -> str:
    """Format a number with four decimals, or with an exponent where those would hide its value."""
    if isinstance(value, int):
        return str(value)
    return f"{value:.2e}" if value and not 1e-3 <= abs(value) < 1e7 else f"{value:.4f}"


_options_are_flags = False


@contextmanager
def options_as_flags() -> Iterator[None]:
    """Make `option` spell flags, on every thread, while a command runs."""
    global _options_are_flags
    before, _options_are_flags = _options_are_flags, True
    try:
        yield
    finally:
        _options_are_flags = before


def option(name: str, value: object = None) -> str:
    """Spell an option for a message as the caller would type it: a keyword in Python, a flag on the command line.

    option("base")                  base=                 --base
    option("no_processor", True)    no_processor=True     --no-processor
    option("dtype", "float32")      dtype='float32'       --dtype float32
    option("without", ["vae"])      without=['vae']       --without vae
    option("rename", {"a.": "b."})  rename={'a.': 'b.'}   --rename a.=b.
    """
    if not _options_are_flags:
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return flag
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    return " ".join(f"{flag} {shlex.quote(str(item))}" for item in (value if isinstance(value, list) else [value]))


def say(line: str) -> None:
    """Print to stderr, above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr)


class _Stderr(logging.Handler):
    """Prints log records to stderr, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.getLogger().handlers):
            level = "warning: " if record.levelno >= logging.WARNING else ""
            say(f"restpoint: {level}{printable(record.getMessage(), lines=True)}")


log = logging.getLogger("restpoint")
log.addHandler(_Stderr())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
