"""metrics.jsonl: one JSON object a step. Where storage cannot append, new rows gather in segments beside it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from restpoint._errors import NotFoundError
from restpoint._log import log
from restpoint._native.attempts import HOME
from restpoint._native.metric_lines import BYTE_ORDER_MARK, STEP_LIMIT, MetricLines, encode_lines, parse_lines
from restpoint._stores import Store

METRICS = "metrics.jsonl"
Rows = dict[int, dict[str, float]]
Wanted = Callable[[dict[str, float], dict[str, float]], dict[str, float]]
"""Given a step's metrics in another file and those in this one, it returns the ones to take."""
_SEGMENT = re.compile(r"metrics-(\d+)-(\d+)\.jsonl")
_SMALL = 256 << 10
_BATCH = 20_000


def read_metrics(store: Store) -> Rows:
    """Read every step's metrics, in order of step, and warn of the lines that are not rows."""
    data = _read_all(store, _segments(store))
    records, odd = parse_lines(data)
    _warn_of_odd_lines(store, data, odd, "left out")
    return {step: _numbers(record) for step, record in sorted(records.items())}


class MetricsFile:
    """Writes a run's metrics, under its lock and from one thread. It never holds all the rows of a long run."""

    def __init__(self, store: Store, generation: int, step: int) -> None:
        """Start from `step`. Later rows are about to be redone, so they move to a file of their own."""
        self._store = store
        self._generation = generation
        self._written = 0
        self._segments = _segments(store)
        self._segment_bytes = 0
        self._unsynced = False
        self._repeats = False
        found = self._stored()
        self._last_step = max(-1, min(found.last_step, step))
        self._size = found.size
        aside = f"{HOME}/superseded-metrics-{generation:06d}.jsonl"
        if drops := found.last_step > step or found.odd:
            store.publish_pieces(aside, chain(found.lines(after=step), _with_newlines(found.odd)))
        _warn_of_odd_lines(store, found.ending, found.odd, f"moved to {aside}")
        if drops or self._segments or not found.is_tidy:
            self._rewrite(found.lines(up_to=step))

    def write(self, rows: Rows, *, durable: bool) -> None:
        data = self._encode(rows)
        if self._store.appendable:
            self._append(data, durable=durable)
        elif data and (self._size < _SMALL or self._segment_bytes > self._size // 2):
            # Rewriting only when the file has grown by half keeps the cost of a save level over a long run.
            self._merge(data)
        elif data:
            self._add_segment(data)

    def take_from(self, other: Store, wanted: Wanted, up_to: int = STEP_LIMIT) -> None:
        """Durably add what `wanted` chooses from another run folder's metrics, as far as a step."""
        theirs = MetricLines(other, [METRICS, *_segments(other)])
        _warn_of_odd_lines(other, theirs.ending, theirs.odd, "left out")
        chosen = _chosen(theirs.rows(up_to), self._stored().rows(), wanted)
        # The file is read while this goes on, so only the last batch may rewrite it.
        while len(batch := dict(islice(chosen, _BATCH))) == _BATCH:
            if self._store.appendable:
                self._append(self._encode(batch), durable=False)
            else:
                self._add_segment(self._encode(batch))
        self.write(batch, durable=True)

    def close(self) -> None:
        """Leave one durable file with one line a step."""
        if self._segments or self._repeats:
            self._merge()
        else:
            self.write({}, durable=True)

    def _stored(self, more: bytes = b"") -> MetricLines:
        return MetricLines(self._store, [METRICS, *self._segments], more)

    def _encode(self, rows: Rows) -> bytes:
        if rows:
            self._repeats |= min(rows) <= self._last_step
            self._last_step = max(self._last_step, *rows)
        return encode_lines(rows)

    def _append(self, data: bytes, *, durable: bool) -> None:
        if data or (durable and self._unsynced):
            self._store.append(METRICS, self._missing_newline() + data, durable=durable)
            self._unsynced = not durable
            if durable and not self._written:
                self._store.sync([""])
                self._written += 1

    def _add_segment(self, data: bytes) -> None:
        self._written += 1
        self._segments.append(f"{HOME}/metrics-{self._generation:06d}-{self._written:06d}.jsonl")
        self._store.publish(self._segments[-1], data, replace=True)
        self._segment_bytes += len(data)

    def _missing_newline(self) -> bytes:
        """Give the end of the file's last line, if an editor has left it out."""
        with suppress(NotFoundError):
            if (size := self._store.size(METRICS)) and self._store.read(METRICS, size - 1, 1) != b"\n":
                return b"\n"
        return b""

    def _merge(self, more: bytes = b"") -> None:
        found = self._stored(more)
        self._rewrite(chain(found.lines(), _with_newlines(found.odd)))

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        sizes = []

        def measured() -> Iterator[bytes]:
            for data in lines:
                sizes.append(len(data))
                yield data

        self._store.publish_pieces(METRICS, measured())
        for key in self._segments:
            self._store.delete(key)
        self._segments, self._segment_bytes, self._size, self._repeats = [], 0, sum(sizes), False


def _chosen(
    theirs: Iterable[tuple[int, dict[str, Any]]], ours: Iterator[tuple[int, dict[str, Any]]], wanted: Wanted
) -> Iterator[tuple[int, dict[str, float]]]:
    """Go through two tables side by side, both in order of step."""
    at, own = -STEP_LIMIT, dict[str, Any]()
    for step, record in theirs:
        while at < step:
            at, own = next(ours, (STEP_LIMIT, {}))
        here = own if at == step else {}
        if here != record and (row := wanted(_numbers(record), _numbers(here))):
            yield step, row


def _segments(store: Store) -> list[str]:
    found = [(int(m[1]), int(m[2]), name) for name in store.list(HOME).files if (m := _SEGMENT.fullmatch(name))]
    return [f"{HOME}/{name}" for _, _, name in sorted(found)]


def _read_all(store: Store, segments: Iterable[str]) -> bytes:
    """Read each file in one request, since a run that is alive may replace it at any time."""
    parts = []
    for key in (METRICS, *segments):
        with suppress(NotFoundError):  # Nothing is logged yet, or the owner has just merged this segment.
            data = store.read(key).removeprefix(BYTE_ORDER_MARK)
            parts.append(data if data.endswith(b"\n") or not data else data + b"\n")
    return b"".join(parts)


def _numbers(record: Mapping[str, object]) -> dict[str, float]:
    return {name: number for name, value in record.items() if (number := _number(value)) is not None}


def _number(value: object) -> float | None:
    if isinstance(value, int) and abs(value) >= 1 << 63:
        return float(Decimal(value))  # Unlike an int, this becomes infinite where it is too large.
    return value if isinstance(value, int | float) else None


def _with_newlines(lines: Iterable[bytes]) -> list[bytes]:
    return [b"".join(line + b"\n" for line in lines)]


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
