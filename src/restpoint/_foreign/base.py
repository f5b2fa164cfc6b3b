"""What the readers of other tools' formats share: files that are opened once, lazy entries, and zip CRCs."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from restpoint._errors import DamagedError
from restpoint._foreign.pickle.archive import Archive, Crcs
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._foreign.pickle.torchfile import TorchFile, read_torch_file
from restpoint._format.blobs import Blob
from restpoint._format.integrity import ChecksumPass
from restpoint._format.reader import Check, Reader, StoredEntry
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import StoredTensor
from restpoint._log import ProgressCallback, listed
from restpoint._stores import Listing, Store, join

TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|pkl|tar)", re.DOTALL)
_OTHER_FRAMEWORK = re.compile(r".*\.(h5|msgpack|ot|onnx|onnx_data|tflite|gguf|mlmodel)", re.DOTALL)


class Folder:
    """The files under a store. It remembers which were asked for: those are the checkpoint."""

    def __init__(self, store: Store, listing: Listing | None = None) -> None:
        self.store = store
        self.blobs: dict[str, Blob] = {}
        self.archives: list[Archive] = []
        self.unsummed: dict[str, str] = {}
        """The files of tensors that have no checksums, each with its format."""
        self.deferred: list[Callable[[], None]] = []
        """Each opens archives that only a full check has to know of."""
        self._listings = {} if listing is None else {"": listing}
        self._torch_files: dict[str, TorchFile] = {}

    def list(self, folder: str = "") -> Listing:
        if folder not in self._listings:
            self._listings[folder] = self.store.list(folder)
        return self._listings[folder]

    def has(self, key: str) -> bool:
        folder, _, name = key.rpartition("/")
        return name in self.list(folder).files

    def matching(self, pattern: str, folder: str = "") -> "Keys":
        return sorted(
            (join(folder, name) for name in self.list(folder).files if re.fullmatch(pattern, name)), key=natural
        )

    def damaged(self, key: str, cause: str) -> DamagedError:
        return Blob(self.store, key, 0).damaged(cause)

    def blob(self, key: str) -> Blob:
        if key not in self.blobs:
            if not self.has(key):
                raise self.damaged(key, "is missing")
            folder, _, name = key.rpartition("/")
            self.blobs[key] = Blob(self.store, key, self.list(folder).files[name])
        return self.blobs[key]

    def json(self, key: str) -> dict[str, Any]:
        content = self.blob(key).json()
        if not isinstance(content, dict):
            raise self.damaged(key, "is not a JSON object")
        return content

    def torch_file(self, key: str) -> TorchFile:
        if key not in self._torch_files:
            file = self._torch_files[key] = read_torch_file(self.blob(key))
            if file.archive:
                self.archives.append(file.archive)
            else:
                self.unsummed[key] = "torch.save's legacy stream"
        return self._torch_files[key]


Keys = list[str]


def natural(name: str) -> list[Any]:
    """A sort key that puts 9 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


class LazyTensors(Mapping[str, StoredTensor]):
    """So that the weights of a checkpoint can be read without its optimizer's file, which may be broken or far away."""

    def __init__(self, find: Callable[[], Mapping[str, StoredTensor]]) -> None:
        self._find = find

    @cached_property
    def _tensors(self) -> Mapping[str, StoredTensor]:
        return self._find()

    def __getitem__(self, name: str) -> StoredTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class CrcCheck:
    """What a foreign checkpoint's own checksums show. Load its spans, with any others, and then ask for its checks."""

    def __init__(self, folder: Folder, only: Collection[Blob] | None = None) -> None:
        archives = [archive for archive in folder.archives if only is None or archive.blob in only]
        self._sums = [(archive, Crcs(archive)) for archive in archives if archive.has_crcs]
        self._unsummed = folder.unsummed | {
            archive.blob.key: "a zip saved with CRCs turned off" for archive in archives if not archive.has_crcs
        }

    def spans(self) -> Iterator[Span]:
        for _, sums in self._sums:
            yield from sums.spans()

    def failures(self) -> list[DamagedError]:
        members: dict[Blob, list[str]] = {}
        for archive, sums in self._sums:
            for name in sums.failures():
                members.setdefault(archive.blob, []).append(name)
        return [blob.damaged(f"fails the zip CRC of {listed(names)}") for blob, names in members.items()]

    def checks(self) -> Iterator[Check]:
        if failures := self.failures():
            yield from (Check("zip CRCs", "failed", str(failure)) for failure in failures)
        elif self._sums:
            yield Check("zip CRCs", "passed", listed(dict.fromkeys(archive.blob.key for archive, _ in self._sums)))
        for kind in dict.fromkeys(self._unsummed.values()):
            keys = listed(key for key, its_kind in self._unsummed.items() if its_kind == kind)
            yield Check("checksums", "not checked", f"{kind} has none, so a changed value in {keys} would not show")


