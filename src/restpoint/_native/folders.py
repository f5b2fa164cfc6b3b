"""The order of writes and deletes in one checkpoint's folder.

A marker names a folder as ours and unfinished, and lists the files that are ours to delete. It is written
before the data, goes after the commit, and returns before a delete. So a crash at any point leaves
either a manifest over whole data, or a marker that lets the next start clear the rest away.
"""

import re
from collections.abc import Iterable

import msgspec

from restpoint._errors import NotFoundError
from restpoint._format.blobs import JSON_LIMIT, is_safe_key
from restpoint._format.manifest import MANIFEST, Manifest, encode_manifest
from restpoint._stores import Listing, Store, folders_of

MARKER = "restpoint.unfinished.json"
STRIPPED = "restpoint.thinned.json"
DAMAGED = "restpoint.damaged.json"
LATE_METRICS = re.compile(r"restpoint\.metrics-(\d+)\.json")
_DRAFT = re.compile(r"\.restpoint\..*draft.*")


class Marker(msgspec.Struct):
    files: list[str]
    folder: str = ""
    run: str | None = None
    generation: int = 0


def late_metrics_name(number: int) -> str:
    return f"restpoint.metrics-{number}.json"


def is_note(name: str) -> bool:
    """Whether this is one of the small files that we add beside a manifest."""
    return name in (STRIPPED, DAMAGED) or bool(LATE_METRICS.fullmatch(name) or _DRAFT.fullmatch(name))


def is_vacant(listing: Listing) -> bool:
    """Whether a folder holds nothing, or only what a crash leaves of a marker that was being written."""
    return not listing.folders and all(_DRAFT.fullmatch(name) for name in listing.files)


def reserve(folder: Store, marker: Marker) -> bool:
    """Mark a vacant folder as ours. False if it is taken."""
    if not is_vacant(folder.list()) or not folder.publish(MARKER, msgspec.json.encode(marker)):
        return False
    if folder.size(MANIFEST) is not None:  # Another writer came and finished between those two calls.
        folder.delete(MARKER)
        return False
    return True


def read_marker(folder: Store) -> Marker | None:
    """None if there is none. One that a crash tore lists no files, as none were written or deleted under it."""
    try:
        marker = msgspec.json.decode(folder.read(MARKER, 0, JSON_LIMIT), type=Marker)
    except NotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Marker([])
    return marker if all(map(is_safe_key, marker.files)) else Marker([])


def commit(folder: Store, manifest: Manifest) -> None:
    """Call when every file is written. On return, the checkpoint exists and is durable."""
    folder.sync([*folders_of(file.name for file in manifest.contents.files), ""])
    folder.publish(MANIFEST, encode_manifest(manifest), replace=True)
    folder.delete(MARKER)


def mark(folder: Store, marker: Marker) -> None:
    folder.publish(MARKER, msgspec.json.encode(marker), replace=True)


def withdraw(folder: Store, marker: Marker) -> None:
    """Delete a committed checkpoint."""
    mark(folder, marker)
    clear(folder, marker)


def clear(folder: Store, marker: Marker, *, keep_marker: bool = False) -> None:
    """Delete what a marker lists, and then the marker. Anything else in the folder is the user's, and stays."""
    present = folder.list().files
    if MANIFEST in present:
        folder.delete(MANIFEST)
        folder.sync([""])
    delete_files(folder, [*marker.files, *filter(is_note, present)])
    if not keep_marker:
        folder.delete(MARKER)
        folder.remove_folder("")


def strip(folder: Store, state_files: Iterable[str]) -> None:
    """Record that the training state is gone, and then delete it."""
    folder.publish(STRIPPED, b'{"thinned":true}')
    delete_files(folder, list(state_files))


def delete_files(folder: Store, keys: list[str]) -> None:
    for key in keys:
        folder.delete(key)
    inner = folders_of(keys)
    for name in inner:
        folder.remove_folder(name)
    folder.sync([*inner, ""])
