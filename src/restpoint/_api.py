"""Checkpoints as users hold them. Nothing here imports torch until a tensor is needed."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Unpack

from restpoint._errors import NotFoundError
from restpoint._foreign.locate import list_readers, open_reader
from restpoint._format.reader import Check, Reader
from restpoint._format.tensors import StoredTensor
from restpoint._stores import Location, store_at

if TYPE_CHECKING:
    import torch

    from restpoint._export import ExportOptions


class Checkpoint:
    """One checkpoint, ours or another tool's. Get one from `open` or `checkpoints`."""

    __module__ = "restpoint"

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __repr__(self) -> str:
        return f"Checkpoint({self.location!r}, step={self.step})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.location == other.location

    def __hash__(self) -> int:
        return hash(self.location)

    def __fspath__(self) -> str:
        return self.location

    @property
    def step(self) -> int | None:
        """Completed optimizer steps; None where the checkpoint does not say."""
        return self._reader.step

    @property
    def location(self) -> str:
        return self._reader.location

    @property
    def metrics(self) -> dict[str, float]:
        """What was logged for its step."""
        return dict(self._reader.metrics)

    def restore(self, state: MutableMapping[str, Any], *, skip: Iterable[str] = ()) -> None:
        """Fill these entries, strictly, and leave the global RNGs alone. `skip` names tensors to leave as they are.

        With sharded tensors in `state`, every rank must call this. Otherwise any one may.
        """
        from restpoint._dist.group import local_group
        from restpoint._restore.restore import restore
        from restpoint._state.app_state import AppState

        with closing(AppState(state, rng=False)) as app_state:
            restore(self._reader, app_state.entries(), local_group(), scope="given", skip=skip_patterns(skip))

    def weights(self, entry: str | None = None) -> Mapping[str, "torch.Tensor"]:
        """A model's tensors by name. Each is read, and checked, when it is looked up."""
        return _LazyWeights(self._reader.weight_set(entry).tensors)

    def verify(self) -> list[Check]:
        """Read and check everything. Raises DamagedError if a check fails.

        Each result has a `name`, an `outcome` ("passed" or "not checked") and a `detail`.
        """
        from restpoint._ops.verify import verify_or_raise

        return verify_or_raise(self._reader)

    def export(self, destination: Location, **options: Unpack["ExportOptions"]) -> str:
        """Write a folder that is ready to ship, and return its location. The options are `restpoint export`'s."""
        from restpoint._export import export

        return export(self._reader, destination, **options).location


class _LazyWeights(Mapping[str, "torch.Tensor"]):
    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> "torch.Tensor":
        from restpoint._torch.tensors import read_tensor

        return read_tensor(self._tensors[name])

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors>"


def open(location: Location, *, step: int | str | None = None) -> Checkpoint:
    """The checkpoint at a path, or a run's newest. `step`: a number, "latest", "lowest:METRIC" or "highest:METRIC"."""
    return Checkpoint(open_reader(location, step=step))


def checkpoints(location: Location) -> list[Checkpoint]:
    """A run's committed checkpoints, oldest first; none if the run has not started."""
    try:
        return [Checkpoint(reader) for reader in list_readers(store_at(location))]
    except NotFoundError:
        return []


def save(location: Location, state: MutableMapping[str, Any]) -> Checkpoint:
    """Write one checkpoint, outside any run, and return once it is durable. Under torchrun, every rank calls it."""
    from restpoint._binders import bind_state
    from restpoint._native.reader import NativeReader
    from restpoint._save.single import save_alone

    store = store_at(location)
    with closing(bind_state(state, rng=True)) as app_state:
        save_alone(store, app_state)
    return Checkpoint(NativeReader(store))


def reader_of(source: Checkpoint | Location) -> Reader:
    return source._reader if isinstance(source, Checkpoint) else open_reader(source)


def skip_patterns(skip: Iterable[str]) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise TypeError(f"skip takes names of entries or tensors; got {patterns!r}.")
    return patterns