class ForeignReader(Reader):
    """Making one reads nothing; `entries` reads the weights' headers, and `check_files` all the others."""

    whole_folder = True
    """Whether the configs and tokenizer files around the tensors are part of it."""
    may_head_a_run = False
    """Whether numbered checkpoints in its folder make that folder a run."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.store = folder.store
        self.location = folder.store.location

    @property
    def epoch(self) -> float | None:
        """Epochs done, where the checkpoint says so."""
        return None

    def read_entries(self) -> Iterable[StoredEntry]:
        raise NotImplementedError

    def check_finished(self) -> None:
        self._check_finished()

    @cached_property
    def entries(self) -> Mapping[str, StoredEntry]:
        entries: dict[str, StoredEntry] = {}
        for entry in self.read_entries():
            entry.name = unused(entry.name, entries)
            entries[entry.name] = entry
        return entries

    @property
    def files(self) -> Mapping[str, Blob]:
        for key in self._neighbours():
            if not TENSOR_FILE.fullmatch(key) and not _OTHER_FRAMEWORK.fullmatch(key):
                self.folder.blob(key)
        return dict(sorted(self.folder.blobs.items()))

    def unread_files(self) -> list[str]:
        """Files of tensors in the folder that are no part of the checkpoint, such as a copy in another format."""
        return [key for key in self._neighbours() if TENSOR_FILE.fullmatch(key) and key not in self.folder.blobs]

    def unread_tensors(self) -> list[str]:
        """Weights of a kind that stays a Placeholder."""
        return [
            name
            for entry in self.weight_sets().values()
            for name, value in (entry.value() or {}).items()
            if isinstance(value, Placeholder) and value.is_tensor
        ]

    def _checksums(self, tensors: Iterable[StoredTensor] | None) -> ChecksumPass:
        only = None if tensors is None else {chunk.blob for tensor in tensors for chunk in tensor.chunks}
        crcs = self.proof() if only is None else CrcCheck(self.folder, only)
        return ChecksumPass(crcs.spans(), crcs.checks)

    def _check_rest(self) -> Iterable[Check]:
        for key, blob in self.files.items():
            if key.endswith(".json"):
                blob.json()
        if names := self.unread_tensors():
            yield Check("other tensors", "not checked", f"sparse, quantised or wrapped, so not read: {listed(names)}")
        if names := self.unread_files():
            yield Check(
                "other files", "not checked", f"no part of this checkpoint; verify each by its path: {listed(names)}"
            )

    def _check_files(self) -> None:
        for entry in self.entries.values():
            len(entry.tensors)
        for key in list(self.folder.blobs):
            if key.endswith((".bin", ".pt", ".pth", ".pkl")) and key not in self.folder.unsummed:
                self.folder.torch_file(key)

    def proof(self) -> CrcCheck:
        self.check_files()
        for open_archives in self.folder.deferred:
            open_archives()
        return CrcCheck(self.folder)

    def check_contents(self, on_progress: ProgressCallback) -> Iterable[Check]:
        proof = self.proof()
        load_spans(proof.spans(), on_progress=on_progress)
        return list(proof.checks())

    def check_weights(self) -> None:
        """Raise DamagedError if the weights fail a CRC. They may be taken from a checkpoint whose rest is broken."""
        tensors = [tensor for entry in self.weight_sets().values() for tensor in entry.tensors.values()]
        proof = CrcCheck(self.folder, {chunk.blob for tensor in tensors for chunk in tensor.chunks})
        load_spans(proof.spans())
        if failures := proof.failures():
            raise failures[0]

    def folders(self) -> list[str]:
        """Where its files lie."""
        return list(dict.fromkeys(["", *(entry.folder for entry in self.entries.values())]))

    def _neighbours(self) -> list[str]:
        folders = self.folders()
        if not self.whole_folder:
            return []
        names = ((at, name) for at in folders for name in self.folder.list(at).files)
        return [join(at, name) for at, name in names if name == ".metadata" or not name.startswith(".")]


def unused(name: str, taken: Mapping[str, object]) -> str:
    """The name, numbered as Accelerate does if it is taken: optimizer, optimizer_1."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
