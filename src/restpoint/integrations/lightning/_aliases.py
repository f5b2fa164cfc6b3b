"""A folder of checkpoints, and the `.ckpt` files that name them.

Lightning gives one state several names (the best, and the last), and replaces `last.ckpt` again and again. So a
name is a small file, written whole once its checkpoint is durable, and a checkpoint goes with its last name.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from restpoint._errors import DamagedError, NotFoundError
from restpoint._native.directory import RunDirectory
from restpoint._native.retention import Candidate, RetentionDecision
from restpoint._native.scan import step_in_name
from restpoint._run import drilling
from restpoint._stores import Store

_START = b'{"restpoint":'
_MOST_BYTES = 4096


class Pointer(msgspec.Struct, omit_defaults=True):
    restpoint: str
    """The checkpoint's folder, beside this file."""
    note: str = ""
    last_of: str | None = None
    """The ModelCheckpoint whose `last_model_path` this is. It set that only after the checkpoint was taken."""


def read_name(store: Store, key: str) -> Pointer | None:
    """None for a file of any other kind."""
    data = store.read(key, 0, _MOST_BYTES)
    if not data.startswith(_START):
        return None
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        name = msgspec.json.decode(data, type=Pointer)
        if step_in_name(name.restpoint) is not None:
            return name
    raise DamagedError(
        f"{store.locate(key)} is damaged: it should name a checkpoint-N folder beside it. Those are not affected, and "
        f"can be loaded by their own paths. To list them: restpoint ls {store.location}"
    )


class AliasDirectory:
    """Holds the folder's claim until it is closed."""

    def __init__(self, store: Store, step: int, resumed_from: str | None) -> None:
        self.store = store
        self.directory = RunDirectory(store)
        self._let_go: set[str] = set()
        try:
            self.directory.begin(step, resumed_from, None, 1)
        except BaseException:
            self.directory.close()
            raise

    def name(self, key: str, folder: str, last_of: str | None = None) -> None:
        self._note_old(key)
        note = f"The checkpoint is the folder {folder}, beside this file. Copy that, not this."
        self.directory.confirm()
        self.store.publish(key, msgspec.json.encode(Pointer(folder, note, last_of)) + b"\n", replace=True)
        self._tidy()

    def unname(self, key: str) -> None:
        self._note_old(key)
        self.directory.confirm()
        self.store.delete(key)
        self.store.sync([""])
        self._tidy()

    def _note_old(self, key: str) -> None:
        with suppress(NotFoundError, DamagedError):
            if name := read_name(self.store, key):
                self._let_go.add(name.restpoint)

    def _tidy(self) -> None:
        """Only a checkpoint whose name we took away can go: one that never had a name may be the user's own."""
        if not self._let_go or drilling.keeps_everything():
            return
        for key, size in self.store.list().files.items():
            with suppress(NotFoundError, DamagedError):
                if size <= _MOST_BYTES and (name := read_name(self.store, key)):
                    self._let_go.discard(name.restpoint)
        self._let_go &= {verdict.name for verdict in self.directory.prune(self._judge) if verdict.action == "keep"}

    def _judge(self, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
        return [RetentionDecision(c.name, "delete" if c.name in self._let_go else "keep", ()) for c in candidates]
