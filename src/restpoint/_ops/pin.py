"""Pins and unpins the checkpoint at a location."""

from dataclasses import dataclass

from restpoint._foreign.locate import Step, find, open_reader
from restpoint._native import pins
from restpoint._stores import Location


@dataclass(frozen=True)
class PinResult:
    """A pin that was set or removed. The fields are the keys of `pin --json` and `unpin --json`."""

    name: str
    checkpoint: str
    """The name of its folder."""


def pin(location: Location, name: str, *, step: Step = None) -> PinResult:
    """Pin a checkpoint, or the one of a run that `step` chooses."""
    reader = open_reader(location, step=step)
    pins.pin(reader, name)
    return PinResult(name, reader.name)


def unpin(location: Location, name: str) -> PinResult:
    """Remove a pin from a run, or from one checkpoint."""
    found = find(location)
    if found.run_index is not None and found.run_index.run is not None:
        return PinResult(name, pins.unpin(found.run_index.store, name))
    reader, run = pins.in_its_run(found.pick(), "unpinned")
    return PinResult(name, pins.unpin(run, name, reader))
