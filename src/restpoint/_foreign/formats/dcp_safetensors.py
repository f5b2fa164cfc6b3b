"""The safetensors files that DCP's HuggingFaceStorageWriter leaves with `save_distributed`: some for each rank.

Each header has the offsets of that rank's parts. Nothing records a tensor's whole shape or the number of ranks.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.containers import Container, UnguardedFile
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.dcp import titan_step
from restpoint._foreign.weights import described_weights, is_shard, main_files
from restpoint._format.integrity import Check
from restpoint._format.reader import Reader, Traits
from restpoint._format.tensorfile import is_sane_shape, read_tensor_file
from restpoint._format.tensors import Region, StoredChunk, StoredTensor, covers_exactly
from restpoint._log import log

_FILE = re.compile(r"shard-(?P<rank>\d{5})-model-(?P<index>\d{5})-of-(?P<count>\d{5})\.safetensors")


class _SavedOffsets(msgspec.Struct):
    saved_offsets: tuple[int, ...]


_RankShard = tuple[int, StoredTensor, Region]
"""A rank, counted from 1, with its part of a tensor and where that belongs."""


class RankSafetensorsReader(ForeignReader):
    """Reads a folder of such files as one model."""

    kind = "dcp-safetensors"
    traits = Traits(bare_weights=True)

    def __init__(self, folder: Folder, *, one_rank_is_all: bool = False) -> None:
        super().__init__(folder)
        self._one_rank_is_all = one_rank_is_all
        self._names = [name for key in folder.matching(_FILE.pattern) if (name := _FILE.fullmatch(key))]
        self._last_rank = max(int(name["rank"]) for name in self._names)
        self.step = titan_step(folder)

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        if not folder.matching(_FILE.pattern):
            return False
        return all(map(is_shard, main_files(folder)))  # A consolidated model beside them is read instead.

    @classmethod
    def open_part(cls, folder: Folder, key: str) -> Reader | None:
        return cls(folder, one_rank_is_all=True) if _FILE.fullmatch(key) else None

    def _check_finished(self) -> None:
        first, count = self._names[0][0], self._names[0]["count"]
        if other := next((name[0] for name in self._names if name["count"] != count), None):
            raise self.folder.damaged(other, f"is of another save than {first}")
        ranks, indices = ({int(name[part]) for name in self._names} for part in ("rank", "index"))
        if lost := set(range(1, self._last_rank)) - ranks:
            raise self._missing(min(lost), min(indices))
        if lost := set(range(1, int(count) + 1)) - indices:
            raise self._missing(1, min(lost))
        if self._last_rank == 1 and not self._one_rank_is_all:
            raise self.folder.damaged(
                first,
                "is the first rank's, and the files of all other ranks are missing. If one process saved the whole "
                "model, name that file to open it",
            )

    def _missing(self, rank: int, index: int) -> DamagedError:
        name = f"shard-{rank:05d}-model-{index:05d}-of-{self._names[0]['count']}.safetensors"
        return self.folder.damaged(name, "is missing")

    @cached_property
    def _parts(self) -> dict[int, dict[str, list[_RankShard]]]:
        """The parts of each tensor, by the index of the files that hold them."""
        found: dict[int, dict[str, list[_RankShard]]] = defaultdict(lambda: defaultdict(list))
        for name in self._names:
            blob = self.folder.blob(name[0])
            tensors, metadata = read_tensor_file(blob)
            try:
                places = msgspec.json.decode(metadata.get("DCP_SHARDING_INFO", "{}"), type=dict[str, _SavedOffsets])
            except msgspec.DecodeError as error:
                raise blob.damaged(f"has no valid DCP_SHARDING_INFO ({error})") from None
            for key, tensor in tensors.items():
                offsets = places[key].saved_offsets if key in places else None
                if offsets is None or len(offsets) != len(tensor.shape) or not is_sane_shape(offsets):
                    raise blob.damaged(f"does not say where its part of {key} belongs")
                found[int(name["index"])][key].append((int(name["rank"]), tensor, Region(offsets, tensor.shape)))
        return found

    def read_entries(self) -> Iterable[ForeignEntry]:
        self._check_finished()
        self._require_each_ranks_files()
        parts: dict[str, list[_RankShard]] = defaultdict(list)
        for tensors in self._parts.values():
            for name, its_parts in tensors.items():
                parts[name] += its_parts
        state = {name: self._joined(name, its_parts) for name, its_parts in parts.items()}
        log.warning("%s: %s.", self.location, self._doubt)
        containers: list[Container] = [UnguardedFile(name[0], "safetensors") for name in self._names]
        yield described_weights(self.folder, "", "model", state, containers)

    def _require_each_ranks_files(self) -> None:
        """Where some matrix is split among all the ranks, each of them has a file of every index with a matrix."""
        holders = [
            (index, {rank for rank, _, _ in parts})
            for index, tensors in self._parts.items()
            for parts in tensors.values()
            if len(parts[0][1].shape) > 1
        ]
        if any(len(ranks) == self._last_rank for _, ranks in holders):
            present = {(int(name["rank"]), int(name["index"])) for name in self._names}
            wanted = {(rank, index) for index in dict(holders) for rank in range(1, self._last_rank + 1)}
            if lost := wanted - present:
                raise self._missing(*min(lost))

    def _joined(self, name: str, parts: list[_RankShard]) -> StoredTensor:
        first = parts[0][1]
        chunks = [StoredChunk(region, *tensor.chunks[0][1:]) for _, tensor, region in parts if tensor.count]
        if any((tensor.dtype, len(tensor.shape)) != (first.dtype, len(first.shape)) for _, tensor, _ in parts):
            raise first.chunks[0].blob.damaged(f"has {name} in another dtype or shape than another rank's file")
        regions = [chunk.region for chunk in chunks] or [parts[0][2]]
        shape = tuple(max(part.slices[axis].stop for part in regions) for axis in range(len(first.shape)))
        try:
            is_whole = is_sane_shape(shape) and covers_exactly(regions, shape)
        except ValueError:
            is_whole = False
        if not is_whole:
            raise first.chunks[0].blob.damaged(
                f"has a part of {name} that leaves a gap or overlaps another, so a file is missing or of another save"
            )
        return StoredTensor(first.dtype, shape, chunks)

    @property
    def _doubt(self) -> str:
        return (
            f"the files do not record how many ranks saved them. If there were more than {self._last_rank}, "
            "tensors are cut short or absent"
        )

    def _check_rest(self) -> Iterator[Check]:
        yield Check("ranks", "not checked", self._doubt)
        yield from super()._check_rest()

    @property
    def details(self) -> Mapping[str, Any]:
        return {"ranks": self._last_rank}
