"""The worker processes of a `resumable` loader."""

import gc
import multiprocessing

import pytest
from torch.utils.data import get_worker_info

from restpoint._data import signal_safe
from support.datasets import Noisy, Stream, wrapped


class Seasonal(Noisy):
    epoch = tag = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitems__(self, batch):
        return [(self.epoch, len(batch), self.tag, get_worker_info().dataset is self)]


def tag_dataset(worker):
    get_worker_info().dataset.tag = f"worker {worker}"


def test_workers_get_the_epoch_their_init_function_and_whole_batches():
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": tag_dataset, "collate_fn": list}
    data = wrapped(Seasonal(), batch_size=12, **options)
    for epoch in range(2):
        assert list(data) == [[(epoch, 12, "worker 0", True)], [(epoch, 10, "worker 1", True)]]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Noisy, Stream])
def test_workers_end_with_the_loader(dataset, persistent):
    before = set(multiprocessing.active_children())
    data = wrapped(dataset(), num_workers=1, persistent_workers=persistent)
    next(iter(data))
    (worker,) = set(multiprocessing.active_children()) - before
    gc.disable()
    try:
        del data
        assert worker.exitcode == 0
    finally:
        gc.enable()


def test_workers_are_asked_to_end_when_their_loader_is_collected_in_a_cycle(monkeypatch):
    terminated = []
    monkeypatch.setattr(signal_safe._Worker, "terminate", lambda worker: (terminated.append(worker), worker.kill()))
    before = set(multiprocessing.active_children())
    cycle = [wrapped(Noisy(), num_workers=1)]
    cycle.append(cycle)
    next(iter(cycle[0]))
    (worker,) = set(multiprocessing.active_children()) - before
    del cycle
    gc.collect()
    assert (worker.exitcode, terminated) == (0, [])
