"""Any two kinds of writer that are aimed at one folder exclude each other, also where one is of release 0.1.0."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

import restpoint
from restpoint import BusyError
from restpoint._ops.copy import copy
from restpoint._stores import store_at
from support import processes
from support.cli import cli
from support.runs import names
from support.scripts import writers
from support.scripts.storage import LEASE
from support.scripts.writers import KINDS, RELEASED, write
from support.training import quiet_run, tiny_state


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return writers.write_source(tmp_path_factory.mktemp("source"))


class Place:
    """A folder named "out", alone in its parent."""

    def __init__(self, parent, environment=None):
        self.parent, self.environment = store_at(parent), environment
        self.target = f"{parent}/out"

    def files(self):
        """Read every file in and beside the folder. A lease changes as its owner renews it, so only its name counts."""
        keys = self.parent.walk()
        return {key: None if self.parent.remote and key.endswith("lock") else self.parent.read(key) for key in keys}

    def litter(self):
        return [key for key in self.files() if key.endswith(".lock") or "unfinished" in key or key[0] == "."]

    def errors_of(self, calls):
        """Give each call's error. A newcomer watches a lease for a whole period, so on a bucket all go at once."""
        with ThreadPoolExecutor(len(calls) if self.parent.remote else 1) as pool:
            futures = {name: pool.submit(call) for name, call in calls.items()}
        return {name: future.exception() for name, future in futures.items()}


def on_a_disk_and_a_bucket(kinds):
    """Run a test for each kind of writer in each place. A bucket has no staged export."""
    staged = ("export", "export over an export")
    buckets = [pytest.param("bucket", kind, marks=pytest.mark.parts) for kind in kinds if kind not in staged]
    return pytest.mark.parametrize(
        ("place", "kind"), [*(("disk", kind) for kind in kinds), *buckets], indirect=["place"]
    )


@pytest.fixture
def place(request, tmp_path):
    if request.param == "disk":
        return Place(tmp_path)
    minio = request.getfixturevalue("minio")
    return Place(minio.url(), minio.environment)


@contextmanager
def halfway(function, *args):
    """Run a writer in another process, which waits in the middle of its work until the block ends."""
    ours, theirs = processes.context.Pipe()
    process = processes.start(function, *args, theirs)
    theirs.close()
    try:
        assert ours.poll(processes.TIMEOUT)
        assert ours.recv() == "writing"
        yield process
        if process.is_alive():
            ours.send("go on")
            assert processes.finish(process) == 0
    finally:
        process.kill()
        process.join()


def writing(place, kind, source, **options):
    return halfway(writers.write_with_a_pause, place.environment, kind, source, place.target, options)


def newcomers(source, target):
    calls = {kind: partial(write, kind, source, target) for kind in KINDS}
    return calls | {"export over it": partial(write, "export", source, target, overwrite=True)}


def assert_all_kept_out(place, calls, owner):
    before = place.files()
    for name, error in place.errors_of(calls).items():
        assert isinstance(error, BusyError), (name, error)
        assert f"PID {owner.pid} " in str(error), name
    assert place.files() == before


@on_a_disk_and_a_bucket([*KINDS, "export over an export", "export beside a run"])
def test_a_writer_keeps_out_every_other_and_leaves_no_litter(place, source, kind):
    if earlier := {"prune": "copy of a run", "export beside a run": "run", "export over an export": "export"}.get(kind):
        write(earlier, source, place.target)
    calls = newcomers(source, place.target)
    for released in RELEASED:
        # A bucket has no staged export. One to a new folder must leave that absent, so it has no lock inside it.
        if not (place.parent.remote if released == "export" else kind == "export"):
            calls[f"released {released}"] = partial(writers.take_released_lock, released, place.target)
    with writing(place, kind, source, overwrite=bool(earlier)) as owner:
        assert_all_kept_out(place, calls, owner)
    assert (done := cli("verify", place.target)).code == 0, done
    assert place.litter() == []
    assert (".restpoint" in store_at(place.target).list().folders) == ("run" in kind or kind == "prune")


