"""Feeds an upload from another thread."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np


def copies_of(chunks: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """Copy each chunk, into the memory of an earlier copy once nothing refers to that.

    `bytes` would take new pages each time, which is slower than the copy, and would hold the GIL throughout.
    """
    free: list[memoryview] = []
    for chunk in chunks:
        source = np.frombuffer(chunk, np.uint8)
        memory = free.pop() if free else None
        if memory is None or len(memory) < len(source):
            memory = np.empty_like(source).data
        copy = np.frombuffer(memory, np.uint8, len(source))
        np.copyto(copy, source)
        weakref.finalize(copy, free.append, memory)
        yield copy.data


def send_in_parts(upload: Callable[[Iterator[bytes | memoryview]], None], chunks: Iterable[bytes | memoryview]) -> None:
    """Run `upload` on a thread of its own, and hand it the chunks from this one. An error of either is raised.

    obstore cannot be called again from inside the iterator that it reads, and the chunks of a copy do that.
    """
    handover: queue.Queue[bytes | memoryview | BaseException | None] = queue.Queue(1)
    errors: list[BaseException] = []
    ended = threading.Event()

    def received() -> Iterator[bytes | memoryview]:
        while not ended.is_set():
            item = handover.get()
            if item is not None and not isinstance(item, BaseException):
                yield item
                continue
            ended.set()
            if item is not None:
                raise item

    def send() -> None:
        try:
            upload(received())
        except BaseException as error:
            errors.append(error)
            while not ended.is_set():  # The other thread must never block on a full queue.
                if not isinstance(handover.get(), bytes | memoryview):
                    ended.set()

    sender = threading.Thread(target=send, name="restpoint-upload", daemon=True)
    sender.start()
    ending: BaseException | None = InterruptedError("the source of the data failed")
    try:
        for chunk in chunks:
            if errors:
                break
            handover.put(memoryview(chunk))
        ending = None
    finally:
        handover.put(ending)
        sender.join()
    if errors:
        raise errors[0]
