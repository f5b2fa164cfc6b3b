"""Sizes as users write them."""

import pytest

from restpoint._quantities import bytes_in


@pytest.mark.parametrize(
    ("value", "size"),
    [(7, 7), ("7", 7), (5e9, 5 * 10**9), ("500MB", 500 * 10**6), (" 1.5  gib", 3 << 29), ("2k", 2000)],
)
def test_a_size_is_a_number_or_a_text_with_a_unit(value, size):
    assert bytes_in("limit", value) == size


@pytest.mark.parametrize("value", [0, -1, True, None, "", "0.1", "GB", "4 pages", float("inf"), float("nan")])
def test_anything_else_is_refused_by_the_options_name(value):
    with pytest.raises(ValueError, match="limit must be"):
        bytes_in("limit", value)
