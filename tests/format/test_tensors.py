"""The small mechanisms on stored tensors, each against a plain oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from restpoint._format.blobs import MemorySource
from restpoint._format.dtypes import BY_NAME
from restpoint._format.names import is_ema_name
from restpoint._format.tensors import Region, StoredChunk, StoredTensor, covers_exactly, same_bits


@st.composite
def regions_of_a_tensor(draw):
    """A true partition, made by cutting, which may then lose, gain or move a region."""
    shape = tuple(draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
    regions = [Region.whole(shape)]
    for _ in range(draw(st.integers(0, 5))):
        offsets, sizes = regions.pop(draw(st.integers(0, len(regions) - 1)))
        axis = np.eye(len(shape), dtype=int)[draw(st.integers(0, len(shape) - 1))]
        cut = axis * draw(st.integers(0, int(axis @ sizes)))
        regions += [
            Region(offsets, tuple(np.where(axis, cut, sizes))),
            Region(tuple(offsets + cut), tuple(sizes - cut)),
        ]
    if draw(st.booleans()):
        regions.pop()
    numbers = st.tuples(*[st.integers(0, 3)] * len(shape))
    return shape, regions + draw(st.lists(st.builds(Region, numbers, numbers), max_size=1))


@given(regions_of_a_tensor())
def test_the_cover_check_agrees_with_counting_each_element(case):
    shape, regions = case
    counts = np.zeros([8] * len(shape), int)
    for region in regions:
        counts[region.slices] += 1
    counts[Region.whole(shape).slices] -= 1
    assert covers_exactly(regions, shape) == (not counts.any())


def test_the_cover_of_a_scalar_and_of_an_empty_tensor():
    scalar = Region((), ())
    assert [covers_exactly([scalar] * count, ()) for count in range(3)] == [False, True, False]
    assert covers_exactly([], (0, 3))
    assert not covers_exactly([Region((0, 0), (1, 3))], (0, 3))


def stored(array):
    chunk = StoredChunk(Region.whole(array.shape), MemorySource(array.tobytes()).blob("values"), 0)
    return StoredTensor(BY_NAME[array.dtype.name], array.shape, [chunk])


def test_same_bits_compares_bits_and_not_values():
    values = np.array([np.nan, 0.0], np.float32)
    assert same_bits(stored(values), stored(values.copy()))
    for other in (np.array([np.nan, -0.0], np.float32), values.view(np.int32), values.reshape(1, 2)):
        assert not same_bits(stored(values), stored(other))


def test_a_memory_source_with_a_function_makes_nothing_until_it_is_read():
    made = []
    blob = MemorySource(lambda: made.append(1) or b"abcdef", 6).blob("letters")
    assert (blob.size, made) == (6, [])
    assert blob.read(2, 3) == b"cde"


@pytest.mark.parametrize("name", ["ema", "unet_ema", "EMA.0", "ema2", "model-ema", "nets/ema"])
def test_names_of_an_ema(name):
    assert is_ema_name(name)
    assert not is_ema_name(name.lower().replace("ema", "schema"))
