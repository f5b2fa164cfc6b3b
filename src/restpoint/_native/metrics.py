"""metrics.jsonl: one JSON object a step. Where storage cannot append, new rows gather in segments beside it."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from restpoint._errors import NotFoundError
from restpoint._native.attempts import HOME
from restpoint._stores import Store

METRICS = "metrics.jsonl"
Rows = dict[int, dict[str, float]]
_SEGMENT = re.compile(r"metrics-(\d+)-(\d+)\.jsonl")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_SMALL = 256 << 10


def read_metrics(store: Store) -> Rows:
    """Read every step's metrics, in order of step."""
    return dict(sorted(_parse(_read_all(store, _segments(store)))[0].items()))


class MetricsFile:
    """Writes a run's metrics, under its lock and from one thread."""

    def __init__(self, store: Store, generation: int, step: int) -> None:
        """Start from `step`. Later rows are about to be redone, so they move to a file of their own."""
        self._store = store
        self._generation = generation
        self._written = 0
        self._segments = _segments(store)
        self._segment_bytes = 0
        self._unsynced = False
        self._repeats = False
        data = _read_all(store, self._segments)
        rows, odd = _parse(data)
        kept = {number: row for number, row in rows.items() if number <= step}
        self._last_step = max(kept, default=-1)
        self._size = len(data)
        if dropped := _lines({n: row for n, row in rows.items() if n > step}) + b"".join(x + b"\n" for x in odd):
            store.publish(f"{HOME}/superseded-metrics-{generation:06d}.jsonl", dropped, replace=True)
        if dropped or self._segments or data.count(b"\n") != len(kept):
            self._rewrite(kept)

    def write(self, rows: Rows, *, durable: bool) -> None:
        data = _lines(rows)
        if rows:
            self._repeats |= min(rows) <= self._last_step
            self._last_step = max(self._last_step, *rows)
        if self._store.appendable:
            if data or (durable and self._unsynced):
                self._store.append(METRICS, data, durable=durable)
                self._unsynced = not durable
                if durable and not self._written:
                    self._store.sync([""])
                    self._written += 1
        elif data and (self._size < _SMALL or self._segment_bytes > self._size // 2):
            # Rewriting only when the file has grown by half keeps the cost of a save level over a long run.
            self._rewrite(_parse(_read_all(self._store, self._segments) + data)[0])
        elif data:
            self._written += 1
            self._segments.append(f"{HOME}/metrics-{self._generation:06d}-{self._written:06d}.jsonl")
            self._store.publish(self._segments[-1], data, replace=True)
            self._segment_bytes += len(data)

    def close(self) -> None:
        """Leave one durable file with one line a step."""
        if self._segments or self._repeats:
            self._rewrite(_parse(_read_all(self._store, self._segments))[0])
        else:
            self.write({}, durable=True)

    def _rewrite(self, rows: Rows) -> None:
        data = _lines(dict(sorted(rows.items())))
        self._store.publish(METRICS, data, replace=True)
        for key in self._segments:
            self._store.delete(key)
        self._segments, self._segment_bytes, self._size, self._repeats = [], 0, len(data), False


def _segments(store: Store) -> list[str]:
    found = [(int(m[1]), int(m[2]), name) for name in store.list(HOME).files if (m := _SEGMENT.fullmatch(name))]
    return [f"{HOME}/{name}" for _, _, name in sorted(found)]


def _read_all(store: Store, segments: Iterable[str]) -> bytes:
    parts = []
    for key in (METRICS, *segments):
        with suppress(NotFoundError):  # Nothing is logged yet, or the owner has just merged this segment.
            data = store.read(key).removeprefix(b"\xef\xbb\xbf")
            parts.append(data if data.endswith(b"\n") or not data else data + b"\n")
    return b"".join(parts)


def _parse(data: bytes) -> tuple[Rows, list[bytes]]:
    """Split a file into its rows and the lines that are not rows, such as a last one that a kill tore."""
    rows: Rows = {}
    odd = []
    decoder = msgspec.json.Decoder(dict[str, int | float])
    for line in data.splitlines():
        try:
            row: Any = decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            row = _parse_slowly(line)
        if row and type(step := row.pop("step", None)) is int:
            if step in rows:
                rows[step].update(row)
            else:
                rows[step] = row
        elif line.strip():
            odd.append(line)
    return rows, odd


def _parse_slowly(line: bytes) -> dict[str, float] | None:
    try:
        row = {name: float(value) if value in _NOT_FINITE else value for name, value in json.loads(line).items()}
    except (ValueError, AttributeError, RecursionError):
        return None
    return row if all(isinstance(value, int | float) for value in row.values()) else None


def _lines(rows: Mapping[int, Mapping[str, float]]) -> bytes:
    """Encode rows as JSON lines. JSON has no NaN or Inf, so those are written as strings."""
    return msgspec.json.Encoder().encode_lines(
        {"step": step, **{name: x if math.isfinite(x) else json.dumps(x) for name, x in row.items()}}
        for step, row in rows.items()
    )
