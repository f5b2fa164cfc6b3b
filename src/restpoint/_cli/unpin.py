"""Parses and prints `restpoint unpin`."""

from typing import Annotated

import typer

from restpoint._cli.options import Json
from restpoint._cli.output import line, print_json


def unpin(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run, or one of its checkpoints: a path or a URL.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The pin to remove.")],
    json: Json = False,
) -> None:
    """Remove a pin. Its checkpoint stays until the run is next pruned."""
    from restpoint._ops.pin import unpin

    result = unpin(location, name)
    if json:
        print_json(result)
    else:
        line(f"Removed the pin {result.name} from {result.checkpoint}.")
