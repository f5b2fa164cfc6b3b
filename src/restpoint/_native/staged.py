"""A folder transaction that is made in a hidden sibling, and takes the folder's place in one step."""

import os
from collections.abc import Callable, Collection

from restpoint._errors import StorageError
from restpoint._format.manifest import MANIFEST
from restpoint._native.folders import Marker
from restpoint._native.locks import FolderLock
from restpoint._native.transaction import FolderTransaction
from restpoint._stores import Store


class StagedTransaction(FolderTransaction):
    """Fills a staging directory beside the target, and then moves it there. It can replace what the target holds.

    The staging directory's name does the marker's job: all that is in it is restpoint's to delete.
    """

    def __init__(
        self,
        target: Store,
        lock: FolderLock,
        marker: Marker,
        replaced: Collection[str],
        before_swap: Callable[[], object],
    ) -> None:
        """`replaced` are the target's keys that go. Its other files are the user's, and are carried over."""
        self._target = target
        self._parent, self._name = target.split()
        self._staging = f".{self._name}.restpoint-export"
        self._replaced = replaced
        self._before_swap = before_swap
        super().__init__(self._parent.child(self._staging), lock, marker)
        self._location = target.location

    def begin(self, *, reuse: bool = False) -> None:
        """Clear away the staging directory that an earlier writer left."""
        self._discard()

    def commit(self, manifest: bytes | None, name: str = MANIFEST, *, read_back: bool = False) -> None:
        """Finish the staging directory, and move it into place. `abort` then deletes what it has replaced."""
        self._sync()
        self._require_files(manifest)
        if manifest is not None:
            self._publish(name, manifest, read_back=read_back)
        self.lock.check()
        if self.lock.inside:
            self._swap()
        else:
            self._rename()

    def _rename(self) -> None:
        try:
            self._parent.move_folder(self._staging, self._name)
        except StorageError as error:
            # The rename replaces only an empty folder, which is what keeps out a writer that has come since.
            listing = self._target.list()
            if (listing.files or listing.folders) and self._staging in self._parent.list().folders:
                raise self._taken_over() from error
            raise

    def _swap(self) -> None:
        self._before_swap()
        # The lock files are linked too, so the locks hold across the swap.
        self._parent.link_tree(self._name, self._staging, skip=self._replaced)
        works_inside = _working_folder() == self._target.location
        self._parent.move_folder(self._staging, self._name, exchange=True)
        if works_inside:  # Else the process would be left in the old folder, which is about to be deleted.
            os.chdir(self._target.location)
        self._parent.link_tree(self._staging, self._name, skip=self._replaced)  # Whatever the user added meanwhile.

    def _discard(self) -> None:
        self._parent.remove_tree(self._staging)


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None
