"""Reads many byte ranges at once: in file order, each block once, on several threads, in bounded memory."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from operator import attrgetter
from typing import NamedTuple

from restpoint._format.blobs import Blob, aligned_buffer
from restpoint._progress import ProgressCallback, no_progress
from restpoint._threads import for_each

_WINDOW = 4 << 20
_REMOTE_WINDOW = 16 << 20
_GAP = 64 << 10
_STREAMS = min(16, max(8, os.cpu_count() or 0))
"""How many reads are in flight. NFS, Lustre and buckets give each one only a part of what they can deliver."""
_MISALIGNMENT = 64


class Span(NamedTuple):
    """A range of a file, and who gets it once it is checked. The bytes are valid only during the call."""

    blob: Blob
    start: int
    stop: int
    deliver: Callable[[memoryview], None]
    shared: bool = False
    """Whether other processes on this host read it too, so that the page cache saves them the trip to storage."""


class _Window(NamedTuple):
    start: int
    stop: int
    spans: list[Span]


def load_spans(
    spans: Iterable[Span],
    *,
    on_progress: ProgressCallback = no_progress,
    allocate: Callable[[int], memoryview] | None = None,
) -> None:
    """Read the spans and deliver each. With `allocate`, the bytes are delivered from memory that it gives."""
    windows = list(_windows(spans))
    room = max((window.stop - window.start for window in windows), default=0)
    scratch = threading.local()

    def load(window: _Window) -> None:
        blob, length = window.spans[0].blob, window.stop - window.start
        if allocate or (buffer := blob.borrow(window.start, length)) is None:
            if not hasattr(scratch, "buffer"):
                scratch.buffer = (allocate or aligned_buffer)(room + _MISALIGNMENT)
            # A store bypasses the page cache only for a buffer that starts on a page.
            buffer = scratch.buffer[_MISALIGNMENT * any(span.shared for span in window.spans) :][:length]
            blob.fetch(window.start, buffer)
        first, count = window.start, 0
        for _, start, stop, deliver, _ in window.spans:
            deliver(buffer[start - first : stop - first])
            count += stop - start
        on_progress(count)

    with ExitStack() as stack:
        for source in {window.spans[0].blob.source for window in windows}:
            if keeping_open := getattr(source, "keeping_files_open", None):
                stack.enter_context(keeping_open())
        for_each(load, windows, threads=_STREAMS)


def whole_file(blob: Blob) -> Iterator[Span]:
    """Yield spans that read, and so check, every byte of a file."""
    for start in range(0, blob.size, blob.block):
        yield Span(blob, start, min(blob.size, start + blob.block), lambda data: None)


def _windows(spans: Iterable[Span]) -> Iterator[_Window]:
    """Group the spans of each file into reads of a few megabytes, bridging small gaps."""
    by_blob: dict[Blob, list[Span]] = defaultdict(list)
    for span in spans:
        by_blob[span.blob].append(span)
    for blob, its_spans in by_blob.items():
        most = _REMOTE_WINDOW if blob.remote else _WINDOW
        current: _Window | None = None
        for span in sorted(its_spans, key=attrgetter("start")):
            if current and span.stop <= current.stop:
                current.spans.append(span)
                continue
            if span.stop > blob.size:
                raise blob.damaged(f"is cut off: it has {blob.size:,} bytes, and needs at least {span.stop:,}")
            start, stop = blob.window(span.start, span.stop)
            if current and start <= current.stop + _GAP and stop <= max(current.stop, current.start + most):
                current.spans.append(span)
                current = current._replace(stop=max(stop, current.stop))
                continue
            if current:
                yield current
            current = _Window(start, stop, [span])
        if current:
            yield current
