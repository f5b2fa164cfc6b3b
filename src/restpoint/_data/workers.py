"""Runs a job on each of a series of keys, with the workers, prefetching and pinning of the user's DataLoader."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from restpoint._data.seeds import ForkedRng, seeded_generator
from restpoint._data.signal_safe import ignore_signals, signal_safe_context


class Job(Dataset[Any]):
    """Makes a batch for a key. Each worker has its own copy."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.in_worker = False
        self._init_worker = loader.worker_init_fn
        self._forked_rng = ForkedRng()

    def fork_rng(self) -> AbstractContextManager[None]:
        """Keep the job from moving the global RNGs of the training process."""
        return nullcontext() if self.in_worker else self._forked_rng

    def enter_worker(self, worker: int) -> None:
        self.in_worker = True
        describe_worker(dataset=self.dataset)
        if self._init_worker is not None:
            self._init_worker(worker)


def describe_worker(**facts: object) -> None:
    """Change what `get_worker_info()` tells the user's code."""
    for name, value in facts.items():
        object.__setattr__(get_worker_info(), name, value)


def tell_epoch(listener: object, epoch: int) -> None:
    """Call `set_epoch` on a dataset or sampler that has it."""
    if callable(set_epoch := getattr(listener, "set_epoch", None)):
        set_epoch(epoch)


def _enter_worker(worker: int) -> None:
    ignore_signals()
    info: Any = get_worker_info()
    info.dataset.enter_worker(worker)


def _unchanged(batch: Any) -> Any:
    return batch


class _KeySampler:
    def __init__(self) -> None:
        self.current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.current


class Workers:
    """The worker processes of one loader, or the training process itself if it has none."""

    def __init__(self, loader: DataLoader[Any], job: Job) -> None:
        self._like = loader
        self._job = job
        self._keys = _KeySampler()
        self._loader: DataLoader[Any] | None = None
        # Collected as part of a cycle, torch's iterator loses its queues first, and then waits 5 s for each worker.
        # The finalizer keeps it out of any cycle that this object is in.
        self._running: list[Iterator[Any]] = []
        weakref.finalize(self, self._running.clear).atexit = False

    def run(self, keys: Iterator[Any], seed: int) -> Iterator[Any]:
        """Iterate the job's results in the order of the keys. Of N workers, number i % N gets the ith key."""
        self._keys.current = keys
        if self._loader is None or not self._like.persistent_workers:
            self._loader = self._build()
        self._loader.generator = seeded_generator(seed)
        self._running[:] = [iter(self._loader)]
        return self._running[0]

    def shutdown(self) -> None:
        """Shut down the workers, even persistent ones. The next run starts new ones."""
        self._loader = None
        self._running.clear()

    def _build(self) -> DataLoader[Any]:
        like = self._like
        return DataLoader(
            self._job,
            batch_size=None,
            sampler=self._keys,
            collate_fn=_unchanged,
            worker_init_fn=_enter_worker,
            multiprocessing_context=signal_safe_context(like.multiprocessing_context) if like.num_workers else None,
            num_workers=like.num_workers,
            prefetch_factor=like.prefetch_factor,
            persistent_workers=like.persistent_workers,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
        )
