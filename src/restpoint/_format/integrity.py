"""The terms in which a checkpoint's integrity is checked, and the one pass that reads its files for that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

from restpoint._errors import DamagedError
from restpoint._format.blobs import Blob
from restpoint._format.spans import Span, load_spans, whole_file
from restpoint._progress import ProgressCallback


@dataclass(frozen=True)
class Check:
    """The result of one check on a checkpoint. What was not checked is never shown as passed."""

    name: str
    outcome: Literal["passed", "failed", "not checked"]
    detail: str = ""


class Depth(IntEnum):
    """How far `Reader.integrity` looks. From FILES on, each depth includes all those before it."""

    HEADERS = 0
    """The headers that name the weights can be read. This is what opening needs, and an unfinished save may pass."""
    FINISHED = 1
    """The file that the save writes last is there. This is cheap enough for a listing."""
    FILES = 2
    """Every file is there, with the right size and a valid header. No values are read."""
    CHECKSUMS = 3
    """The checksums hold that reading a tensor does not test by itself, such as a zip's CRCs."""
    CONTENTS = 4
    """Every byte of every file can be read, and the JSON files parse."""


class FailedChecksError(DamagedError):
    """Damage that a pass over the bytes found. The message is the first failure, and `checks` has all the results."""

    checks: Sequence[Check] = ()


class ChecksumPass(NamedTuple):
    """The reads that test a format's own checksums, and the function that gives the results once they are done."""

    spans: Iterable[Span]
    results: Callable[[], Iterable[Check]]


class Inspection(Protocol):
    """A further check of the values, which shares the pass over the bytes so that none is read twice."""

    @property
    def blobs(self) -> Sequence[Blob]: ...
    def spans(self, blob: Blob) -> Iterable[Span]: ...
    def check(self) -> Check: ...


def read_files_once(
    files: Iterable[Blob], spans: Iterable[Span], inspection: Inspection | None, on_progress: ProgressCallback
) -> list[Check]:
    """Read every byte of `files`, serve the other reads on the way, and give a failed check for each damaged file."""
    by_blob: dict[Blob, list[Span]] = {
        blob: [span._replace(deliver=lambda data: on_progress(len(data))) for span in whole_file(blob)]
        for blob in files
    }
    for span in spans:
        by_blob.setdefault(span.blob, []).append(span)
    failures = []
    for blob in dict.fromkeys([*by_blob, *(inspection.blobs if inspection else ())]):
        try:
            load_spans([*by_blob.get(blob, ()), *(inspection.spans(blob) if inspection else ())])
        except DamagedError as error:
            failures.append(Check("checksums", "failed", str(error)))
    return failures


def raise_failures(checks: list[Check]) -> list[Check]:
    """Raise FailedChecksError if any check failed, and otherwise return the checks."""
    for check in checks:
        if check.outcome == "failed":
            error = FailedChecksError(check.detail)
            error.checks = checks
            raise error
    return checks
