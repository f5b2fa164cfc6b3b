"""Parses and prints `restpoint report`."""

from typing import Annotated

import typer

from restpoint._cli.options import Json
from restpoint._cli.output import line, print_json
from restpoint._log import size_text
from restpoint._progress import byte_bar


def report(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run: a path or a URL.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where to write the page. [default: ./RUN-report.html]"),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Read no weights, and so leave out how far each module moved.")
    ] = False,
    json: Json = False,
) -> None:
    """Write one HTML page about a run. It shows the metrics, what is kept and why, and how far each module moved."""
    from restpoint._ops.report import report

    written = report(location, output, quick=quick, progress=byte_bar)
    if json:
        print_json(written)
    else:
        line(f"Wrote {written.location} ({size_text(written.bytes)}).")
