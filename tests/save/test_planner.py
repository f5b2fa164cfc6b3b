"""How the writing of tensors is shared among ranks."""

import pytest

from restpoint import CheckpointError
from restpoint._save.balance import assign
from restpoint._save.write_items import WriteItem


def test_the_planner_spreads_replicas_evenly_and_refuses_gaps():
    replicas = [WriteItem(f"t{size}", (size,), (0,), (size,), 4) for size in range(1, 41)]
    shares = assign([replicas] * 4)
    assert sorted(offer for share in shares for offer in share) == sorted(replicas)
    assert {sum(offer.shape[0] for offer in share) for share in shares} == {205}
    with pytest.raises(CheckpointError, match="do not add up"):
        assign([[WriteItem("t", (9,), (0,), (4,), 4)], [WriteItem("t", (9,), (5,), (4,), 4)]])


def rows(name, first, count):
    return WriteItem(name, (8, 64), (first, 0), (count, 64), 4)


def test_tensors_that_are_sharded_alike_are_all_written_once():
    def quarters(rank):
        return [WriteItem(name, (8, 64), (rank // 2 * 4, rank % 2 * 32), (4, 32), 2) for name in "ab"]

    offers = [[*quarters(rank), rows("c", rank * 2, 2), rows("replicas", rank % 2 * 4, 4)] for rank in range(4)]
    shares = assign(offers)
    assert sorted(offer for share in shares for offer in share) == sorted({offer for own in offers for offer in own})
    assert all(set(share) <= set(own) for share, own in zip(shares, offers, strict=True))


@pytest.mark.parametrize("second", [(5, 3), (3, 5), (4, 5), (0, 8)], ids=["gap", "overlap", "outside", "same corner"])
def test_one_bad_tensor_among_good_ones_is_named(second):
    offers = [[rows("good", 0, 4), rows("bad", 0, 4)], [rows("good", 4, 4), rows("bad", *second)]]
    with pytest.raises(CheckpointError, match=r"do not add up.*bad"):
        assign(offers)
