"""Declares the options that several commands share."""

from typing import Annotated

import typer

CHECKPOINT_HELP = "A run, a checkpoint or a file in one: a path, a URL or a Hub id."

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
StepOption = Annotated[
    str | None,
    typer.Option(
        "--step",
        metavar="STEP",
        help="Choose one of a run's checkpoints: a number, latest, lowest:METRIC, highest:METRIC or pinned:NAME.",
    ),
]


def chosen_step(text: str | None) -> int | str | None:
    """Convert the value of `--step` to the form that `restpoint.open` takes."""
    return int(text) if text is not None and text.isdecimal() else text
