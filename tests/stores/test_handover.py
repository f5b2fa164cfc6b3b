import numpy as np

from restpoint._stores.handover import copies_of


def address(view):
    return np.frombuffer(view, np.uint8).ctypes.data


def test_a_copy_is_overwritten_only_once_no_part_of_it_is_held():
    copies = copies_of([b"aaaa", b"bbbb", b"cccc", b"dd", b"eeeeee"])
    held = next(copies)[1:]
    first = address(held) - 1
    second = next(copies)
    third = next(copies)
    assert (held, second, third) == (b"aaa", b"bbbb", b"cccc")
    del held
    fourth = next(copies)
    assert (fourth, address(fourth)) == (b"dd", first)
    del second
    assert (next(copies), third, fourth) == (b"eeeeee", b"cccc", b"dd")


def test_a_chunk_may_be_empty():
    assert list(copies_of([b"", b"ab", b""])) == [b"", b"ab", b""]
