"""Parses and prints `restpoint diff`."""

from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import CHECKPOINT_HELP, Json
from restpoint._cli.output import Cell, Styled, line, print_json, table
from restpoint._errors import UsageError
from restpoint._log import listed, number_text
from restpoint._ops.wording import counted, share_text
from restpoint._progress import byte_bar

if TYPE_CHECKING:
    from restpoint._ops.diff import Diff

_ROWS = 20


def diff(
    old: Annotated[str, typer.Argument(metavar="A", help=CHECKPOINT_HELP)],
    new: Annotated[str, typer.Argument(metavar="B", help="The checkpoint to compare it with, in any format.")],
    weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weights", metavar="NAME", help="The weight set to compare. Give it twice for one in A and one in B."
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option("--depth", metavar="N", min=1, help="Group tensors by the first N parts of their names."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every module and name, not only the first few.")
    ] = False,
    json: Json = False,
) -> None:
    """Compare the weights of two checkpoints, module by module. Exits with 0 only when they are equal."""
    from restpoint._ops.diff import diff

    if weights and len(weights) > 2:
        raise UsageError("Give --weights once, for both checkpoints, or twice, for one each.")
    old_set, new_set, *_ = [*(weights or []), None, None]
    result = diff(old, new, weights=old_set, new_weights=new_set, progress=byte_bar)
    if json:
        print_json(_json(result, depth))
    else:
        _print(result, depth, None if everything else _ROWS)
    raise typer.Exit(exits.SUCCESS if result.equal else exits.FAILED if result.different else exits.NOT_CHECKED)


def _json(result: "Diff", depth: int | None) -> dict[str, Any]:
    plain = ("a", "b", "equal", "sets", "added", "removed", "reshaped", "retyped", "uncompared", "notes")
    return {name: getattr(result, name) for name in plain} | {
        "config": [change.as_json() for change in result.config],
        "changed": [vars(change) | {"relative": change.relative} for change in result.changed],
        "unchanged": [change.name for change in result.unchanged],
        "modules": [vars(module) | {"relative": module.relative} for module in result.modules(depth)],
    }


def _print(result: "Diff", depth: int | None, most: int | None) -> None:
    for note in result.notes:
        line(Styled(note, "yellow"))
    for change in result.config[:most]:
        line(Styled("config ", "bold"), str(change))
    if most and len(result.config) > most:
        line(Styled(f"and {counted(len(result.config) - most, 'more setting')}: see --all", "dim"))
    if result.equal:
        line(Styled("Equal: ", "green"), f"{counted(len(result.unchanged), 'tensor')} compared, and none differs.")
        return
    modules = result.modules(depth)
    moved = [module for module in modules if module.changed]
    if moved:
        rows = (
            [m.name, f"{m.changed} of {m.tensors}", number_text(m.largest), share_text(m.relative)]
            for m in moved[:most]
        )
        table(("module", "tensors changed", "largest change", "relative change"), rows, right=(1, 2, 3))
        if most and len(moved) > most:
            line(Styled(f"and {counted(len(moved) - most, 'more module')}: see --all", "dim"))
        line()
    lists = {
        "only in B": result.added,
        "only in A": result.removed,
        "reshaped": [f"{name} {list(a)} to {list(b)}" for name, (a, b) in result.reshaped.items()],
        "other dtype": [f"{name} {a} to {b}" for name, (a, b) in result.retyped.items()],
        "not compared": result.uncompared,
        "unchanged": [module.name for module in modules if not module.changed],
    }
    named: Iterable[list[Cell]] = (
        [Styled(title, "bold"), listed(names, 6 if most else len(names))] for title, names in lists.items() if names
    )
    table(None, named)
    always: dict[str, Sized] = {"changed": result.changed, "unchanged": result.unchanged}
    if_any: dict[str, Sized] = {
        "added": result.added,
        "removed": result.removed,
        "reshaped": result.reshaped,
        "with another dtype": result.retyped,
        "not compared": result.uncompared,
    }
    shown = (f"{len(items):,} {word}" for word, items in (always | if_any).items() if items or word in always)
    line(Styled("Tensors: ", "bold"), ", ".join(shown) + ".")
