import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from restpoint._cli.options import CHECKPOINT_HELP, Json, StepOption, chosen_step
from restpoint._cli.output import Cell, Styled, line, print_json, table
from restpoint._log import number_text, size_text

if TYPE_CHECKING:
    from restpoint._format.reader import Reader, StoredEntry
    from restpoint._format.tensors import StoredTensor

_DETAIL_LINES = 40
_TEXT = 160
_SMALL = 1 << 20


def show(
    location: Annotated[str, typer.Argument(metavar="CHECKPOINT", help=CHECKPOINT_HELP)],
    step: StepOption = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor, with its dtype and shape.")] = False,
    json: Json = False,
) -> None:
    """Say what a checkpoint holds, whoever wrote it. It reads headers alone, and runs no code from the files."""
    from restpoint._foreign.locate import open_reader

    reader = open_reader(location, step=chosen_step(step))
    reader.check_files()
    facts = {
        "location": reader.location,
        "kind": reader.kind,
        "step": reader.step,
        **_totals(tensor for entry in reader.entries.values() for tensor in entry.tensors.values()),
        "files": len(reader.files),
        "file_bytes": sum(blob.size for blob in reader.files.values()),
        "metrics": reader.metrics,
        "details": reader.details,
        "entries": [_entry_facts(reader, entry, tensors=tensors) for entry in reader.entries.values()],
    }
    if json:
        print_json(facts)
    else:
        _print(facts)


def _totals(tensors: "Iterable[StoredTensor]") -> dict[str, int]:
    stored = set(tensors)  # Tied names count once.
    return {
        "tensors": len(stored),
        "values": sum(tensor.count for tensor in stored),
        "bytes": sum(tensor.nbytes for tensor in stored),
    }


def _entry_facts(reader: "Reader", entry: "StoredEntry", *, tensors: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": entry.name, "role": entry.role, "layout": entry.layout or None}
    facts |= _totals(entry.tensors.values())
    facts["dtypes"] = sorted({tensor.dtype.name for tensor in entry.tensors.values()})
    if entry.role == "weights" and entry.layout not in ("module", "transformers", "diffusers"):
        from restpoint._adapters.fingerprints.base import recorded_base

        if base := recorded_base(entry):
            facts["base"] = str(base)
    if isinstance(entry.details.get("class"), str):
        facts["class"] = entry.details["class"]
    if reader.native and entry.role == "value" and facts["bytes"] < _SMALL:
        facts["preview"] = reprlib.repr(entry.value())
    if tensors:
        facts["contents"] = [
            {"name": name, "dtype": tensor.dtype.name, "shape": tensor.shape, "bytes": tensor.nbytes}
            for name, tensor in entry.tensors.items()
        ]
    return facts


def _print(facts: Mapping[str, Any]) -> None:
    line(Styled(facts["location"], "bold"))
    fields = [
        ("kind", facts["kind"]),
        ("step", "unknown" if facts["step"] is None else str(facts["step"])),
        ("tensors", f"{facts['tensors']:,}"),
        ("bytes", f"{facts['bytes']:,} in tensors ({size_text(facts['bytes'])})"),
        ("files", f"{facts['files']:,} ({size_text(facts['file_bytes'])})"),
        *((f"metrics.{name}", number_text(value)) for name, value in facts["metrics"].items()),
        *_detail_lines(facts["details"]),
    ]
    table(None, ([Styled(name, "dim"), text] for name, text in fields))
    if facts["entries"]:
        line()
        header = ("entry", "role", "tensors", "values", "size", "dtypes", "")
        table(header, map(_entry_row, facts["entries"]), right=(2, 3, 4))
    for entry in facts["entries"]:
        if entry.get("contents"):
            line()
            rows = ([t["name"], t["dtype"], str(list(t["shape"])), size_text(t["bytes"])] for t in entry["contents"])
            table((entry["name"], "dtype", "shape", "size"), rows, right=(3,))


def _entry_row(entry: Mapping[str, Any]) -> list[Cell]:
    sizes = [f"{entry['tensors']:,}", f"{entry['values']:,}", size_text(entry["bytes"])]
    base = f"on {entry['base']}" if "base" in entry else None
    about = ", ".join(filter(None, (entry["layout"], entry.get("class"), base, entry.get("preview"))))
    return [entry["name"], entry["role"], *(sizes if entry["tensors"] else [""] * 3), " ".join(entry["dtypes"]), about]


def _detail_lines(details: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A file's metadata in full; of the rest, what a screen can take."""
    for name, value in details.items():
        if name == "versions" and isinstance(value, Mapping):
            value = ", ".join(f"{library} {version}" for library, version in value.items())
        lines = list(_flattened(name, value))
        if name == "metadata":
            yield from lines
            continue
        yield from ((key, text if len(text) <= _TEXT else f"{text[:_TEXT]}...") for key, text in lines[:_DETAIL_LINES])
        if len(lines) > _DETAIL_LINES:
            yield name, f"and {len(lines) - _DETAIL_LINES:,} more: see --json"


def _flattened(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}", item)
    elif value is not None:
        yield name if len(name) <= 60 else f"{name[:57]}...", str(value)
