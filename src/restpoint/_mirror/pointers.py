"""Carries Lightning's `.ckpt` pointer files between a folder and its mirror. They also say what the mirror keeps."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from restpoint._errors import DamagedError, NotFoundError
from restpoint._format.manifest import CheckpointId, Summary
from restpoint._native.directory import RunDirectory
from restpoint._native.pointer import POINTER_LIMIT, encode_pointer, identity_of, read_pointer
from restpoint._native.retention import (
    Candidate,
    Policy,
    ReasonKind,
    RetentionAction,
    RetentionDecision,
    kept_because,
)


class PointerTarget(NamedTuple):
    """What a pointer file means, whatever its checkpoint's folder is called in either place."""

    checkpoint: CheckpointId
    last_of: str | None


Pointers = Mapping[str, PointerTarget]
"""The pointer files of a folder, by name."""


def read_pointers(directory: RunDirectory) -> dict[str, PointerTarget]:
    """Read the pointer files that name one of a folder's own checkpoints."""
    summaries = {reader.name: reader.summary for reader in directory.run_index.managed}
    pointers = {}
    for key, size in directory.store.list().files.items():
        with suppress(NotFoundError, DamagedError):  # Loading such a file reports it.
            pointer = read_pointer(directory.store, key) if size <= POINTER_LIMIT and key[0] != "." else None
            summary = summaries.get(pointer.folder) if pointer else None
            if pointer and summary and pointer.identity in (None, identity_of(summary)):
                pointers[key] = PointerTarget(summary.identity, pointer.last_of)
    return pointers


def write_pointer(directory: RunDirectory, key: str, summary: Summary, last_of: str | None) -> None:
    """Point a file at one of the folder's checkpoints."""
    directory.confirm()
    directory.store.publish(key, encode_pointer(summary.folder, last_of, identity_of(summary)), replace=True)


def keep_named(folders: Collection[str]) -> Policy:
    """Make the rules that keep these folders. Like all rules, they never delete the newest checkpoint."""

    def decide(candidates: Sequence[Candidate]) -> list[RetentionDecision]:
        return [
            kept_because(each.name, ReasonKind.POLICY, "a pointer file names it")
            if each.name in folders
            else RetentionDecision(each.name, RetentionAction.DELETE, ())
            for each in candidates
        ]

    return decide


class MirroredPointers:
    """Gives a mirror the pointers that the run's folder had when the mirror's newest checkpoint was the newest there.

    The folder's present pointers would not do: a mirror that is always one save behind would never get `last.ckpt`.
    """

    def __init__(self, mirror: RunDirectory) -> None:
        self._mirror = mirror
        self._there: dict[str, PointerTarget] | None = None

    def forget(self) -> None:
        """Read the mirror's pointers afresh next time, after a failure."""
        self._there = None

    def update(self, history: Mapping[CheckpointId, Pointers], *, caught_up: bool) -> Policy:
        """Write the pointers whose checkpoints are whole there, and return the rules that keep what they then name."""
        if self._there is None:
            self._there = read_pointers(self._mirror)
        whole = {each.summary.identity: each.summary for each in self._mirror.run_index.managed if not each.damage}
        newest = max((checkpoint for checkpoint in history if checkpoint in whole), default=None)
        wanted = self._there if newest is None else history[newest]
        for key, target in wanted.items():
            if target.checkpoint in whole and self._there.get(key) != target:
                write_pointer(self._mirror, key, whole[target.checkpoint], target.last_of)
                self._there[key] = target
        # A name goes only once those that have replaced it are there, as a better checkpoint's replaces the best's.
        if caught_up or all(target.checkpoint in whole for target in wanted.values()):
            for key in self._there.keys() - wanted.keys():
                self._mirror.confirm()
                self._mirror.store.delete(key)
                self._mirror.store.sync([""])
                del self._there[key]
        named = {target.checkpoint for target in self._there.values()}
        return keep_named({summary.folder for checkpoint, summary in whole.items() if checkpoint in named})
