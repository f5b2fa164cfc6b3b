"""Fails the Nth call to the operating system, for every N, on every thread, in each kind of writer."""

import itertools
import shutil

import pytest

import restpoint
from restpoint import Keep, StorageError
from support.comparing import same, stored_state
from support.faults import Faults, write_small_files_in_parallel
from support.files import read_files
from support.runs import names, steps
from support.scripts import writers
from support.training import tiny_state, train, train_step

KEEP = Keep(last=2, full=1)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    train(folder / "start", 2, every=1, keep=KEEP)
    train(folder / "whole", 4, every=1)
    return folder, {step: stored_state(folder / f"whole/checkpoint-{step}") for step in (1, 2, 3, 4)}


def third_step(location, faults, keep=KEEP, **options):
    """Whether step 3 was reported durable, and the error."""
    state, committed = tiny_state(), []
    try:
        with restpoint.Run(location, state, every=1, keep=keep, on_commit=committed.append, **options) as run:
            faults.armed = True
            try:
                for _ in run.steps(3):
                    run.log(loss=train_step(state))
                run.wait()
            finally:
                run._checkpointer._saver.background.submit(lambda: setattr(faults, "armed", False)).result()
    except StorageError as error:
        return bool(committed), error
    return bool(committed), None


@pytest.mark.parametrize(("fatal", "overlap"), [(False, False), (True, False), (True, True)])
@pytest.mark.slow
def test_whichever_call_fails_a_whole_checkpoint_is_left(tmp_path, monkeypatch, caplog, reference, fatal, overlap):
    folder, expected = reference
    newest_seen = set()
    if overlap:
        write_small_files_in_parallel(monkeypatch)
    for first in itertools.count(1):
        caplog.clear()
        location = shutil.copytree(folder / "start", tmp_path / str(first))
        with monkeypatch.context() as patch:
            faults = Faults(patch, location, first, fatal=fatal)
            committed, error = third_step(location, faults, overlap=overlap, progress=False)
        if not faults.hit:
            break
        warned = "Could not check whether training changes" in caplog.text  # That check is only advice.
        warned |= "the disk is full" in caplog.text  # Pruning does without room.
        assert error is not None or ((faults.left_a_draft or warned) and not fatal), (
            f"the failure of {faults.hit} was swallowed"
        )
        for checkpoint in restpoint.checkpoints(location):
            checkpoint.verify()
        newest = restpoint.open(location).step
        newest_seen.add(newest)
        assert newest == 3 or (newest == 2 and not committed)
        assert stored_state(location) == expected[newest]
        train(location, 4, every=1, keep=KEEP)
        assert stored_state(location) == expected[4]
        assert names(location) == ["checkpoint-3", "checkpoint-4"]
        files = sorted(path.name for path in (location / "checkpoint-3").glob("[!.]*"))
        assert files == ["model.safetensors", "restpoint.json", "restpoint.thinned.json"], first
    assert first > 50
    assert newest_seen == {2, 3}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return writers.write_source(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize("fatal", [False, True], ids=["one call", "all later calls"])
@pytest.mark.parametrize("kind", ["save", "copy", "export", "export in place"])
def test_whichever_call_fails_a_folder_is_whole_or_the_next_try_makes_it_so(
    tmp_path, monkeypatch, caplog, source, kind, fatal
):
    writers.write(kind, source, tmp_path / "whole")
    expected, outcomes = read_files(tmp_path / "whole").keys(), set()
    for first in itertools.count(1):
        folder, error = tmp_path / str(first) / "out", None
        caplog.clear()
        with monkeypatch.context() as patch:
            faults = Faults(patch, folder.parent, first, fatal=fatal)
            faults.armed = True
            try:
                writers.write(kind, source, folder)
            except StorageError as raised:
                error = raised
        if not faults.hit:
            break
        committed = (folder / "restpoint.json").exists()
        outcomes.add(committed)
        assert committed or error, faults.hit
        assert error or faults.hit_only_litter or "disk is full" in caplog.text, (
            f"the failure of {faults.hit} was swallowed"
        )
        if not committed:
            writers.write(kind, source, folder)
            assert {key for key in read_files(folder) if ".draft" not in key} == expected, faults.hit
        restpoint.open(folder).verify()
        assert same(
            sorted(restpoint.open(folder).weights().items()), sorted(tiny_state()["model"].state_dict().items())
        )
    assert first > 20
    assert outcomes == {False, True}


@pytest.mark.parametrize("call", ["write", "fsync", "close"])
def test_a_full_disk_is_named_and_the_only_checkpoint_stays(tmp_path, monkeypatch, call):
    train(tmp_path, 2, keep=1)
    with monkeypatch.context() as patch:
        _, error = third_step(tmp_path, Faults(patch, tmp_path, 3, fatal=True, calls=[call]), keep=1)
    assert "the disk is full" in str(error)
    assert "earlier checkpoints are whole" in str(error)
    assert steps(tmp_path) == [2]
    assert restpoint.open(tmp_path).verify()


def test_a_failed_save_is_raised_at_the_next_call_and_made_up_for_on_leaving(tmp_path, monkeypatch):
    faults = Faults(monkeypatch, tmp_path, 1, calls=["write"])
    with restpoint.Run(tmp_path, tiny_state(), every=1) as run:
        faults.armed = True
        run.advance()
        run._checkpointer._saver.background.submit(list).result()
        with pytest.raises(StorageError):
            run.log(loss=1)
    assert names(tmp_path) == ["checkpoint-1"]
    assert steps(tmp_path) == [1]
