"""Parses and prints `restpoint prune`."""

from typing import TYPE_CHECKING, Annotated

import typer

from restpoint._cli.options import Json
from restpoint._cli.output import Cell, Styled, line, print_json, table
from restpoint._errors import UsageError
from restpoint._log import size_text
from restpoint._progress import byte_bar

if TYPE_CHECKING:
    from restpoint._ops.prune import PruneResult

_ACTIONS = {"keep": Styled("keep", "green"), "thin": Styled("strip", "yellow"), "delete": Styled("delete", "red")}
"""How the table shows each action, by its name in the JSON."""


def prune(
    location: Annotated[str, typer.Argument(metavar="RUN", help="A run that restpoint wrote: a path or a URL.")],
    last: Annotated[
        int | None, typer.Option("--keep", "--last", metavar="N", min=1, help="Keep the last N steps; by default, 1.")
    ] = None,
    every: Annotated[
        int | None, typer.Option("--every", metavar="N", min=1, help="Keep the first at or past each multiple of N.")
    ] = None,
    lowest: Annotated[
        list[str] | None,
        typer.Option("--lowest", metavar="METRIC[=N]", help="Keep the N (or 1) with the lowest value."),
    ] = None,
    highest: Annotated[
        list[str] | None,
        typer.Option("--highest", metavar="METRIC[=N]", help="Keep the N (or 1) with the highest value."),
    ] = None,
    full: Annotated[
        int | None,
        typer.Option("--full", metavar="N", min=1, help="Strip the training state from all but the newest N kept."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")] = False,
    json: Json = False,
) -> None:
    """Delete the checkpoints that no retention rule keeps.

    It says why each checkpoint is kept or deleted. Before it deletes any, it reads the one that the run would resume
    from, to be sure that it is intact.
    """
    from restpoint import Keep
    from restpoint._ops.prune import prune

    if not (last or every or lowest or highest):
        rules = "--keep N, --every N, --lowest METRIC or --highest METRIC"
        raise UsageError(f"Say what to keep: {rules}. Nothing was deleted.")
    keep = Keep(last or 1, every, _counts("--lowest", lowest), _counts("--highest", highest), full)
    result = prune(location, keep, dry_run=dry_run, progress=byte_bar)
    if json:
        print_json(result)
    else:
        _print(result)


def _counts(flag: str, rules: list[str] | None) -> dict[str, int] | None:
    """Parse the values of a repeated METRIC[=N] option."""
    counts = {}
    for rule in rules or ():
        metric, _, count = rule.rpartition("=") if "=" in rule else (rule, "", "1")
        if not (metric and count.isdecimal() and int(count)):
            raise UsageError(f"{flag} takes METRIC or METRIC=N, with N at least 1; got {rule!r}.")
        counts[metric] = int(count)
    return counts or None


def _print(result: "PruneResult") -> None:
    from restpoint._ops.prune import RetentionAction

    rows: list[list[Cell]] = [[one.name, _ACTIONS[one.action], "; ".join(one.reasons)] for one in result.checkpoints]
    table(("name", "action", "reason"), rows)
    deleted, stripped = result.count(RetentionAction.DELETE), result.count(RetentionAction.STRIP)
    freed = size_text(result.freed_bytes)
    if result.dry_run:
        line(f"Dry run: nothing was changed. This would delete {deleted}, strip {stripped} and free {freed}.")
    else:
        line(f"Deleted {deleted}, stripped {stripped} and freed {freed}.")
