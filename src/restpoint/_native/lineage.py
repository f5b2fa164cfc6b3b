"""Tells which of the checkpoints that were copied into a run's folder belong to its training.

People move a run with `cp -r home/* scratch/`, which leaves out the hidden records, so that it goes on under another
id. Its checkpoints then say which one they continue. Without that proof, a copied-in checkpoint may be another model's.
"""

from collections.abc import Iterable

from restpoint._format.manifest import CheckpointId
from restpoint._native.attempts import read_attempts
from restpoint._native.reader import NativeReader
from restpoint._stores import Store

GlobalId = tuple[str, CheckpointId]


def sequence(own: list[NativeReader], others: list[NativeReader]) -> list[NativeReader]:
    """List a run's checkpoints and then those that go on from them. Until it has saved one, copied-in ones stand in."""
    copied = _copied_in(others)
    line = [*own] or _of_latest_run(copied)
    newest = max((index for index, reader in enumerate(line) if reader.damage is None), default=0) if copied else 0
    tips = {global_id(reader) for reader in line[newest:]} if copied else set()
    while heirs := [reader for reader in copied if reader.summary.continues in tips and reader not in line]:
        line += _of_latest_run(heirs)
        tips = {global_id(line[-1])}
    return line


def with_ancestors(line: list[NativeReader], others: list[NativeReader], run: Store) -> list[NativeReader]:
    """Add to a sequence, each at its step, the copied-in checkpoints from which it descends."""
    copied = [reader for reader in _copied_in(others) if reader not in line]
    if not copied:
        return line
    # The checkpoints of release 0.1.0 do not say what they continue, but the records of its starts do.
    resumed = {(attempt.resumed_from, attempt.step) for attempt in read_attempts(run)}
    origins = {global_id(reader) for reader in copied if (reader.name, reader.step) in resumed}
    line = [*line]
    while True:
        origins |= {reader.summary.continues for reader in line if reader.summary.continues}
        ancestors = [
            reader
            for reader in copied
            if reader not in line
            and any(origin[0] == reader.summary.run and global_id(reader) <= origin for origin in origins)
        ]
        if not ancestors:
            return line
        for ancestor in reversed(ancestors):
            later = (index for index, reader in enumerate(line) if (reader.step or 0) >= (ancestor.step or 0))
            line.insert(next(later, 0), ancestor)


def continued_after(resumed_from: str | None, step: int, readers: Iterable[NativeReader], run: str) -> GlobalId | None:
    """Give what the checkpoints of a start continue, if that start resumed from one of the readers in its folder."""
    for reader in readers:
        if (reader.name, reader.step) == (resumed_from, step) and reader.summary.run:
            return reader.summary.continues if reader.summary.run == run else global_id(reader)
    return None


def global_id(reader: NativeReader) -> GlobalId:
    """Tell a run's checkpoint from those of all other runs too."""
    return reader.summary.run or "", reader.summary.identity


def _copied_in(readers: list[NativeReader]) -> list[NativeReader]:
    """Select the checkpoints that a run saved and that still have their names, each run's oldest first."""
    copied = [r for r in readers if r.traits.restores_directly and r.summary.run and r.name == r.summary.folder]
    return sorted(copied, key=lambda reader: reader.order_key)


def _of_latest_run(readers: list[NativeReader]) -> list[NativeReader]:
    latest = max(readers, key=lambda reader: reader.summary.time, default=None)
    return [reader for reader in readers if latest and reader.summary.run == latest.summary.run]
