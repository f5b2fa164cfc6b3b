"""Makes every check that one checkpoint's format allows, and names the checks that it does not allow."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from restpoint._adapters.effect import Effect, ModuleEffect, effects
from restpoint._errors import DamagedError, GoneError
from restpoint._format.integrity import Check, Depth, FailedChecksError
from restpoint._format.reader import Reader
from restpoint._log import size_text
from restpoint._ops.verify.finite import FiniteScan
from restpoint._ops.wording import counted
from restpoint._progress import ProgressCallback, no_progress

if TYPE_CHECKING:
    from restpoint._export.smoke_test import SmokeTest


@dataclass
class CheckpointVerdict:
    """The results of one checkpoint's checks, grouped by what a failure proves."""

    reader: Reader
    data_checks: list[Check]
    """The checks of its files, checksums and values. If one fails, the checkpoint is damaged."""
    effects: list[Effect] = field(default_factory=list)
    """What each adapter does to its base. An untrained one fails, though nothing is damaged."""
    smoke_test: "SmokeTest | None" = None

    @property
    def checks(self) -> list[Check]:
        smoke_checks = self.smoke_test.checks if self.smoke_test else []
        return [*self.data_checks, *(effect.check for effect in self.effects), *smoke_checks]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == "failed"]

    @property
    def damaged(self) -> bool:
        """Whether a failure shows missing or wrong data, which includes NaN and Inf."""
        return any(check.outcome == "failed" for check in self.data_checks) or any(e.damaged for e in self.effects)

    @property
    def modules(self) -> list[ModuleEffect]:
        """The adapters' effects, module by module."""
        return [module for effect in self.effects for module in effect.modules]


def verify_checkpoint(
    reader: Reader, *, quick: bool = False, on_progress: ProgressCallback = no_progress
) -> CheckpointVerdict:
    """Check one checkpoint; if `quick`, only that its files are there, at their sizes.

    Damage becomes a failed check. A StorageError passes through, since it proves nothing about the checkpoint.
    """
    try:
        reader.integrity(Depth.FILES)
        entries = reader.all_entries()
        verdict = CheckpointVerdict(reader, [_files_passed(reader)])
    except DamagedError as error:
        unread = Check("contents", "not checked", "its files must be intact first")
        return CheckpointVerdict(reader, [Check("files", "failed", str(error)), unread])
    if quick:
        if reader.damage:
            verdict.data_checks.append(Check("recorded damage", "failed", reader.damage))
        verdict.data_checks.append(Check("contents", "not checked", "a quick check reads no values"))
        return verdict
    try:
        scan = FiniteScan(entries, buffers_known=reader.traits.marks_buffers)
        verdict.data_checks += _read_contents(reader, scan, on_progress)
        # NaN does not keep an adapter from being judged, which then names the modules that have it.
        if verdict.failures in ([], [scan.check()]):
            verdict.effects = effects(reader)
    except DamagedError as error:
        verdict.data_checks.append(Check("contents", "failed", str(error)))
    return verdict


def bytes_to_verify(reader: Reader) -> int:
    """Count the bytes that `verify_checkpoint` will report as its progress."""
    with suppress(DamagedError, GoneError):  # verify_checkpoint reports it, and reads no further.
        reader.integrity(Depth.FILES)
        return _file_bytes(reader)
    return 0


def _file_bytes(reader: Reader) -> int:
    return sum(blob.size for blob in reader.files.values())


def _files_passed(reader: Reader) -> Check:
    what = "of the recorded size" if reader.traits.checksummed else "with valid headers"
    return Check("files", "passed", f"{counted(len(reader.files), 'file')} {what}, {size_text(_file_bytes(reader))}")


def _read_contents(reader: Reader, scan: FiniteScan, on_progress: ProgressCallback) -> list[Check]:
    try:
        return reader.integrity(Depth.CONTENTS, inspection=scan, on_progress=on_progress)
    except FailedChecksError as error:
        return list(error.checks)
