"""verl's FSDP checkpoints: each rank's `state_dict()` of the model and the optimizer, in a torch.save file each."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from restpoint._errors import DamagedError, UnsupportedError
from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.containers import Container, TorchSaveFile, TorchSaveShards
from restpoint._foreign.contents import state_entry
from restpoint._foreign.folder import Folder, is_named_like_tensors
from restpoint._foreign.formats.accelerate import file_entry, global_rngs
from restpoint._foreign.formats.dcp_writers import LATEST_ITERATION
from restpoint._foreign.masters import beside_consolidated, sharded_weights
from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._foreign.pickle.sharded import MisfitError, joined, local_tensors, mesh_tensors
from restpoint._foreign.values import count_in, number_in
from restpoint._foreign.weights import sets_in
from restpoint._format.reader import RNG_ENTRY, Reader, Role, Traits
from restpoint._format.tensors import StoredTensor
from restpoint._stores import join
from restpoint._threads import for_each
from restpoint._trees import KeyPath, leaves, tree_map, value_at

_FILE = re.compile(r"(model|optim|extra_state)_world_size_([0-9]{1,9})_rank_\d+\.pt")
_WORKERS = ("actor", "critic")
_RNG_KEYS = {"python": "random", "numpy": "numpy", "torch": "cpu", "device": "{}"}


class _RankFiles(TorchSaveShards):
    """One worker's files of one `kind`: model, optim or extra_state."""

    def __init__(self, folder: Folder, at: str, kind: str) -> None:
        super().__init__(folder)
        self._at, self._kind = at, kind
        self.present = folder.matching(rf"(?={kind}_){_FILE.pattern}", at)

    @cached_property
    def ranks(self) -> int:
        keys = self.folder.matching(_FILE.pattern, self._at)
        sizes = {int(name[2]) for key in keys if (name := _FILE.search(key))}
        if len(sizes) > 1 and self.folder.has(config := join(self._at, "fsdp_config.json")):
            sizes &= {count_in(self.folder.json(config).get("world_size"))}
        if len(sizes) != 1:
            raise self.folder.damaged(keys[0], "lies beside the files of a save on another number of ranks")
        return max(1, sizes.pop())

    @cached_property
    def keys(self) -> list[str]:
        """The files in the order of the ranks. Raises DamagedError if one is missing."""
        name = f"{self._kind}_world_size_{self.ranks}_rank_"
        return self.folder.of_each_rank(self.ranks, lambda rank: join(self._at, f"{name}{rank}.pt"))

    @cached_property
    def file_keys(self) -> Sequence[str]:
        with suppress(DamagedError):  # `check_structure` reports it.
            return self.keys
        return self.present

    @cached_property
    def trees(self) -> list[dict[Any, Any]]:
        """What each rank saved."""
        for_each(self.folder.torch_file, self.keys, threads=12 if self.folder.store.remote else 1)
        for key in self.keys:
            if not isinstance(tree := self.folder.torch_file(key).value, dict) or not all(type(n) is str for n in tree):
                raise self.folder.damaged(key, "holds no state dict")
        return [self.folder.torch_file(key).value for key in self.keys]

    @cached_property
    def whole(self) -> dict[str, Any]:
        """Rank 0's state dict, with the sharded tensors joined. A plain tensor is the same on every rank."""
        first = self.trees[0]
        for key, tree in zip(self.keys, self.trees, strict=True):
            if tree.keys() != first.keys():
                raise self._stray(key, "has other entries")
        if self._kind == "optim" and self.ranks > 1 and _is_flat_optimizer(first):
            raise UnsupportedError(
                f"{self.folder.store.locate(self.keys[0])} has the optimizer's state for FSDP1's flat parameters, "
                "which restpoint does not read."
            )
        tied: dict[tuple[StoredTensor, ...], Any] = {}
        return dict(tree_map(partial(self._joined, tied), first))

    def _joined(self, tied: dict[tuple[StoredTensor, ...], Any], value: Any, path: KeyPath) -> Any:
        if not isinstance(value, StoredTensor | Placeholder):
            return value
        name, values = ".".join(map(str, path)), [value_at(tree, path) for tree in self.trees]
        for key, other in zip(self.keys, values, strict=True):
            if _outline(other) != _outline(value) or (path[-1] == "step" and number_in(other) != number_in(value)):
                raise self._stray(key, f"has another {name}")
        if local_tensors(value) is None:
            return value
        parts = tuple(part for other in values for part in local_tensors(other) or () if part.count)
        try:
            return tied.setdefault(parts, joined(values)) if parts else joined(values)
        except MisfitError as error:
            raise self.folder.damaged(self.keys[0], f"does not fit the other ranks' files: {name} {error}") from None

    def _stray(self, key: str, how: str) -> DamagedError:
        return self.folder.damaged(key, f"{how} than rank 0's file, so they are not of one save")

    def check_structure(self) -> None:
        with suppress(UnsupportedError):  # It is no damage, and its tensors count as not read.
            _ = self.trees if self._kind == "extra_state" else self.whole

    def accounted_for(self) -> Iterator[Any]:
        yield mesh_tensors(value for _, value in leaves(self.trees, Placeholder))
        with suppress(UnsupportedError):
            for path, value in leaves(self.whole, StoredTensor) if self._kind != "extra_state" else ():
                for other in (value_at(tree, path) for tree in self.trees):
                    yield value, local_tensors(other) or other


