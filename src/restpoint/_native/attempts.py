"""Records each attempt at a run in a small file. These give the run its id, and each owner its generation."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from restpoint._format.manifest import now
from restpoint._log import log
from restpoint._stores import Store

HOME = ".restpoint"
_NAME = re.compile(r"start-(\d+)\.json")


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


def write_attempt(store: Store, attempt: AttemptRecord) -> bool:
    """Record an attempt, or return False if its generation is taken."""
    return store.publish(f"{HOME}/start-{attempt.generation:06d}.json", msgspec.json.encode(attempt))


def generations(store: Store) -> dict[int, str]:
    """Give the key of each attempt's file by its generation, the newest first."""
    found = {int(match[1]): f"{HOME}/{name}" for name in store.list(HOME).files if (match := _NAME.fullmatch(name))}
    return dict(sorted(found.items(), reverse=True))


def newest_first(store: Store) -> Iterator[AttemptRecord]:
    """Read the attempts as they are asked for, the newest first, and warn of any that cannot be read."""
    for key in generations(store).values():
        try:
            yield msgspec.json.decode(store.read(key, 0, 1 << 20), type=AttemptRecord)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.warning("%s cannot be read (%s). No checkpoint depends on it.", store.locate(key), error)


def read_attempts(store: Store) -> list[AttemptRecord]:
    """Read all the attempts, the oldest first."""
    return list(newest_first(store))[::-1]
