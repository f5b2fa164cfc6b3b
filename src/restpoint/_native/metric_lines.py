"""Turns rows of metrics into JSON lines and back, and goes through a long file of them in bounded memory."""

import json
import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from restpoint._errors import NotFoundError, StorageError
from restpoint._format.blobs import checksum
from restpoint._stores import Store

Records = dict[int, dict[str, Any]]
"""Rows as they are stored, by step, with any text or other value that another program has added."""

STEP_LIMIT = 1 << 63
"""Every step lies strictly between this and its negative."""
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_PIECE = 1 << 20
_OVERLAP = 4096
_HELD = 8 << 20
"""How many bytes stay in memory, so that a short file is read only once."""


class _LineRange(NamedTuple):
    """Whole lines of one file. It is the home of the steps above `floor`, up to and including `top`."""

    key: str
    start: int
    length: int
    checksum: str
    data: bytes | None
    floor: int
    top: int
    is_tidy: bool
    """Whether each line is a row of a later step than the one before."""


class MetricLines:
    """The lines of some files, as one table in order of step. Where a step has several lines, the later values win.

    It keeps only the rows that come long after their turn, and reads the others again when they are asked for.
    """

    def __init__(self, store: Store, keys: Iterable[str], more: bytes = b"") -> None:
        self._store = store
        self._pieces: list[_LineRange] = []
        self._late: Records = {}
        self.size = 0
        self.odd: list[bytes] = []
        """The lines that are not rows."""
        self.ending = b""
        """The last lines."""
        for key in keys:
            with suppress(NotFoundError):  # Nothing is logged yet, or the owner has just merged this segment.
                for start, data in _pieces_of(store, key):
                    self._add(key, start, data, hold=self.size + len(data) <= _HELD)
        if more:
            self._add("", 0, more, hold=True)
        self._late_steps = sorted(self._late)

    @property
    def is_tidy(self) -> bool:
        """Whether there is one line for each step, in order, and no other."""
        return all(piece.is_tidy for piece in self._pieces)

    @property
    def last_step(self) -> int:
        return self._pieces[-1].top if self._pieces else -STEP_LIMIT

    def rows(self, up_to: int = STEP_LIMIT) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each step with its row."""
        for piece in self._pieces:
            yield from self._rows_of(piece, -STEP_LIMIT, up_to).items()

    def lines(self, after: int = -STEP_LIMIT, up_to: int = STEP_LIMIT) -> Iterator[bytes]:
        """Yield one line for each of these steps, many at a time."""
        for piece in self._pieces:
            is_whole = after <= piece.floor and piece.top <= up_to
            if piece.is_tidy and is_whole and not self._late_in(piece):
                yield self._read(piece)
            elif rows := self._rows_of(piece, after, up_to):
                yield encode_lines(rows)

    def _add(self, key: str, start: int, data: bytes, *, hold: bool) -> None:
        lines, floor = _completed(data, start), self.last_step
        if (top := _last_step_if_tidy(lines, floor)) is None:
            rows, odd = parse_lines(lines)
            self.odd += odd
            for step in (step for step in rows if step <= floor):
                self._late.setdefault(step, {}).update(rows[step])
        last = max((floor, *rows)) if top is None else top
        held = lines if hold else None
        self._pieces.append(_LineRange(key, start, len(data), checksum(data), held, floor, last, top is not None))
        self.size += len(lines)
        self.ending = lines

    def _late_in(self, piece: _LineRange) -> list[int]:
        return self._late_steps[bisect_right(self._late_steps, piece.floor) : bisect_right(self._late_steps, piece.top)]

    def _rows_of(self, piece: _LineRange, after: int, up_to: int) -> Records:
        after, up_to = max(after, piece.floor), min(up_to, piece.top)
        if after >= up_to:
            return {}
        rows, _ = parse_lines(self._read(piece))
        for step in self._late_in(piece):
            rows.setdefault(step, {}).update(self._late[step])
        return {step: rows[step] for step in sorted(rows) if after < step <= up_to}

    def _read(self, piece: _LineRange) -> bytes:
        if piece.data is not None:
            return piece.data
        with suppress(NotFoundError):
            if checksum(data := self._store.read(piece.key, piece.start, piece.length)) == piece.checksum:
                return _completed(data, piece.start)
        raise _changed(self._store, piece.key)


def _pieces_of(store: Store, key: str) -> Iterator[tuple[int, bytes]]:
    """Yield a file in pieces that end with a line, each with its first byte's position."""
    start, data, seen = 0, b"", b""
    while True:
        # Each read overlaps the last, so that the halves of two versions of the file are never joined.
        more = store.read(key, start + len(data) - len(seen), _PIECE)
        if not more.startswith(seen):
            raise _changed(store, key)
        data, seen = data + more[len(seen) :], more[-_OVERLAP:]
        if len(more) < _PIECE:
            break
        if end := data.rfind(b"\n") + 1:
            yield start, data[:end]
            start, data = start + end, data[end:]
    if data:
        yield start, data


def _changed(store: Store, key: str) -> StorageError:
    return StorageError(f"Could not read {store.locate(key)}: it was changed while it was being read.")


def _completed(data: bytes, start: int) -> bytes:
    """Undo what an editor may have done to the two ends of a file."""
    data = data if start else data.removeprefix(BYTE_ORDER_MARK)
    return data if data.endswith(b"\n") or not data else data + b"\n"


def _last_step_if_tidy(data: bytes, floor: int) -> int | None:
    decode = msgspec.json.Decoder(dict[str, int | float | str]).decode
    try:
        steps: list[Any] = [floor, *(decode(line)["step"] for line in data.splitlines())]
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
        return None
    if set(map(type, steps)) != {int} or len(steps) != data.count(b"\n") + 1:
        return None
    return steps[-1] if all(map(operator.lt, steps, [*steps[1:], STEP_LIMIT])) else None


def parse_lines(data: bytes) -> tuple[Records, list[bytes]]:
    """Split a file into its rows and the lines that are not rows, such as a last one that a kill tore."""
    rows: Records = {}
    odd = []
    decoder = msgspec.json.Decoder(dict[str, int | float])
    for line in data.splitlines():
        try:
            row: dict[str, Any] = decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            row = _parse_slowly(line)
        step = row.pop("step", None)
        if type(step) in (int, float) and abs(step) < STEP_LIMIT and step == int(step):  # pandas may write 3.0.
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


def encode_lines(rows: Mapping[int, Mapping[str, Any]]) -> bytes:
    """Encode rows as JSON lines. JSON has no NaN or Inf, so those are written as strings."""
    return msgspec.json.Encoder().encode_lines(
        {"step": step, **{name: json.dumps(x) if _is_not_finite(x) else x for name, x in row.items()}}
        for step, row in rows.items()
    )


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
