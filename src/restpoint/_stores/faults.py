"""Turns the operating system's errors into ours."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from restpoint._errors import AccessDeniedError, DiskFullError, NotFoundError, StorageError
from restpoint._log import log

UNSUPPORTED = frozenset({errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EXDEV})
"""How mounts say that they lack an operation."""
FULL = frozenset({errno.ENOSPC, errno.EDQUOT})


class _SourceError(Exception):
    """Carries an OSError that is not the store's own past `reporting`."""


def passing_through(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    try:
        yield from chunks
    except OSError as error:
        raise _SourceError(error) from None


@contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except _SourceError as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    except OSError as error:
        if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
            raise NotFoundError(f"There is no file {path}.") from error
        cause = error.strerror or str(error)
        if error.errno in FULL:
            raise DiskFullError(f"Could not {action} {path}: the disk is full ({cause}).") from error
        kind = AccessDeniedError if isinstance(error, PermissionError) else StorageError
        raise kind(f"Could not {action} {path}: {cause}.") from error


@contextmanager
def passing_if_full() -> Iterator[None]:
    """Do without a further lock whose file a full disk cannot hold. Nobody else has it, and `prune` must get in."""
    try:
        yield
    except DiskFullError as error:
        log.warning("%s Going on without one of its lock files.", error)
