"""Makes the local disk behave as NFS or Lustre does: each stream has a ceiling that is far below the server's."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def each_stream_at(bytes_per_second: float) -> Iterator[None]:
    """Make every read and write call of this process last as long as its bytes take at this rate."""

    def paced(call: Callable[..., int]) -> Callable[..., int]:
        def slowly(*args: object) -> int:
            start = time.perf_counter()
            count = call(*args)
            time.sleep(max(0.0, start + count / bytes_per_second - time.perf_counter()))
            return count

        return slowly

    with ExitStack() as stack:
        for name in ("write", "pwrite", "preadv"):
            stack.enter_context(mock.patch.object(os, name, paced(getattr(os, name))))
        yield
