"""A start takes the newest whole checkpoint of the two places, or refuses."""

import shutil

import pytest
from torch import nn

import restpoint
from restpoint import BusyError, CheckpointError, DamagedError, Keep, StorageError
from support.cli import cli
from support.files import flip_bit, read_run_files
from support.minio import s3_environment
from support.mirrors import contents, logged
from support.runs import names, steps, write_scored_run
from support.scripts.rank_exits import mirrored_training
from support.scripts.ranks import launch
from support.servers import free_port
from support.training import quiet_run, tiny_state, train


def spoil(folder, how):
    if how == "a flipped bit":
        flip_bit(folder / "model.safetensors")
    elif how == "a torn manifest":
        (folder / "restpoint.json").write_text("{")
    else:
        shutil.rmtree(folder / "state")


def test_an_empty_disk_resumes_from_the_mirror(local, mirror, unbroken, said):
    train(local, 4, every=1, keep=2, mirror=mirror)
    shutil.rmtree(local)
    run, _ = train(local, 6, every=1, keep=2, mirror=mirror)
    assert run.resumed_from.step == 4
    for place in (local, mirror):
        assert (contents(place), logged(place)) == ({step: unbroken[0][step] for step in (5, 6)}, unbroken[1])
    assert "overrode" not in said()


def test_a_stale_disk_resumes_from_the_mirror(local, mirror, tmp_path, unbroken):
    train(local, 2, every=1, mirror=mirror)
    train(tmp_path / "other machine", 4, every=1, mirror=mirror)
    run, _ = train(local, 6, every=1, mirror=mirror)
    assert run.resumed_from.step == 4
    assert (contents(mirror), logged(mirror)) == unbroken
    assert (steps(local), logged(local)) == ([1, 2, 4, 5, 6], unbroken[1])


def test_a_disk_that_is_ahead_of_the_mirror_wins_and_fetches_nothing(local, mirror, unbroken, said):
    train(local, 2, every=1, mirror=mirror)
    train(local, 4, every=1)
    run, _ = train(local, 6, every=1, mirror=mirror)
    assert run.resumed_from.step == 4
    assert (contents(mirror), logged(mirror)) == unbroken
    assert "Fetching" not in said()


def test_a_later_start_outranks_steps_that_never_left_the_old_disk(local, mirror, tmp_path):
    train(local, 4, every=1, mirror=mirror)
    for step in (3, 4):  # As if the machine had been lost before these uploads.
        shutil.rmtree(mirror / f"checkpoint-{step}")
    state = tiny_state()
    with quiet_run(tmp_path / "other machine", state, every=1, mirror=mirror) as run:
        nn.init.zeros_(state["model"][0].weight)
        run.log(loss=7.0, step=3)
        run.advance()
    run, state = train(local, 3, mirror=mirror)
    assert run.resumed_from.location.endswith("local/checkpoint-3-2")
    assert not state["model"][0].weight.any()
    assert logged(local)[-1] == logged(mirror)[-1] == {"step": 3, "loss": 7.0}
    assert cli("verify", local).code == 0


@pytest.mark.parametrize("how", ["a flipped bit", "a torn manifest", "a missing file"])
def test_a_damaged_local_copy_resumes_from_the_same_step_in_the_mirror(local, mirror, unbroken, how):
    train(local, 4, every=1, keep=2, mirror=mirror)
    spoil(local / "checkpoint-4", how)
    for total in (4, 6):
        run, _ = train(local, total, every=1, keep=2, mirror=mirror)
        assert run.resumed_from.location.endswith("local/checkpoint-4-2")
    assert names(local) == ["checkpoint-4", "checkpoint-5", "checkpoint-6"]
    assert contents(mirror) == {step: unbroken[0][step] for step in (5, 6)}


@pytest.mark.parametrize("how", ["a flipped bit", "a torn manifest", "a missing file"])
def test_damage_in_the_mirror_falls_back_and_is_kept(local, mirror, unbroken, said, how):
    train(local, 4, every=1, keep=2, mirror=mirror)
    shutil.rmtree(local)
    spoil(mirror / "checkpoint-4", how)
    run, _ = train(local, 6, every=1, keep=2, mirror=mirror)
    assert run.resumed_from.step == 3
    assert "mirror/checkpoint-4 is damaged" in said()
    assert contents(local) == {step: unbroken[0][step] for step in (5, 6)}
    assert names(mirror) == ["checkpoint-4", "checkpoint-5", "checkpoint-6"]


