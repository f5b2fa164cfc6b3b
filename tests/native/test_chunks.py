"""The search for a region's chunks, compared with a look at all of them."""

import random
from itertools import pairwise, product

import msgspec
import pytest

from restpoint import DamagedError
from restpoint._format.blobs import MemorySource
from restpoint._format.manifest import ChunkRecord, TensorRecord
from restpoint._format.tensors import Region
from restpoint._native.chunks import chunks_of

BLOB = MemorySource(b"").blob("restpoint.json")


def stored(shape, regions):
    records = [ChunkRecord(0, 8 * number, *region) for number, region in enumerate(regions)]
    return chunks_of(BLOB, [BLOB], TensorRecord("t", "F32", shape, msgspec.Raw(msgspec.json.encode(records))))


def grid(draw, shape):
    cuts = [[0, *sorted(draw.sample(range(1, size), min(size // 2, 45))), size] for size in shape]
    return [Region(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in product(*map(pairwise, cuts))]


@pytest.mark.parametrize("shape", [(1100,), (120, 5), (11, 6, 7)])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_every_chunk_that_overlaps_a_region_is_found(shape, is_sorted):
    draw = random.Random(0)
    regions = grid(draw, shape)
    if not is_sorted:
        draw.shuffle(regions)
    for wanted in (regions[0], regions[-1], *draw.sample(grid(draw, shape), 40)):
        chunks = stored(shape, regions)
        expected = [(region, 8 * number) for number, region in enumerate(regions) if region.overlap(wanted)]
        found = [(chunk.region, chunk.start) for chunk in chunks.near(wanted)]
        assert (found if is_sorted else [pair for pair in found if pair[0].overlap(wanted)]) == expected
        assert len(chunks) == len(regions)


def test_a_gap_in_the_region_is_damage():
    regions = [Region((row,), (1,)) for row in range(100) if row != 50]
    with pytest.raises(DamagedError, match="do not cover it"):
        list(stored((100,), regions).near(Region((49,), (3,))))
