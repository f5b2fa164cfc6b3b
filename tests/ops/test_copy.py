"""restpoint copy."""

import shutil

import pytest
import torch

import restpoint
from restpoint._stores import LocalStore, store_at
from support.cli import cli
from support.files import flip_bit, read_run_files
from support.scripts import storage as jobs


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    jobs.resume_and_train(folder, 6)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def results(*arguments, code=0):
    done = cli("copy", *arguments, "--json")
    assert done.code == code, done
    return {one["name"]: one["result"] for one in done.json["checkpoints"]}


def on_writes(monkeypatch, hook):
    """`hook` is called with each file's path before it is written."""
    for real in (LocalStore.write, LocalStore.publish):

        def call(store, key, *args, real=real, **options):
            hook(store.locate(key))
            return real(store, key, *args, **options)

        monkeypatch.setattr(LocalStore, real.__name__, call)


def test_a_run_is_copied_byte_for_byte_and_trains_on(run, dest):
    (run / "notes.txt").write_text("mine")
    done = cli("copy", run, dest)
    assert (done.code, done.out.count(" copied "), "not copied: notes.txt" in done.out) == (0, 3, True)
    (run / "notes.txt").unlink()
    assert read_run_files(dest) == read_run_files(run)
    weights, first = jobs.resume_and_train(dest, 8, keep=1)
    assert first == 6
    assert jobs.same(weights, jobs.unbroken(8))
    assert [path.name for path in dest.glob("checkpoint-*")] == ["checkpoint-8"]


@pytest.mark.parts
def test_a_run_goes_to_a_bucket_on_to_another_and_back(minio, tmp_path, dest):
    jobs.resume_and_train(tmp_path / "run", 1, width=1500)
    places = [tmp_path / "run", minio.url(), minio.url(), dest]
    for number in range(3):
        assert results(*places[number : number + 2]) == {"checkpoint-1": "copied"}
    assert read_run_files(dest) == read_run_files(places[0])


def test_a_second_copy_adds_what_is_new_and_deletes_nothing(run, dest):
    results(run, dest)
    jobs.resume_and_train(run, 8, keep=2)
    assert results(run, dest) == {"checkpoint-8": "copied", "checkpoint-6": "already there"}
    assert [checkpoint.step for checkpoint in restpoint.checkpoints(dest)] == [2, 4, 6, 8]
    assert (dest / "metrics.jsonl").read_bytes() == (run / "metrics.jsonl").read_bytes()


def test_weights_only_leaves_the_state_and_a_full_copy_adds_it(run, dest):
    results(run, dest, "--step", 4, "--weights-only")
    assert not (dest / "state").exists()
    assert cli("verify", dest).code == 0
    assert jobs.same(dict(restpoint.open(dest).weights()), jobs.unbroken(4))
    assert results(run / "checkpoint-4", dest) == {"checkpoint-4": "copied"}
    assert read_run_files(dest) == read_run_files(run / "checkpoint-4")


def test_a_copy_that_fails_at_any_write_is_never_half_committed_and_resumes(run, tmp_path, monkeypatch):
    written, fail_at = [], None

    def hook(path):
        if len(written) == fail_at:
            raise restpoint.StorageError("injected")
        written.append(path)

    on_writes(monkeypatch, hook)
    results(run, tmp_path / "whole")
    for number in range(len(written)):
        dest, fail_at = tmp_path / f"dest-{number}", number
        written.clear()
        assert cli("copy", run, dest).code == 1
        assert all(cli("verify", manifest.parent).code == 0 for manifest in dest.glob("*/restpoint.json"))
        fail_at = None
        results(run, dest)
        assert read_run_files(dest) == read_run_files(run)
        tensors = [path for path in written if path.endswith(".safetensors")]
        assert len(tensors) == len(set(tensors))


def test_a_wrong_file_from_an_earlier_try_is_not_trusted(run, dest, monkeypatch):
    def hook(path):
        if path.endswith("restpoint.json"):
            raise restpoint.StorageError("injected")

    with monkeypatch.context() as patch:
        on_writes(patch, hook)
        assert cli("copy", run / "checkpoint-6", dest).code == 1
    flip_bit(dest / "model.safetensors")
    results(run / "checkpoint-6", dest)
    assert read_run_files(dest) == read_run_files(run / "checkpoint-6")


def test_a_damaged_checkpoint_fails_and_the_others_are_copied(run, dest):
    flip_bit(run / "checkpoint-4/model.safetensors")
    assert results(run, dest, code=1) == {"checkpoint-6": "copied", "checkpoint-4": "failed", "checkpoint-2": "copied"}
    assert [checkpoint.step for checkpoint in restpoint.checkpoints(dest)] == [2, 6]


def test_a_destination_that_changes_bytes_is_caught(run, dest, monkeypatch):
    real = LocalStore.write
    monkeypatch.setattr(
        LocalStore,
        "write",
        lambda store, key, size, chunks, **options: [*chunks, real(store, key, size, [bytes(size)])],
    )
    done = cli("copy", run / "checkpoint-6", dest)
    assert (done.code, "reads back other than it was written" in done.err) == (1, True)
    assert not (dest / "restpoint.json").exists()


def test_a_checkpoint_that_its_run_prunes_meanwhile_is_skipped(run, dest, monkeypatch):
    on_writes(monkeypatch, lambda path: "dest/checkpoint-2/model" in path and shutil.rmtree(run / "checkpoint-2"))
    assert results(run, dest)["checkpoint-2"] == "skipped"
    assert not (dest / "checkpoint-2").exists()


@pytest.mark.parametrize("there", ["another run", "trained on", "a checkpoint", "user's files"])
def test_other_work_at_the_destination_is_refused_and_untouched(run, dest, there):
    source = run if there in ("another run", "trained on") else run / "checkpoint-6"
    if there == "trained on":
        results(run, dest)
    if there in ("another run", "trained on"):
        jobs.resume_and_train(dest, 8)
    elif there == "a checkpoint":
        results(run / "checkpoint-2", dest)
    else:
        store_at(dest).publish("model.safetensors", b"mine")
    before = read_run_files(dest)
    done = cli("copy", source, dest)
    assert (done.code, "Nothing there was changed" in done.err) == (1, True)
    assert read_run_files(dest) == before


def test_wrong_usage(run, dest):
    dest.symlink_to(run)
    assert cli("copy", run, dest).code == cli("copy", run / "nothing", dest).code == 2
    assert cli("copy", run, run / "best", "--step", 5).code == 2


def test_another_tool_s_checkpoint_is_copied_as_it_is(tmp_path, dest):
    torch.save({"weight": torch.ones(3)}, tmp_path / "model.pt")
    assert results(tmp_path / "model.pt", dest) == {"model.pt": "copied"}
    assert results(tmp_path / "model.pt", dest) == {"model.pt": "already there"}
    assert read_run_files(dest) == {"model.pt": (tmp_path / "model.pt").read_bytes()}
    assert "restpoint export" in cli("copy", tmp_path / "model.pt", dest, "--weights-only").err
