"""Parses and prints `restpoint drill`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import OUTCOME_STYLES, Styled, line, print_json, table
from restpoint._log import listed

if TYPE_CHECKING:
    from restpoint._ops.drill import DrillResult


def drill(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="Your command, with {run} for the run's location.")
    ],
    kills: Annotated[int, typer.Option("--kills", metavar="N", min=1, help="Kill it up to this many times.")] = 2,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="PATTERN", help="Do not compare this entry, or ENTRY/KEY. May be repeated."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--folder", metavar="FOLDER", help="Work in this new or empty folder, and keep what is in it."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the command's output as it runs.")] = False,
    json: Json = False,
) -> None:
    """Test that a script resumes exactly.

    The drill runs it unbroken and then with kills, and compares all that it saves.

    For example: restpoint drill -- python train.py --out {run} --steps 60
    """
    from restpoint._ops.drill import drill

    with exits.exiting_on_signals():
        result = drill(command, kills=kills, ignore=ignore or (), folder=folder, verbose=verbose)
    if json:
        print_json(_json(result))
    else:
        _print(result, ignore or [])
    raise typer.Exit(exits.BY_OUTCOME[result.finding.outcome])


def _json(result: "DrillResult") -> dict[str, Any]:
    finding = result.finding
    return {
        **{name: getattr(finding, name) for name in ("outcome", "verdict", "message", "advice", "step", "output")},
        "entries": finding.keys_by_entry,
        "killed_at": result.killed_at,
        "compared": result.compared,
        "unseeded": result.unseeded,
        "folder": result.folder and str(result.folder),
    }


def _print(result: "DrillResult", ignored: list[str]) -> None:
    finding = result.finding
    line(Styled(finding.outcome, OUTCOME_STYLES[finding.outcome]), ": ", finding.message)
    if finding.items:
        rows = ([entry, listed(keys, 3)] for entry, keys in finding.keys_by_entry.items())
        table(("entry", f"what differs at step {finding.step}"), rows, indent=2)
    for text in finding.output.splitlines():
        line(Styled("  | ", "dim"), text)
    for text in finding.advice:
        line(text)
    if finding.outcome == "passed":
        but = f", but for {listed(ignored)}" if ignored else ""
        line(f"Every entry is equal at steps {listed(result.compared, 10)}{but}.")
    if result.unseeded:
        line(Styled(f"Left out, since it differs with no kill: {listed(result.unseeded)}.", "dim"))
    if result.folder:
        line(Styled(f"The runs are in {result.folder}", "dim"))
