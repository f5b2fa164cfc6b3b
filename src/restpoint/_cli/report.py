from typing import Annotated

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import line, print_json, progress
from restpoint._log import size_text


def report(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run: a path or a URL.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where to write it. [default: ./RUN-report.html]"),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Read no weights: leave out how far modules moved.")] = False,
    json: Json = False,
) -> None:
    """Write one HTML page on a run: its curves, what is kept and why, and how far each module moved."""
    from restpoint._foreign.locate import find
    from restpoint._ops.report.facts import gather
    from restpoint._ops.report.page import render
    from restpoint._stores import store_at

    found = find(location)
    folder, name = store_at(output or f"{found.location.rstrip('/').rpartition('/')[2]}-report.html").split()
    if not name.lower().endswith((".html", ".htm")):  # A slip of the hand must not replace a checkpoint's file.
        exits.fail(f"--output names the page's file, which must end in .html; got {output!r}.", exits.USAGE)
    page = render(gather(found, quick=quick, watch=lambda total: progress("compare", total))).encode()
    folder.publish(name, page, replace=True)
    if json:
        print_json({"location": folder.locate(name), "bytes": len(page)})
    else:
        line(f"Wrote {folder.locate(name)} ({size_text(len(page))}).")
