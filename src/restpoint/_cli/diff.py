from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli import exits
from restpoint._cli.options import CHECKPOINT_HELP, Json
from restpoint._cli.output import Cell, Styled, line, print_json, progress, table
from restpoint._log import listed, number_text
from restpoint._ops.wording import counted, share_text

if TYPE_CHECKING:
    from restpoint._ops.diff import Diff

_ROWS = 20


def diff(
    old: Annotated[str, typer.Argument(metavar="A", help=CHECKPOINT_HELP)],
    new: Annotated[str, typer.Argument(metavar="B", help="The one to compare it with, in any format.")],
    weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weights", metavar="NAME", help="Which set of weights. Give it twice for one in A and one in B."
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option("--depth", metavar="N", min=1, help="Roll up by the first N parts of each name."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every module and name, not just the first.")] = False,
    json: Json = False,
) -> None:
    """Compare the weights of two checkpoints, module by module. Exits with 0 only when they are equal."""
    from restpoint._foreign.locate import open_reader
    from restpoint._ops import diff as comparing

    if weights and len(weights) > 2:
        exits.fail("Give --weights once, for both checkpoints, or twice, for one each.", exits.USAGE)
    sets = dict(zip(("weights", "new_weights"), weights or (), strict=False))
    first, second = open_reader(old), open_reader(new)
    with progress("diff", comparing.bytes_to_diff(first, second, **sets)) as on_progress:
        found = comparing.diff(first, second, **sets, on_progress=on_progress)
    if json:
        print_json({"a": first.location, "b": second.location} | _facts(found, depth))
    else:
        _print(found, depth, None if everything else _ROWS)
    different = found.added or found.removed or found.reshaped or found.retyped or found.changed
    raise typer.Exit(exits.FINE if found.equal else exits.FAILED if different else exits.NOT_CHECKED)


def _facts(found: "Diff", depth: int | None) -> dict[str, Any]:
    plain = ("equal", "sets", "added", "removed", "reshaped", "retyped", "uncompared", "notes")
    return {name: getattr(found, name) for name in plain} | {
        "changed": [vars(change) | {"relative": change.relative} for change in found.changed],
        "unchanged": [change.name for change in found.unchanged],
        "modules": [vars(module) | {"relative": module.relative} for module in found.modules(depth)],
    }


def _print(found: "Diff", depth: int | None, most: int | None) -> None:
    for note in found.notes:
        line(Styled(note, "yellow"))
    if found.equal:
        line(Styled("Equal: ", "green"), f"{counted(len(found.unchanged), 'tensor')} compared, and none differs.")
        return
    modules = found.modules(depth)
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
        "only in B": found.added,
        "only in A": found.removed,
        "reshaped": [f"{name} {list(a)} to {list(b)}" for name, (a, b) in found.reshaped.items()],
        "other dtype": [f"{name} {a} to {b}" for name, (a, b) in found.retyped.items()],
        "not compared": found.uncompared,
        "unchanged": [module.name for module in modules if not module.changed],
    }
    named: Iterable[list[Cell]] = (
        [Styled(title, "bold"), listed(names, 6 if most else len(names))] for title, names in lists.items() if names
    )
    table(None, named)
    counts: dict[str, Sized] = {
        "changed": found.changed,
        "unchanged": found.unchanged,
        "added": found.added,
        "removed": found.removed,
        "reshaped": found.reshaped,
        "with another dtype": found.retyped,
        "not compared": found.uncompared,
    }
    shown = (f"{len(items):,} {word}" for word, items in counts.items() if items or word.endswith("changed"))
    line(Styled("Tensors: ", "bold"), ", ".join(shown) + ".")
