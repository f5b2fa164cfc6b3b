"""A folder of checkpoints, and the `.ckpt` pointer files that name them.

Lightning gives one state several names (the best and the last), and replaces `last.ckpt` again and again. So each name
is a small pointer file, written once its checkpoint is durable, and a checkpoint is deleted with its last pointer.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from restpoint._errors import DamagedError, MismatchError, NotFoundError
from restpoint._format.manifest import Summary
from restpoint._native.pointer import POINTER_LIMIT, checkpoint_named_by, encode_pointer, identity_of, read_pointer
from restpoint._native.retention import Candidate, RetentionAction, RetentionDecision
from restpoint._run.checkpointer import Checkpointer
from restpoint._stores import Store


class AliasDirectory:
    """Holds the Checkpointer of one folder. `link` and `unlink` run on its background thread."""

    def __init__(self, store: Store, options: Mapping[str, Any], kept: Collection[str]) -> None:
        """`options` are the Checkpointer's, and `kept` has the locations of checkpoints that are never deleted."""
        self.store = store
        self.checkpointer = Checkpointer(store, **options)
        self._kept = kept
        self._unlinked: set[str] = set()
        """The checkpoints that have lost a pointer."""

    def link(self, key: str, target: Summary, last_of: str | None = None) -> None:
        """Point the file `key` at a checkpoint, and delete the one that it named if no other pointer does."""
        self._note_target(key)
        self.checkpointer.confirm_lock()
        self.store.publish(key, encode_pointer(target.folder, last_of, identity_of(target)), replace=True)
        self.checkpointer.pointers_changed()
        self._delete_unlinked()

    def unlink(self, key: str) -> None:
        """Delete the file `key`, and its checkpoint if no other pointer names it."""
        self._note_target(key)
        self.checkpointer.confirm_lock()
        self.store.delete(key)
        self.store.sync([""])
        self.checkpointer.pointers_changed()
        self._delete_unlinked()

    def _note_target(self, key: str) -> None:
        # A pointer that was copied in from elsewhere is no claim on the checkpoint here that has the same name.
        with suppress(NotFoundError, DamagedError, MismatchError):
            if pointer := read_pointer(self.store, key):
                reader = checkpoint_named_by(self.store, key, pointer)
                if reader.location not in self._kept:
                    self._unlinked.add(pointer.folder)

    def _target_of(self, key: str) -> str | None:
        with suppress(NotFoundError, DamagedError):
            if pointer := read_pointer(self.store, key):
                return pointer.folder
        return None

    def _delete_unlinked(self) -> None:
        """Delete only checkpoints whose pointer we took away: one that never had a pointer may be the user's own."""
        if self._unlinked:
            small = [key for key, size in self.store.list().files.items() if size <= POINTER_LIMIT]
            self._unlinked -= set(map(self._target_of, small))
            self._unlinked &= set(self.checkpointer.prune(self._retention))

    def _retention(self, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
        actions = dict.fromkeys(self._unlinked, RetentionAction.DELETE)
        return [RetentionDecision(c.name, actions.get(c.name, RetentionAction.KEEP), ()) for c in candidates]
