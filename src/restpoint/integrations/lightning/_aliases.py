"""A folder of checkpoints, and the `.ckpt` pointer files that name them.

Lightning gives one state several names (the best and the last), and replaces `last.ckpt` again and again. So each name
is a small pointer file, written once its checkpoint is durable, and a checkpoint is deleted with its last pointer.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from restpoint._api import Checkpoint
from restpoint._errors import DamagedError, NotFoundError
from restpoint._native.pointer import POINTER_LIMIT, encode_pointer, read_pointer
from restpoint._native.retention import Candidate, RetentionAction, RetentionDecision
from restpoint._run.checkpointer import Checkpointer
from restpoint._stores import Store


class AliasDirectory:
    """Holds the Checkpointer of one folder. `link` and `unlink` run on its background thread."""

    def __init__(self, store: Store, on_commit: Callable[[Checkpoint], None]) -> None:
        self.store = store
        self.checkpointer = Checkpointer(store, on_commit=on_commit)
        self._unlinked: set[str] = set()
        """The checkpoints that have lost a pointer."""

    def link(self, key: str, folder: str, last_of: str | None = None) -> None:
        """Point the file `key` at a checkpoint, and delete the one that it named if no other pointer does."""
        self._note_target(key)
        self.checkpointer.confirm_lock()
        self.store.publish(key, encode_pointer(folder, last_of), replace=True)
        self._delete_unlinked()

    def unlink(self, key: str) -> None:
        """Delete the file `key`, and its checkpoint if no other pointer names it."""
        self._note_target(key)
        self.checkpointer.confirm_lock()
        self.store.delete(key)
        self.store.sync([""])
        self._delete_unlinked()

    def _note_target(self, key: str) -> None:
        if (folder := self._target_of(key)) is not None:
            self._unlinked.add(folder)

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
