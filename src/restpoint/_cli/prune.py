from typing import TYPE_CHECKING, Annotated

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import Cell, Styled, line, print_json, progress, table
from restpoint._log import listed, log, size_text

if TYPE_CHECKING:
    from restpoint._native.reader import NativeReader
    from restpoint._native.retention import Keep, RetentionDecision
    from restpoint._native.scan import RunIndex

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
    from restpoint._native import directory
    from restpoint._native.retention import Keep
    from restpoint._native.scan import scan_run
    from restpoint._stores import store_at

    if not (last or every or lowest or highest):
        rules = "--keep N, --every N, --lowest METRIC or --highest METRIC"
        exits.fail(f"Say what to keep: {rules}. Nothing was deleted.", exits.USAGE)
    keep = Keep(last or 1, every, _counts("--lowest", lowest), _counts("--highest", highest), full)
    store = store_at(location)
    before = scan_run(store)
    _warn_of_unknown_metrics(keep, before)
    sizes = {reader.name: _sizes(reader) for reader in before.own}
    with progress("check") as on_progress:
        verdicts = directory.prune(store, keep, dry_run=dry_run, on_progress=on_progress)
    after = before if dry_run else scan_run(store)
    verdicts = [*_left_alone(before), *(verdict if dry_run else _as_done(verdict, after) for verdict in verdicts)]
    freed = sum(sizes.get(verdict.name, {}).get(verdict.action, 0) for verdict in verdicts)
    if json:
        print_json({"location": store.location, "dry_run": dry_run, "freed_bytes": freed, "checkpoints": verdicts})
        return
    rows: list[list[Cell]] = [[v.name, Styled(v.action, _STYLES[v.action]), "; ".join(v.reasons)] for v in verdicts]
    table(("name", "action", "reason"), rows)
    deleted, stripped = (sum(verdict.action == action for verdict in verdicts) for action in ("delete", "thin"))
    if dry_run:
        line(f"Dry run: nothing was changed. This would delete {deleted}, thin {stripped} and free {size_text(freed)}.")
    else:
        line(f"Deleted {deleted}, thinned {stripped} and freed {size_text(freed)}.")


def _counts(flag: str, rules: list[str] | None) -> dict[str, int] | None:
    counts = {}
    for rule in rules or ():
        metric, _, count = rule.rpartition("=") if "=" in rule else (rule, "", "1")
        if not (metric and count.isdecimal() and int(count)):
            exits.fail(f"{flag} takes METRIC or METRIC=N, with N at least 1; got {rule!r}.", exits.USAGE)
        counts[metric] = int(count)
    return counts or None


def _warn_of_unknown_metrics(keep: "Keep", run_index: "RunIndex") -> None:
    from restpoint._native.retention import metrics_needed

    seen = sorted({name for reader in run_index.own for name in reader.metrics})
    for metric in metrics_needed(keep):
        if run_index.own and metric not in seen:
            log.warning("No checkpoint has %r, so all are kept. They have: %s.", metric, listed(seen, 20) or "none")


def _sizes(reader: "NativeReader") -> dict[str, int]:
    """The bytes that each action frees."""
    from restpoint._errors import DamagedError

    try:
        present = [file for file in reader.manifest.contents.files if file.name in reader.files]
    except DamagedError:  # Pruning says so, and keeps it.
        return {}
    return {"delete": sum(file.size for file in present), "thin": sum(file.size for file in present if file.state)}


def _left_alone(run_index: "RunIndex") -> "list[RetentionDecision]":
    from restpoint._native.retention import RetentionDecision

    reasons = {reader.name: "yours: renamed, or copied in" for reader in run_index.user_owned}
    reasons |= {name: f"cannot be read: {error}" for name, error in run_index.unreadable.items()}
    reasons |= {name: "restpoint did not write it" for name in run_index.unknown_dirs if name.startswith("checkpoint-")}
    return [RetentionDecision(name, "keep", (reason,)) for name, reason in sorted(reasons.items())]


def _as_done(verdict: "RetentionDecision", after: "RunIndex") -> "RetentionDecision":
    """Pruning passes over a checkpoint whose manifest turns out to be damaged."""
    from restpoint._native.retention import RetentionDecision

    whole = {reader.name for reader in after.own if verdict.action == "delete" or not reader.stripped}
    if verdict.action != "keep" and verdict.name in whole | set(after.unreadable):
        return RetentionDecision(
            verdict.name, "keep", ("its manifest is damaged, so its files are not known to be ours",)
        )
    return verdict