@on_a_disk_and_a_bucket(RELEASED)
def test_a_released_writer_keeps_out_every_new_one(place, source, kind):
    with halfway(writers.hold_as_released, place.environment, kind, place.target) as owner:
        assert_all_kept_out(place, newcomers(source, place.target), owner)


@pytest.mark.parametrize("kind", [kind for kind in RELEASED if kind != "export"])
def test_an_export_to_a_new_folder_yields_to_a_released_writer_that_comes_second(tmp_path, source, kind):
    out, locks = tmp_path / "out", []

    @contextmanager
    def intrude(label, total):
        assert not out.exists()
        locks.append(writers.take_released_lock(kind, out))
        yield lambda count: None

    with pytest.raises(BusyError, match="nothing was committed"):
        write("export", source, out, progress=intrude)
    assert list(store_at(tmp_path).walk()) == [f"out/{RELEASED[kind][0]}"]
    locks[0].release()


@on_a_disk_and_a_bucket(["run", "save", "copy", "copy of a run", "export in place"])
def test_a_dead_writer_s_work_waits_for_its_own_kind(place, source, kind, said):
    with writing(place, kind, source) as owner:
        owner.kill()
        owner.join()
    if "run" not in kind:
        before = place.files()
        others = {
            name: partial(write, name, source, place.target) for name in {"save", "copy", "export in place"} - {kind}
        }
        for error in place.errors_of(others).values():
            assert "holds an unfinished" in str(error) or "something else: an unfinished" in str(error)
        assert place.files() == before
    waits = said().count("Waiting")
    write(kind, source, place.target)
    assert said().count("Waiting") - waits == place.parent.remote
    assert (done := cli("verify", place.target)).code == 0, done
    assert [key for key in place.litter() if "checkpoint-1/" not in key] == []


@pytest.mark.parts
def test_a_dead_writer_s_leases_are_all_watched_in_one_period(minio, source, monkeypatch):
    place, pauses, sleep = Place(minio.url(), minio.environment), [], time.sleep
    with writing(place, "save", source) as owner:
        owner.kill()
        owner.join()
    assert len([key for key in place.files() if key.endswith("lock")]) == 4
    monkeypatch.setattr(time, "sleep", lambda seconds: [pauses.append(seconds), sleep(seconds)])
    write("save", source, place.target)
    assert 0 < sum(pauses) < 1.5 * LEASE


def test_a_checkpoint_inside_a_live_run_is_busy_and_a_new_folder_there_is_not(tmp_path, source):
    place = Place(tmp_path)
    write("copy of a run", source, place.target)
    with writing(place, "run", source) as owner:
        for name in ("checkpoint-2", "checkpoint-3"):  # One is committed, and one is being written.
            folder = f"{place.target}/{name}"
            calls = {kind: partial(write, kind, source, folder) for kind in ("save", "copy", "export")}
            assert_all_kept_out(place, calls, owner)
        with pytest.raises(BusyError, match=f"PID {owner.pid} "):
            copy(source / "run/checkpoint-2", f"{place.target}/checkpoint-2")
        for kind in ("save", "copy", "export"):
            write(kind, source, f"{place.target}/my-{kind}")
    assert (done := cli("verify", place.target)).code == 0, done
    assert [key for key in place.files() if key.endswith(".lock")] == []


def test_a_run_goes_round_a_folder_that_another_writer_is_filling(tmp_path, source):
    with halfway(writers.write_with_a_pause, None, "save", source, tmp_path / "checkpoint-1", {}):
        with quiet_run(tmp_path, tiny_state()) as run:
            run.advance()
        with pytest.raises(BusyError):
            write("copy", source, tmp_path / "checkpoint-1")
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-1-2"]
    assert restpoint.open(tmp_path / "checkpoint-1").verify()
    assert not [name for name in os.listdir(tmp_path) if name.endswith(".lock")]


def test_a_copy_of_a_run_stops_at_a_checkpoint_that_another_copy_is_writing(tmp_path, source):
    with (
        halfway(writers.write_with_a_pause, None, "copy", source, tmp_path / "checkpoint-2", {}) as owner,
        pytest.raises(BusyError, match=f"PID {owner.pid} "),
    ):
        write("copy of a run", source, tmp_path)
    assert restpoint.open(tmp_path / "checkpoint-2").verify()
