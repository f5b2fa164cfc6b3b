"""Makes the `Resumable` for a loader, whether it is plain or a framework has prepared it."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from restpoint._data import prepared
from restpoint._data.indexed import IndexedSource
from restpoint._data.position import Resumable
from restpoint._data.samplers import Samplers
from restpoint._data.seeds import derive
from restpoint._data.source import BatchSource
from restpoint._data.streamed import StreamedSource
from restpoint._log import log


def resumable(loader: DataLoader[Any], *, replay: bool | None = None) -> Resumable:
    """Give a DataLoader an exact position, to put in a run's `state`. Iterate the result in its place.

    The order and all random augmentation follow from one seed. It is drawn here, from the loader's `generator`,
    or else from torch's global one.

    replay: whether an iterable dataset resumes by reading its epoch again, up to the position. By default it does so
        where its own `state_dict` is missing or incomplete. True always does. False never does, and may skip or
        repeat samples.
    """
    if not isinstance(replay, bool | None):
        raise TypeError(f"replay must be True, False or None, not {replay!r}.")
    data = _position_of(loader) or _wrap(loader)
    if replay is not None:
        data._source.replay = replay
    return data


def _wrap(loader: DataLoader[Any]) -> Resumable:
    if (plain := prepared.loader_inside(loader)) is not None:
        return prepared.take_over(loader, _source(plain))
    source = _source(loader)
    if prepared.accelerate_processes() > 1 and isinstance(source, IndexedSource) and Samplers(loader).replicas == 1:
        log.warning(
            "This loader gives every process all of the data, and Accelerator.prepare cannot share it out once it "
            "is wrapped. Prepare it first, then call resumable."
        )
    return Resumable(loader, source)


def adopt(value: object, name: str = "") -> Resumable | None:
    """Return the `Resumable` of a loader that is in a `state` under this name, or None if it is a bare DataLoader."""
    if (known := _position_of(value)) is not None or (plain := prepared.loader_inside(value)) is None:
        return known
    # A save or a restore calls this, and they must not draw from the global generator.
    return prepared.take_over(value, _source(plain, derive(_generator(plain).initial_seed(), name)))


def _position_of(loader: object) -> Resumable | None:
    return loader if isinstance(loader, Resumable) else prepared.position_of(loader)


def _generator(loader: DataLoader[Any]) -> torch.Generator:
    found = (getattr(owner, "generator", None) for owner in (loader, *Samplers(loader).chain))
    return next((generator for generator in found if isinstance(generator, torch.Generator)), torch.default_generator)


def _source(loader: Any, seed: int | None = None) -> BatchSource:
    _check(loader)
    if seed is None:
        generator = _generator(loader)
        seed = int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))
    return StreamedSource(loader, seed) if isinstance(loader.dataset, IterableDataset) else IndexedSource(loader, seed)


def _check(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"resumable takes a torch DataLoader, not {type(loader).__name__}")
    for method in ("__iter__", "_get_iterator"):
        owner = next((kind for kind in type(loader).__mro__ if method in vars(kind)), DataLoader)
        # torchdata's loader differs only in keeping a position, which is done here for the same datasets and samplers.
        if owner is not DataLoader and owner.__module__.partition(".")[0] != "torchdata":
            raise TypeError(
                f"{owner.__name__} has its own {method}, which resumable would bypass. Give it a plain DataLoader, "
                "and do the rest in collate_fn or in the training loop."
            )
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        raise TypeError("resumable does not take DataPipes. Wrap the pipe in an IterableDataset that shards it.")
    if loader.num_workers and not loader.in_order:
        log.warning("in_order=False is ignored: an order that depends on timing cannot be resumed.")
