"""Tells which format a folder or a file is in, by asking each of FORMATS in turn."""

from restpoint._errors import NotFoundError
from restpoint._foreign.base import ForeignReader, LatestFile
from restpoint._foreign.folder import TENSOR_FILE, Folder, is_named_like_tensors
from restpoint._foreign.formats import FORMATS
from restpoint._foreign.weights import INDEX
from restpoint._format.blobs import sniff_failed_download
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._native.folders import MARKER
from restpoint._native.pointer import checkpoint_named_by, read_pointer

_SURELY_TENSORS = (".safetensors", ".ckpt", ".pt", ".pth")


def is_ours(folder: Folder) -> bool:
    """Tell whether restpoint wrote a folder, or is writing it."""
    return folder.has(MANIFEST) or folder.has(MARKER)


def folder_format(folder: Folder) -> type[ForeignReader] | None:
    """Tell a folder's format from its file names, without reading them."""
    return next((kind for kind in FORMATS if kind.recognises_folder(folder)), None)


def file_reader(folder: Folder, key: str) -> Reader:
    """Open one file by its content, whatever it is called. A shard stands for all that its index lists."""
    for kind in FORMATS:
        if kind.recognises_file(folder, key):
            return kind.open_file(folder, key)
    if cause := sniff_failed_download(folder.head(key)):
        raise folder.damaged(key, cause)
    raise NotFoundError(f"{folder.store.locate(key)} is not a checkpoint in any format that restpoint reads.")


def open_part(folder: Folder, key: str) -> Reader | None:
    """Open the checkpoint of which a file is one rank's shard, or give None for any other file."""
    return next(filter(None, (kind.open_part(folder, key) for kind in FORMATS)), None)


def latest_files() -> list[LatestFile]:
    """List the files by which formats name the newest checkpoint of a run."""
    return [kind.latest_file for kind in FORMATS if kind.latest_file]


def pointed_at(folder: Folder, key: str) -> str | None:
    """Give the name of the folder that a `.ckpt` pointer file stands for, or None for any other file."""
    pointer = read_pointer(folder.store, key) if key.endswith(".ckpt") else None
    return pointer.folder if pointer else None


def require_own_target(folder: Folder, key: str) -> None:
    """Raise if a pointer file lies beside another checkpoint than the one that it was written for."""
    if (pointer := read_pointer(folder.store, key)) and pointer.identity:
        checkpoint_named_by(folder.store, key, pointer)


def has_tensor_suffix(key: str) -> bool:
    """Tell whether a file's name ends as those of tensor files do, in any format."""
    return bool(TENSOR_FILE.fullmatch(key)) or key.endswith(_format_suffixes())


def could_be_checkpoint(folder: Folder, key: str) -> bool:
    """Tell whether a file that the user named could be a checkpoint by itself, and is not a config or the like."""
    if key.endswith(".distcp"):
        return False
    by_name = has_tensor_suffix(key) or INDEX.fullmatch(key) or is_named_like_tensors(key)
    return bool(by_name) or folder.starts_like_tensors(key)


def is_worth_opening(folder: Folder, key: str) -> bool:
    """Tell whether a file that a scan came across is meant to hold tensors. A .bin, .pkl or .tar may be anything."""
    if key.endswith((*_SURELY_TENSORS, *_format_suffixes())):
        return True
    head = folder.head(key)
    return folder.starts_like_tensors(key) and not (head.startswith(b"PK") and b"data.pkl" not in head)


def _format_suffixes() -> tuple[str, ...]:
    return tuple(suffix for kind in FORMATS for suffix in kind.suffixes)
