"""Writes one large file with several requests in flight. NFS, Lustre and arrays give one stream only a share."""

import errno
import os
import queue
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain

from restpoint._stores import files
from restpoint._stores.faults import UNSUPPORTED
from restpoint._stores.files import File
from restpoint._threads import map_ahead

LEAST_SIZE = 16 << 20
"""A smaller file is not worth the threads and the second fsync."""
_STREAMS = 8
_UNIT = 1 << 20
"""Requests meet only at multiples of this, so that no page of any size is shared by two."""
_MOST_UNITS = 8
_REFUSALS = UNSUPPORTED | {errno.ESPIPE, errno.EBUSY, errno.EACCES}
"""How a mount refuses a seek, or a second descriptor for a file that is being written."""


class _InOrderOnlyError(Exception):
    """The mount takes a file only from its first byte to its last."""


def write_file(path: str, size: int, chunks: Iterable[bytes | memoryview], *, transient: bool, allocate: bool) -> None:
    """Write a file and fsync it. Every chunk but the last must be a whole number of MiB.

    The file's start is written last, once the rest is durable. So a crash leaves a file that no loader accepts, and
    not one of the full size with holes. With `allocate`, the file gets its blocks first.
    """
    rest = (memoryview(chunk) for chunk in chunks)
    first = next(rest)
    try:
        with files.create(path) as file:
            start = bytes(first[:_UNIT])
            with ExitStack() as stack:
                idle: queue.SimpleQueue[File] = queue.SimpleQueue()
                try:
                    # Each stream has its own descriptor, since direct I/O is switched for a descriptor as a whole.
                    for _ in range(_STREAMS):
                        idle.put(stack.enter_context(File(path, os.O_WRONLY)))
                    if allocate:
                        file.allocate(size)
                    _send(idle, (_UNIT, first[_UNIT : 2 * _UNIT]))  # It finds out, while the first chunk is at hand.
                except OSError as error:
                    if error.errno in _REFUSALS:
                        raise _InOrderOnlyError from error
                    raise
                batches = _requests(chain([first[2 * _UNIT :]], rest), min(len(first), 2 * _UNIT))
                # A transient chunk must be written whole before the next one is asked for.
                for requests in batches if transient else [chain.from_iterable(batches)]:
                    for _ in map_ahead(lambda request: _send(idle, request), requests, ahead=_STREAMS):
                        pass
            file.sync()
            file.write(memoryview(start), 0)
            file.sync()
    except _InOrderOnlyError:
        files.write_file(path, chain([first], rest))


def _requests(chunks: Iterable[memoryview], position: int) -> Iterator[Iterable[tuple[int, memoryview]]]:
    """Cut each chunk into requests, each with its position in the file."""
    for chunk in chunks:
        step = _UNIT * max(1, min(_MOST_UNITS, -(-len(chunk) // (_UNIT * _STREAMS))))
        yield [(position + at, chunk[at : at + step]) for at in range(0, len(chunk), step)]
        position += len(chunk)


def _send(idle: queue.SimpleQueue[File], request: tuple[int, memoryview]) -> None:
    file = idle.get()
    try:
        file.write_at(*request)
    finally:
        idle.put(file)
