from typing import TYPE_CHECKING, Annotated

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import Cell, Styled, line, print_json, progress, table
from restpoint._log import listed, log, size_text

if TYPE_CHECKING:
    from restpoint._checkpoint.catalog import Catalog
    from restpoint._checkpoint.native import NativeReader
    from restpoint._keep import Keep, Verdict

_STYLES = {"keep": "green", "thin": "yellow", "delete": "red"}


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
        typer.Option("--full", metavar="N", min=1, help="Of those kept, all but the newest N keep only their weights."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")] = False,
    json: Json = False,
) -> None:
    """Delete the checkpoints that no rule keeps, and give the reason for each.

    Before it deletes any, it reads the one that the run would resume from, to be sure that it is whole.
    """
    from restpoint._checkpoint import ledger
    from restpoint._checkpoint.catalog import survey
    from restpoint._keep import Keep
    from restpoint._stores import store_at

    if not (last or every or lowest or highest):
        rules = "--keep N, --every N, --lowest METRIC or --highest METRIC"
        exits.fail(f"Say what to keep: {rules}. Nothing was deleted.", exits.USAGE)
    keep = Keep(last or 1, every, _counts("--lowest", lowest), _counts("--highest", highest), full)
    store = store_at(location)
    before = survey(store)
    _warn_of_unknown_metrics(keep, before)
    sizes = {reader.name: _sizes(reader) for reader in before.own}
    with progress("check") as advance:
        verdicts = ledger.prune(store, keep, dry_run=dry_run, advance=advance)
    after = before if dry_run else survey(store)
    verdicts = [*_left_alone(before), *(verdict if dry_run else _as_done(verdict, after) for verdict in verdicts)]
    freed = sum(sizes.get(verdict.name, {}).get(verdict.action, 0) for verdict in verdicts)
    if json:
        print_json({"location": store.location, "dry_run": dry_run, "freed_bytes": freed, "checkpoints": verdicts})
        return
    rows: list[list[Cell]] = [[v.name, Styled(v.action, _STYLES[v.action]), "; ".join(v.reasons)] for v in verdicts]
    table(("name", "action", "reason"), rows)
    deleted, thinned = (sum(verdict.action == action for verdict in verdicts) for action in ("delete", "thin"))
    if dry_run:
        line(f"Dry run: nothing was changed. This would delete {deleted}, thin {thinned} and free {size_text(freed)}.")
    else:
        line(f"Deleted {deleted}, thinned {thinned} and freed {size_text(freed)}.")


def _counts(flag: str, rules: list[str] | None) -> dict[str, int] | None:
    counts = {}
    for rule in rules or ():
        metric, _, count = rule.rpartition("=") if "=" in rule else (rule, "", "1")
        if not (metric and count.isdecimal() and int(count)):
            exits.fail(f"{flag} takes METRIC or METRIC=N, with N at least 1; got {rule!r}.", exits.USAGE)
        counts[metric] = int(count)
    return counts or None


def _warn_of_unknown_metrics(keep: "Keep", catalog: "Catalog") -> None:
    from restpoint._keep import metrics_needed

    seen = sorted({name for reader in catalog.own for name in reader.metrics})
    for metric in metrics_needed(keep):
        if catalog.own and metric not in seen:
            log.warning("No checkpoint has %r, so all are kept. They have: %s.", metric, listed(seen, 20) or "none")


def _sizes(reader: "NativeReader") -> dict[str, int]:
    """The bytes that each action frees."""
    from restpoint._errors import DamagedError

    try:
        present = [file for file in reader.manifest.contents.files if file.name in reader.files]
    except DamagedError:  # Pruning says so, and keeps it.
        return {}
    return {"delete": sum(file.size for file in present), "thin": sum(file.size for file in present if file.state)}


def _left_alone(catalog: "Catalog") -> "list[Verdict]":
    from restpoint._keep import Verdict

    reasons = {reader.name: "yours: renamed, or copied in" for reader in catalog.users}
    reasons |= {name: f"cannot be read: {error}" for name, error in catalog.unreadable.items()}
    reasons |= {name: "restpoint did not write it" for name in catalog.strangers if name.startswith("checkpoint-")}
    return [Verdict(name, "keep", (reason,)) for name, reason in sorted(reasons.items())]


def _as_done(verdict: "Verdict", after: "Catalog") -> "Verdict":
    """Pruning passes over a checkpoint whose manifest turns out to be damaged."""
    from restpoint._keep import Verdict

    whole = {reader.name for reader in after.own if verdict.action == "delete" or not reader.thinned}
    if verdict.action != "keep" and verdict.name in whole | set(after.unreadable):
        return Verdict(verdict.name, "keep", ("its manifest is damaged, so its files are not known to be ours",))
    return verdict
