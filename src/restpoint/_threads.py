"""Threads for storage work. All are daemons, so that a second Ctrl-C need not wait for a disk that hangs."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


class Background:
    """A daemon, unlike an executor's thread, so that a second Ctrl-C need not wait for a disk that hangs."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="restpoint", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._jobs.put((job, future))
        return future

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self, timeout: float | None = None) -> None:
        self._jobs.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while (work := self._jobs.get()) is not None:
            _carry_out(*work)
            del work


def on_thread(job: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()
    threading.Thread(target=_carry_out, args=(job, future), name="restpoint", daemon=True).start()
    return future


def for_each(work: Callable[[_T], object], items: Sequence[_T], *, threads: int) -> None:
    """Work through the items in order, on this thread and a few more. The first error stops all, and is raised."""
    waiting = iter(items)
    errors: list[BaseException] = []

    def serve() -> None:
        try:
            for item in waiting:
                if errors:
                    return
                work(item)
        except BaseException as error:
            errors.append(error)

    helpers = [
        threading.Thread(target=serve, name="restpoint", daemon=True) for _ in range(min(threads, len(items)) - 1)
    ]
    for helper in helpers:
        helper.start()
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def _carry_out(job: Callable[[], _T], future: Future[_T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)
