"""Reads many byte ranges at once: in file order, each block once, on several threads, in bounded memory."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from restpoint._format.blobs import Blob, aligned_buffer
from restpoint._progress import ProgressCallback, no_progress
from restpoint._threads import for_each

_WINDOW = 4 << 20
_REMOTE_WINDOW = 16 << 20
_GAP = 64 << 10


class Span(NamedTuple):
    """A range of a file, and who gets it once it is checked. The bytes are valid only during the call."""

    blob: Blob
    start: int
    stop: int
    deliver: Callable[[memoryview], None]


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
                scratch.buffer = (allocate or aligned_buffer)(room)
            buffer = scratch.buffer[:length]
            blob.fetch(window.start, buffer)
        for span in window.spans:
            span.deliver(buffer[span.start - window.start : span.stop - window.start])
        on_progress(sum(span.stop - span.start for span in window.spans))

    remote = any(window.spans[0].blob.remote for window in windows)
    for_each(load, windows, threads=8 if remote else 4)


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
        for span in sorted(its_spans, key=lambda span: span.start):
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
