"""What commands print. Every string passes through `printable` and is never read as markup."""

import json
import math
import os
import sys
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from restpoint._log import ProgressCallback, no_progress, printable

if TYPE_CHECKING:
    from restpoint._format.reader import Check


class Styled(NamedTuple):
    text: str
    style: str
    """As rich spells it: "bold", "dim", "red"."""


Cell = str | Styled
OUTCOME_STYLES = {"passed": "green", "failed": "bold red", "not checked": "yellow"}


def line(*parts: Cell) -> None:
    """Print the parts as one line. It is never wrapped or cut, so that a name can be copied and searched for."""
    _print([[Styled(printable(text, lines=True), style) for text, style in map(_styled, parts)]])


def table(
    header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], *, right: Collection[int] = (), indent: int = 0
) -> None:
    """Print aligned columns. `right` has the indices of those that hold numbers."""
    heading = [[Styled(title, "bold") for title in header]] if header else []
    cells = [[Styled(printable(text), style) for text, style in map(_styled, row)] for row in (*heading, *rows)]
    widths = [max(_width(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        while row and not row[-1].text:
            row.pop()
        parts = [Styled(" " * indent, "")]
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - _width(cell.text))
            before, after = (padding, "  ") if column in right else ("", padding + "  ")
            parts += [Styled(before, ""), cell, Styled(after, "")]
        lines.append(parts[:-1])
    _print(lines)


def print_checks(checks: "Iterable[Check]", *, indent: int = 0) -> None:
    rows: list[list[Cell]] = []
    for check in checks:
        first, *more = check.detail.split("\n")
        rows.append([Styled(check.outcome, OUTCOME_STYLES[check.outcome]), check.name, first])
        rows += [["", "", text] for text in more]
    table(None, rows, indent=indent)


def print_json(value: object) -> None:
    """Print strict JSON: NaN and Inf become the strings "nan", "inf" and "-inf", and unknown objects their repr."""
    print(json.dumps(_plain(value), indent=2))


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[ProgressCallback]:
    """A bar of bytes on stderr, if that is a terminal. It leaves no trace."""
    if not sys.stderr.isatty():
        yield no_progress
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=printable(label), total=total, unit="B", unit_scale=True, leave=False, dynamic_ncols=True) as bar:

        def on_progress(count: int) -> None:
            with lock:
                bar.update(count)

        yield on_progress


def _styled(cell: Cell) -> Styled:
    return cell if isinstance(cell, Styled) else Styled(cell, "")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _print(lines: Sequence[Sequence[Styled]]) -> None:
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        from rich.style import Style

        rendered = [[Style.parse(style).render(text) if style else text for text, style in parts] for parts in lines]
    else:
        rendered = [[text for text, _ in parts] for parts in lines]
    encoding = sys.stdout.encoding or "utf-8"
    whole = "".join("".join(parts) + "\n" for parts in rendered)
    print(whole.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _plain(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(type(value), "__dataclass_fields__"):
        return _plain(vars(value))
    if fields := getattr(value, "__struct_fields__", None):
        return {field: _plain(getattr(value, field)) for field in fields}
    return repr(value)
