"""Pins and scores reach both places, whichever of them they were written to."""

import shutil

import pytest

import restpoint
from restpoint import Keep, NotFoundError, StorageError
from support.cli import cli
from support.runs import steps
from support.servers import wait_until
from support.training import quiet_run, tiny_state, train


def pins_in(location):
    return {name: row["step"] for row in cli("ls", location, "--json").json["checkpoints"] for name in row["pins"]}


def test_a_mirror_that_is_behind_takes_a_pinned_checkpoint_and_a_new_disk_learns_of_it(local, mirror, gate):
    with quiet_run(local, tiny_state(), every=1, keep=1, mirror=mirror) as run:
        for step in run.steps(4):
            if step == 3:
                run.wait()
                gate.await_upload(1)
                restpoint.open(local).pin("good")
        gate.let_pass()
    assert (steps(mirror), pins_in(mirror)) == ([2, 4], {"good": 2})
    shutil.rmtree(local)
    train(local, 5, keep=1, mirror=mirror)
    assert (steps(mirror), pins_in(mirror)) == ([2, 5], {"good": 2})
    with pytest.raises(NotFoundError, match="Open it in the mirror"):
        restpoint.open(local, step="pinned:good")
    assert cli("unpin", local, "good").code == 0
    train(local, 6, keep=1, mirror=mirror)
    assert (steps(mirror), pins_in(mirror)) == ([6], {})


def test_pins_that_were_set_and_removed_in_the_mirror_come_back(local, mirror):
    train(local, 3, every=1, mirror=mirror)
    restpoint.open(local, step=1).pin("old")
    train(local, 3, mirror=mirror)
    restpoint.open(mirror, step=2).pin("new")
    assert cli("unpin", mirror, "old").code == 0
    train(local, 3, mirror=mirror)
    assert pins_in(local) == pins_in(mirror) == {"new": 2}


def test_a_mirror_that_vanishes_unpins_nothing(local, mirror, tmp_path):
    train(local, 1, mirror=mirror)
    restpoint.open(local).pin("good")
    with pytest.raises(StorageError, match="mirror behind"), quiet_run(local, tiny_state(), mirror=mirror) as run:
        wait_until(lambda: "pin-" in (local / ".restpoint/mirror.json").read_text(), "the pin is mirrored")
        mirror.rename(tmp_path / "unmounted")
        run.advance()
    assert pins_in(local) == {"good": 1}


def test_an_evaluator_that_follows_the_mirror_decides_what_both_places_keep(local, mirror):
    with quiet_run(local, tiny_state(), every=1, keep=Keep(lowest={"score": 1}), mirror=mirror) as run:
        follower = restpoint.follow(mirror)
        for score in (3, 1, 2, 4, 5):
            run.advance()
            next(follower).log(score=score)
        follower.close()
    for place in (local, mirror):
        assert restpoint.open(place, step="lowest:score").step == 2
        assert steps(place) == [2, 5]
