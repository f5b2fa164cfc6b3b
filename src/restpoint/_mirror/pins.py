"""Keeps the pins of a run's folder and of its mirror the same. People may pin and unpin in either place."""

from collections.abc import Collection

from restpoint._errors import NotFoundError, StorageError
from restpoint._format.manifest import CheckpointId
from restpoint._native.attempts import attempt_key
from restpoint._native.mirror_status import read_mirror_status
from restpoint._native.protection import PROTECTION, Pin, pin_keys, read_pins
from restpoint._stores import Store


class SharedPins:
    """Compares both places with what they last had in common, which tells a new pin from one that was removed."""

    def __init__(self, local: Store, mirror: Store, generation: int) -> None:
        self._local, self._mirror, self._generation = local, mirror, generation
        status = read_mirror_status(local)
        self.common = set(status.pins if status is not None and status.location == mirror.location else ())
        """The keys of the pins that both places had after the last exchange."""
        self._seen: set[str] = set()

    def changed_locally(self) -> bool:
        """Tell whether the run's folder has gained or lost a pin since the last `pull`."""
        return pin_keys(self._local) != self._seen

    def pull(self) -> dict[str, Pin]:
        """Apply to the run's folder what was done in the mirror, and return the pins that it then has."""
        here, there = pin_keys(self._local), pin_keys(self._mirror)
        for key in there - here - self.common:
            _copy(key, self._mirror, self._local)
        for key in (here & self.common) - there:
            self._require_run(self._mirror)
            self._local.delete(key)
        self.common = there
        self._seen = pin_keys(self._local)
        return read_pins(self._local, self._seen)

    def push(self, pins: dict[str, Pin], lacking: Collection[CheckpointId]) -> None:
        """Apply these local pins to the mirror. A pin that has moved leaves its old place once the new one is whole."""
        waiting = {key for key, pin in pins.items() if pin.checkpoint in lacking}
        for key in pins.keys() - self.common - waiting:
            _copy(key, self._local, self._mirror)
            self.common.add(key)
        for key in () if waiting else self.common - pins.keys():
            self._require_run(self._local)
            self._mirror.delete(key)
            self._mirror.sync([PROTECTION])
            self.common.discard(key)

    def _require_run(self, place: Store) -> None:
        """Raise if a pin is missing from a place only because the whole run is."""
        if place.size(attempt_key(self._generation)) is None:
            raise StorageError(f"{place.location} no longer holds this run: it was unmounted or emptied.")


def _copy(key: str, source: Store, target: Store) -> None:
    try:
        target.publish(key, source.read(key))
    except NotFoundError:  # It was unpinned just now.
        return
