from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import CHECKPOINT_HELP, Json, StepOption, chosen_step
from restpoint._cli.output import Cell, Styled, line, print_checks, print_json, progress, table
from restpoint._log import number_text
from restpoint._ops.wording import counted

if TYPE_CHECKING:
    from restpoint._adapters.effect import ModuleEffect
    from restpoint._export.smoke_test import SmokeTest
    from restpoint._format.reader import Check, Reader

_MODULES = 40


@dataclass
class _Result:
    reader: "Reader"
    checks: "list[Check]"
    modules: "list[ModuleEffect]" = field(default_factory=list)
    trial: "SmokeTest | None" = None

    @property
    def all_checks(self) -> "list[Check]":
        return [*self.checks, *(self.trial.checks if self.trial else ())]

    @property
    def failed(self) -> bool:
        return any(check.outcome == "failed" for check in self.all_checks)


def verify(
    location: Annotated[str, typer.Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP)],
    step: StepOption = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check only that each file is there, at its size.")] = False,
    run: Annotated[
        bool, typer.Option("--run", help="Also load it with its own library, offline, in a new process, and run it.")
    ] = False,
    base: Annotated[
        str | None, typer.Option("--base", metavar="MODEL", help="With --run: the base model of an adapter.")
    ] = None,
    device: Annotated[str | None, typer.Option("--device", metavar="DEVICE", help="With --run: where to run.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="With --run: let the library run code from the folder.")
    ] = False,
    json: Json = False,
) -> None:
    """Check all that the format allows. Given a run, check each checkpoint, and name the newest that is whole."""
    from restpoint._foreign.locate import find, name_of
    from restpoint._ops import verify as checks

    if not run and (base or device or trust_remote_code):
        exits.fail("--base, --device and --trust-remote-code only apply with --run.", exits.USAGE)
    found = find(location)
    whole_run = found.is_run and step is None
    readers = [*found.checkpoints, *found.others] if whole_run else [found.pick(chosen_step(step))]
    if not readers and not found.unreadable:
        exits.fail(f"{found.location} holds no checkpoint.", exits.USAGE)
    with progress("verify", None if quick else sum(map(checks.bytes_to_verify, readers))) as on_progress:
        if whole_run:
            verdict = checks.verify_run(found, quick=quick, on_progress=on_progress)
            results, chosen = [_Result(*pair) for pair in verdict.results], verdict.newest_whole
        else:
            results, chosen = (
                [_Result(readers[0], checks.verify(readers[0], quick=quick, on_progress=on_progress))],
                readers[0],
            )
    for result in (result for result in results if result.reader is chosen):
        if not quick:
            result.modules = _module_effects(result)
        if run:
            result.trial = _trial(result, base=base, device=device, trust_remote_code=trust_remote_code)

    unreadable = {name: str(error) for name, error in sorted(found.unreadable.items()) if whole_run}
    failed = bool(unreadable) or any(result.failed for result in results)
    asked = [check for result in results if result.trial for check in result.trial.checks]
    undecided = run and (not asked or any(check.outcome == "not checked" for check in asked))
    outcome = "failed" if failed else "not checked" if undecided else "passed"
    newest = name_of(chosen) if whole_run and chosen else None
    if json:
        facts: dict[str, Any] = {"location": found.location, "outcome": outcome, "quick": quick}
        facts |= {"newest_whole": newest, "unreadable": unreadable} if whole_run else {}
        print_json(facts | {"checkpoints": [_facts(result) for result in results]})
    else:
        _print(results, unreadable, in_full=chosen, quick=quick)
        if whole_run and newest:
            whole = "whose files are all there, at their sizes" if quick else "that is whole"
            line(f"The newest checkpoint {whole}: ", Styled(newest, "bold"))
        elif whole_run and failed:
            line(Styled("No checkpoint of this run is whole.", "bold red"))
    raise typer.Exit(exits.BY_OUTCOME[outcome])


def _module_effects(result: _Result) -> "list[ModuleEffect]":
    if not any(check.name.startswith("effect of ") for check in result.checks):
        return []
    from restpoint._adapters.effect import effects

    return [module for effect in effects(result.reader) for module in effect.modules]


def _trial(result: _Result, **options: Any) -> "SmokeTest":
    from restpoint._export.smoke_test import SmokeTest, run_folder
    from restpoint._format.reader import Check

    reader = result.reader
    if result.failed:
        return SmokeTest([Check("runs", "not checked", "it has already failed a check")])
    if reader.location != reader.store.location:
        return SmokeTest(
            [Check("runs", "not checked", "it is a single file: `restpoint export` makes a folder to run")]
        )
    model = reader.weight_sets().get("model")
    return run_folder(reader.store.child(model.folder) if model and model.folder else reader.store, **options)


def _facts(result: _Result) -> dict[str, Any]:
    from restpoint._foreign.locate import name_of

    reader = result.reader
    facts = {"name": name_of(reader), "location": reader.location, "kind": reader.kind, "step": reader.step}
    sample = {"sample": result.trial.sample, "sample_path": result.trial.sample_path} if result.trial else {}
    return facts | {"failed": result.failed, "checks": result.all_checks, "modules": result.modules} | sample


def _print(results: Sequence[_Result], unreadable: dict[str, str], *, in_full: "Reader | None", quick: bool) -> None:
    """One checkpoint in full; of the others, what failed."""
    from restpoint._foreign.locate import name_of

    for result in results:
        reader, checks = result.reader, result.all_checks
        tally = [
            f"{count} {outcome}"
            for outcome in ("failed", "passed", "not checked")
            if (count := sum(check.outcome == outcome for check in checks))
        ]
        title = name_of(reader) if len(results) > 1 else reader.location
        summary = Styled(", ".join(tally), "bold red" if result.failed else "")
        line(Styled(title, "bold"), ": ", summary, " (sizes only)" if quick else "")
        print_checks((check for check in checks if reader is in_full or check.outcome == "failed"), indent=2)
        _print_modules(result.modules)
        if result.trial and result.trial.sample:
            line(Styled("  sample: ", "dim"), result.trial.sample)
        if result.trial and result.trial.sample_path:
            line(Styled("  saved in: ", "dim"), result.trial.sample_path)
    for name, error in unreadable.items():
        line(Styled(name, "bold"), ": ", Styled("cannot be read", "bold red"))
        line("  ", error)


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