def test_damage_in_both_places_is_no_start_from_zero(local, mirror):
    train(local, 2, keep=1, mirror=mirror)
    for place in (local, mirror):
        spoil(place / "checkpoint-2", "a flipped bit")
    for _ in range(2):
        with pytest.raises(DamagedError, match="can resume from none"):
            train(local, 4, mirror=mirror)
        shutil.rmtree(local)


def test_a_new_disk_gets_the_best_checkpoint_too(local, mirror, said):
    keep = Keep(lowest={"loss": 1})
    write_scored_run(local, 40, keep=keep, mirror=mirror)
    shutil.rmtree(local)
    write_scored_run(local, 60, keep=keep, mirror=mirror)
    assert steps(local) == steps(mirror) == [20, 60]
    assert restpoint.open(local, step="lowest:loss").step == 20
    assert "only in its mirror" not in said()


def test_a_choice_by_metric_warns_if_the_mirror_has_more(local, mirror, said):
    write_scored_run(local, 40, mirror=mirror)
    shutil.rmtree(local)
    write_scored_run(local, 50, mirror=mirror)
    assert restpoint.open(local, step="lowest:loss").step == 40
    assert f"only in its mirror, {mirror}" in said()
    assert restpoint.open(mirror, step="lowest:loss").step == 20


def refused(local, mirror, error, match):
    before = read_run_files(local), read_run_files(mirror)
    with pytest.raises(error, match=match):
        train(local, 9, mirror=mirror)
    assert (read_run_files(local), read_run_files(mirror)) == before


def test_a_mirror_of_another_run_is_refused(local, mirror):
    train(mirror, 3)
    train(local, 1)
    refused(local, mirror, CheckpointError, "holds another run")


def test_a_mirror_with_checkpoints_of_no_known_run_is_refused(local, mirror):
    restpoint.save(mirror / "checkpoint-5", tiny_state())
    refused(local, mirror, CheckpointError, "holds checkpoint-5, but no record")


def test_two_places_that_were_each_trained_on_alone_are_refused(local, mirror, tmp_path):
    train(local, 2, mirror=mirror)
    train(local, 4)
    train(tmp_path / "other machine", 3, mirror=mirror)
    refused(local, mirror, CheckpointError, "the first has checkpoint-4, and the mirror has checkpoint-3")


def test_a_start_without_the_mirror_that_saved_nothing_is_no_obstacle(local, mirror, tmp_path, unbroken):
    train(local, 2, mirror=mirror)
    train(local, 2)
    train(tmp_path / "other machine", 4, mirror=mirror)
    for total in (5, 6):
        train(local, total, mirror=mirror)
    assert contents(mirror)[6] == unbroken[0][6]


def test_one_writer_holds_both_places(local, mirror, tmp_path):
    with quiet_run(local, tiny_state(), mirror=mirror):
        for location, options in ((tmp_path / "other machine", {"mirror": mirror}), (mirror, {}), (local, {})):
            with pytest.raises(BusyError):
                train(location, 1, **options)
    train(tmp_path / "other machine", 1, mirror=mirror)


@pytest.mark.parametrize("inside", ["", "inner", ".."])
def test_a_mirror_must_lie_apart(local, inside):
    with pytest.raises(ValueError, match="must lie apart"):
        restpoint.Run(local, tiny_state(), mirror=local / inside)


def test_a_mirror_that_cannot_be_reached_stops_the_start(local, aim, monkeypatch):
    aim(s3_environment(f"http://127.0.0.1:{free_port()}"))
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "0.2")
    train(local, 1)
    before = read_run_files(local)
    with pytest.raises(StorageError, match="does not start without its mirror"):
        train(local, 2, mirror="s3://bucket/run")
    assert read_run_files(local) == before


def test_a_drill_leaves_the_real_mirror_alone(local, mirror, monkeypatch):
    monkeypatch.setenv("RESTPOINT_DRILL_KEEP", "1")
    train(local, 1, mirror=mirror)
    assert not mirror.exists()


@pytest.mark.slow
def test_ranks_resume_from_the_mirror_after_a_preemption_and_the_loss_of_their_disk(local, mirror, tmp_path):
    expected = launch(tmp_path, 2, mirrored_training, tmp_path / "unbroken", None, None)
    stops = launch(tmp_path, 2, mirrored_training, local, mirror, 2)
    assert [type(stop) for stop in stops] == [restpoint.Preempted] * 2
    (stopped_at,) = {stop.step for stop in stops}
    shutil.rmtree(local)
    assert launch(tmp_path, 2, mirrored_training, local, mirror, None) == [(stopped_at, end) for _, end in expected]
