"""Parses and prints `restpoint copy`."""

from typing import TYPE_CHECKING, Annotated

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json, StepOption, chosen_step
from restpoint._cli.output import Cell, Styled, TextStyle, line, print_json, table
from restpoint._log import listed, size_text
from restpoint._progress import byte_bar

if TYPE_CHECKING:
    from restpoint._ops.copy import CopyResult


def copy(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A run or a checkpoint: a path or a URL.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="The folder that becomes the copy.")],
    step: StepOption = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave out the optimizer and other training state.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy a checkpoint or a run between disks and buckets.

    Every byte is checked as it is read, and read back after it is written. Run it again to finish a copy that
    was cut short, or to add a run's new checkpoints.
    """
    from restpoint._ops.copy import CopyStatus, copy

    result = copy(source, destination, step=chosen_step(step), weights_only=weights_only, progress=byte_bar)
    if json:
        print_json(result)
    else:
        _print(result)
    if failed := [one.name for one in result.checkpoints if one.result is CopyStatus.FAILED]:
        exits.fail(f"Could not copy {listed(failed)}. The source is untouched.")


def _print(result: "CopyResult") -> None:
    from restpoint._ops.copy import CopyStatus

    styles: dict[CopyStatus, TextStyle] = {
        CopyStatus.COPIED: "green",
        CopyStatus.ALREADY_THERE: "dim",
        CopyStatus.SKIPPED: "yellow",
        CopyStatus.FAILED: "bold red",
    }
    line(f"{result.source} -> {result.destination}")
    rows: list[list[Cell]] = [
        [
            one.name,
            Styled(one.result, styles[one.result]),
            size_text(one.bytes) if one.result is CopyStatus.COPIED else "",
            one.detail.replace("\n", " "),
        ]
        for one in result.checkpoints
    ]
    table(None, rows, right=(2,), indent=2)
    if result.left_behind:
        line(f"Not part of any checkpoint, so not copied: {listed(result.left_behind)}.")
