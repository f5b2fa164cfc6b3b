"""The `.ckpt` pointer file, which stands for a checkpoint folder beside it. Lightning wants a file for each name."""

import re
from contextlib import suppress

import msgspec

from restpoint._errors import DamagedError, MismatchError, NotFoundError
from restpoint._format.manifest import Summary
from restpoint._native.reader import NativeReader
from restpoint._stores import Store

POINTER_LIMIT = 4096
"""No pointer file has more bytes than this."""

_START = b'{"restpoint":'
_FOLDER_NAME = r"\w[\w.-]*"
_FIRST_FIELD = re.compile(rb'\{"restpoint": ?"(%b)"' % _FOLDER_NAME.encode())


class Pointer(msgspec.Struct, omit_defaults=True):
    """The content of a pointer file."""

    folder: str = msgspec.field(name="restpoint")
    """The name of the checkpoint's folder, beside this file."""
    note: str = ""
    """A sentence for whoever opens the file."""
    last_of: str | None = None
    """The ModelCheckpoint whose `last_model_path` this is. It set that only after the checkpoint was taken."""
    identity: str | None = None
    """Which checkpoint that is, since every run has folders of the same names. Release 0.1.0 does not write it."""


def identity_of(summary: Summary) -> str:
    """Give the text that tells a checkpoint from every other, and that its copies share."""
    return f"{summary.run}/{summary.generation}/{summary.sequence}"


def encode_pointer(folder: str, last_of: str | None = None, identity: str | None = None) -> bytes:
    """Give the bytes of a pointer file that names `folder`."""
    note = f"The checkpoint is the folder {folder}, beside this file. Copy that, not this."
    return msgspec.json.encode(Pointer(folder, note, last_of, identity)) + b"\n"


def read_pointer(store: Store, key: str) -> Pointer | None:
    """Read a pointer file. Return None for a file of any other kind, and raise DamagedError if it names no folder."""
    data = store.read(key, 0, POINTER_LIMIT)
    if not data.startswith(_START):
        return None
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pointer = msgspec.json.decode(data, type=Pointer)
        if re.fullmatch(_FOLDER_NAME, pointer.folder, re.ASCII):
            return pointer
    if first := _FIRST_FIELD.match(data):  # Its closing quote shows that the name is whole, whatever follows.
        return Pointer(first[1].decode())
    raise DamagedError(
        f"{store.locate(key)} is damaged: it should name a checkpoint-N folder beside it. Those are not affected, and "
        f"can be loaded by their own paths. To list them: restpoint ls {store.location}"
    )


def checkpoint_named_by(store: Store, key: str, pointer: Pointer) -> NativeReader:
    """Open the checkpoint that the pointer file `key` was written for, and never another that has its name."""
    folder = store.child(pointer.folder)
    if not (listing := folder.list()).files:
        raise NotFoundError(
            f"{store.locate(key)} only names its checkpoint, the folder {pointer.folder}, which is not beside it."
        )
    reader = NativeReader(folder, listing)
    if pointer.identity not in (None, identity_of(reader.summary)):
        raise MismatchError(
            f"{store.locate(key)} holds no weights, and was written for another {pointer.folder} than the one beside "
            "it. It was copied here without its folder, or that folder was replaced. Use it where its own folder "
            f"lies. To load the one that is here, name it: {folder.location}"
        )
    return reader
