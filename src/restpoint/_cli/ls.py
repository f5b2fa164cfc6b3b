from typing import TYPE_CHECKING, Annotated

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import Cell, Styled, line, print_json, table
from restpoint._log import number_text, size_text
from restpoint._ops.wording import counted

if TYPE_CHECKING:
    from restpoint._ops.overview import Overview

_METRICS = 4


def ls(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run, or one checkpoint: a path or a URL.")] = ".",
    json: Json = False,
) -> None:
    """List a run's checkpoints, oldest first. It reads no tensors, and so checks none: that is `verify`."""
    from restpoint._foreign.locate import find
    from restpoint._ops.overview import overviews

    found = find(location)
    rows = overviews(found)
    unreadable = {name: str(error) for name, error in sorted(found.unreadable.items())}
    unfinished = sorted(found.unfinished)
    unknown_dirs = _lookalikes(found.run_index.unknown_dirs) if found.run_index else []
    if json:
        odd = {"unreadable": unreadable, "unfinished": unfinished, "unrecognised": unknown_dirs}
        print_json({"location": found.location, "checkpoints": rows, **odd})
    else:
        if rows:
            _print_rows(rows)
            line(
                Styled(f"{counted(len(rows), 'checkpoint')}, {size_text(sum(r.file_bytes or 0 for r in rows))}", "dim")
            )
        for row in rows:
            if row.damage:
                line(Styled(f"{row.name}: ", "red"), row.damage)
        for name, error in unreadable.items():
            line(Styled(f"{name} cannot be read: ", "red"), error)
        for name in unfinished:
            line(Styled(f"{name} is unfinished: ", "yellow"), "it is being written or deleted, or a crash left it.")
        for name in unknown_dirs:
            line(Styled(f"{name} has no manifest: ", "yellow"), "it is kept, and not counted.")
    if not rows:
        exits.fail(
            f"{found.location} holds no checkpoint that can be read.", exits.FAILED if unreadable else exits.USAGE
        )


def _lookalikes(folders: list[str]) -> list[str]:
    return [name for name in folders if name.startswith("checkpoint-")]


def _print_rows(rows: "list[Overview]") -> None:
    from restpoint._ops.overview import metric_columns, remarks, time_text

    columns: list[tuple[str, list[Cell], bool]] = [
        ("name", [row.name for row in rows], False),
        ("kind", [row.kind for row in rows] if any(row.kind != "checkpoint" for row in rows) else [], False),
        ("step", ["-" if row.step is None else str(row.step) for row in rows], True),
        ("saved", [time_text(row.time) for row in rows], False),
        ("size", ["" if row.file_bytes is None else size_text(row.file_bytes) for row in rows], True),
    ]
    for name in metric_columns(rows, _METRICS):
        columns.append((name, [number_text(row.metrics[name]) if name in row.metrics else "" for row in rows], True))
    notes: list[Cell] = [Styled("damaged", "red") if row.damage else ", ".join(remarks(row)) for row in rows]
    titles, cells, numeric = zip(*(column for column in (*columns, ("", notes, False)) if any(column[1])), strict=True)
    table(titles, zip(*cells, strict=True), right=[index for index, holds in enumerate(numeric) if holds])
