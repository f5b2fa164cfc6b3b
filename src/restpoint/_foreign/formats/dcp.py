"""torch.distributed.checkpoint: a pickled `.metadata`, and files in which each chunk is a small torch.save zip."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from restpoint._errors import CheckpointError, DamagedError
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.configs import config_among
from restpoint._foreign.containers import ChunkStarts, Container
from restpoint._foreign.contents import entries_of, step_of, values_of
from restpoint._foreign.folder import Folder
from restpoint._foreign.pickle.archive import Archive, starts_within
from restpoint._foreign.pickle.rebuild import dtype_named
from restpoint._foreign.pickle.torchfile import TorchFile, read_zip
from restpoint._foreign.pickle.unpickle import DEPTH_LIMIT, OPCODE_LIMIT, SIZE_LIMIT, PickleError, unpickle
from restpoint._foreign.values import Deferred, plain
from restpoint._format.blobs import Blob, is_safe_key, sniff_failed_download
from restpoint._format.dtypes import DType
from restpoint._format.tensorfile import is_sane_shape
from restpoint._format.tensors import LazyChunks, Region, Shape, StoredChunk, StoredTensor, covers_exactly
from restpoint._stores import join
from restpoint._threads import for_each

METADATA = r"(__\d+)?\.metadata"
_DATA = r"__\d+_\d+\.distcp"
_OPCODES_A_FILE = 1_000_000


class _DcpItem(NamedTuple):
    """The range of a file that holds the zip of one chunk or one value."""

    blob: Blob
    start: int
    size: int


def is_dcp(folder: Folder, at: str = "") -> bool:
    """Tell whether a folder is a DCP from its file names."""
    return bool(folder.matching(_DATA, at) or folder.has(join(at, ".metadata")))


class Dcp(Container):
    """One DCP folder, or the sub-folder `at`. Its metadata is read when it is first needed."""

    def __init__(self, folder: Folder, at: str = "") -> None:
        self._folder = folder
        self._at = at

    @cached_property
    def _index(self) -> "_DcpIndex":
        return _DcpIndex(self._folder, self._at)

    def tree(self) -> Any:
        """Give what was saved, with a StoredTensor for each tensor and a Deferred for each other value."""
        return self._index.tree

    def entries(self) -> list[ForeignEntry]:
        """Sort what was saved into entries."""
        return [replace(entry, containers=[self]) for entry in entries_of(self.tree())]

    @cached_property
    def file_keys(self) -> Sequence[str]:
        keys = self._folder.matching(METADATA, self._at)
        with suppress(DamagedError):  # `check_structure` reports it.
            keys += dict.fromkeys(item.blob.key for item in self._index.items.values())
        return keys

    def check_structure(self) -> None:
        self.tree()

    def archives(self, selection: ChunkStarts | None) -> Iterable[Archive]:
        if selection is not None and not any(blob.key.startswith(self._at) for blob in selection):
            return []  # Its metadata may be broken, and is not needed.
        items = list(dict.fromkeys(self._index.items.values()))
        if selection is not None:
            items = [item for item in items if starts_within(selection.get(item.blob, ()), item.start, item.size)]
        for_each(self._index.open, items, threads=12 if self._folder.store.remote else 1)
        return [archive for item in items if (archive := self._index.open(item).archive)]


class _DcpIndex:
    """The metadata of a DCP, as the tree that was saved. A chunk's zip is opened when its values are wanted."""

    def __init__(self, folder: Folder, at: str) -> None:
        self._folder = folder
        self.items: dict[tuple[str, Shape | None], _DcpItem] = {}
        """Where each chunk lies, by its tensor's name and its offsets. A value that is no tensor has no offsets."""
        self._opened: dict[_DcpItem, TorchFile] = {}
        self._specs: dict[str, tuple[DType, Shape, dict[Shape, Shape]] | None] = {}
        self._paths: dict[str, Sequence[Any]] = {}
        self._file_count = len(folder.matching(_DATA, at))
        keys = folder.matching(METADATA, at)
        if not keys:
            raise folder.damaged(join(at, ".metadata"), "is missing, so the save did not finish")
        self._metadata = folder.blob(keys[0])
        try:
            for key in keys:  # Without collectives, each rank writes its own.
                self._take_in(self._unpickled(folder.blob(key)), at)
            self.tree = self._unflattened()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._metadata.damaged(f"is not valid DCP metadata ({str(error)[:200]})") from None

    def open(self, item: _DcpItem) -> TorchFile:
        """Read the pickle of one item's zip, once."""
        if item not in self._opened:
            self._opened[item] = read_zip(*item)
        return self._opened[item]

    def _unpickled(self, blob: Blob) -> dict[Any, Any]:
        """Read a metadata file. It grows with the number of ranks, so its limits do."""
        most = SIZE_LIMIT + 3 * _OPCODES_A_FILE * self._file_count
        if blob.size > most:
            raise blob.damaged(f"has {blob.size:,} bytes, past the limit of {most:,}")
        data = blob.read()
        if cause := sniff_failed_download(data):
            raise blob.damaged(cause)
        try:
            return dict(unpickle(data, limit=OPCODE_LIMIT + _OPCODES_A_FILE * self._file_count)[0].fields)
        except PickleError as error:
            raise blob.damaged(str(error)) from None

    def _take_in(self, metadata: dict[Any, Any], at: str) -> None:
        for index, place in metadata["storage_data"].items():
            name, offsets = _text(index.fields["fqn"]), index.fields.get("offset")
            self.items[name, None if offsets is None else _shape(offsets)] = self._item(place.fields, at)
        for name, record in metadata["state_dict_metadata"].items():
            if "chunks" not in record.fields:
                self._specs[_text(name)] = None
                continue
            properties = record.fields["properties"]
            dtype = dtype_named(properties.state[0] if type(properties.state) is tuple else properties.fields["dtype"])
            if dtype is None:
                raise ValueError(f"{_text(name)} has an unknown dtype")
            spec = self._specs.get(_text(name)) or (dtype, _shape(record.fields["size"]), {})
            for chunk in record.fields["chunks"]:
                if all(sizes := _shape(chunk.fields["sizes"])):
                    spec[2][_shape(chunk.fields["offsets"])] = sizes
            self._specs[name] = spec
        if isinstance(paths := metadata.get("planner_data"), dict):
            self._paths |= paths

    def _item(self, place: dict[Any, Any], at: str) -> _DcpItem:
        file, (start, size) = _text(place["relative_path"]), _counts((place["offset"], place["length"]))
        if not is_safe_key(file) or not file.isprintable():
            raise self._metadata.damaged(f"names the file {file[:200]!r}, which leads out of the folder")
        blob = self._folder.blob(join(at, file))
        if place.get("transform_descriptors"):
            raise CheckpointError(f"{blob} was written through a DCP extension, which restpoint does not read.")
        if start + size > blob.size:
            cause = sniff_failed_download(blob.read(0, min(blob.size, 256)))
            raise blob.damaged(cause or f"is cut off: it has {blob.size:,} bytes, and needs at least {start + size:,}")
        return _DcpItem(blob, start, size)

    def _unflattened(self) -> Any:
        """Rebuild the nested tree. DCP joins keys with dots, and records each name's path apart."""
        root: dict[Any, Any] = {}
        for name, spec in self._specs.items():
            path = self._paths.get(name, (name,))
            if not 0 < len(path) <= DEPTH_LIMIT or not all(type(key) in (str, int) for key in path):
                raise ValueError(f"{name} has no valid path within the limit of {DEPTH_LIMIT} levels")
            branch = root
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            if spec is None:
                branch[path[-1]] = Deferred(partial(self._value, self.items[name, None]))
            else:
                chunks = [(Region(*region), self.items[name, region[0]]) for region in spec[2].items()]
                if not covers_exactly([region for region, _ in chunks], spec[1]):
                    raise self._metadata.damaged(f"gives {name} chunks that overlap or leave a gap")
                branch[path[-1]] = StoredTensor(*spec[:2], LazyChunks(partial(self._chunks, name, spec[0], chunks)))
        return _with_lists(root)

    def _value(self, item: _DcpItem) -> Any:
        return self.open(item).value

    def _chunks(self, name: str, dtype: DType, items: list[tuple[Region, _DcpItem]]) -> list[StoredChunk]:
        chunks = []
        for region, item in items:
            chunk = self._value(item)
            if not isinstance(chunk, StoredTensor) or (chunk.dtype, chunk.shape) != (dtype, region.shape):
                raise item.blob.damaged(f"holds another chunk of {name} than the metadata describes")
            chunks.append(chunk.chunks[0]._replace(region=region))
        return chunks


