"""Scans a folder for other tools' checkpoints, and puts them in order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from restpoint._errors import CheckpointError, DamagedError, GoneError, StorageError
from restpoint._foreign.base import ForeignReader
from restpoint._foreign.detect import (
    file_reader,
    folder_format,
    has_tensor_suffix,
    is_ours,
    is_worth_opening,
    latest_files,
    pointed_at,
)
from restpoint._foreign.folder import Folder, is_numbered, natural
from restpoint._foreign.weights import is_shard, main_files
from restpoint._format.reader import Depth, Reader
from restpoint._native.scan import step_in_name
from restpoint._stores import join

_HOLDERS = re.compile(r"checkpoints|lightning_logs|version_\d+")
"""The folders in which tools put a run's checkpoints, one to three levels down."""


@dataclass
class ForeignRun:
    """The other tools' checkpoints in a folder, each under its path from that folder."""

    checkpoints: dict[str, Reader] = field(default_factory=dict)
    """The run's sequence. It is oldest first if `ordered`."""
    others: dict[str, Reader] = field(default_factory=dict)
    """Those outside the sequence, such as a final model or a copy of the best checkpoint."""
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    ordered: bool = True
    """Whether steps or numbered names say which checkpoint is the newest."""


def scan_foreign(folder: Folder, *, numbered_only: bool = False) -> ForeignRun:
    """Find the checkpoints of other tools in a folder. With `numbered_only`, open only what is named like one."""
    run = ForeignRun()
    found: dict[str, Reader] = {}
    for name, result in _members(folder, "", numbered_only):
        if isinstance(result, CheckpointError):
            run.unreadable[name] = result
        else:
            found[name] = result
    for name, error in _killed_early(found).items():
        del found[name]
        run.unreadable[name] = error
    sequence = {name: reader for name, reader in found.items() if _in_sequence(name, reader)}
    if not (sequence or numbered_only or any(map(is_numbered, run.unreadable))):
        sequence = found
    sequence = _up_to_the_latest(folder, found, sequence, run.unreadable)
    run.others = {name: reader for name, reader in found.items() if name not in sequence}
    by_step = all(reader.step is not None for reader in sequence.values())
    series = {re.split(r"[0-9]", name, maxsplit=1)[0] for name in sequence}
    run.ordered = by_step or len(sequence) == 1 or (len(series) == 1 and all(map(is_numbered, sequence)))

    def order_key(name: str) -> tuple[object, ...]:
        step = sequence[name].step if by_step else 0
        return version_in(name), step, not is_numbered(name), natural(name)

    run.checkpoints = {name: sequence[name] for name in sorted(sequence, key=order_key)}
    return run


def is_holder(name: str, at: str) -> bool:
    """Tell whether a run's checkpoints are looked for in the folder `name`, which lies at `at` below the run."""
    return bool(_HOLDERS.fullmatch(name)) and at.count("/") < 2


def version_in(path: str) -> int:
    """Give the number of the Lightning version in which a path lies, or -1. Lightning starts each version anew."""
    return int(found[1]) if (found := re.search(r"version_([0-9]{1,9})/", path)) else -1


def _in_sequence(name: str, reader: Reader) -> bool:
    return is_numbered(name) or (reader.step is not None and bool(re.search(r"(^|/)(last|latest|final)\b[^/]*$", name)))


def _up_to_the_latest(
    folder: Folder, found: dict[str, Reader], sequence: dict[str, Reader], unreadable: dict[str, CheckpointError]
) -> dict[str, Reader]:
    """End a sequence with the checkpoint from which its tool would resume, where a file beside it names one."""
    series: dict[tuple[str, str], dict[str, Reader]] = {}
    for path, reader in found.items():
        if isinstance(reader, ForeignReader) and reader.latest_file and reader.latest_file.prefix is None:
            series.setdefault((path.rpartition("/")[0], reader.latest_file.key), {})[path] = reader
    sequence = dict(sequence)
    for (at, file), members in series.items():
        if not folder.has(key := join(at, file)) or not (text := folder.short_text(key)):
            continue
        by_step = [path for path, reader in members.items() if str(reader.step) == text]
        latest = join(at, text) if join(at, text) in members else next(iter(by_step), None)
        if latest is not None:
            last = members[latest].step or 0
            later = {path for path, reader in members.items() if (reader.step or 0) > last}
            sequence = {path: reader for path, reader in sequence.items() if path not in later}
            sequence[latest] = members[latest]
        elif not any(re.fullmatch(rf"(.*_0*)?{re.escape(text)}", name) for name in folder.list(at).folders):
            unreadable[join(at, text[:200])] = folder.damaged(key, f"names {text[:200]!r}, which is missing")
    return sequence


