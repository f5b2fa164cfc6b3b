"""metrics.jsonl: one JSON object a step. Where storage cannot append, new rows gather in segments beside it."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from restpoint._errors import NotFoundError
from restpoint._log import log
from restpoint._native.attempts import HOME
from restpoint._stores import Store

METRICS = "metrics.jsonl"
Rows = dict[int, dict[str, float]]
_SEGMENT = re.compile(r"metrics-(\d+)-(\d+)\.jsonl")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_SMALL = 256 << 10


_Records = dict[int, dict[str, Any]]
"""Rows as they are stored, with any text or other value that another program has added."""


def read_metrics(store: Store) -> Rows:
    """Read every step's metrics, in order of step, and warn of the lines that are not rows."""
    data = _read_all(store, _segments(store))
    records, odd = _parse(data)
    _warn_of_odd_lines(store, data, odd, "left out")
    return {
        step: {name: number for name, value in record.items() if (number := _number(value)) is not None}
        for step, record in sorted(records.items())
    }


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
        aside = f"{HOME}/superseded-metrics-{generation:06d}.jsonl"
        if dropped := _lines({n: row for n, row in rows.items() if n > step}, odd):
            store.publish(aside, dropped, replace=True)
        _warn_of_odd_lines(store, data, odd, f"moved to {aside}")
        if dropped or self._segments or data.count(b"\n") != len(kept):
            self._rewrite(kept)

    def write(self, rows: Rows, *, durable: bool) -> None:
        data = _lines(rows)
        if rows:
            self._repeats |= min(rows) <= self._last_step
            self._last_step = max(self._last_step, *rows)
        if self._store.appendable:
            if data or (durable and self._unsynced):
                self._store.append(METRICS, self._missing_newline() + data, durable=durable)
                self._unsynced = not durable
                if durable and not self._written:
                    self._store.sync([""])
                    self._written += 1
        elif data and (self._size < _SMALL or self._segment_bytes > self._size // 2):
            # Rewriting only when the file has grown by half keeps the cost of a save level over a long run.
            self._rewrite(*_parse(_read_all(self._store, self._segments) + data))
        elif data:
            self._written += 1
            self._segments.append(f"{HOME}/metrics-{self._generation:06d}-{self._written:06d}.jsonl")
            self._store.publish(self._segments[-1], data, replace=True)
            self._segment_bytes += len(data)

    def close(self) -> None:
        """Leave one durable file with one line a step."""
        if self._segments or self._repeats:
            self._rewrite(*_parse(_read_all(self._store, self._segments)))
        else:
            self.write({}, durable=True)

    def _missing_newline(self) -> bytes:
        """Give the end of the file's last line, if an editor has left it out."""
        with suppress(NotFoundError):
            if (size := self._store.size(METRICS)) and self._store.read(METRICS, size - 1, 1) != b"\n":
                return b"\n"
        return b""

    def _rewrite(self, rows: _Records, odd: Sequence[bytes] = ()) -> None:
        data = _lines(dict(sorted(rows.items())), odd)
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


def _parse(data: bytes) -> tuple[_Records, list[bytes]]:
    """Split a file into its rows and the lines that are not rows, such as a last one that a kill tore."""
    rows: _Records = {}
    odd = []
    decoder = msgspec.json.Decoder(dict[str, int | float])
    for line in data.splitlines():
        try:
            row: dict[str, Any] = decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            row = _parse_slowly(line)
        step = row.pop("step", None)
        if type(step) in (int, float) and abs(step) < 1 << 63 and step == int(step):  # pandas may write 3.0.
            rows.setdefault(int(step), {}).update(row)
        elif line.strip():
            odd.append(line)
    return rows, odd


def _parse_slowly(line: bytes) -> dict[str, Any]:
    """Read a row that holds more than plain numbers. A null is how pandas writes a metric that a step lacks."""
    try:
        row = {name: value for name, value in json.loads(line).items() if value is not None}
        msgspec.json.encode(row)  # What could not be written back is no row.
    except (ValueError, AttributeError, RecursionError):
        return {}
    return {name: float(value) if value in _NOT_FINITE else value for name, value in row.items()}


def _number(value: object) -> float | None:
    if isinstance(value, int) and abs(value) >= 1 << 63:
        return float(Decimal(value))  # Unlike an int, this becomes infinite where it is too large.
    return value if isinstance(value, int | float) else None


def _warn_of_odd_lines(store: Store, data: bytes, odd: list[bytes], fate: str) -> None:
    """Warn of the lines that are not rows, but for a last one that is being written, or that a kill tore."""
    if odd and data.endswith(odd[-1] + b"\n") and odd[-1].startswith(b'{"') and b"}" not in odd[-1]:
        odd = odd[:-1]
    if odd:
        log.warning(
            '%s has lines that are not JSON objects with a whole "step". They are %s: %d in all, such as %s',
            store.locate(METRICS),
            fate,
            len(odd),
            odd[0][:80].decode(errors="replace"),
        )


def _lines(rows: Mapping[int, Mapping[str, Any]], odd: Sequence[bytes] = ()) -> bytes:
    """Encode rows as JSON lines, and add the other lines. JSON has no NaN or Inf, so those are written as strings."""
    return msgspec.json.Encoder().encode_lines(
        {"step": step, **{name: json.dumps(x) if _is_not_finite(x) else x for name, x in row.items()}}
        for step, row in rows.items()
    ) + b"".join(line + b"\n" for line in odd)


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
