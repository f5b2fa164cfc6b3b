import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from restpoint._cli import exits
from restpoint._cli.options import Json
from restpoint._cli.output import OUTCOME_STYLES, Styled, line, print_json, table
from restpoint._log import listed, log

if TYPE_CHECKING:
    from restpoint._ops.drill.drill import Drill, Finding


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
    """Prove that a script resumes exactly: run it unbroken, then with kills, and compare all that it saves.

    For example: restpoint drill -- python train.py --out {run} --steps 60
    """
    from restpoint._ops.drill.drill import Drill
    from restpoint._ops.drill.sandbox import PLACEHOLDER, Sandbox

    if not any(PLACEHOLDER in word for word in command):
        example = "restpoint drill -- python train.py --out {run}"
        exits.fail(f"The command needs {PLACEHOLDER}, so that it cannot touch a real run: {example}", exits.USAGE)
    scratch = folder.expanduser().absolute() if folder else Path(tempfile.mkdtemp(prefix="restpoint-drill-"))
    scratch.mkdir(parents=True, exist_ok=True)
    if any(scratch.iterdir()):
        exits.fail(f"{scratch} is not empty. Give --folder a new or empty one.", exits.USAGE)
    if not verbose:
        log.info("The command's output goes to the .log files in %s.", scratch)
    kept = folder is not None
    try:
        with _leaving_on_signals():
            attempt = Drill(Sandbox(scratch, command, verbose=verbose), kills=kills, ignore=ignore or ())
            finding = attempt.run()
        kept |= finding.outcome != "passed"
    finally:
        if not kept:
            shutil.rmtree(scratch)
    if json:
        facts = {name: getattr(finding, name) for name in ("outcome", "verdict", "message", "advice", "step", "output")}
        facts |= {"entries": _by_entry(finding), "killed_at": attempt.killed_at, "compared": attempt.compared}
        print_json(facts | {"unseeded": sorted(map(str, attempt.unseeded)), "folder": str(scratch) if kept else None})
    else:
        _print(finding, attempt, ignore or [])
        if kept:
            line(Styled(f"The runs are in {scratch}", "dim"))
    raise typer.Exit(exits.BY_OUTCOME[finding.outcome])


@contextmanager
def _leaving_on_signals() -> Iterator[None]:
    """The command has a session of its own, so it would outlive a drill that just died."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _by_entry(finding: "Finding") -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    for item in finding.items:
        entries.setdefault(item.entry, []).extend(["/".join(item.path)] if item.path else [])
    return entries


def _print(finding: "Finding", attempt: "Drill", ignored: list[str]) -> None:
    line(Styled(finding.outcome, OUTCOME_STYLES[finding.outcome]), ": ", finding.message)
    if finding.items:
        rows = ([entry, listed(paths, 3)] for entry, paths in _by_entry(finding).items())
        table(("entry", f"what differs at step {finding.step}"), rows, indent=2)
    for text in finding.output.splitlines():
        line(Styled("  | ", "dim"), text)
    for text in finding.advice:
        line(text)
    if finding.outcome == "passed":
        but = f", but for {listed(ignored)}" if ignored else ""
        line(f"Every entry is equal at steps {listed(attempt.compared, 10)}{but}.")
    if attempt.unseeded:
        line(Styled(f"Left out, since it differs with no kill: {listed(sorted(map(str, attempt.unseeded)))}.", "dim"))
