"""`Checkpoint`, and the functions that open, list and save one. Nothing here imports torch until a tensor is needed."""

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, closing
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from restpoint._errors import NotFoundError, UsageError
from restpoint._foreign.locate import list_readers, open_reader
from restpoint._format.reader import Check, Reader
from restpoint._format.tensors import StoredTensor
from restpoint._native import pins
from restpoint._quantities import seconds_in
from restpoint._stores import Location, source_at, store_at

if TYPE_CHECKING:
    import torch

    from restpoint._export import ExportOptions


class Checkpoint:
    """One checkpoint, written by restpoint or by another tool. Get one from `open` or `checkpoints`."""

    __module__ = "restpoint"

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._opened_as: tuple[Location, int | str | None] = (reader.location, None)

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
        """The number of completed optimizer steps, or None if the checkpoint does not record it."""
        return self._reader.step

    @property
    def location(self) -> str:
        """The absolute path or URL of its folder or file."""
        return self._reader.location

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were logged for its step."""
        return dict(self._reader.metrics)

    @property
    def config(self) -> dict[str, Any] | None:
        """The record of `Run(config=)`, or another tool's arguments or hyperparameters. None if it has none."""
        return copy.deepcopy(self._reader.config)

    def restore(self, state: MutableMapping[str, Any], *, skip: Iterable[str] = (), grow: Iterable[str] = ()) -> None:
        """Load the saved values into the objects of `state`, strictly. The global RNGs are left alone.

        `skip` names entries or tensors to leave as they are, and `grow` tensors that may be larger than the saved
        ones. If `state` has sharded tensors, every rank must call this.
        """
        from restpoint._binders import bind_state
        from restpoint._dist.join import join_group, local_group
        from restpoint._restore.restore import restore
        from restpoint._state.terms import ON_LARGER, CallerTerms

        terms = CallerTerms(
            on_mismatch="Build the objects as they were saved, or pass the entries or tensors to leave as they are, "
            "as skip=[...].",
            on_larger=ON_LARGER,
            on_weights_only="To load its weights, restore only the modules.",
        )
        with ExitStack() as stack:
            entries = stack.enter_context(closing(bind_state(state, rng=False))).entries()
            patterns, together = skip_patterns(skip), any(entry.restores_together for entry in entries.values())
            restore(
                self._reader,
                entries,
                stack.enter_context(join_group()) if together else local_group(),
                scope="given",
                skip=patterns,
                grow=skip_patterns(grow, "grow"),
                terms=terms,
            )

    def weights(self, entry: str | None = None) -> Mapping[str, "torch.Tensor"]:
        """Return a model's tensors by name. Each is read, and checked, when it is looked up."""
        return _LazyWeights(self._reader.weight_set(entry).tensors)

    def verify(self) -> list[Check]:
        """Read and check the whole checkpoint, and return the checks.

        Each has a `name`, an `outcome` ("passed" or "not checked") and a `detail`. Raises DamagedError if data is
        missing, corrupt or not finite, and CheckpointError if another check fails, as an untrained adapter's does.
        """
        from restpoint._ops.verify import verify_or_raise

        return verify_or_raise(self._reader)

    def log(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Add metrics to this checkpoint, from any process. They count for `Keep`, `step=` and the run's report."""
        from restpoint._native.metric_values import metric_value
        from restpoint._native.scores import log_from_outside

        values = {name: metric_value(name, value) for name, value in {**(metrics or {}), **named}.items()}
        reader, run = pins.in_its_run(self._reader, "given metrics")
        if values:
            self._reader = log_from_outside(reader, run, values)

    def pin(self, name: str) -> None:
        """Keep this checkpoint from being pruned or stripped, even while its run trains.

        `step="pinned:NAME"` then opens it. A name that another checkpoint has moves to this one.
        """
        pins.pin(self._reader, name)

    def unpin(self, name: str) -> None:
        """Remove one of this checkpoint's pins. It stays until the run is next pruned."""
        reader, run = pins.in_its_run(self._reader, "unpinned")
        pins.unpin(run, name, reader)

    def export(self, destination: Location, **options: Unpack["ExportOptions"]) -> str:
        """Write a self-contained model folder, and return its location. The options are `restpoint export`'s flags."""
        from restpoint._export import Selection, export

        return export(self._reader, destination, selection=Selection(*self._opened_as), **options).location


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
    """Open the checkpoint at a path, or the newest checkpoint of a run.

    `step` chooses another one of a run: a number, "latest", "lowest:METRIC", "highest:METRIC" or "pinned:NAME".
    """
    store = source_at(location)
    checkpoint = Checkpoint(open_reader(store, step=step))
    checkpoint._opened_as = (store, step)
    return checkpoint


def checkpoints(location: Location) -> list[Checkpoint]:
    """List a run's committed checkpoints, oldest first. The list is empty if the run has not started."""
    try:
        return [Checkpoint(reader) for reader in list_readers(store_at(location))]
    except NotFoundError:
        return []


def follow(location: Location, *, timeout: float | str | timedelta | None = None) -> Iterator[Checkpoint]:
    """Yield the checkpoints that a run has, and then each new one, until the one that finishes it.

    Each is held against pruning until the next is asked for. The run need not have started. With `timeout`, in
    seconds or as a duration such as "1h", it also ends once it has waited that long for a new one.
    """
    from restpoint._native.follow import follow

    if isinstance(timeout, int | float) and not isinstance(timeout, bool):
        if not timeout >= 0:
            raise UsageError(f"timeout must be zero or more seconds; got {timeout!r}.")
        seconds: float | None = timeout
    else:
        seconds = None if timeout is None else seconds_in("timeout", timeout)
    store = store_at(location)

    def checkpoints_of_run() -> Iterator[Checkpoint]:
        with closing(follow(store, seconds)) as readers:
            yield from map(Checkpoint, readers)

    return checkpoints_of_run()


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
    """Return the reader of a checkpoint, or open one at a location."""
    return source._reader if isinstance(source, Checkpoint) else open_reader(source)


def skip_patterns(skip: Iterable[str], option: str = "skip") -> tuple[str, ...]:
    """Check a `skip` or `grow` argument, which may be one pattern or several."""
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise TypeError(f"{option} takes names of entries or tensors; got {patterns!r}.")
    return patterns
