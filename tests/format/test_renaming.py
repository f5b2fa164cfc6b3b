import pytest

from restpoint import MismatchError
from restpoint._format.renaming import renamed


def bare(name):
    return None if name == "unwanted" else name.removeprefix("module.")


def test_a_renaming_keeps_order_and_ties_and_drops_only_what_it_is_told_to():
    tied, other = object(), object()
    items = {"module.b": tied, "unwanted": 0, "module.a": other, "b": tied}
    assert list(renamed(items, bare, "model").items()) == [("b", tied), ("a", other)]


def test_a_renaming_that_merges_two_names_is_an_error():
    with pytest.raises(MismatchError, match=r"model: module\.a and a would both become a"):
        renamed({"module.a": [1], "a": [1]}, bare, "model")
