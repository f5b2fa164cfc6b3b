"""Parses and prints `restpoint verify`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import CHECKPOINT_HELP, Json, StepOption, chosen_step
from restpoint._cli.output import Cell, Styled, checks_json, line, print_checks, print_json, table
from restpoint._log import number_text
from restpoint._ops.wording import counted
from restpoint._progress import byte_bar

if TYPE_CHECKING:
    from restpoint._adapters.effect import ModuleEffect
    from restpoint._ops.verify import Verification
    from restpoint._ops.verify.checks import CheckpointVerdict

_MODULES = 40


def verify(
    location: Annotated[str, typer.Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP)],
    step: StepOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check only that each file is there, at its size.")] = False,
    run: Annotated[
        bool, typer.Option("--run", help="Add a smoke test: load it with its own library, offline, and run it.")
    ] = False,
    base: Annotated[
        str | None, typer.Option("--base", metavar="MODEL", help="With --run: the base model of an adapter.")
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", metavar="DEVICE", help="With --run: the device to run on.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="With --run: let the library run code from the folder.")
    ] = False,
    json: Json = False,
) -> None:
    """Check a checkpoint for damage. Given a run, check each checkpoint, and name the newest that is intact."""
    from restpoint._ops.verify import verify

    result = verify(
        location,
        step=chosen_step(step),
        quick=quick,
        run=run,
        base=base,
        device=device,
        trust_remote_code=trust_remote_code,
        progress=byte_bar,
    )
    if json:
        print_json(_json(result))
    else:
        _print(result)
    raise typer.Exit(exits.BY_OUTCOME[result.outcome])


def _json(result: "Verification") -> dict[str, Any]:
    facts: dict[str, Any] = {"location": result.location, "outcome": result.outcome, "quick": result.quick}
    if result.whole_run:
        facts |= {"newest_whole": result.chosen and result.chosen.reader.name, "unreadable": result.unreadable}
    checkpoints = [_checkpoint_json(verdict, in_full=verdict is result.chosen) for verdict in result.checkpoints]
    return facts | {"checkpoints": checkpoints}


def _checkpoint_json(verdict: "CheckpointVerdict", *, in_full: bool) -> dict[str, Any]:
    reader, smoke_test = verdict.reader, verdict.smoke_test
    return {
        "name": reader.name,
        "location": reader.location,
        "kind": reader.kind,
        "step": reader.step,
        "failed": bool(verdict.failures),
        "checks": checks_json(verdict.checks),
        "modules": verdict.modules if in_full else [],
        **({"sample": smoke_test.sample, "sample_path": smoke_test.sample_path} if smoke_test else {}),
    }


def _print(result: "Verification") -> None:
    """Print the chosen checkpoint in full, and of the others only what failed."""
    for verdict in result.checkpoints:
        title = _label(verdict, result) if len(result.checkpoints) > 1 else verdict.reader.location
        line(Styled(title, "bold"), ": ", _tally(verdict), " (sizes only)" if result.quick else "")
        if verdict is result.chosen:
            _print_in_full(verdict)
        else:
            print_checks(verdict.failures, indent=2)
    for name, error in result.unreadable.items():
        line(Styled(name, "bold"), ": ", Styled("cannot be read", "bold red"))
        line("  ", error)
    if result.whole_run and result.chosen:
        claim = "whose files are all there, at their sizes" if result.quick else "that is intact"
        line(f"The newest checkpoint {claim}: ", Styled(_label(result.chosen, result), "bold"))
    elif result.whole_run and all(verdict.failures for verdict in result.checkpoints):
        line(Styled("No checkpoint of this run passes its checks.", "bold red"))


def _label(verdict: "CheckpointVerdict", result: "Verification") -> str:
    """Name a checkpoint by its path from the run, since each of Lightning's versions has a last.ckpt."""
    return verdict.reader.location.removeprefix(f"{result.location}/")


def _tally(verdict: "CheckpointVerdict") -> Styled:
    outcomes = [check.outcome for check in verdict.checks]
    counts = [f"{outcomes.count(word)} {word}" for word in ("failed", "passed", "not checked") if word in outcomes]
    return Styled(", ".join(counts), "bold red" if verdict.failures else "")


def _print_in_full(verdict: "CheckpointVerdict") -> None:
    print_checks(verdict.checks, indent=2)
    _print_modules(verdict.modules)
    if verdict.smoke_test and verdict.smoke_test.sample:
        line(Styled("  sample: ", "dim"), verdict.smoke_test.sample)
    if verdict.smoke_test and verdict.smoke_test.sample_path:
        line(Styled("  saved in: ", "dim"), verdict.smoke_test.sample_path)


def _print_modules(modules: "Sequence[ModuleEffect]") -> None:
    if not modules:
        return
    words = {True: Styled("changed", "green"), False: Styled("none", "red"), None: Styled("unknown", "yellow")}
    several = len({(module.entry, module.adapter) for module in modules}) > 1
    shown = sorted(modules, key=lambda module: module.changed is True)[:_MODULES]  # The doubtful ones first.
    rows: Iterable[list[Cell]] = (
        [
            f"{module.entry} {module.adapter}: {module.module}" if several else module.module,
            f"{module.parameters:,}",
            f"{module.nonzero:.1%}",
            number_text(module.largest),
            words[module.changed],
        ]
        for module in shown
    )
    line()
    table(("module", "parameters", "non-zero", "largest", "effect"), rows, right=(1, 2, 3), indent=2)
    if len(modules) > len(shown):
        line(Styled(f"  and {counted(len(modules) - len(shown), 'more module')}: see --json", "dim"))
