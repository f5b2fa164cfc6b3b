"""Pins and unpins a checkpoint, from any process."""

import msgspec

from restpoint._errors import CheckpointError, NotFoundError, UsageError
from restpoint._format.blobs import checksum
from restpoint._format.reader import Reader
from restpoint._log import listed, log
from restpoint._native.attempts import newest_first
from restpoint._native.protection import PROTECTION, Pin, confirm_protected, pins_on, read_pins
from restpoint._native.reader import NativeReader
from restpoint._stores import Store

_LONGEST_NAME = 200


def in_its_run(reader: Reader, action: str) -> tuple[NativeReader, Store]:
    """Give a checkpoint and the folder of the run that it lies in, or raise. `action` completes "it cannot be"."""
    if isinstance(reader, NativeReader) and reader.summary.run is not None and reader.traits.restores_directly:
        for folder in (reader.store, reader.store.resolved()):  # It may have been opened through a link.
            if next(newest_first(run := folder.split()[0]), None) is not None:
                return reader, run
    raise CheckpointError(
        f"{reader.location} does not lie in a run that restpoint wrote, so it cannot be {action}. restpoint neither "
        "prunes nor ranks it."
    )


def pin(reader: Reader, name: str) -> None:
    """Keep a checkpoint as it is, under a name. A name that another checkpoint has moves to this one."""
    _check_name(name)
    checkpoint, run = in_its_run(reader, "pinned")
    summary = checkpoint.summary
    # The name goes in the file, since storage differs in the characters and the case that a key may have.
    digest = checksum(f"{summary.time} {name}".encode())
    key = f"{PROTECTION}/pin-{digest}-{summary.generation}-{summary.sequence}.json"
    # Only pins that were there before this one give way. Else two that are set at once would remove each other.
    before = read_pins(run)
    is_new = run.publish(key, msgspec.json.encode(Pin(name, summary.identity, checkpoint.name)))
    try:
        fresh = confirm_protected(checkpoint)
    except CheckpointError:
        if is_new:
            run.delete(key)
        raise
    if fresh.stripped:
        log.warning("%s is pinned, but it keeps only weights: its training state was stripped before.", fresh.name)
    for other, earlier in before.items():
        if earlier.name == name and other != key:
            run.delete(other)
            log.info("The pin %s has moved from %s to %s.", name, earlier.folder, fresh.name)
    run.sync([PROTECTION])


def unpin(run: Store, name: str, reader: Reader | None = None) -> str:
    """Remove a pin, and return the name of its checkpoint. With `reader`, the pin must be that checkpoint's."""
    _check_name(name)
    pins = read_pins(run)
    named = {key: each for key, each in pins.items() if each.name == name}
    if not named:
        raise no_such_pin(run.location, name, [each.name for each in pins.values()])
    folder = [*named.values()][-1].folder
    if reader is not None and reader.summary is not None and not pins_on(named.values(), reader.summary.identity):
        raise NotFoundError(f"The pin {name!r} is on {folder}, not on {reader.location}. Nothing was changed.")
    for key in named:
        run.delete(key)
    run.sync([PROTECTION])
    return folder


def no_such_pin(run: str, name: str, known: list[str]) -> NotFoundError:
    """Make the error for a name that a run has not pinned."""
    others = f"Its pins are: {listed(sorted(set(known)), 20)}." if known else "It has no pins."
    return NotFoundError(f"{run} has no pin called {name!r}. {others}")


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A pin's name must be text; got {name!r}.")
    if "/" in name or "\\" in name:
        raise UsageError(f"A pin's name cannot have a slash in it; got {name!r}.")
    if not (name and name.isprintable() and name == name.strip() and len(name) <= _LONGEST_NAME):
        raise UsageError(
            f"A pin's name must be 1 to {_LONGEST_NAME} printable characters, with no space at either end; "
            f"got {name!r:.300}."
        )