def _outline(value: object) -> object:
    """Give what must be alike on every rank."""
    return (value.dtype, value.shape) if isinstance(value, StoredTensor) else local_tensors(value) is None


def _is_flat_optimizer(state: dict[str, Any]) -> bool:
    """Tell FSDP1's optimizer state, in which each rank's own part looks like a whole tensor."""
    is_sharded = any(local_tensors(value) is not None for _, value in leaves(state, Placeholder))
    return not is_sharded and any(tensor.shape for _, tensor in leaves(state.get("state"), StoredTensor))


class VerlReader(ForeignReader):
    """Reads a folder global_step_N, or the actor's or the critic's folder in it."""

    kind = "verl"
    traits = Traits(writes_weights_first=True)
    latest_file = LATEST_ITERATION

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._workers = {
            at: {kind: _RankFiles(folder, at, kind) for kind in ("model", "optim", "extra_state")}
            for at in _workers_in(folder)
        }
        parent, name = folder.store.split()
        step = re.fullmatch(r"global_step_([0-9]{1,18})", parent.split()[1] if name in _WORKERS else name)
        self.step = int(step[1]) if step else None

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        return bool(_workers_in(folder))

    @classmethod
    def open_part(cls, folder: Folder, key: str) -> Reader | None:
        is_own = _FILE.fullmatch(key) or (not is_named_like_tensors(key) and folder.name in _WORKERS)
        return cls(folder) if is_own and folder.matching(_FILE.pattern) else None

    def _check_finished(self) -> None:
        for files in self.other_containers():
            _ = isinstance(files, _RankFiles) and files.keys

    def other_containers(self) -> Iterable[Container]:
        # verl can be told to leave out each kind, but never a rank.
        yield from (files for worker in self._workers.values() for files in worker.values() if files.present)
        yield from (TorchSaveFile(key, self.folder) for key in self._loader_files)

    def other_folders(self) -> Iterable[str]:
        return self._workers

    @property
    def _loader_files(self) -> list[str]:
        return self.folder.matching(r"data(_\d+)?\.pt")

    def read_entries(self) -> Iterable[ForeignEntry]:
        for number, (at, worker) in enumerate(self._workers.items()):
            prefix = f"{at}_" if number else ""
            yield from self._weights(at, at if number else "model", worker["model"])
            if (optimizer := worker["optim"]).present:
                yield state_entry(f"{prefix}optimizer", "optimizer", partial(getattr, optimizer, "whole"), [optimizer])
            if (extra := worker["extra_state"]).present:
                yield from _extra_entries(extra, prefix)
        yield from (file_entry(self.folder, key, "data", "data") for key in self._loader_files)

    def _weights(self, at: str, name: str, shards: _RankFiles) -> Iterator[ForeignEntry]:
        home = join(at, "huggingface") if "huggingface" in self.folder.list(at).folders else at
        consolidated = next(sets_in(self.folder, home, name), None)
        try:
            entry = sharded_weights(self.folder, home, name, shards.whole, shards)
        except DamagedError:  # `integrity` reports it, unless verl was told to save no shards.
            if consolidated is None:
                raise
            yield consolidated
        else:
            yield from beside_consolidated(consolidated, entry, set(entry.tensors.values()))

    def convert_state(self, role: Role, value: Any) -> Any:
        return global_rngs(value, _RNG_KEYS) if role == "rng" else value

    @property
    def details(self) -> Mapping[str, Any]:
        return {"ranks": next(iter(self._workers.values()))["model"].ranks}


def _workers_in(folder: Folder) -> list[str]:
    """List the places with per-rank files: the folder itself, or else those of the actor and the critic."""
    if folder.matching(_FILE.pattern):
        return [""]
    return [name for name in _WORKERS if name in folder.folders and folder.matching(_FILE.pattern, name)]


def _extra_entries(files: _RankFiles, prefix: str) -> Iterator[ForeignEntry]:
    with suppress(DamagedError):  # `integrity` reports it, and the weights can still be read.
        first = files.folder.torch_file(files.keys[0]).value
        if isinstance(first, dict) and first.get("lr_scheduler") is not None:
            yield state_entry(f"{prefix}scheduler", "scheduler", partial(first.get, "lr_scheduler"), [files])
    role: Role = "value" if prefix else "rng"  # A process has one set of global RNGs, which is taken from the actor.
    yield state_entry(
        prefix + "rng" if prefix else RNG_ENTRY, role, lambda: [t.get("rng") for t in files.trees], [files]
    )
