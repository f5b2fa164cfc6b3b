"""What goes to a mirror, in which order, and what may be pruned meanwhile."""

import os
import shutil
import signal

import pytest
import torch

import restpoint
from restpoint import BusyError, Keep, StorageError
from restpoint._stores import LocalStore
from support import processes
from support.cli import cli
from support.files import flip_bit
from support.mirrors import contents, logged
from support.runs import names, steps
from support.scripts.loops import script
from support.servers import wait_until
from support.training import quiet_run, tiny_state, train, train_step

parts = pytest.mark.parts


@pytest.mark.parametrize(
    "kinds",
    [
        "folder folder",
        *(pytest.param(kinds, marks=parts) for kinds in ("folder bucket", "bucket folder", "bucket bucket")),
    ],
)
def test_any_two_stores_end_with_the_same_run(request, local, mirror, unbroken, kinds):
    places = [
        request.getfixturevalue("minio").url() if kind == "bucket" else folder
        for kind, folder in zip(kinds.split(), (local, mirror), strict=True)
    ]
    for total in (3, 6):
        train(places[0], total, every=1, keep=Keep(last=2, every=3), mirror=places[1])
    for place in places:
        assert contents(place) == {step: unbroken[0][step] for step in (3, 5, 6)}
        assert logged(place) == unbroken[1]


def test_a_mirror_that_is_behind_skips_to_the_newest_and_takes_what_is_kept_for_good(local, mirror, gate):
    state = tiny_state()
    keep = Keep(last=1, every=5, lowest={"score": 1})
    with quiet_run(local, state, every=1, keep=keep, mirror=mirror) as run:
        for step in run.steps(12):
            train_step(state)
            run.log(score=abs(step - 3))
            if step == 2:
                gate.await_upload(1)
        run.wait()  # All twelve are saved, while the first upload has not moved.
        assert steps(local) == [1, 3, 5, 10, 12]
        assert not (mirror / "checkpoint-1/restpoint.json").exists()
        gate.let_pass()
    assert gate.uploads == [f"checkpoint-{step}" for step in (1, 12, 10, 5, 3)]
    assert steps(local) == steps(mirror) == [3, 5, 10, 12]
    assert contents(local) == contents(mirror)


def test_milestones_are_not_starved_by_a_stream_of_newer_checkpoints(local, mirror, gate):
    with quiet_run(local, tiny_state(), every=1, keep=Keep(every=2), mirror=mirror) as run:
        for count in range(1, 4):
            for _ in range(1 if count == 1 else 2):
                run.advance()
            run.wait()
            gate.let_pass(count > 1)
            gate.await_upload(count)
        assert gate.uploads == ["checkpoint-1", "checkpoint-3", "checkpoint-4"]
        gate.let_pass()


def test_a_checkpoint_is_not_stripped_during_its_upload_and_the_mirror_strips_alike(local, mirror, gate):
    with quiet_run(local, tiny_state(), every=1, keep=Keep(last=3, full=1), mirror=mirror) as run:
        run.advance()
        gate.await_upload(1)
        run.advance(), run.advance(), run.wait()
        assert [(local / f"checkpoint-{step}/state").exists() for step in (1, 2, 3)] == [True, False, True]
        gate.let_pass()
    for place in (local, mirror):
        assert [(place / f"checkpoint-{step}/state").exists() for step in (1, 2, 3)] == [False, False, True]
        assert cli("verify", place).code == 0


def test_the_mirror_keeps_its_best_until_the_better_one_is_whole_there(local, mirror, gate):
    with quiet_run(local, tiny_state(), every=1, keep=Keep(lowest={"score": 1}), mirror=mirror) as run:
        for step, score in enumerate([5, 1, 9], 1):
            run.log(score=score, step=step)
            run.advance()
            gate.await_upload(1)
        run.wait()
        gate.let_pass(1)
        gate.await_upload(2)
        assert steps(mirror) == [1]
        gate.let_pass()
    assert steps(mirror) == [2, 3]


def test_a_score_that_comes_after_the_upload_follows_it(local, mirror):
    with quiet_run(local, tiny_state(), every=1, keep=Keep(last=2), mirror=mirror) as run:
        run.advance()
        wait_until((mirror / "checkpoint-1/restpoint.json").exists, "it is mirrored")
        run.log(accuracy=0.5, odd=float("nan"))
        wait_until(lambda: restpoint.open(mirror).metrics.get("accuracy") == 0.5, "its score is mirrored")
    assert logged(mirror) == [{"step": 1, "accuracy": 0.5, "odd": "NaN"}]
    assert len(list((mirror / "checkpoint-1").glob("restpoint.metrics-*"))) == 1


def test_a_run_that_had_no_mirror_fills_one_on_its_next_start(local, mirror, unbroken):
    train(local, 6, every=1)
    train(local, 6, mirror=mirror)
    assert (contents(mirror), logged(mirror)) == unbroken


def test_an_outage_warns_once_and_the_mirror_catches_up(local, mirror, tmp_path, said, monkeypatch):
    state, write, down = tiny_state(), LocalStore.write, True

    def failing(store, key, *args, **options):
        if down and store.location.startswith(str(mirror)):
            raise StorageError("The server is down.")
        write(store, key, *args, **options)

    monkeypatch.setattr(LocalStore, "write", failing)
    with quiet_run(local, state, every=1, keep=2, mirror=mirror) as run:
        for _ in run.steps(6):
            run.log(loss=train_step(state))
        wait_until(lambda: "The server is down" in cli("ls", local).out, "ls shows the outage")
        down = False
    assert said().count("The mirror is behind. The server is down.") == 1
    assert "can be written again" in said()
    assert names(mirror) == names(local) == ["checkpoint-5", "checkpoint-6"]
    assert (contents(mirror), logged(mirror)) == (contents(local), logged(local))


