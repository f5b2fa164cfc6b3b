"""Checks all that a checkpoint's format allows, in one pass over its bytes, and says what it does not allow."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from restpoint._adapters.effect import check_effect
from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignReader
from restpoint._foreign.locate import Found
from restpoint._format.blobs import Blob
from restpoint._format.reader import Check, Reader, StoredEntry
from restpoint._format.spans import Span, load_spans, whole_file
from restpoint._log import ProgressCallback, listed, no_progress, size_text
from restpoint._native.reader import NativeReader
from restpoint._ops.finite import FiniteScan


@dataclass(frozen=True)
class RunVerdict:
    results: list[tuple[Reader, list[Check]]]
    newest_whole: Reader | None
    whole: bool
    """Whether every checkpoint could be read, and failed no check."""


def is_whole(checks: Iterable[Check]) -> bool:
    return all(check.outcome != "failed" for check in checks)


def bytes_to_verify(reader: Reader) -> int:
    with suppress(DamagedError):  # verify reports it, and reads no further.
        reader.check_files()
        return sum(blob.size for blob in reader.files.values())
    return 0


def verify_run(found: Found, *, quick: bool = False, on_progress: ProgressCallback = no_progress) -> RunVerdict:
    results = [
        (reader, verify(reader, quick=quick, on_progress=on_progress)) for reader in (*found.checkpoints, *found.others)
    ]
    good = [reader for reader, checks in results[: len(found.checkpoints)] if is_whole(checks)]
    whole = not found.unreadable and all(is_whole(checks) for _, checks in results)
    return RunVerdict(results, good[-1] if good and found.ordered else None, whole)


def verify(reader: Reader, *, quick: bool = False, on_progress: ProgressCallback = no_progress) -> list[Check]:
    """Damage is a failed check. A StorageError passes through, since it proves nothing."""
    try:
        reader.check_files()
        entries = _all_entries(reader)
        files = list(reader.files.values())
    except DamagedError as error:
        return [Check("files", "failed", str(error)), Check("contents", "not checked", "the files must be whole first")]
    what = "of the recorded size" if reader.native else "with valid headers"
    count = f"{len(files):,} file{'s' * (len(files) != 1)}"
    checks = [Check("files", "passed", f"{count} {what}, {size_text(sum(blob.size for blob in files))}")]
    if isinstance(reader, NativeReader) and reader.damage and quick:
        checks.append(Check("recorded damage", "failed", reader.damage))
    if quick:
        return [*checks, Check("contents", "not checked", "a quick check reads no values")]
    try:
        checks += _contents(reader, entries, files, on_progress)
    except DamagedError as error:
        checks.append(Check("contents", "failed", str(error)))
    return checks


def verify_or_raise(reader: Reader) -> list[Check]:
    """Check everything for `Checkpoint.verify`, and raise DamagedError if a check fails."""
    checks = verify(reader)
    if failed := [check for check in checks if check.outcome == "failed"]:
        lines = "".join(f"\n  {check.name}: {check.detail}" for check in failed)
        raise DamagedError(f"{reader.location} fails verification:{lines}")
    return checks


def _all_entries(reader: Reader) -> list[StoredEntry]:
    entries = list(reader.entries.values())
    if isinstance(reader, NativeReader):
        own = {(record.rank, record.name) for record in reader.manifest.contents.entries if record.rank}
        for rank in sorted({rank for rank, _ in own}):
            entries += [entry for name, entry in reader.entries_of_rank(rank).items() if (rank, name) in own]
    return entries


def _contents(
    reader: Reader, entries: list[StoredEntry], files: list[Blob], on_progress: ProgressCallback
) -> Iterator[Check]:
    proof = reader.proof() if isinstance(reader, ForeignReader) else None
    scan = FiniteScan(entries, buffers_known=reader.kind == "checkpoint")
    sums: dict[Blob, list[Span]] = {}
    for span in proof.spans() if proof else ():
        sums.setdefault(span.blob, []).append(span)
    damage = []
    listed_files = set(files)
    for blob in dict.fromkeys([*files, *scan.blobs]):
        every_byte = [span._replace(deliver=lambda data: on_progress(len(data))) for span in whole_file(blob)]
        try:
            load_spans([*(every_byte if blob in listed_files else ()), *sums.get(blob, ()), *scan.spans(blob)])
        except DamagedError as error:
            damage.append(Check("checksums", "failed", str(error)))
    if damage:
        yield from damage
        yield Check("finite values", "not checked", "damaged files were not read to their end")
        return
    if reader.native:
        yield Check("checksums", "passed", "every byte of every file")
    found = list(proof.checks() if proof else reader.check_contents(no_progress))
    yield from found
    yield scan.check()
    if isinstance(reader, ForeignReader):
        yield from _surroundings(reader, files)
    if is_whole(found):
        yield from check_effect(reader)


def _surroundings(reader: ForeignReader, files: list[Blob]) -> Iterator[Check]:
    for blob in files:
        if blob.key.endswith(".json"):
            blob.json()
    if names := reader.unread_tensors():
        yield Check("other tensors", "not checked", f"sparse, quantised or wrapped, so not read: {listed(names)}")
    if names := reader.unread_files():
        yield Check(
            "other files", "not checked", f"no part of this checkpoint; verify each by its path: {listed(names)}"
        )
