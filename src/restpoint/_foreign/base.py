"""The base class of every other tool's format. `formats/__init__.py` says how to add one."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from restpoint._foreign.containers import Container, crc_pass
from restpoint._foreign.folder import TENSOR_FILE, Folder
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.blobs import Blob
from restpoint._format.integrity import Check, ChecksumPass
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._stores import join

_OTHER_FRAMEWORK = re.compile(r".*\.(h5|msgpack|ot|onnx|onnx_data|tflite|gguf|mlmodel)", re.DOTALL)


@dataclass
class ForeignEntry(StoredEntry):
    """An entry of another tool's checkpoint, which knows the files that it is read from."""

    containers: list[Container] = field(default_factory=list)

    @property
    def file_keys(self) -> list[str]:
        """The keys of those files: for weights, any index, the shards and the config."""
        return [key for container in self.containers for key in container.file_keys]


class LatestFile(NamedTuple):
    """A file in a run's folder in which the tool writes the name of each checkpoint once it is finished."""

    key: str
    prefix: str
    """How the names of those checkpoints begin."""


class ForeignReader(Reader):
    """Reads another tool's checkpoint: a folder, or with `key`, one file in it.

    A subclass gives `kind`, `traits`, `read_entries`, and `recognises_folder` or `recognises_file`. Making one should
    read little, since a listing makes many.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()
    """For a file format, the endings of its files' names, by which the scan of a run finds them."""
    latest_file: ClassVar[LatestFile | None] = None

    def __init__(self, folder: Folder, key: str | None = None) -> None:
        self.folder = folder
        self.store = folder.store
        self.whole_folder = key is None
        self.location = folder.store.location if key is None else folder.store.locate(key)

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        """Tell whether a folder is in this format from its file names, without reading them."""
        return False

    @classmethod
    def recognises_file(cls, folder: Folder, key: str) -> bool:
        """Tell whether one file is a checkpoint in this format."""
        return False

    @classmethod
    def open_file(cls, folder: Folder, key: str) -> Reader:
        """Open a file that `recognises_file` accepted."""
        return cls(folder, key)

    def read_entries(self) -> Iterable[ForeignEntry]:
        """Yield the entries, reading only the weights' headers, so that a broken optimizer does not hide them."""
        raise NotImplementedError

    def other_containers(self) -> Iterable[Container]:
        """Give the checkpoint's files that no entry names. Configs and tokenizer files are found without this."""
        return ()

    def other_folders(self) -> Iterable[str]:
        """Give the checkpoint's sub-folders in which no set of weights lies."""
        return ()

    @cached_property
    def entries(self) -> Mapping[str, ForeignEntry]:
        entries: dict[str, ForeignEntry] = {}
        for entry in self.read_entries():
            entry.name = _unused(entry.name, entries)
            entries[entry.name] = entry
        return entries

    @cached_property
    def containers(self) -> list[Container]:
        """The files that the format reads, each once."""
        named = (container for entry in self.entries.values() for container in entry.containers)
        return list(dict.fromkeys([*named, *self.other_containers()]))

    @cached_property
    def files(self) -> Mapping[str, Blob]:
        keys = {key for container in self.containers for key in container.file_keys}
        keys |= {
            key for key in self._neighbours() if not (TENSOR_FILE.fullmatch(key) or _OTHER_FRAMEWORK.fullmatch(key))
        }
        return {key: self.folder.blob(key) for key in sorted(keys)}

    def _neighbours(self) -> list[str]:
        """List the files in the checkpoint's folders, whether or not the format reads them."""
        if not self.whole_folder:
            return []
        folders = dict.fromkeys(["", *(entry.folder for entry in self.entries.values()), *self.other_folders()])
        names = ((at, name) for at in folders for name in self.folder.list(at).files)
        return [join(at, name) for at, name in names if name == ".metadata" or not name.startswith(".")]

    def _check_headers(self) -> None:
        for entry in self.entries.values():
            for container in entry.containers if entry.role == "weights" else ():
                container.check_structure()

    def _check_files(self) -> None:
        for container in self.containers:
            container.check_structure()

    def _checksums(self, tensors: Iterable[StoredTensor] | None) -> ChecksumPass:
        return crc_pass(self.containers, tensors)

    def _check_rest(self) -> Iterator[Check]:
        for key, blob in self.files.items():
            if key.endswith(".json"):
                blob.json()
        values = [item for entry in self.weight_sets().values() for item in (entry.value() or {}).items()]
        if names := [name for name, value in values if isinstance(value, Placeholder) and value.is_tensor]:
            yield Check("other tensors", "not checked", f"sparse, quantised or wrapped, so not read: {listed(names)}")
        if keys := [key for key in self._neighbours() if TENSOR_FILE.fullmatch(key) and key not in self.files]:
            advice = f"no part of this checkpoint; verify each by its path: {listed(keys)}"
            yield Check("other files", "not checked", advice)


def _unused(name: str, taken: Collection[str]) -> str:
    """Number a name that is taken, as Accelerate does: optimizer, optimizer_1."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
