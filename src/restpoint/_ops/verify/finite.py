"""Finds the tensors that hold NaN or Inf, in the same pass over the bytes that tests the checksums."""

import math
import re
from collections.abc import Iterable, Iterator

import numpy as np

from restpoint._format.blobs import Blob
from restpoint._format.dtypes import COMPONENT, Array, DType, all_finite
from restpoint._format.integrity import Check
from restpoint._format.reader import StoredEntry
from restpoint._format.spans import Span
from restpoint._format.tensors import Region, Sink, StoredChunk, StoredTensor, chunk_spans
from restpoint._log import listed

# Other tools' files do not say which tensors are buffers. These names start at infinity, or stay there.
_MAY_BE_INFINITE = re.compile(
    r"(^|[._])(masks?|best|min|max|lowest|highest)(_[^.]*)?$|(attn|attention)[._]bias$|masked_bias$"
)


class _TensorScan(Sink):
    """Looks at one tensor's values as they are read, and keeps none of them."""

    flat = True

    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self.nan = self.infinite = False
        self.only_masks = True
        """Whether every block with an infinity holds nothing but zero and minus infinity."""

    def put(self, where: slice | tuple[slice, ...], bits: Array) -> None:
        bits = np.ascontiguousarray(bits)
        if all_finite(bits, self._dtype):
            return
        if not all_finite(bits, self._dtype, allow_infinity=True):
            self.nan = True
            return
        self.infinite = True
        values = bits.reshape(-1).view(COMPONENT.get(self._dtype.code, self._dtype).numpy)
        if not ((values == 0) | (values == -math.inf)).all():
            self.only_masks = False


class FiniteScan:
    """The `Inspection` that searches a checkpoint's entries for NaN and Inf."""

    def __init__(self, entries: Iterable[StoredEntry], *, buffers_known: bool) -> None:
        self._entries = list(entries)
        self._buffers_known = buffers_known
        tensors = {tensor for entry in self._entries for tensor in entry.tensors.values()}
        self._scans = {t: _TensorScan(t.dtype) for t in tensors if t.dtype.kind in ("float", "complex") and t.count}
        self._chunks: dict[Blob, list[tuple[StoredChunk, StoredTensor]]] = {}
        for tensor in tensors:
            for chunk in tensor.chunks if tensor.count else ():
                self._chunks.setdefault(chunk.blob, []).append((chunk, tensor))

    @property
    def blobs(self) -> list[Blob]:
        """The files in which the tensors lie."""
        return list(self._chunks)

    def spans(self, blob: Blob) -> Iterator[Span]:
        """Give the reads of one file that feed the search."""
        for chunk, tensor in self._chunks.get(blob, ()):
            if tensor in self._scans:
                chunk = _in_file_order(chunk)
                yield from chunk_spans(chunk, tensor.dtype, chunk.region, self._scans[tensor])

    def check(self) -> Check:
        """Give the result, once every span has been read. Masks, counters and the like may be infinite."""
        faults: dict[str, list[str]] = {"NaN": [], "Inf": []}
        excused: list[str] = []
        several = sum(entry.role == "weights" for entry in self._entries) > 1
        for entry in self._entries:
            for name, tensor in entry.tensors.items():
                scan = self._scans.get(tensor)
                if scan and (scan.nan or scan.infinite):
                    label = (
                        name
                        if (entry.role == "weights" and not several) or name == entry.name
                        else f"{entry.name}: {name}"
                    )
                    fine = entry.role == "value" or (not scan.nan and self._may_be_infinite(entry, name, tensor, scan))
                    (excused if fine else faults["NaN" if scan.nan else "Inf"]).append(label)
        if found := [f"{kind} in {listed(names, 12)}" for kind, names in faults.items() if names]:
            return Check("finite values", "failed", "; ".join(found))
        aside = f", but for masks, counters and the like: {listed(excused)}" if excused else ""
        return Check("finite values", "passed", f"no NaN or Inf in {len(self._scans):,} tensors of floats{aside}")

    def _may_be_infinite(self, entry: StoredEntry, name: str, tensor: StoredTensor, scan: _TensorScan) -> bool:
        if entry.role != "weights":
            return entry.role != "optimizer"
        if self._buffers_known or tensor.buffer:
            return tensor.buffer
        is_mask = scan.only_masks and len(tensor.shape) > 1 and not name.endswith("weight")
        return is_mask or bool(_MAY_BE_INFINITE.search(name))


def _in_file_order(chunk: StoredChunk) -> StoredChunk:
    """Sort a chunk's axes by stride and drop those that only repeat values, since order does not matter here."""
    if chunk.strides is None:
        return chunk
    axes = sorted(
        ((step, size) for step, size in zip(chunk.strides, chunk.region.shape, strict=True) if step), reverse=True
    )
    return StoredChunk(
        Region.whole([size for _, size in axes]), chunk.blob, chunk.start, tuple(step for step, _ in axes)
    )
