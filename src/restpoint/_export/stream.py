"""Turns tensors into the parts of a safetensors file, reading and casting them a tile at a time."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from restpoint._errors import CheckpointError
from restpoint._export.package import PackagedWeights
from restpoint._format.computed import AnyTensor, ComputedTensor
from restpoint._format.dtypes import DTYPES, Array, DType, all_finite
from restpoint._format.means import MeanTensor, read_means
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensorfile import lay_out
from restpoint._format.tensors import Region, StoredTensor, tiles
from restpoint._log import option
from restpoint._native.stream import PART_SIZE, FilePart, text_parts

_TILE_SIZE = 8 << 20


class _Tile(NamedTuple):
    name: str
    tensor: AnyTensor
    dtype: DType
    region: Region

    @property
    def size(self) -> int:
        return math.prod(self.region.shape) * self.dtype.size


def tensor_parts(weights: PackagedWeights, names: Iterable[str], not_finite: set[str]) -> list[FilePart]:
    """Describe a safetensors file of these tensors. As it is written, those with NaN or Inf join `not_finite`."""
    layout = lay_out({name: (weights.dtype_of(name), weights.tensors[name].shape) for name in names}, weights.metadata)
    # Small tensors go together, so that a checksummed block which holds many of them is read once.
    batches: list[list[_Tile]] = []
    room = 0
    for name in layout.starts:
        tensor, dtype = weights.tensors[name], weights.dtype_of(name)
        if 0 in tensor.shape:
            continue
        width = max(tensor.dtype.size, dtype.size, 4 if isinstance(tensor, ComputedTensor) else 1)
        for region in tiles(tensor.shape, width, _TILE_SIZE):
            if (cost := math.prod(region.shape) * width) > room:
                batches.append([])
                room = PART_SIZE
            batches[-1].append(_Tile(name, tensor, dtype, region))
            room -= cost
    computed: dict[ComputedTensor, Array] = {}
    means = read_means([[(t.tensor, t.region) for t in batch if isinstance(t.tensor, MeanTensor)] for batch in batches])

    def fill(batch: list[_Tile], buffer: memoryview) -> None:
        _fill(batch, computed, means, not_finite, buffer)
        if batch is batches[-1]:
            means.close()

    parts = (FilePart(sum(tile.size for tile in batch), partial(fill, batch)) for batch in batches)
    return [*text_parts(layout.header), *parts]


def _fill(
    batch: list[_Tile],
    computed: dict[ComputedTensor, Array],
    means: Iterator[Array],
    not_finite: set[str],
    buffer: memoryview,
) -> None:
    spans: list[Span] = []
    arrays = []
    offset = 0
    for tile in batch:
        target: Array = np.ndarray(tile.region.shape, tile.dtype.bits, buffer, offset)
        offset += tile.size
        stored = target
        if isinstance(tile.tensor, StoredTensor):
            if tile.tensor.dtype != tile.dtype:
                stored = np.empty(tile.region.shape, tile.tensor.dtype.bits)
            spans += tile.tensor.spans_into(stored, tile.region)
        arrays.append((stored, target))
    load_spans(spans)
    for tile, (stored, target) in zip(batch, arrays, strict=True):
        values = None
        if isinstance(tile.tensor, MeanTensor):
            values = next(means)
        elif isinstance(tile.tensor, ComputedTensor):
            if tile.tensor not in computed:
                computed[tile.tensor] = tile.tensor.compute()
            values = np.asarray(computed[tile.tensor][tile.region.slices])
            if tuple(part.stop for part in tile.region.slices) == tile.tensor.shape:
                del computed[tile.tensor]
        elif stored is not target:
            values = stored.view(tile.tensor.dtype.numpy)
        if values is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                np.copyto(target.view(tile.dtype.numpy), values, casting="unsafe")
        if not all_finite(target, tile.dtype):
            if values is not None:
                _refuse_overflow(tile, values, target.view(tile.dtype.numpy))
            is_buffer = isinstance(tile.tensor, StoredTensor | MeanTensor) and tile.tensor.buffer
            if not (is_buffer and all_finite(target, tile.dtype, allow_infinity=True)):
                not_finite.add(tile.name)


def _refuse_overflow(tile: _Tile, values: Array, cast: Array) -> None:
    with np.errstate(invalid="ignore"):
        lost = values[np.isfinite(values) & ~np.isfinite(cast)]
    if lost.size:
        largest = float(np.abs(lost.astype(np.float64)).max())
        wider = ("bfloat16", "float32") if tile.dtype == DTYPES["F16"] else (tile.tensor.dtype.name,)
        raise CheckpointError(
            f"{tile.name} holds a value of {largest:,.6g}, which overflows {tile.dtype.name}. "
            f"Nothing was exported. Use {' or '.join(option('dtype', name) for name in wider)}."
        )
