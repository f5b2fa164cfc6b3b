"""Parses and prints `restpoint show`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli.options import CHECKPOINT_HELP, Json, StepOption, chosen_step
from restpoint._cli.output import Cell, Styled, line, print_json, table
from restpoint._log import distinct, number_text, printable, size_text

if TYPE_CHECKING:
    from restpoint._ops.show import CheckpointDescription, EntryDescription

_DETAIL_LINES = 40
_DETAIL_WIDTH = 160
_LABEL_WIDTH = 80
_PREVIEW_WIDTH = 80


def show(
    location: Annotated[str, typer.Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP)],
    step: StepOption = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor, with its dtype and shape.")] = False,
    json: Json = False,
) -> None:
    """Describe what a checkpoint holds, whichever tool wrote it. It reads only headers, and runs no code from them."""
    from restpoint._ops.show import show

    checkpoint = show(location, step=chosen_step(step), tensors=tensors)
    if json:
        print_json(_json(checkpoint))
    else:
        _print(checkpoint)


def _json(checkpoint: "CheckpointDescription") -> dict[str, Any]:
    return {
        "location": checkpoint.location,
        "kind": checkpoint.kind,
        "step": checkpoint.step,
        **checkpoint.totals._asdict(),
        "files": checkpoint.files,
        "file_bytes": checkpoint.file_bytes,
        "metrics": checkpoint.metrics,
        "details": checkpoint.details,
        "config": checkpoint.config,
        "entries": [_entry_json(entry) for entry in checkpoint.entries],
    }


def _entry_json(entry: "EntryDescription") -> dict[str, Any]:
    optional = {"base": entry.base, "class": entry.class_name, "preview": entry.preview, "contents": entry.contents}
    return {
        "name": entry.name,
        "role": entry.role,
        "layout": entry.layout,
        **entry.totals._asdict(),
        "dtypes": entry.dtypes,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _print(checkpoint: "CheckpointDescription") -> None:
    line(Styled(checkpoint.location, "bold"))
    totals = checkpoint.totals
    fields = [
        ("kind", checkpoint.kind),
        ("step", "unknown" if checkpoint.step is None else str(checkpoint.step)),
        ("tensors", f"{totals.tensors:,}"),
        ("bytes", f"{totals.bytes:,} in tensors ({size_text(totals.bytes)})"),
        ("files", f"{checkpoint.files:,} ({size_text(checkpoint.file_bytes)})"),
        *((f"metrics.{name}", number_text(value)) for name, value in checkpoint.metrics.items()),
    ]
    taken = {name for name, _ in fields}
    fields += [(f"details.{name}" if name in taken else name, text) for name, text in _detail_lines(checkpoint.details)]
    labels = distinct(_shortened(printable(name)) for name, _ in fields)
    table(None, ([Styled(label, "dim"), text] for label, (_, text) in zip(labels, fields, strict=True)))
    if checkpoint.config:
        line()
        table(("config", "value"), _config_rows(checkpoint.config, ""))
    if checkpoint.entries:
        line()
        header = ("entry", "role", "tensors", "values", "size", "dtypes", "")
        table(header, map(_entry_row, checkpoint.entries), right=(2, 3, 4))
    for entry in checkpoint.entries:
        if entry.contents:
            line()
            rows = ([t.name, t.dtype, str(list(t.shape)), size_text(t.bytes)] for t in entry.contents)
            table((entry.name, "dtype", "shape", "size"), rows, right=(3,))


def _config_rows(config: Mapping[str, Any], prefix: str) -> Iterator[list[Cell]]:
    for name, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _config_rows(value, f"{prefix}{name}.")
        else:
            yield [Styled(prefix + name, "dim"), repr(value)]


def _entry_row(entry: "EntryDescription") -> list[Cell]:
    totals = entry.totals
    sizes = [f"{totals.tensors:,}", f"{totals.values:,}", size_text(totals.bytes)] if totals.tensors else [""] * 3
    preview = entry.preview and _cut(entry.preview, _PREVIEW_WIDTH)
    about = filter(None, (entry.layout, entry.class_name, entry.base and f"on {entry.base}", preview))
    return [entry.name, entry.role, *sizes, " ".join(entry.dtypes), ", ".join(about)]


def _detail_lines(details: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Flatten the details into labelled lines: a file's metadata in full, and of the rest what fits on a screen."""
    for name, value in details.items():
        if name == "versions" and isinstance(value, Mapping):
            value = ", ".join(f"{library} {version}" for library, version in value.items())
        lines = list(_flattened(name, value))
        if name == "metadata":
            yield from lines
            continue
        for label, text in lines[:_DETAIL_LINES]:
            yield label, _cut(text, _DETAIL_WIDTH)
        if len(lines) > _DETAIL_LINES:
            yield f"{name}.*", f"and {len(lines) - _DETAIL_LINES:,} more: see --json"


def _flattened(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    elif value is not None:
        yield name, str(value)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[:width]}..."


def _shortened(label: str) -> str:
    """Take the middle out of a long label, since its end is what tells it from its neighbours."""
    return label if len(label) <= _LABEL_WIDTH else f"{label[:27]}...{label[30 - _LABEL_WIDTH :]}"
