"""Turns the operating system's errors into ours."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from restpoint._errors import NotFoundError, StorageError

UNSUPPORTED = frozenset({errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EXDEV})
"""How mounts say that they lack an operation."""


@contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            raise NotFoundError(f"There is no file {path}.") from error
        cause = error.strerror or str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"the disk is full ({cause})"
        raise StorageError(f"Could not {action} {path}: {cause}.") from error
