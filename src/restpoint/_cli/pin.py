"""Parses and prints `restpoint pin`."""

from typing import Annotated

import typer

from restpoint._cli.options import Json, StepOption, chosen_step
from restpoint._cli.output import line, print_json


def pin(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run, or one of its checkpoints: a path or a URL.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The pin's name, for --step pinned:NAME.")],
    step: StepOption = None,
    json: Json = False,
) -> None:
    """Keep a checkpoint from being pruned or stripped, even while its run trains.

    Without --step, it pins the newest. A name that another checkpoint has moves to this one.
    """
    from restpoint._ops.pin import pin

    result = pin(location, name, step=chosen_step(step))
    if json:
        print_json(result)
    else:
        line(f"Pinned {result.checkpoint} as {result.name}.")
