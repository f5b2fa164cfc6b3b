"""What all writers agree on: which folder is free, the order of their writes, and the markers that they leave."""

import json
import shutil
import threading
from pathlib import Path

import pytest

import restpoint
from restpoint import BusyError, CheckpointError
from restpoint._native.directory import RunDirectory
from restpoint._native.locks import FolderLock
from restpoint._native.transaction import FolderTransaction, in_write_order
from restpoint._ops.copy import copy
from restpoint._save.saver import Saver
from restpoint._stores import LocalStore, store_at
from support import processes
from support.files import read_files
from support.models import gpt2
from support.scripts import writers
from support.scripts.storage import resume_and_train
from support.scripts.writers import RELEASED, write
from support.training import tiny_state

MARKER = "restpoint.unfinished.json"
IN_PLACE = ("save", "copy", "export in place")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return writers.write_source(tmp_path_factory.mktemp("source"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def before_each(monkeypatch, methods, hook):
    for name in methods:

        def call(store, key, *args, name=name, real=getattr(LocalStore, name), **options):  # noqa: B008
            hook(name, key, *args)
            return real(store, key, *args, **options)

        monkeypatch.setattr(LocalStore, name, call)


def leave_unfinished(kind, folder, manifest):
    folder.mkdir()
    (folder / MARKER).write_text(json.dumps({"files": ["model.safetensors", "old.bin"], **RELEASED[kind][1]}))
    for name, data in {"model.safetensors": b"half", "old.bin": b"old", "restpoint.json": manifest}.items():
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("kind", [*IN_PLACE, "export"])
def test_hidden_files_and_lost_and_found_leave_a_folder_free(source, out, kind):
    (out / "lost+found").mkdir(parents=True)
    (out / ".gitattributes").write_text("mine")
    write(kind, source, out)
    assert restpoint.open(out).verify()
    assert (out / "lost+found").is_dir()
    assert {key: data for key, data in read_files(out).items() if key[0] == "."} == {".gitattributes": b"mine"}


@pytest.mark.parametrize("kind", [*IN_PLACE, "export"])
def test_a_user_s_file_makes_a_folder_taken(source, out, kind):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match="already"):
        write(kind, source, out)
    assert [path.name for path in out.parent.rglob("*")] == ["out", "notes.txt"]


@pytest.mark.parametrize("length", [0, 1, 30, -1])
@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_torn_manifest_beside_a_marker_is_unfinished_work(source, out, kind, length):
    leave_unfinished(kind, out, (source / "saved/restpoint.json").read_bytes()[:length])
    write(kind, source, out)
    assert restpoint.open(out).verify()
    assert not {"old.bin", MARKER} & read_files(out).keys()


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_manifest_that_is_damaged_in_another_way_is_kept(source, out, kind):
    leave_unfinished(kind, out, b"x" + (source / "saved/restpoint.json").read_bytes())
    before = read_files(out)
    with pytest.raises(CheckpointError, match="already"):
        write(kind, source, out)
    assert read_files(out) == before


@pytest.mark.parametrize("kind", IN_PLACE)
def test_markers_are_signed_as_release_0_1_0_signs_them(source, out, monkeypatch, kind):
    markers = []
    before_each(monkeypatch, ["publish"], lambda _, key, data: key == MARKER and markers.append(json.loads(data)))
    monkeypatch.setattr("os.urandom", lambda count: bytes.fromhex("0123456789abcdef" * count)[:count])
    write(kind, source, out)
    assert "model.safetensors" in markers[0].pop("files")
    assert markers == [{**RELEASED[kind][1], "generation": 0}]


@pytest.mark.parametrize("kind", ["run", *IN_PLACE])
def test_the_marker_comes_first_and_the_config_and_manifest_last(tmp_path, out, monkeypatch, kind):
    state, calls = {"model": gpt2()}, []
    restpoint.save(tmp_path / "saved", state)
    before_each(monkeypatch, ["write", "publish", "delete"], lambda name, key, *_: calls.append((name, key)))
    if kind == "run":
        with restpoint.Run(out, state, progress=False) as run:
            run.advance()
    elif kind == "save":
        restpoint.save(out, state)
    else:
        write(kind, tmp_path, out, no_processor=True)
    calls = [call for call in calls if not call[1].startswith((".", "metrics"))]
    assert calls[0] == ("publish", MARKER)
    assert calls[-3:] == [("write", "config.json"), ("publish", "restpoint.json"), ("delete", MARKER)]


def test_indexes_follow_the_data_and_a_folder_s_own_config_follows_its_parts():
    keys = ["model_index.json", "unet/config.json", "model.safetensors.index.json", "z.safetensors", "a.json"]
    assert in_write_order(keys) == [keys[number] for number in (3, 4, 2, 1, 0)]


@pytest.mark.parametrize("kind", ["run", *IN_PLACE])
def test_a_folder_that_is_deleted_under_its_writer_is_not_committed(source, out, monkeypatch, kind):
    def delete_it(name, key, *args):
        if key == "model.safetensors":
            shutil.rmtree(next(out.rglob(MARKER)).parent)

    before_each(monkeypatch, ["write"], delete_it)
    with pytest.raises(BusyError, match="taken over or removed"):
        write(kind, source, out)
    assert not list(out.rglob("restpoint.json"))


def test_an_interrupted_save_holds_its_lock_until_its_writer_has_stopped(source, out, monkeypatch):
    closing, at_commit, close = threading.Event(), [], Saver.close

    def hook(name, key, *args):
        if key == "restpoint.json":
            assert closing.wait(processes.TIMEOUT)
            try:
                FolderLock(store_at(out)).close()
            except BusyError:
                at_commit.append("locked")

    def interrupt(saver):
        if saver.busy:
            raise KeyboardInterrupt

    before_each(monkeypatch, ["publish"], hook)
    monkeypatch.setattr(Saver, "wait", interrupt)
    monkeypatch.setattr(Saver, "close", lambda saver: [closing.set(), close(saver)])
    with pytest.raises(KeyboardInterrupt):
        restpoint.save(out, tiny_state())
    assert at_commit == ["locked"]
    assert restpoint.open(out).verify()


def test_a_start_spares_what_was_put_in_an_empty_folder_after_its_scan(source, out):
    (out / "checkpoint-7").mkdir(parents=True)
    directory = RunDirectory(store_at(out))
    copy(source / "saved", out / "checkpoint-7")
    directory.begin(directory.next_attempt(0, None, None, 1))
    directory.close()
    assert read_files(out / "checkpoint-7") == read_files(source / "saved")


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"cut")], ids=["deleted", "cut"])
def test_a_commit_never_publishes_files_that_are_gone(tmp_path, monkeypatch, harm):
    def clean_up_first(transaction, *arguments, real=FolderTransaction.commit):
        if transaction.store.location.endswith("checkpoint-4"):
            harm(tmp_path / "checkpoint-4/model.safetensors")
        real(transaction, *arguments)

    monkeypatch.setattr(FolderTransaction, "commit", clean_up_first)
    with pytest.raises(restpoint.StorageError, match=r"model\.safetensors was deleted or changed"):
        resume_and_train(tmp_path, 4, keep=1)
    assert [checkpoint.step for checkpoint in restpoint.checkpoints(tmp_path)] == [2]
