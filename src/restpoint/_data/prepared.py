"""From a loader, plain or prepared by a framework, to its `Resumable`."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from restpoint._data.indexed import Indexed
from restpoint._data.position import Resumable
from restpoint._data.source import Source
from restpoint._data.streamed import Streamed
from restpoint._log import log


def resumable(loader: DataLoader[Any]) -> Resumable:
    """Give a DataLoader an exact position, to put in a run's `state`. Iterate the result in its place.

    The order and all random augmentation follow from one seed. It is drawn here, from the loader's `generator`,
    or else from torch's global one.
    """
    if isinstance(loader, Resumable):
        return loader
    return Resumable(loader, _source(loader, _draw_seed(loader)))


def adopt(value: object, name: str = "") -> Resumable | None:
    """The position of a loader that lies in a `state` under this name; None if it needs `resumable` first."""
    return value if isinstance(value, Resumable) else None


def _draw_seed(loader: Any) -> int:
    owners = (
        loader,
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    generators = (getattr(owner, "generator", None) for owner in owners)
    generator = next((found for found in generators if isinstance(found, torch.Generator)), torch.default_generator)
    return int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))


def _source(loader: Any, seed: int) -> Source:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"resumable takes a torch DataLoader, not {type(loader).__name__}")
    for method in ("__iter__", "_get_iterator"):
        owner = next(kind for kind in type(loader).__mro__ if method in vars(kind))
        if owner is not DataLoader and owner.__module__.partition(".")[0] != "torchdata":
            raise TypeError(
                f"{owner.__name__} has its own {method}, which resumable would bypass. Give it a plain DataLoader, "
                "and do the rest in collate_fn or in the training loop."
            )
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        raise TypeError("resumable does not take DataPipes. Wrap the pipe in an IterableDataset that shards it.")
    if loader.num_workers and not loader.in_order:
        log.warning("in_order=False is ignored: an order that depends on timing cannot be resumed.")
    return Streamed(loader, seed) if isinstance(loader.dataset, IterableDataset) else Indexed(loader, seed)
