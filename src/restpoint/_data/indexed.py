"""Reads map-style datasets. Each batch has a seed of its own, so it is the same whichever worker makes it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader

from restpoint._data.order import Order, packed
from restpoint._data.samplers import Samplers
from restpoint._data.seeds import derive, seed_globals
from restpoint._data.source import BatchSource, Failure, Reading, State, length_of
from restpoint._data.workers import Job, Workers, tell_epoch
from restpoint._log import log


class _Fetch(Job):
    """Makes the batch for an epoch, a seed and some indices."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._batched = loader.batch_sampler is not None
        self.epoch: int | None = None

    def __getitem__(self, key: tuple[int, int, Any]) -> Any:
        epoch, seed, indices = key
        with self.fork_rng():
            try:
                if epoch != self.epoch:  # A persistent worker's copy of the dataset has not heard.
                    self.begin(epoch)
                seed_globals(seed)
                return self.collate(self._samples(indices))
            except Exception as error:
                return Failure(ExceptionWrapper(where="in a DataLoader worker process") if self.in_worker else error)

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        tell_epoch(self.dataset, epoch)

    def _samples(self, indices: Any) -> Any:
        if not self._batched:
            return self.dataset[indices]
        if getattr(self.dataset, "__getitems__", None):
            return self.dataset.__getitems__(indices)
        return [self.dataset[index] for index in indices]


class IndexedSource(BatchSource):
    """The batches of a map-style dataset, in the order of its sampler."""

    kind = "map-style"

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        super().__init__(seed)
        self._job = _Fetch(loader)
        self._workers = Workers(loader, self._job)
        self._samplers = Samplers(loader)
        self._order = Order(self._samplers, seed, 0)

    def read(self) -> Reading:
        epoch, order, rank = self.epoch, self._order, self._samplers.rank
        seed = derive(self.seed, epoch, rank, order.rest["used"] if order.rest else 0)
        with self._job.fork_rng():
            seed_globals(derive(self.seed, epoch, "dataset"))
            self._job.begin(epoch)
        # With the indices in the seed, ranks differ even under a sampler that does not say which rank it serves.
        keys = ((epoch, derive(seed, number, packed(indices)), indices) for number, indices in order.upcoming())
        try:
            for batch in self._workers.run(keys, seed):
                yield batch, None
        except BaseException:
            self._workers.shutdown()
            raise

    def take(self, mark: None) -> None:
        super().take(mark)
        self._order.take()

    def begin(self, epoch: int) -> None:
        self._order.catch_up()
        super().begin(epoch)
        self._order = Order(self._samplers, self.seed, epoch)

    def state_at(self, epoch: int, batches: int) -> State:
        layout = self._samplers.layout()
        return super().state_at(epoch, batches) | {
            "samples": length_of(self._job.dataset),
            "length": length_of(self._samplers.top),
            "replicas": self._samplers.replicas,
            "samplers": self._samplers.names(),
            "layout": asdict(layout) if layout else None,
            "recipe": self._recipe(self.seed, epoch),
            "rest": None,
            "order": {},
        }

    def state(self) -> State:
        return super().state() | {"rest": self._order.rest, "order": self._order.state()}

    def _recipe(self, seed: int, epoch: int) -> int | str:
        return self._samplers.recipe(epoch, Order.seed_of(seed, epoch))

    def _resized(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved["ranks"] != self.ranks or saved["replicas"] != self._samplers.replicas)

    def _fits(self, saved: Mapping[str, Any]) -> bool:
        """Tell whether the saved count of batches means here what it meant there."""
        live = self.state_at(saved["epoch"], 0) | {"recipe": self._recipe(saved["seed"], saved["epoch"])}
        return all(saved[key] == live[key] for key in ("samples", "replicas", "samplers", "layout", "recipe"))

    def _rest(self, saved: Mapping[str, Any]) -> State | None:
        """Describe what is left of the saved epoch, or return None if that cannot be divided among these ranks."""
        old, new = saved["layout"], self._samplers.layout()
        if old is None or new is None or old["length"] != new.length:
            return None
        rest = saved["rest"] or {"recipe": saved["recipe"], "used": 0}
        live = self._recipe(saved["seed"], saved["epoch"])
        if (rest["recipe"] == "sampler") != (live == "sampler"):
            return None
        if live == "sampler" and saved["samplers"] != self._samplers.names():
            return None
        used = rest["used"] + saved["batches"] * old["batch_size"] * old["replicas"]
        return {"recipe": rest["recipe"], "used": min(used, new.length)}

    def mismatches(self, saved: Mapping[str, Any]) -> list[str]:
        samples = length_of(self._job.dataset)
        # A dataset that holds one rank's share is expected to change with the number of ranks.
        per_rank_dataset = self._resized(saved) and saved["replicas"] == self._samplers.replicas == 1
        if saved["samples"] != samples and not per_rank_dataset:
            return [f"the dataset had {saved['samples']} samples and now has {samples}"]
        if self._resized(saved) or not (saved["batches"] or saved["rest"]):
            return []
        if self._fits(saved) or self._rest(saved):
            return []
        return [f"the sampler or the batch size is not the one that was {saved['batches']} batches into the epoch"]

    def load(self, saved: Mapping[str, Any]) -> None:
        epoch, batches, order = saved["epoch"], saved["batches"], saved["order"]
        resized, unshared = self._resized(saved), saved["replicas"] == self._samplers.replicas == 1
        fits = self._fits(saved) and not (resized and saved["length"] != length_of(self._samplers.top))
        if resized and unshared and self.ranks > 1:
            # Every rank was given the first rank's state, and nothing but their seeds may set them apart.
            log.warning(
                f"The number of ranks went from {saved['ranks']} to {self.ranks}, and the sampler does not share "
                f"the data out among them. Each keeps its own seed, so epoch {epoch} may repeat or skip samples."
            )
            self._place(self.seed, epoch, batches if fits else 0, None, {})
        elif fits:
            # Other ranks than the first have another digest.
            self._place(saved["seed"], epoch, batches, saved["rest"], _shared(order) if resized else order)
        elif not (batches or saved["rest"]):
            same_samplers = saved["samplers"] == self._samplers.names() and (saved["layout"] or not resized)
            self._place(saved["seed"], epoch, 0, None, _unread(order) if same_samplers else {})
        elif rest := self._rest(saved):
            log.info(
                f"The ranks, the batch size or the order have changed. Epoch {epoch} goes on with the "
                f"{saved['layout']['length'] - rest['used']:,} samples that it had left; their augmentations are new."
            )
            self._place(saved["seed"], epoch, 0, rest, _unread(order) if rest["recipe"] == "sampler" else {})
        else:
            log.warning(
                f"The number of ranks has changed, and this sampler's position cannot be shared out anew, as a "
                f"DistributedSampler's can. Epoch {epoch} starts again, which repeats {batches:,} steps' samples."
            )
            self._place(saved["seed"], epoch, 0, None, {})

    def _place(self, seed: int, epoch: int, batches: int, rest: State | None, order: Mapping[str, Any]) -> None:
        self.seed, self.epoch, self.batches = seed, epoch, batches
        self._order = Order(self._samplers, seed, epoch, rest)
        self._order.load(batches, order)


def _shared(order: Mapping[str, Any]) -> State:
    """Return an order's state without the digest, which holds only for the rank that saved it."""
    return {key: value for key, value in order.items() if key != "digest"}


def _unread(order: Mapping[str, Any]) -> State:
    """Return the same order's state before its first draw."""
    return {"now": order.get("start") or order.get("now")}