def test_a_run_that_ends_with_its_mirror_behind_raises_and_the_next_start_catches_up(local, mirror, tmp_path, unbroken):
    state = tiny_state()
    with (
        pytest.raises(StorageError, match=r"(?s)ends with its mirror behind.*lacks checkpoint-6.*unmounted"),
        quiet_run(local, state, every=1, keep=1, mirror=mirror) as run,
    ):
        for step in run.steps(6):
            run.log(loss=train_step(state))
            if step == 3:
                wait_until(lambda: "checkpoint-2 " in mirrored_rows(local), "step 2 is mirrored")
                mirror.rename(tmp_path / "unmounted")
    assert contents(local) == {6: unbroken[0][6]}
    shutil.rmtree(mirror, ignore_errors=True)
    with pytest.raises(restpoint.CheckpointError, match=r"held this run at .* and is empty now"):
        train(local, 6, mirror=mirror)
    (tmp_path / "unmounted").rename(mirror)
    train(local, 6, keep=1, mirror=mirror)
    assert (contents(mirror)[6], logged(mirror)) == (unbroken[0][6], unbroken[1])


def mirrored_rows(location):
    return "\n".join(line for line in cli("ls", location).out.splitlines() if line.endswith("mirrored"))


def test_ls_shows_what_is_mirrored_and_what_only_the_mirror_has(local, mirror, gate):
    gate.let_pass(2)
    train(local, 2, every=1, mirror=mirror)
    shutil.rmtree(local)
    with quiet_run(local, tiny_state(), every=1, mirror=mirror) as run:
        run.advance()
        gate.await_upload(3)
        listing = cli("ls", local, "--json").json
        assert [(row["step"], row["mirrored"]) for row in listing["checkpoints"]] == [(2, True), (3, False)]
        assert listing["mirror"]["only_there"] == ["checkpoint-1"]
        assert "Only in the mirror: checkpoint-1." in cli("ls", local).out
        gate.let_pass()
    assert "checkpoint-3" in mirrored_rows(local)


def test_a_checkpoint_that_rots_before_its_upload_never_reaches_the_mirror(local, mirror, gate, said):
    with (
        pytest.raises(StorageError, match="checkpoint-2 was damaged or removed before it could be uploaded"),
        quiet_run(local, tiny_state(), every=1, mirror=mirror) as run,
    ):
        run.advance()
        gate.await_upload(1)
        run.advance(), run.wait()
        flip_bit(local / "checkpoint-2/model.safetensors")
        gate.let_pass()
    assert "fails its checksum" in said()
    assert names(mirror) == ["checkpoint-1"]
    assert "damaged" in cli("ls", local).out


def test_a_preemption_waits_for_the_upload(local, mirror):
    assert processes.run(script, local, 9, send=[signal.SIGTERM], at=5, mirror=mirror) == 128 + signal.SIGTERM
    assert steps(mirror) == [3, 5]


def test_an_error_in_training_waits_for_the_upload_and_shows_progress(local, mirror, gate, said, caplog):
    caplog.handler.addFilter(lambda record: "Waiting for the mirror" not in record.msg or gate.let_pass() or True)
    try:
        with pytest.raises(ZeroDivisionError), quiet_run(local, tiny_state(), every=1, mirror=mirror) as run:
            run.advance()
            raise ZeroDivisionError
    finally:
        caplog.handler.filters.clear()
    assert "left to upload" in said()
    assert steps(mirror) == [1]


def test_a_second_ctrl_c_does_not_wait_for_a_mirror_that_hangs(local, mirror, gate):
    with pytest.raises(KeyboardInterrupt), quiet_run(local, tiny_state(), every=1, mirror=mirror) as run:
        run.advance()
        gate.await_upload(1)
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGINT)
    assert steps(local) == [1]
    gate.let_pass()
    wait_until(lambda: not is_busy(mirror), "the upload has stopped")
    assert not (mirror / "checkpoint-1/restpoint.json").exists()


def is_busy(location):
    try:
        LocalStore(location).refuse_if_locked([".restpoint/lock"], "it")
    except BusyError:
        return True
    return False


@parts
def test_a_writer_that_was_cut_off_stops_once_a_later_start_has_its_mirror(local, minio, proxy, aim, tmp_path):
    mirror, passing = minio.url(), proxy.rule
    with (
        pytest.raises(BusyError, match="Another start of this run took over the mirror"),
        quiet_run(local, tiny_state(), every=1, mirror=mirror) as run,
    ):
        run.advance()
        wait_until(lambda: mirrored_rows(local), "step 1 is mirrored")
        proxy.rule = lambda request, forward: None
        run.advance()
        aim(minio.environment)
        train(tmp_path / "other machine", 3, every=1, mirror=mirror)
        theirs = contents(mirror)
        proxy.rule = passing
    assert (contents(mirror), [*theirs]) == (theirs, [1, 2, 3])
    assert steps(local) == [1, 2]


@pytest.mark.parametrize("kind", ["folder", pytest.param("bucket", marks=parts)])
def test_a_file_of_many_pieces_arrives_whole_and_comes_back(request, local, mirror, monkeypatch, kind):
    monkeypatch.setattr("restpoint._mirror.transfer._PIECE", 4 << 20)
    mirror = request.getfixturevalue("minio").url() if kind == "bucket" else mirror
    saved, fresh = (
        {"values": make(10_000_001)} for make in (torch.arange, lambda n: torch.zeros(n, dtype=torch.int64))
    )
    for state in (saved, fresh):
        state["values"] = state["values"].int()
        with quiet_run(local, state, mirror=mirror) as run:
            run.advance()
        shutil.rmtree(local)
    assert torch.equal(fresh["values"], saved["values"])
