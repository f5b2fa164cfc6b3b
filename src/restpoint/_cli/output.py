"""Prints lines, columns and JSON. Every string passes through `printable`, and none is read as markup."""

import dataclasses
import json
import math
import os
import sys
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import typer

from restpoint._log import printable

if TYPE_CHECKING:
    from restpoint._format.reader import Check

TextStyle = Literal["", "bold", "dim", "green", "yellow", "red", "bold red"]
_STYLE_OPTIONS: dict[TextStyle, dict[str, Any]] = {
    "bold": {"bold": True},
    "dim": {"dim": True},
    "green": {"fg": "green"},
    "yellow": {"fg": "yellow"},
    "red": {"fg": "red"},
    "bold red": {"fg": "red", "bold": True},
}
OUTCOME_STYLES: dict[str, TextStyle] = {"passed": "green", "failed": "bold red", "not checked": "yellow"}


class Styled(NamedTuple):
    """A text, and how a terminal should show it."""

    text: str
    style: TextStyle


Cell = str | Styled


def line(*parts: Cell) -> None:
    """Print the parts as one line. It is never wrapped or cut, so that a name can be copied and searched for."""
    _print([[Styled(printable(text, lines=True), style) for text, style in map(_styled, parts)]])


def table(
    header: Sequence[str] | None, rows: Iterable[Sequence[Cell]], *, right: Collection[int] = (), indent: int = 0
) -> None:
    """Print aligned columns. `right` has the indices of those that are aligned to the right.

    rich's tables would add a tenth to the time of `ls`, and seconds to a list of every tensor.
    """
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
    """Print each check's outcome, name and detail as a row."""
    rows: list[list[Cell]] = []
    for check in checks:
        first, *more = check.detail.split("\n")
        rows.append([Styled(check.outcome, OUTCOME_STYLES[check.outcome]), check.name, first])
        rows += [["", "", text] for text in more]
    table(None, rows, indent=indent)


def checks_json(checks: "Iterable[Check]") -> list[dict[str, str]]:
    """Give checks the form that they have in every command's JSON."""
    return [{"name": check.name, "outcome": check.outcome, "detail": check.detail} for check in checks]


def print_json(value: object) -> None:
    """Print strict JSON: NaN and Inf become the strings "nan", "inf" and "-inf", and unknown objects their repr."""
    print(json.dumps(_plain(value), indent=2))


def _styled(cell: Cell) -> Styled:
    return cell if isinstance(cell, Styled) else Styled(cell, "")


def _width(text: str) -> int:
    """Count the terminal columns that a text takes: none for a combining mark, and two for a wide character."""
    if text.isascii():
        return len(text)
    spacing = (character for character in text if unicodedata.category(character) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)


def _print(lines: Sequence[Sequence[Styled]]) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def rendered(part: Styled) -> str:
        return typer.style(part.text, **_STYLE_OPTIONS[part.style]) if colour and part.style else part.text

    encoding = sys.stdout.encoding or "utf-8"
    whole = "".join("".join(map(rendered, parts)) + "\n" for parts in lines)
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
    if dataclasses.is_dataclass(type(value)):
        return _plain(vars(value))
    if fields := getattr(value, "__struct_fields__", None):
        return {field: _plain(getattr(value, field)) for field in fields}
    return repr(value)
