"""One thread that does a run's storage work, in the order given."""

import queue
import threading
from collections.abc import Callable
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


def _carry_out(job: Callable[[], _T], future: Future[_T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)
