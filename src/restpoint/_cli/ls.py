"""Parses and prints `restpoint ls`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import Cell, Styled, line, print_json, table
from restpoint._log import listed, number_text, size_text
from restpoint._ops.wording import counted, time_text

if TYPE_CHECKING:
    from restpoint._ops.ls import Overview, RunListing

_METRIC_COLUMNS = 4


def ls(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run, or one checkpoint: a path or a URL.")] = ".",
    json: Json = False,
) -> None:
    """List a run's checkpoints, oldest first. It reads no tensors; to look for damage, use `verify`."""
    from restpoint._ops.ls import ls

    listing = ls(location)
    if json:
        print_json(vars(listing) | {"checkpoints": [_row_json(row) for row in listing.checkpoints]})
    else:
        _print(listing)
    if not listing.checkpoints:
        code = exits.FAILED if listing.unreadable else exits.USAGE
        exits.fail(f"{listing.location} holds no checkpoint that can be read.", code)


def _row_json(row: "Overview") -> dict[str, Any]:
    return {
        "name": row.name,
        "location": row.location,
        "kind": row.kind,
        "step": row.step,
        "time": row.time,
        "file_bytes": row.file_bytes,
        "metrics": row.metrics,
        "seconds": row.seconds,
        "finished": row.finished,
        "thinned": row.weights_only,
        "finite": row.finite,
        "damage": row.damage,
        "counted": row.counted,
        "mirrored": row.mirrored,
        "pins": row.pins,
    }


def _print(listing: "RunListing") -> None:
    if rows := listing.checkpoints:
        _print_rows(rows)
        line(Styled(f"{counted(len(rows), 'checkpoint')}, {size_text(listing.file_bytes)}", "dim"))
    for row in rows:
        if row.damage:
            line(Styled(f"{row.name}: ", "red"), row.damage)
    for name, error in listing.unreadable.items():
        line(Styled(f"{name} cannot be read: ", "red"), error)
    for name in listing.unfinished:
        line(Styled(f"{name} is unfinished: ", "yellow"), "it is being written or deleted, or a crash left it.")
    for name in listing.unrecognised:
        line(Styled(f"{name} has no manifest: ", "yellow"), "it is left alone, and does not count as a checkpoint.")
    if mirror := listing.mirror:
        line(Styled(f"The mirror is {mirror.location}, as last seen at {time_text(mirror.time)}.", "dim"))
        if mirror.only_there:
            line(f"Only in the mirror: {listed(mirror.only_there, 20)}.")
        if mirror.error:
            line(Styled("The mirror is behind: ", "yellow"), mirror.error)


def _print_rows(rows: "list[Overview]") -> None:
    """Print the table of checkpoints, without the columns that would be empty."""
    from restpoint._ops.ls import metric_columns

    columns: list[tuple[str, list[Cell], bool]] = [
        ("name", [row.name for row in rows], False),
        ("kind", [row.kind for row in rows] if any(row.kind != "checkpoint" for row in rows) else [], False),
        ("step", ["-" if row.step is None else str(row.step) for row in rows], True),
        ("saved", [time_text(row.time) for row in rows], False),
        ("size", ["" if row.file_bytes is None else size_text(row.file_bytes) for row in rows], True),
    ]
    for name in metric_columns(rows, _METRIC_COLUMNS):
        columns.append((name, [number_text(row.metrics[name]) if name in row.metrics else "" for row in rows], True))
    columns.append(("pinned as", [", ".join(row.pins) for row in rows], False))
    notes: list[Cell] = [Styled("damaged", "red") if row.damage else ", ".join(row.remarks) for row in rows]
    titles, cells, numeric = zip(*(column for column in (*columns, ("", notes, False)) if any(column[1])), strict=True)
    table(titles, zip(*cells, strict=True), right=[index for index, holds in enumerate(numeric) if holds])
