"""Records each attempt at a run in a small file. These give the run its id, and each owner its generation."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from restpoint._errors import NotFoundError
from restpoint._format.manifest import now
from restpoint._log import log
from restpoint._stores import Store

HOME = ".restpoint"
_NAME = re.compile(r"start-(\d+)\.json")
_READ_LIMIT = 1 << 20

Digests = dict[str, str]
"""A hash of each setting that a script came with, by its path in the state."""


class AttemptRecord(msgspec.Struct, kw_only=True):
    """One start of a run: where it resumed, and by which rules it keeps checkpoints."""

    run: str
    generation: int
    time: str = msgspec.field(default_factory=now)
    step: int = 0
    resumed_from: str | None = None
    """The name of the checkpoint's folder."""
    keep: dict[str, Any] | None = None
    """The fields of its Keep."""
    ranks: int = 1
    settings: Digests | None = None
    """None if the start did not record them."""
    config: dict[str, Any] | None = None


def attempt_key(generation: int) -> str:
    """Give the key of an attempt's record."""
    return f"{HOME}/start-{generation:06d}.json"


def write_attempt(store: Store, attempt: AttemptRecord) -> bool:
    """Record an attempt, or return False if its generation is taken. What would pass a reader's limit is left out."""
    for left_out in ({}, {"config": None}, {"settings": None}, {"config": None, "settings": None}):
        if len(data := msgspec.json.encode(msgspec.structs.replace(attempt, **left_out))) <= _READ_LIMIT:
            break
    return store.publish(attempt_key(attempt.generation), data)


def read_settings(store: Store, run: str, generation: int) -> Digests | None:
    """Read the settings of one of this run's attempts, or give None if the folder has no record of them."""
    try:
        attempt = _read(store, attempt_key(generation))
    except NotFoundError:
        return None
    return attempt.settings if attempt is not None and attempt.run == run else None


def generations(store: Store) -> dict[int, str]:
    """Give the key of each attempt's file by its generation, the newest first."""
    found = {int(match[1]): f"{HOME}/{name}" for name in store.list(HOME).files if (match := _NAME.fullmatch(name))}
    return dict(sorted(found.items(), reverse=True))


def newest_first(store: Store) -> Iterator[AttemptRecord]:
    """Read the attempts as they are asked for, the newest first, and warn of any that cannot be read."""
    return filter(None, (_read(store, key) for key in generations(store).values()))


def read_attempts(store: Store) -> list[AttemptRecord]:
    """Read all the attempts, the oldest first."""
    return list(newest_first(store))[::-1]


def _read(store: Store, key: str) -> AttemptRecord | None:
    try:
        return msgspec.json.decode(store.read(key, 0, _READ_LIMIT), type=AttemptRecord)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        log.warning("%s cannot be read (%s). No checkpoint depends on it.", store.locate(key), error)
        return None
