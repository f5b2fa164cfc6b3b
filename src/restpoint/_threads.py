"""Threads for storage work. All are daemons, so that a second Ctrl-C need not wait for a disk that hangs."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


class Background:
    """One thread that runs jobs in the order in which they were submitted."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = _start(self._serve)

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._jobs.put((job, future))
        return future

    def is_current(self) -> bool:
        """Tell whether the caller is running on this thread."""
        return threading.current_thread() is self._thread

    def close(self, timeout: float | None = None) -> None:
        """Stop the thread after the jobs that were submitted, and wait up to `timeout` seconds for that."""
        self._jobs.put(None)
        self._thread.join(timeout)

    def _serve(self) -> None:
        while (work := self._jobs.get()) is not None:
            _run_job(*work)
            del work  # A job may hold large buffers, which must not live until the next one comes.


def cores_per_rank(local_ranks: int) -> int:
    """Count the cores that fall to this process: its share of the host's, unless it is bound to fewer."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(1, min(allowed, cores // local_ranks))


def on_thread(job: Callable[[], _T]) -> Future[_T]:
    """Run one job on a new thread."""
    future: Future[_T] = Future()
    _start(lambda: _run_job(job, future))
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

    helpers = [_start(serve) for _ in range(min(threads, len(items)) - 1)]
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


def map_ahead(function: Callable[[_T], _R], items: Iterable[_T], *, ahead: int) -> Generator[_R, None, None]:
    """Yield `function(item)` for each item in order, while up to `ahead` results are computed on other threads."""
    workers: list[Background] = []
    pending: deque[Future[_R]] = deque()
    try:
        for number, item in enumerate(items):
            if len(workers) < ahead:
                workers.append(Background())
            pending.append(workers[number % ahead].submit(partial(function, item)))
            if len(pending) == ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for worker in workers:
            worker.close()


def _start(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="restpoint", daemon=True)
    thread.start()
    return thread


def _run_job(job: Callable[[], _T], future: Future[_T]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)