def _members(folder: Folder, at: str, numbered_only: bool) -> Iterator[tuple[str, Reader | CheckpointError]]:
    """Yield each checkpoint in a folder, or the error that opening it gave, under its path from the run."""
    listing = folder.list()
    for name in listing.broken_links:
        if is_numbered(name) and step_in_name(name) is None:  # The scan of a run of ours reports the others.
            try:
                folder.store.require_reachable(name)
            except StorageError as error:
                yield join(at, name), error
    newest = {file: folder.short_text(file.key) for file in latest_files() if file.prefix and folder.has(file.key)}
    for file, name in newest.items():
        if name not in (*listing.folders, *listing.files):
            yield join(at, name[:200] or file.key), folder.damaged(file.key, f"names {name[:200]!r}, which is missing")
    for name in _candidates(folder, numbered_only):
        try:
            if name in listing.files:
                reader = _file_member(folder, name)
            elif is_ours(child := folder.child(name)):
                continue
            elif (reader := _folder_member(child)) is None and is_holder(name, at):
                yield from _members(child, join(at, name), numbered_only)
            for file, latest in newest.items():
                if reader and latest and name.startswith(file.prefix or "") and natural(name) > natural(latest):
                    raise folder.damaged(name, f"is newer than what {file.key} names, so its save did not finish")
        except StorageError:
            if is_numbered(name) or _HOLDERS.fullmatch(name):
                raise
            continue  # Such as lost+found, which only root may list.
        except GoneError:
            continue  # Its tool has just rotated it away.
        except CheckpointError as error:
            yield join(at, name), error
        else:
            if reader:
                yield join(at, name), reader


def _candidates(folder: Folder, numbered_only: bool) -> list[str]:
    """List the names in a folder that may be checkpoints, in natural order."""
    files = [name for name in folder.list().files if has_tensor_suffix(name) and not name.startswith(".")]
    if main_files(folder):  # They are one model, which the caller opens as a folder.
        files = [name for name in files if is_numbered(name) and not is_shard(name)]
    names = [*folder.folders, *files]
    if numbered_only:
        names = [name for name in names if is_numbered(name) or _HOLDERS.fullmatch(name) or name == "final"]
    return sorted(names, key=natural)


def _file_member(folder: Folder, name: str) -> Reader | None:
    """Open a file if it holds weights. A .pt may hold a data set instead."""
    if pointed_at(folder, name) or not is_worth_opening(folder, name):
        return None
    # In a Folder of its own, so that the pickle of a data set is freed.
    reader = file_reader(Folder(folder.store, folder.list(), named=name), name)
    return reader if reader.weight_sets() and not reader.traits.compiled else None


def _folder_member(folder: Folder) -> Reader | None:
    """Open a folder if it is a checkpoint, and raise DamagedError if its save did not finish."""
    kind = folder_format(folder)
    if kind is None:
        # Many scripts write a numbered folder around a single file.
        names = folder.matching(r"[^.].*\.(safetensors|ckpt|pt|pth)") if is_numbered(folder.name) else []
        return _file_member(folder, names[0]) if len(names) == 1 else None
    reader = kind(folder)
    reader.integrity(Depth.FINISHED)
    return reader


def _killed_early(found: dict[str, Reader]) -> dict[str, CheckpointError]:
    """Find the plain model folders in a series whose tool writes the weights first and the training state after."""
    series = {name: reader for name, reader in found.items() if is_numbered(name)}
    kind = next((reader.kind for reader in series.values() if reader.traits.writes_weights_first), None)
    return {
        name: DamagedError(
            f"{reader.location} is damaged: it has weights but none of the training state that the {kind} "
            "checkpoints beside it have, so its save did not finish."
        )
        for name, reader in series.items()
        if kind and reader.traits.bare_weights and reader.whole_folder
    }
