"""torch.distributed.checkpoint: a pickled `.metadata`, and files in which each chunk is a small torch.save zip."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from restpoint._errors import CheckpointError
from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.contents import entries_of, step_of, values_of
from restpoint._foreign.pickle.rebuild import dtype_named
from restpoint._foreign.pickle.torchfile import read_zip
from restpoint._foreign.pickle.unpickle import DEPTH_LIMIT, OPCODE_LIMIT, SIZE_LIMIT, PickleError, unpickle
from restpoint._foreign.values import Deferred, plain
from restpoint._format.blobs import Blob, is_safe_key, sniff_failed_download
from restpoint._format.dtypes import DType
from restpoint._format.reader import StoredEntry
from restpoint._format.tensorfile import is_sane_shape
from restpoint._format.tensors import LazyChunks, Region, Shape, StoredChunk, StoredTensor
from restpoint._stores import join
from restpoint._threads import for_each

_METADATA = r"(__\d+)?\.metadata"
_DATA = r"__\d+_\d+\.distcp"
_OPCODES_A_FILE = 1_000_000
_SPLIT_AXES = 6


class _DcpItem(NamedTuple):
    blob: Blob
    start: int
    size: int


def is_dcp(folder: Folder, at: str = "") -> bool:
    return bool(folder.matching(_DATA, at) or folder.has(join(at, ".metadata")))


class Dcp:
    """One DCP folder as the tree that was saved. Its chunks are opened when their values are wanted."""

    def __init__(self, folder: Folder, at: str = "") -> None:
        self._folder = folder
        self._items: dict[tuple[str, Shape | None], _DcpItem] = {}
        self._values: dict[_DcpItem, Any] = {}
        self._specs: dict[str, tuple[DType, Shape, dict[Shape, Shape]] | None] = {}
        self._paths: dict[str, Sequence[Any]] = {}
        self.files = folder.matching(_DATA, at)
        keys = folder.matching(_METADATA, at)
        if not keys:
            raise folder.damaged(join(at, ".metadata"), "is missing, so the save did not finish")
        self._metadata = folder.blob(keys[0])
        try:
            for key in keys:  # Without collectives, each rank writes its own.
                self._take_in(self._unpickled(folder.blob(key)), at)
            self.tree = self._unflattened()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._metadata.damaged(f"is not valid DCP metadata ({str(error)[:200]})") from None
        folder.deferred.append(self._open_all)

    def entries(self) -> list[StoredEntry]:
        return entries_of(self.tree)

    def _unpickled(self, blob: Blob) -> dict[Any, Any]:
        """The metadata grows with the number of ranks, so its limits do."""
        most = SIZE_LIMIT + 3 * _OPCODES_A_FILE * len(self.files)
        if blob.size > most:
            raise blob.damaged(f"has {blob.size:,} bytes, past the limit of {most:,}")
        data = blob.read()
        if cause := sniff_failed_download(data):
            raise blob.damaged(cause)
        try:
            return dict(unpickle(data, limit=OPCODE_LIMIT + _OPCODES_A_FILE * len(self.files))[0].fields)
        except PickleError as error:
            raise blob.damaged(str(error)) from None

    def _take_in(self, metadata: dict[Any, Any], at: str) -> None:
        for index, place in metadata["storage_data"].items():
            name, offsets = _text(index.fields["fqn"]), index.fields.get("offset")
            self._items[name, None if offsets is None else _shape(offsets)] = self._item(place.fields, at)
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
        """DCP joins nested keys with dots, and keeps each one's path apart. An int in a path is a place in a list."""
        root: dict[Any, Any] = {}
        for name, spec in self._specs.items():
            path = self._paths.get(name, (name,))
            if not 0 < len(path) <= DEPTH_LIMIT or not all(type(key) in (str, int) for key in path):
                raise ValueError(f"{name} has no valid path within the limit of {DEPTH_LIMIT} levels")
            branch = root
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            if spec is None:
                branch[path[-1]] = Deferred(partial(self._value, self._items[name, None]))
            else:
                chunks = [(Region(*region), self._items[name, region[0]]) for region in spec[2].items()]
                if not _tiles([region for region, _ in chunks], spec[1]):
                    raise self._metadata.damaged(f"gives {name} chunks that overlap or leave a gap")
                branch[path[-1]] = StoredTensor(*spec[:2], LazyChunks(partial(self._chunks, name, spec[0], chunks)))
        return _with_lists(root)

    def _value(self, item: _DcpItem) -> Any:
        if item not in self._values:
            file = read_zip(*item)
            assert file.archive is not None
            self._folder.archives.append(file.archive)
            self._values[item] = file.value
        return self._values[item]

    def _chunks(self, name: str, dtype: DType, items: list[tuple[Region, _DcpItem]]) -> list[StoredChunk]:
        chunks = []
        for region, item in items:
            chunk = self._value(item)
            if not isinstance(chunk, StoredTensor) or (chunk.dtype, chunk.shape) != (dtype, region.shape):
                raise item.blob.damaged(f"holds another chunk of {name} than the metadata describes")
            chunks.append(chunk.chunks[0]._replace(region=region))
        return chunks

    def _open_all(self) -> None:
        for_each(self._value, list(dict.fromkeys(self._items.values())), threads=12 if self._folder.store.remote else 1)


class DcpReader(ForeignReader):
    kind = "dcp"

    @staticmethod
    def recognises(folder: Folder) -> bool:
        return is_dcp(folder)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._dcp = Dcp(folder)
        tree = self._dcp.tree
        inner = list(tree.values()) if isinstance(tree, dict) and len(tree) == 1 else []
        self.step = next((step for step in map(step_of, (tree, *inner)) if step is not None), None)

    def read_entries(self) -> Iterable[StoredEntry]:
        return self._dcp.entries()

    @property
    def details(self) -> Mapping[str, Any]:
        ranks = len({name.split("_")[2] for name in self._dcp.files})
        return {"ranks": ranks, **plain(values_of(self.entries))}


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


def _tiles(regions: list[Region], shape: Shape) -> bool:
    """Whether the boxes cover the shape exactly once: then their corners, with alternating signs, cancel its own."""
    if not math.prod(shape) or not regions:
        return not regions and not math.prod(shape)
    if any(len(region.offsets) != len(shape) or len(region.shape) != len(shape) for region in regions):
        return False
    axes = [
        a
        for a, size in enumerate(shape)
        if any((region.offsets[a], region.shape[a]) != (0, size) for region in regions)
    ]
    if len(axes) > _SPLIT_AXES:
        raise ValueError(f"a tensor is split along more axes than the limit of {_SPLIT_AXES}")
    corners: Counter[Shape] = Counter()
    for weight, region in ((-1, Region.whole(shape)), *((1, region) for region in regions)):
        for far in product((0, 1), repeat=len(axes)):
            corner = tuple(region.offsets[a] + side * region.shape[a] for a, side in zip(axes, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())


def _with_lists(tree: Any) -> Any:
    if type(tree) is not dict:
        return tree
    if tree and tree.keys() == set(range(len(tree))):
        return [_with_lists(tree[number]) for number in range(len(tree))]
    return {key: _with_lists(value) for key, value in tree.items()}
