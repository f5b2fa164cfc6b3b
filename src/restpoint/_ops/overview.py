"""What a listing says of one checkpoint, whoever wrote it. It reads no values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from restpoint._errors import DamagedError
from restpoint._foreign.locate import Found, name_of
from restpoint._format.reader import Reader
from restpoint._native.reader import NativeReader


@dataclass
class Overview:
    name: str
    location: str
    kind: str
    step: int | None
    time: str | None = None
    file_bytes: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)
    finished: bool = False
    thinned: bool = False
    finite: bool | None = None
    damage: str | None = None
    counted: bool = True
    """False for one that lies in the run but is outside its sequence: renamed, or copied in."""


def overviews(found: Found) -> list[Overview]:
    """Those outside the run's sequence first, so that the last is the newest."""
    outside = [overview(reader, counted=False) for reader in found.others]
    return outside + [overview(reader) for reader in found.checkpoints]


def overview(reader: Reader, *, counted: bool = True) -> Overview:
    row = Overview(name_of(reader), reader.location, reader.kind, reader.step, counted=counted)
    if isinstance(reader, NativeReader):
        summary = reader.summary
        row.time, row.finished, row.finite = summary.time, summary.finished, summary.finite
        row.thinned, row.damage = reader.stripped, reader.damage
        row.seconds = {name: float(text) for name, text in summary.seconds.items()}
        row.file_bytes = None if reader.stripped else summary.bytes
    try:
        row.metrics = reader.metrics
        if row.file_bytes is None:
            row.file_bytes = sum(blob.size for blob in reader.files.values())
    except DamagedError as error:
        row.damage = str(error)
    return row


def remarks(row: Overview) -> list[str]:
    """What is out of the ordinary, damage aside."""
    applies = {
        "finished": row.finished and row.kind == "checkpoint",
        "weights only": row.thinned,
        "NaN or Inf in its weights": row.finite is False,
        "not in the run's sequence": not row.counted,
    }
    return [remark for remark, holds in applies.items() if holds]


def metric_columns(rows: list[Overview], most: int) -> list[str]:
    """The metrics that a table has room for: losses and validation scores first."""
    names = dict.fromkeys(name for row in reversed(rows) for name in row.metrics)
    return sorted(names, key=lambda name: not any(word in name.lower() for word in ("loss", "val", "acc")))[:most]


def time_text(stamp: str | None) -> str:
    """In this machine's time zone."""
    try:
        return datetime.fromisoformat(stamp or "").astimezone().strftime("%Y-%m-%d %H:%M:%S")
    except (ValueError, OverflowError):
        return stamp or ""
