"""The options that several commands share."""

from typing import Annotated

import typer

CHECKPOINT_HELP = "A run, a checkpoint or a file in one: a path, a URL or a Hub id."

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
StepOption = Annotated[
    str | None,
    typer.Option(
        "--step",
        metavar="STEP",
        help="Which of a run's checkpoints: a number, latest, lowest:METRIC or highest:METRIC.",
    ),
]


def chosen_step(text: str | None) -> int | str | None:
    """The value of `--step`, as `restpoint.open` takes it."""
    return int(text) if text is not None and text.isdecimal() else text
