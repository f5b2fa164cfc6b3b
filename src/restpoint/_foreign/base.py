"""The base class of every other tool's format. `formats/__init__.py` says how to add one."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from restpoint._errors import StorageError
from restpoint._foreign.containers import Container, crc_pass
from restpoint._foreign.folder import Folder, is_named_like_tensors
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._format.blobs import Blob
from restpoint._format.integrity import Check, ChecksumPass
from restpoint._format.reader import MASTERS_OF, Reader, StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed
from restpoint._stores import join

_LIBRARY_JSON = re.compile(
    r"(.*/)?([^/]*config|tokenizer|vocab|added_tokens|special_tokens_map|chat_template|modules|[^/]*index[^/]*"
    r"|trainer_state)\.json"
)
"""The JSON files that a library loads with a model. Any other is the user's, and may as well hold JSON lines."""


@dataclass
class ForeignEntry(StoredEntry):
    """An entry of another tool's checkpoint, which knows the files that it is read from."""

    containers: list[Container] = field(default_factory=list)

    @property
    def file_keys(self) -> list[str]:
        """The keys of those files: for weights, any index, the shards and the config."""
        return [key for container in self.containers for key in container.file_keys]


class LatestFile(NamedTuple):
    """A file in a run's folder in which the tool writes the name or step of each checkpoint once it is finished."""

    key: str
    prefix: str | None = None
    """How the names of those checkpoints begin, if one that is newer than the named one must be unfinished.

    Without it, the tool may save one and leave the file as it is. That one is then intact, and outside the sequence.
    """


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
    def owns_subfolder(cls, name: str) -> bool:
        """Tell whether a sub-folder that is named like one of a series is a part of this format's checkpoint."""
        return False

    @classmethod
    def recognises_file(cls, folder: Folder, key: str) -> bool:
        """Tell whether one file is a checkpoint in this format."""
        return False

    @classmethod
    def open_file(cls, folder: Folder, key: str) -> Reader:
        """Open a file that `recognises_file` accepted."""
        return cls(folder, key)

    @classmethod
    def open_part(cls, folder: Folder, key: str) -> Reader | None:
        """Open the checkpoint of which a file is one rank's shard. Read alone, it would pass for whole tensors."""
        return None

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
        keys |= {key for key in self._neighbours() if not is_named_like_tensors(key)}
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
            for container in entry.containers if entry.role == "weights" and MASTERS_OF not in entry.details else ():
                container.check_structure()

    def _check_files(self) -> None:
        for container in self.containers:
            container.check_structure()

    def _checksums(self, tensors: Iterable[StoredTensor] | None) -> ChecksumPass:
        return crc_pass(self.containers, tensors)

    def unread_tensors(self) -> list[str]:
        values = [item for entry in self.weight_sets().values() for item in (entry.value() or {}).items()]
        odd = [(name, value) for name, value in values if isinstance(value, Placeholder) and value.is_tensor]
        read = {tensor for entry in self.entries.values() for tensor in entry.tensors.values()}
        counts = {container.file_keys[0]: count for container in self.containers if (count := container.unread(read))}
        return [
            *(f"{count:,} in {key}, inside objects that only their own code loads" for key, count in counts.items()),
            *(f"{name} ({value.why_unread})" for name, value in odd),
        ]

    def _check_rest(self) -> Iterator[Check]:
        for key, blob in self.files.items():
            if _LIBRARY_JSON.fullmatch(key):
                blob.json()
        if keys := self._other_tensor_files():
            advice = f"their tensors were not read; verify each by its path: {listed(keys)}"
            yield Check("other files", "not checked", advice)

    def _other_tensor_files(self) -> list[str]:
        """List the files of tensors that the format does not read, beside the checkpoint's or one level down."""
        keys = dict.fromkeys(self._neighbours())
        for at in self.folder.folders if self.whole_folder else ():
            with suppress(StorageError):  # It is no part of the checkpoint, and may be another user's.
                keys |= dict.fromkeys(filter(is_named_like_tensors, self.folder.matching(r"[^.].*", at)))
        known = {key for container in self.containers for key in container.file_keys}
        return [
            key
            for key in keys
            if key not in known and (is_named_like_tensors(key) or self.folder.starts_like_tensors(key))
        ]


def _unused(name: str, taken: Collection[str]) -> str:
    """Number a name that is taken, as Accelerate does: optimizer, optimizer_1."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