class DcpReader(ForeignReader):
    """Reads a folder that is one DCP."""

    kind = "dcp"

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        return is_dcp(folder)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._dcp = Dcp(folder)
        tree = self._dcp.tree()
        inner = list(tree.values()) if isinstance(tree, dict) and len(tree) == 1 else []
        inner += [tree.get("train_state")] if isinstance(tree, dict) else []  # torchtitan's.
        self.step = next((step for step in map(step_of, (tree, *inner)) if step is not None), titan_step(folder))

    def read_entries(self) -> Iterable[ForeignEntry]:
        return self._dcp.entries()

    def other_containers(self) -> Iterable[Container]:
        return [self._dcp]

    @property
    def config(self) -> dict[str, Any] | None:
        return config_among(self.entries)

    @property
    def details(self) -> Mapping[str, Any]:
        ranks = len({name.split("_")[2] for name in self.folder.matching(_DATA)})
        return {"ranks": ranks, **plain(values_of(self.entries))}


def titan_step(folder: Folder) -> int | None:
    """Read the step from the name that torchtitan gives a folder. Its last save may hold nothing but the model."""
    return int(name[1]) if (name := re.fullmatch(r"step-([0-9]{1,18})", folder.name)) else None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("a name is not text")
    return value


def _counts(value: Any) -> Shape:
    if type(value) is not tuple or len(value) > 64 or not all(type(n) is int and 0 <= n < 1 << 62 for n in value):
        raise ValueError("a size or an offset is not valid")
    return value


def _shape(value: Any) -> Shape:
    if not is_sane_shape(_counts(value)):
        raise ValueError("a shape is too large")
    return tuple(value)


def _with_lists(tree: Any) -> Any:
    """Turn each dict whose keys are 0 to N into the list that it was."""
    if type(tree) is not dict:
        return tree
    if tree and tree.keys() == set(range(len(tree))):
        return [_with_lists(tree[number]) for number in range(len(tree))]
    return {key: _with_lists(value) for key, value in tree.items()}
