"""Pins and followers' holds: the files by which any process, without the run's lock, keeps a checkpoint.

The two sides agree without a lock because each writes before it reads. Pruning marks a folder and then reads these
files. Whoever protects a checkpoint writes its file and then waits for any marker to go. So either pruning sees the
file and spares the checkpoint, or the protector sees that it came too late.
"""

import re
import time
from collections.abc import Iterable, Mapping
from datetime import datetime

import msgspec

from restpoint._errors import BusyError, NotFoundError
from restpoint._format.manifest import MANIFEST, CheckpointId, now
from restpoint._log import log
from restpoint._native import folders
from restpoint._native.attempts import HOME
from restpoint._native.reader import NativeReader
from restpoint._native.retention import ReasonKind, RetentionReason
from restpoint._stores import Store, owners

PROTECTION = f"{HOME}/protection"
_PIN_NAME = re.compile(r"pin-(\w+)-(\d+)-(\d+)\.json")
_HOLD_NAME = re.compile(r"hold-\w+\.json")
_CLOCK_SKEW = 600
_MARKER_PATIENCE = 60


class Pin(msgspec.Struct):
    """A name that keeps one checkpoint for good. Its file never changes."""

    name: str
    checkpoint: CheckpointId
    folder: str
    """What the checkpoint was called when it was pinned, for messages."""
    time: str = msgspec.field(default_factory=now)


class Hold(msgspec.Struct):
    """A follower's claim on the checkpoints that it has yet to finish with. It rewrites this to show that it lives."""

    owner: owners.Owner
    after: CheckpointId | None = None
    """The last checkpoint that it is done with. All newer ones are held."""
    time: str = msgspec.field(default_factory=now)


def pin_keys(store: Store) -> set[str]:
    """List the files of a run's pins."""
    return {f"{PROTECTION}/{name}" for name in store.list(PROTECTION).files if _PIN_NAME.fullmatch(name)}


def read_pins(store: Store, keys: Iterable[str] | None = None) -> dict[str, Pin]:
    """Read a run's pins by their keys, the oldest first."""
    pins = {}
    for key in pin_keys(store) if keys is None else keys:
        try:
            pins[key] = msgspec.json.decode(store.read(key), type=Pin)
        except NotFoundError:  # It was unpinned just now.
            continue
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("%s cannot be read (%s). Its checkpoint is kept until you delete it.", store.locate(key), error)
            found = _PIN_NAME.search(key)
            assert found is not None
            pins[key] = Pin(f"unreadable {found[1]}", (int(found[2]), int(found[3]), ""), "", "")
    return dict(sorted(pins.items(), key=lambda item: item[1].time))


def pins_on(pins: Iterable[Pin], checkpoint: CheckpointId) -> list[str]:
    """Name the pins of one checkpoint. One that cannot be read is known by its generation and sequence number alone."""
    return [pin.name for pin in pins if pin.checkpoint in (checkpoint, (*checkpoint[:2], ""))]


def pin_reasons(pins: Iterable[Pin], checkpoint: CheckpointId) -> list[RetentionReason]:
    """Give the pins of one checkpoint as reasons to keep it."""
    return [RetentionReason(ReasonKind.PINNED, f"pinned as {name}") for name in pins_on(pins, checkpoint)]


class Protections:
    """What protects a run's checkpoints, as last read. It watches the holds, and drops one whose follower has died."""

    def __init__(self, store: Store, *, may_delete: bool) -> None:
        self._store, self._may_delete = store, may_delete
        self._pins: dict[str, Pin] = {}
        self._holds: dict[str, tuple[Hold, owners.Stopwatch]] = {}

    @property
    def has_followers(self) -> bool:
        return bool(self._holds)

    def refresh(self) -> "Protections":
        """Read the pins and holds as they are now. Without any, that takes one listing."""
        names = self._store.list(PROTECTION).files
        keys = {f"{PROTECTION}/{name}" for name in names if _PIN_NAME.fullmatch(name)}
        self._pins = {key: pin for key, pin in self._pins.items() if key in keys}
        self._pins |= read_pins(self._store, keys - self._pins.keys())
        holds = {key: self._watch(key) for key in (f"{PROTECTION}/{n}" for n in names if _HOLD_NAME.fullmatch(n))}
        self._holds = {key: watched for key, watched in holds.items() if watched is not None}
        return self

    def of(self, reader: NativeReader) -> list[RetentionReason]:
        """Give the reasons why this checkpoint must stay as it is, if there are any."""
        identity = reader.summary.identity
        holders = [hold.owner for hold, _ in self._holds.values() if hold.after is None or identity > hold.after]
        held = [RetentionReason(ReasonKind.HELD, f"held by a follower, {owner}") for owner in holders]
        return [*pin_reasons(self._pins.values(), identity), *held]

    def by_name(self, readers: Iterable[NativeReader]) -> Mapping[str, list[RetentionReason]]:
        """Give the reasons of each checkpoint that has any."""
        return {reader.name: why for reader in readers if (why := self.of(reader))} if self._pins or self._holds else {}

    def _watch(self, key: str) -> tuple[Hold, owners.Stopwatch] | None:
        before = self._holds.get(key)
        try:
            hold = msgspec.json.decode(self._store.read(key), type=Hold)
            age = time.time() - datetime.fromisoformat(hold.time).timestamp()
        except NotFoundError:
            return None
        except (msgspec.DecodeError, ValueError):
            # Without rename, a file can be seen half written. It then holds everything, for one period.
            hold, age = Hold(owners.Owner("unknown", 0, period=hold_period()), time=""), 0
        watched = before if before is not None and before[0] == hold else (hold, owners.Stopwatch())
        # Our own clock decides. The follower's counts only for a hold that was long dead when we first saw it.
        if max(watched[1].seconds, age - _CLOCK_SKEW) <= hold.owner.period:
            return watched
        if self._may_delete:
            log.warning("The follower %s has stopped without a word, so its checkpoints are held no more.", hold.owner)
            self._store.delete(key)
        return None


def hold_period() -> float:
    """Give the seconds without a sign of life after which a hold lapses."""
    return 3 * owners.lease_period()


def confirm_protected(reader: NativeReader) -> NativeReader:
    """Wait out any pruning that began before a pin or hold was written, and read the checkpoint as that left it."""
    deadline = time.monotonic() + _MARKER_PATIENCE
    while MANIFEST in (listing := reader.store.list()).files and folders.MARKER in listing.files:
        if not has_writer(reader.store.split()[0]):  # Then a crash left the marker, and the next start removes it.
            listing = reader.store.list()
            break
        if time.monotonic() > deadline:
            raise BusyError(f"{reader.location} is being pruned by its run, which has not finished. Try again.")
        time.sleep(0.05)
    if MANIFEST in listing.files and (fresh := NativeReader(reader.store, listing)).summary == reader.summary:
        return fresh
    raise NotFoundError(f"{reader.location} is gone: its run has pruned it.")


def has_writer(run: Store) -> bool:
    """Tell whether a live process holds a run's lock. On an object store, that can take a lease's period."""
    try:
        run.refuse_if_locked([folders.RUN_LOCK], run.location)
    except BusyError:
        return True
    return False
