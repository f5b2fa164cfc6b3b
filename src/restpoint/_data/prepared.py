"""Gives a position to a loader that Accelerate or Fabric has prepared.

The user's loop goes on iterating the prepared object, so that object is made to iterate its `Resumable`. The
framework's own iteration still runs in between: it moves batches to the device, and tells gradient accumulation
where an epoch ends.
"""

import sys
from collections import deque
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader

from restpoint._data.position import Delivery, Resumable, deliver
from restpoint._data.source import BatchSource, Failure
from restpoint._torch.wrappers import is_instance

_POSITION = "_restpoint_position"


def _is_dispatcher(loader: object) -> bool:
    return is_instance(loader, "accelerate", "DataLoaderDispatcher")


def _is_accelerated(loader: object) -> bool:
    return _is_dispatcher(loader) or is_instance(loader, "accelerate", "DataLoaderShard")


def accelerate_processes() -> int:
    """Return the number of Accelerate's processes, which is 1 if it is not in use."""
    state = sys.modules.get("accelerate.state")
    return state.PartialState().num_processes if state and state.is_initialized() else 1


def loader_inside(loader: Any) -> Any:
    """Return the DataLoader that a framework has wrapped, or None if this is no such wrapper."""
    if _is_accelerated(loader):
        if loader.skip_batches or is_instance(loader.batch_sampler, "accelerate", "SkipBatchSampler"):
            raise TypeError(
                "This loader comes from skip_first_batches. Give the whole one: restpoint does the skipping."
            )
        return loader.base_dataloader
    return loader._dataloader if is_instance(loader, "lightning", "_FabricDataLoader") else None


def position_of(loader: object) -> Resumable | None:
    """Return the `Resumable` that a prepared loader has already been given, if any."""
    return getattr(loader, "__dict__", {}).get(_POSITION)


def take_over(loader: Any, source: BatchSource) -> Resumable:
    """Make a prepared loader iterate a new `Resumable`, and return that."""
    kind: Any = type(loader)
    if _is_accelerated(loader):
        _synchronize_order(loader, source)
        data = Resumable(loader, source, partial(_through_accelerate, loader, kind))
        loader.base_dataloader.__class__ = _FeedingLoader
    else:
        data = Resumable(loader, source, partial(_through_fabric, loader, kind))
    setattr(loader, _POSITION, data)
    # Accelerate hides `__class__` behind a property.
    vars(object)["__class__"].__set__(loader, _rerouted(kind))
    return data


def _synchronize_order(loader: Any, source: BatchSource) -> None:
    """Make Accelerate's processes agree on one order. This happens once, where Accelerate does it at every epoch."""
    from accelerate.utils import broadcast_object_list, synchronize_rng_states

    if _is_dispatcher(loader):
        source.read_by_one_rank = True
    elif accelerate_processes() > 1:
        source.reseed(broadcast_object_list([source.seed])[0])
        if loader.synchronized_generator is not None:
            synchronize_rng_states(["generator"], loader.synchronized_generator)
    loader.rng_types = None


@cache
def _rerouted(kind: type) -> type:
    """Make a subclass of a prepared loader's class that iterates its `Resumable`."""

    def iterate(loader: Any) -> Any:
        return iter(vars(loader)[_POSITION])

    def set_epoch(loader: Any, epoch: int) -> None:
        vars(loader)[_POSITION].set_epoch(epoch)

    # Accelerate counts epochs in `iteration`.
    epoch = property(lambda loader: vars(loader)[_POSITION].epoch, lambda loader, value: None)
    return type(kind.__name__, (kind,), {"__iter__": iterate, "set_epoch": set_epoch, "iteration": epoch})


class _FeedingLoader(DataLoader[Any]):
    """Stands in for the DataLoader inside Accelerate's, and feeds it batches from our source."""

    feed: Any

    def __iter__(self) -> Any:
        feed, self.feed = self.feed, None
        return feed


def _through_accelerate(loader: Any, kind: Any, source: BatchSource) -> Delivery:
    marks: deque[Any] = deque()
    dispatches = _is_dispatcher(loader)

    def read() -> Iterator[Any]:
        for batch, mark in source.read():
            if dispatches and isinstance(batch, Failure):
                batch.throw()
            marks.append(mark)
            yield batch

    feed, joined = read(), 1
    if dispatches:
        from accelerate.utils import broadcast_object_list

        # The first process reads for all, and Accelerate takes an empty rest of an epoch for an error.
        first = list(islice(feed, 1)) if loader.state.process_index == 0 else []
        if not broadcast_object_list([bool(first)])[0]:
            return
        feed = chain(first, feed)
        joined = 1 if loader.split_batches or loader.submesh_tp else loader.state.num_processes
    loader.base_dataloader.feed = feed
    try:
        for batch in kind.__iter__(loader):
            for _ in range(min(joined, len(marks))):
                source.take(marks.popleft())
            yield batch
    finally:
        loader.end()


def _through_fabric(loader: Any, kind: type, source: BatchSource) -> Delivery:
    move = sys.modules[kind.__module__].move_data_to_device
    for batch in deliver(source):
        yield batch if loader.device is None or isinstance(batch, Failure) else move(batch, loader.device)
