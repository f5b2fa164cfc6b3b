"""The small files that restpoint keeps in a checkpoint's folder, and the one answer to whether a folder is free."""

import os
import re
from codecs import BOM_UTF8
from dataclasses import dataclass
from enum import Enum, auto

import msgspec
from typing_extensions import Self

from restpoint._errors import CheckpointError, NotFoundError
from restpoint._format.blobs import MemorySource, is_safe_key
from restpoint._format.manifest import MANIFEST, SIZE_LIMIT, read_manifest
from restpoint._log import listed
from restpoint._native.attempts import HOME
from restpoint._stores import Listing, Store

MARKER = "restpoint.unfinished.json"
STRIPPED = "restpoint.thinned.json"
STRIPPED_CONTENT = b'{"thinned":true}'
DAMAGED = "restpoint.damaged.json"
LATE_METRICS = re.compile(r"restpoint\.metrics-(\d+)\.json")
CONFIG_ONLY = "restpoint.config-only.json"
"""The manifest of an export without weights. Under this name, nothing takes the folder for a whole export."""
MANIFESTS = (MANIFEST, CONFIG_ONLY)

RUN_LOCK = f"{HOME}/lock"
EXPORT_LOCK = ".restpoint-export.lock"
TOP_LOCKS = (".restpoint.lock", ".restpoint-copy.lock", EXPORT_LOCK)
"""The locks that release 0.1.0 takes for `save`, a copy and an export in place."""

_DRAFT = re.compile(r"\.restpoint\..*draft.*")
_COPY_RUN = "copy"
_EXPORT_FOLDER = re.compile(r"export [0-9a-f]{16}")


class WriterKind(Enum):
    """The kinds of writer that mark a folder."""

    RUN = auto()
    SAVE = auto()
    COPY = auto()
    EXPORT = auto()


class Marker(msgspec.Struct):
    """Says that a folder is being written or deleted, by whom, and which of its files are restpoint's to delete.

    The fields are the format on disk, in which each kind of writer signs differently. Only this class knows how.
    """

    files: list[str]
    folder: str = ""
    run: str | None = None
    generation: int = 0

    @classmethod
    def of_run(cls, files: list[str], folder: str, run: str, generation: int) -> Self:
        return cls(files, folder, run, generation)

    @classmethod
    def of_save(cls, files: list[str], folder: str) -> Self:
        return cls(files, folder)

    @classmethod
    def of_copy(cls, files: list[str]) -> Self:
        return cls(files, run=_COPY_RUN)

    @classmethod
    def of_export(cls, files: list[str]) -> Self:
        return cls(sorted(files), f"export {os.urandom(8).hex()}")

    @property
    def owner(self) -> WriterKind | None:
        """The kind of writer that left this marker. One that a crash tore lists no files, and has no owner."""
        if not self.files:
            return None
        if self.run is not None:
            return WriterKind.COPY if self.run == _COPY_RUN else WriterKind.RUN
        return WriterKind.EXPORT if _EXPORT_FOLDER.fullmatch(self.folder) else WriterKind.SAVE

    def describe(self) -> str:
        """Name the marked work for a message."""
        if self.owner is WriterKind.COPY:
            return "an unfinished copy"
        return "an unfinished export" if self.owner is WriterKind.EXPORT else "an unfinished checkpoint"

    def belongs_to(self, run: str | None, folder: str) -> bool:
        """Tell whether this run wrote the marker, in a folder of this name."""
        return self.owner is WriterKind.RUN and (self.run, self.folder) == (run, folder)


@dataclass(frozen=True)
class Occupancy:
    """What a folder holds, as a writer must see it."""

    listing: Listing
    manifest: str | None
    """The name of its manifest, if it holds a committed checkpoint or export."""
    marker: Marker | None
    """The marker of unfinished work. One that outlived a commit does not count."""
    others: list[str]
    """The names that are in a writer's way: all that the marker does not list, but for hidden ones and lost+found."""

    def is_free_for(self, writer: WriterKind) -> bool:
        """Tell whether this writer may fill the folder. Unfinished work is left to a writer of its own kind."""
        return not self.others and (self.marker is None or self.marker.owner in (writer, None))

    @property
    def is_empty(self) -> bool:
        """Whether it holds nothing at all, or only what a crash leaves of a marker that was being written."""
        return not self.listing.folders and all(_DRAFT.fullmatch(name) for name in self.listing.files)

    @property
    def has_lock_files(self) -> bool:
        """Whether a writer that was aimed at this very folder is at work, or died there."""
        return any(name in self.listing.files for name in TOP_LOCKS)

    def obstacle(self) -> str:
        """Name, for a message, what keeps the folder from being free."""
        return self.marker.describe() if self.marker and not self.others else listed(self.others)


def occupancy_of(folder: Store) -> Occupancy:
    """Look at a folder. It takes one listing, and two small reads more if the folder has a marker."""
    listing = folder.list()
    manifest = next((name for name in MANIFESTS if name in listing.files), None)
    if manifest and MARKER in listing.files and _is_torn(folder, manifest):
        manifest = None
    marker = read_marker(folder) if MARKER in listing.files and manifest is None else None
    names = [name for name in (*listing.files, *listing.folders) if name[:1] != "." and name != "lost+found"]
    if marker:
        ours = {MARKER, *MANIFESTS, *(key.partition("/")[0] for key in marker.files)}
        names = [name for name in names if name not in ours and not is_note(name)]
    return Occupancy(listing, manifest, marker, sorted(names))


def read_marker(folder: Store) -> Marker | None:
    """Read a folder's marker, if it has one. A torn one lists no files, as none were written or deleted under it."""
    try:
        data = folder.read(MARKER, 0, SIZE_LIMIT)
        marker = msgspec.json.decode(data, type=Marker)
    except NotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        marker = _renamed_manifest(data)
    return marker if all(map(is_safe_key, marker.files)) else Marker([])


def _renamed_manifest(data: bytes) -> Marker:
    """Read the marker that a delete on a full disk makes by renaming the manifest."""
    try:
        manifest = read_manifest(MemorySource(data).blob(MARKER))
    except CheckpointError:
        return Marker([])
    summary = manifest.summary
    return Marker([file.name for file in manifest.contents.files], summary.folder, summary.run, summary.generation)


def late_metrics_name(number: int) -> str:
    """Name the file that holds the Nth set of metrics that came after a checkpoint's commit."""
    return f"restpoint.metrics-{number}.json"


def late_metrics_in(listing: Listing) -> list[int]:
    """List the numbers of a folder's files of metrics that were added after the commit, in order."""
    return sorted(int(found[1]) for name in listing.files if (found := LATE_METRICS.fullmatch(name)))


def is_note(name: str) -> bool:
    """Tell whether this is one of the small files that restpoint adds beside a manifest."""
    return name in (STRIPPED, DAMAGED) or bool(LATE_METRICS.fullmatch(name) or _DRAFT.fullmatch(name))


def _is_torn(folder: Store, manifest: str) -> bool:
    """Tell whether a manifest is cut short, as a kill can leave it where there is no rename."""
    try:
        data = folder.read(manifest, 0, SIZE_LIMIT).removeprefix(BOM_UTF8)
    except NotFoundError:
        return True
    # A manifest that is wrong in another way is damage, and is kept. msgspec has one error class and no fields for
    # both cases, so this compares with its error for empty input, which is cut short too, and assumes no wording.
    return _json_error(data) == _json_error(b"")


def _json_error(data: bytes) -> tuple[object, ...] | None:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return error.args
    return None
