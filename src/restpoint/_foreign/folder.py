"""A folder of model files, in which each listing is made once and each file is opened once."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from typing_extensions import Self

from restpoint._errors import DamagedError, GoneError
from restpoint._foreign.pickle.torchfile import TorchFile, is_torch_file, read_torch_file
from restpoint._format.blobs import Blob
from restpoint._format.tensorfile import is_safetensors
from restpoint._log import listed
from restpoint._stores import Listing, Store, join

TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|pkl|tar)", re.DOTALL)
"""The usual names of files that hold tensors."""

_OTHER_FRAMEWORK = re.compile(r".*\.(h5|keras|msgpack|npy|npz|ot|onnx|onnx_data|pb|tflite|gguf|mlmodel)", re.DOTALL)
"""The names of files of tensors in formats that restpoint does not read."""

_NUMBERED = re.compile(r"(checkpoint|ckpt|epoch|iter|iteration|step|global_step|model|snapshot)[-_=]?[0-9]+")
_RANK_LIMIT = 1 << 20

Keys = list[str]


class Folder:
    """The files under a store. It is only a cache: no answer depends on what was asked before.

    `checked` has the files that a manifest lists, by key. They are read through their checksums.
    `named` is a file that was asked for by itself, whose faults are not blamed on the folder.
    """

    def __init__(
        self,
        store: Store,
        listing: Listing | None = None,
        checked: Mapping[str, Blob] | None = None,
        *,
        named: str | None = None,
    ) -> None:
        self.store = store
        self._named = named
        self._checked = checked or {}
        self._listings = {} if listing is None else {"": listing}
        self._blobs = dict(self._checked)
        self._heads: dict[str, bytes] = {}
        self._torch_files: dict[str, TorchFile] = {}

    @property
    def name(self) -> str:
        """The last part of the folder's location."""
        return self.store.split()[1]

    @property
    def files(self) -> dict[str, Blob]:
        """The files directly in the folder. One that a manifest lists counts even if it is gone, so that this shows."""
        present = {name: self.blob(name) for name in sorted(self.list().files)}
        return present | {key: blob for key, blob in self._checked.items() if "/" not in key}

    @property
    def folders(self) -> Keys:
        """The names of the sub-folders that are not hidden."""
        return [name for name in self.list().folders if not name.startswith(".")]

    def child(self, name: str) -> Self:
        """Give a sub-folder, or this folder for an empty name."""
        prefix = f"{name}/"
        inner = {key.removeprefix(prefix): blob for key, blob in self._checked.items() if key.startswith(prefix)}
        return type(self)(self.store.child(name), checked=inner) if name else self

    def list(self, at: str = "") -> Listing:
        """List this folder, or the sub-folder `at`."""
        if at not in self._listings:
            self._listings[at] = self.store.list(at)
        return self._listings[at]

    def has(self, key: str) -> bool:
        """Tell whether a file is there, at any depth."""
        at, _, name = key.rpartition("/")
        return name in self.list(at).files

    def matching(self, pattern: str, at: str = "") -> Keys:
        """Give the keys of the files in `at` whose whole name matches a regex, in natural order."""
        return sorted((join(at, name) for name in self.list(at).files if re.fullmatch(pattern, name)), key=natural)

    def of_each_rank(self, ranks: int, key_of: Callable[[int], str]) -> Keys:
        """Give the key of each rank's file, or raise DamagedError if any is missing."""
        keys = [key_of(rank) for rank in range(min(ranks, _RANK_LIMIT))]
        if missing := [key for key in keys if not self.has(key)]:
            self.store.require_reachable(missing[0])
            verb = "is" if len(missing) == 1 else "are"
            raise self.damaged(listed(missing, 4), f"{verb} missing, though {ranks:,} rank(s) saved this checkpoint")
        return keys

    def damaged(self, key: str, cause: str) -> DamagedError:
        """Make the error for a file. `cause` goes on from its name, as "is missing" does."""
        return self._new_blob(key, 0).damaged(cause)

    def blob(self, key: str) -> Blob:
        """Give a file, or raise DamagedError if it is missing. One key always gives the same Blob."""
        if key not in self._blobs:
            if not self.has(key):
                self.store.require_reachable(key)
                raise self.damaged(key, "is missing")
            at, _, name = key.rpartition("/")
            self._blobs[key] = self._new_blob(key, self.list(at).files[name])
            self._blobs[key].require_present = partial(_require_present, self.store)
        return self._blobs[key]

    def head(self, key: str) -> bytes:
        """Read the first bytes of a file, which tell its format."""
        if key not in self._heads:
            self._heads[key] = self.store.read(key, 0, 256)
        return self._heads[key]

    def short_text(self, key: str) -> str:
        """Read a file that holds one name or number."""
        return self.head(key).decode("utf-8-sig", "replace").strip()

    def starts_like_tensors(self, key: str) -> bool:
        """Tell whether a file begins as safetensors, torch.save or GGUF does, whatever it is called."""
        head = self.head(key)
        return is_safetensors(head) or is_torch_file(head) or head.startswith(b"GGUF")

    def json(self, key: str) -> dict[str, Any]:
        """Read a file that must hold a JSON object."""
        content = self.blob(key).json()
        if not isinstance(content, dict):
            raise self.damaged(key, "is not a JSON object")
        return content

    def torch_file(self, key: str) -> TorchFile:
        """Read the pickle of a file that torch.save wrote, and none of its tensors' values."""
        if key not in self._torch_files:
            self._torch_files[key] = read_torch_file(self.blob(key))
        return self._torch_files[key]

    def _new_blob(self, key: str, size: int) -> Blob:
        blob = Blob(self.store, key, size)
        blob.alone = key == self._named
        return blob


def _require_present(store: Store, key: str) -> None:
    """Raise GoneError for a file that was listed and is no longer there, as when the Trainer rotates checkpoints."""
    if store.size(key) is None:
        raise GoneError.at(store.locate(key))


def is_named_like_tensors(key: str) -> bool:
    """Tell whether a file's name is that of a file of tensors, whether or not restpoint reads its format."""
    return bool(TENSOR_FILE.fullmatch(key) or _OTHER_FRAMEWORK.fullmatch(key))


def is_numbered(name: str) -> bool:
    """Tell whether the last part of a path is named like one of a series, as checkpoint-500 and epoch_3.pt are."""
    return bool(_NUMBERED.match(name.rpartition("/")[2]))


def natural(name: str) -> list[Any]:
    """Give a sort key that puts 9 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]
