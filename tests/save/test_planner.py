"""How the writing of tensors is shared among ranks."""

import pytest

from restpoint import CheckpointError
from restpoint._save.balance import Replication, WriteItem, assign


def writes(items_by_rank):
    return [assignment.writes for assignment in assign(items_by_rank)]


def test_the_planner_spreads_replicas_evenly_and_refuses_gaps():
    replicas = [WriteItem(("model", f"t{size}"), (size,), (0,), (size,), 4) for size in range(1, 41)]
    shares = writes([replicas] * 4)
    assert sorted(item for share in shares for item in share) == sorted(replicas)
    assert {sum(item.shape[0] for item in share) for share in shares} == {205}
    with pytest.raises(CheckpointError, match="do not add up"):
        assign([[WriteItem(("model", "t"), (9,), (0,), (4,), 4)], [WriteItem(("model", "t"), (9,), (5,), (4,), 4)]])


def rows(name, first, count):
    return WriteItem(("model", name), (8, 64), (first, 0), (count, 64), 4)


def test_tensors_that_are_sharded_alike_are_all_written_once():
    def quarters(rank):
        return [WriteItem(("model", name), (8, 64), (rank // 2 * 4, rank % 2 * 32), (4, 32), 2) for name in "ab"]

    items = [[*quarters(rank), rows("c", rank * 2, 2), rows("replicas", rank % 2 * 4, 4)] for rank in range(4)]
    shares = writes(items)
    assert sorted(item for share in shares for item in share) == sorted({item for held in items for item in held})
    assert all(set(share) <= set(held) for share, held in zip(shares, items, strict=True))


@pytest.mark.parametrize("second", [(5, 3), (3, 5), (4, 5), (0, 8)], ids=["gap", "overlap", "outside", "same corner"])
def test_one_bad_tensor_among_good_ones_is_named(second):
    items = [[rows("good", 0, 4), rows("bad", 0, 4)], [rows("good", 4, 4), rows("bad", *second)]]
    with pytest.raises(CheckpointError, match=r"do not add up.*bad"):
        assign(items)


@pytest.mark.parametrize("change", [{"itemsize": 2}, {"whole": (9, 64)}])
def test_ranks_that_disagree_about_a_tensor_are_refused(change):
    with pytest.raises(CheckpointError, match=r"do not add up.*model\.t"):
        assign([[rows("t", 0, 4)], [rows("t", 4, 4)._replace(**change)]])


def test_each_copy_of_a_tensor_must_be_whole_and_is_written():
    halves = [[rows("t", rank % 2 * 4, 4)._replace(copy=2 if rank > 1 else None)] for rank in range(4)]
    assert writes(halves) == halves
    with pytest.raises(CheckpointError, match="do not add up"):
        assign(halves[:3])


def test_only_replicas_that_are_not_known_to_be_equal_are_compared():
    top, bottom = (rows("t", first, 4)._replace(replication=Replication.UNKNOWN) for first in (0, 4))
    known = rows("known", 0, 8)
    compared = [list(share.compares.values()) for share in assign([[top, known], [bottom, known], [top, known]])]
    assert compared == [[[top]], [], [[top]]]
    assert [share.compares for share in assign([[top, known], [bottom, known]])] == [None, None]
