"""Remembers which tensors of a base a run has trained, so that every later checkpoint holds them."""

from collections.abc import Collection, Iterable

from restpoint._adapters.entries.changes import ChangeTracker
from restpoint._adapters.entries.split import Split


class History:
    """What a run remembers of one model. Only the `record_` methods change what later saves hold."""

    def __init__(self) -> None:
        self.tracker = ChangeTracker()
        self._trained: set[str] = set()
        """The base's tensors that were ever in training, or came from a checkpoint. They may have been frozen since."""
        self._always_saved: set[str] | None = None
        """Those that every checkpoint of the run holds. None before the first."""

    def to_save(self, split: Split) -> list[str]:
        """List the base's tensors that a save must hold, under each of their tied names."""
        trained = self._trained.union(split.wanted, self.newly_changed(split))
        chosen = {id(split.base[name]) for name in trained if name in split.base}
        return [name for name, tensor in split.base.items() if id(tensor) in chosen]

    def newly_changed(self, split: Split) -> list[str]:
        """List the base's tensors that have changed, although they were never known to be in training."""
        return [
            name
            for name, tensor in split.base.items()
            if name not in self._trained
            and name not in split.wanted
            and (split.stored[name] in self.tracker.changed or self.tracker.was_stepped(tensor))
        ]

    def joined(self, saved: Iterable[str]) -> list[str]:
        """List those of these tensors that an earlier checkpoint of the run lacks."""
        return [] if self._always_saved is None else [name for name in saved if name not in self._always_saved]

    def record_start(self, split: Split) -> None:
        """Start to track changes. What is in training at this point is saved, even if it is frozen later."""
        self.tracker.start()
        self._trained |= split.wanted

    def record_save(self, split: Split, saved: Collection[str]) -> None:
        """Note that a checkpoint holds these tensors of the base."""
        self._trained.update(split.wanted, self.newly_changed(split))
        if self._always_saved is None:
            self._always_saved = set(saved)

    def record_restore(self, filled: set[str], joined: set[str]) -> None:
        """Note that a checkpoint filled these tensors of the base, of which earlier ones lack `joined`."""
        self._trained |= filled
        self._always_saved = filled - joined
