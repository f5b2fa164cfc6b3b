"""A folder of other tools' checkpoints, and their order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from restpoint._errors import CheckpointError, DamagedError, StorageError
from restpoint._foreign.base import TENSOR_FILE, Folder, ForeignReader, natural
from restpoint._foreign.detect import file_reader, folder_format, head_of, holds_tensors, pointed_at
from restpoint._foreign.formats.cosmos import LATEST, announced
from restpoint._foreign.formats.models import ModelReader
from restpoint._foreign.weights import is_shard, main_files
from restpoint._format.reader import Reader
from restpoint._stores import Listing, Store, join

NUMBERED = re.compile(r"(checkpoint|ckpt|epoch|iter|iteration|step|global_step|model|snapshot)[-_=]?[0-9]+")
_HOLDERS = re.compile(r"checkpoints|lightning_logs|version_\d+")
_SURELY_TENSORS = (".safetensors", ".ckpt", ".pt", ".pth")
_WITH_STATE = ("trainer", "accelerate", "ace-step", "cosmos")


@dataclass
class ForeignRun:
    """Everything goes by its path from the run."""

    checkpoints: dict[str, Reader] = field(default_factory=dict)
    """Oldest first, if `ordered`."""
    others: dict[str, Reader] = field(default_factory=dict)
    """Outside the sequence: a final model, a copy of the best checkpoint."""
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    ordered: bool = True


def scan_foreign(store: Store, *, ours: tuple[str, ...], listing: Listing, numbered_only: bool = False) -> ForeignRun:
    """A folder that holds a file named in `ours` is passed over."""
    run = ForeignRun()
    found: dict[str, Reader] = {}
    for name, result in _members(Folder(store, listing), "", ours, numbered_only):
        if isinstance(result, CheckpointError):
            run.unreadable[name] = result
        else:
            found[name] = result
    _set_aside_unfinished(found, run.unreadable)
    sequence = {name: reader for name, reader in found.items() if _in_sequence(name, reader)}
    if not (sequence or numbered_only or any(map(is_numbered, run.unreadable))):
        sequence = found
    run.others = {name: reader for name, reader in found.items() if name not in sequence}
    by_step = all(reader.step is not None for reader in sequence.values())
    series = {re.split(r"[0-9]", name, maxsplit=1)[0] for name in sequence}
    run.ordered = by_step or len(sequence) == 1 or (len(series) == 1 and all(map(is_numbered, sequence)))

    def place(name: str) -> tuple[object, ...]:
        version = re.search(r"version_([0-9]{1,9})/", name)  # Lightning starts each version anew.
        step = sequence[name].step if by_step else 0
        return int(version[1]) if version else -1, step, not is_numbered(name), natural(name)

    run.checkpoints = {name: sequence[name] for name in sorted(sequence, key=place)}
    return run


def is_numbered(name: str) -> bool:
    return bool(NUMBERED.match(name.rpartition("/")[2]))


def _in_sequence(name: str, reader: Reader) -> bool:
    return is_numbered(name) or (reader.step is not None and bool(re.search(r"(^|/)(last|latest|final)\b[^/]*$", name)))


def _members(
    folder: Folder, at: str, ours: tuple[str, ...], numbered_only: bool
) -> Iterator[tuple[str, Reader | CheckpointError]]:
    listing = folder.list()
    latest = announced(folder)
    if latest is not None and latest not in (*listing.folders, *listing.files):
        yield join(at, latest[:200] or LATEST), folder.damaged(LATEST, f"names {latest[:200]!r}, which is missing")
    names = [*listing.folders, *(name for name in listing.files if TENSOR_FILE.fullmatch(name))]
    if main_files(folder):  # They are one model, which the caller opens as a folder.
        names = [name for name in names if name in listing.folders or (is_numbered(name) and not is_shard(name))]
    if numbered_only:
        names = [name for name in names if is_numbered(name) or _HOLDERS.fullmatch(name) or name == "final"]
    for name in sorted((name for name in names if not name.startswith(".")), key=natural):
        try:
            if name in listing.files:
                reader = _file_member(folder, name)
            else:
                child = Folder(folder.store.child(name))
                if any(map(child.has, ours)):
                    continue
                reader = _folder_member(child)
                if reader is None and _HOLDERS.fullmatch(name) and at.count("/") < 2:
                    yield from _members(child, join(at, name), ours, numbered_only)
            if reader and latest and name.startswith("iter_") and natural(name) > natural(latest):
                raise folder.damaged(name, f"is newer than what {LATEST} names, so its save did not finish")
        except StorageError:
            if is_numbered(name) or _HOLDERS.fullmatch(name):
                raise
            continue  # Such as lost+found, which only root may list.
        except CheckpointError as error:
            yield join(at, name), error
        else:
            if reader:
                yield join(at, name), reader


def _file_member(folder: Folder, name: str) -> Reader | None:
    """A .bin or .pkl may be anything, and a .pt may hold a data set."""
    if pointed_at(folder, name):
        return None
    if not name.endswith(_SURELY_TENSORS) and not holds_tensors(head := head_of(folder, name)):
        return None
    if not name.endswith(_SURELY_TENSORS) and head.startswith(b"PK") and b"data.pkl" not in head:
        return None
    reader = file_reader(folder.store, name)
    return reader if reader.weight_sets() else None


def _folder_member(folder: Folder) -> Reader | None:
    kind = folder_format(folder)
    if kind is None:
        # A numbered folder around a single file, as many scripts write.
        names = folder.matching(r"[^.].*\.(safetensors|ckpt|pt|pth)") if is_numbered(folder.store.split()[1]) else []
        return _file_member(folder, names[0]) if len(names) == 1 else None
    reader: ForeignReader = kind(folder)
    reader.check_finished()
    return reader


def _set_aside_unfinished(found: dict[str, Reader], unreadable: dict[str, CheckpointError]) -> None:
    """These tools write the weights first, so a save that was killed early looks like a plain model folder."""
    kind = next(
        (reader.kind for name, reader in found.items() if reader.kind in _WITH_STATE and is_numbered(name)), None
    )
    for name, reader in list(found.items()):
        if kind and is_numbered(name) and isinstance(reader, ModelReader) and reader.whole_folder:
            del found[name]
            unreadable[name] = DamagedError(
                f"{reader.location} is damaged: it has weights but none of the training state that the {kind} "
                "checkpoints beside it have, so its save did not finish."
            )
