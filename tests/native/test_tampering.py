"""A run's folder survives what people do to it: copying, linking, deleting, filling its disk and editing its files."""

import errno
import json
import os
import shutil
import subprocess
from unittest.mock import Mock

import pytest
import torch

import restpoint
from restpoint import BusyError, DamagedError, StorageError
from restpoint._stores import LocalStore
from support import parts
from support.cli import cli
from support.files import flip_bit, read_json
from support.runs import metric_rows, names, steps, write_scored_run
from support.scripts.storage import resume_and_train, same, unbroken


def copy_visible(source, target):
    """Do as `cp -r source/* target/` does, which leaves out the hidden records."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)


def resumes(location, first, total, **options):
    weights, found = resume_and_train(location, total, **options)
    assert found == first
    assert same(weights, unbroken(total))


def test_a_run_that_went_on_elsewhere_goes_on_from_what_is_copied_back(tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    resumes(home, 0, 4)
    copy_visible(home, scratch)
    resumes(scratch, 4, 6, keep=1)
    resumes(scratch, 6, 8, keep=1)
    copy_visible(scratch, home)
    assert (restpoint.open(home).step, steps(home)) == (8, [2, 4, 8])
    resumes(home, 8, 10, keep=1)
    assert names(home) == ["checkpoint-10", "checkpoint-8"]
    assert [row["step"] for row in metric_rows(home)] == [*range(1, 11)]
    copy_visible(home, scratch)
    resumes(scratch, 10, 12)


@pytest.mark.parametrize("origin", ["another run", "renamed", "a fork"])
def test_a_later_checkpoint_that_is_not_the_runs_newest_is_named_and_not_loaded(tmp_path, said, origin):
    home, other = tmp_path / "home", tmp_path / "other"
    resumes(home, 0, 2)
    if origin == "a fork":
        copy_visible(home, other)
    resumes(home, 2, 4)
    resume_and_train(other, 8)
    name = "best" if origin == "renamed" else "checkpoint-8"
    shutil.copytree(other / "checkpoint-8", home / name)
    assert restpoint.open(home).step == 4
    resumes(home, 4, 6)
    assert said().count(f"at step 4, and passing over {name}, up to step 8") == 2


def test_fallback_reaches_the_copied_in_checkpoints_that_the_run_descends_from(tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    resumes(home, 0, 4)
    copy_visible(home, scratch)
    resumes(scratch, 4, 6)
    for name in ("checkpoint-6", "checkpoint-4"):
        flip_bit(scratch / name / "model.safetensors")
    resumes(scratch, 2, 8)
    assert restpoint.open(scratch).step == 8


def test_fallback_never_reaches_another_runs_checkpoint(tmp_path):
    resume_and_train(tmp_path / "other", 2)
    resume_and_train(tmp_path / "run", 4, keep=1)
    shutil.copytree(tmp_path / "other/checkpoint-2", tmp_path / "run/checkpoint-2")
    flip_bit(tmp_path / "run/checkpoint-4/model.safetensors")
    with pytest.raises(DamagedError, match="can resume from none"):
        resume_and_train(tmp_path / "run", 6)


def move_behind_a_link(path, disk):
    disk.mkdir(exist_ok=True)
    path.symlink_to(shutil.move(path, disk))


@pytest.mark.parametrize(
    "linked", ["", "checkpoint-4", "checkpoint-4/restpoint.json", "checkpoint-4/model.safetensors"]
)
def test_a_link_whose_disk_is_absent_is_neither_passed_over_nor_damage(tmp_path, linked):
    run, disk = tmp_path / "run", tmp_path / "disk"
    resumes(run, 0, 4)
    move_behind_a_link(run / linked, disk)
    disk.rename(tmp_path / "unmounted")
    for use in (lambda: resume_and_train(run, 6), lambda: restpoint.open(run).verify()):
        with pytest.raises(StorageError, match=r"cannot be reached\. Mount its disk"):
            use()
    assert cli("verify", run).code == 1
    assert not disk.exists()
    (tmp_path / "unmounted").rename(disk)
    resumes(run, 4, 6)


def test_a_link_to_an_empty_mount_point_is_no_leftover(tmp_path):
    resumes(tmp_path / "run", 0, 2)
    move_behind_a_link(tmp_path / "run/checkpoint-2", tmp_path / "disk")
    (tmp_path / "disk/checkpoint-2").rename(tmp_path / "unmounted")
    (tmp_path / "disk/checkpoint-2").mkdir()
    with pytest.raises(StorageError, match="which is empty"):
        resume_and_train(tmp_path / "run", 4)


def test_an_older_link_whose_disk_is_absent_is_only_named(run, tmp_path, said):
    move_behind_a_link(run / "checkpoint-10", tmp_path / "disk")
    shutil.rmtree(tmp_path / "disk")
    (run / "loop").symlink_to(run / "loop")
    write_scored_run(run, 50, keep=1)
    assert "It is older than step 40, and is passed over" in said()
    assert list(cli("ls", run, "--json").json["unreadable"]) == ["checkpoint-10"]
    assert (run / "checkpoint-10").is_symlink()


@pytest.mark.parametrize("holder", ["checkpoints", "lightning_logs/version_10/checkpoints"])
def test_a_run_under_checkpoints_is_found_from_its_parent(tmp_path, holder):
    if "version" in holder:
        resume_and_train(tmp_path / "lightning_logs/version_9/checkpoints", 8)
    resume_and_train(tmp_path / holder, 4)
    torch.save({"weight": torch.ones(2, 2)}, tmp_path / "final.pt")
    assert (restpoint.open(tmp_path).location, steps(tmp_path)) == (str(tmp_path / holder / "checkpoint-4"), [2, 4])
    assert cli("prune", tmp_path, "--keep", 1).code == cli("verify", tmp_path).code == 0
    assert names(tmp_path / holder) == ["checkpoint-4"]
    resumes(tmp_path, 4, 6)
    assert restpoint.open(tmp_path).location == str(tmp_path / "checkpoint-6")


@pytest.mark.parametrize("locks", ["shared", "of this host"])
@pytest.mark.parametrize("deed", ["deleted", "moved", "repointed"])
def test_a_writer_whose_folder_is_no_longer_its_own_stops(tmp_path, monkeypatch, deed, locks):
    if locks != "shared":
        monkeypatch.setattr(LocalStore, "mount", Mock(posix=True, shares_locks=False, needs_range_locks=False))
    folder, link = tmp_path / "folder", tmp_path / "link"
    folder.mkdir()
    link.symlink_to(folder)

    def tamper(run, step):
        if step == 3:
            run.wait()
            shutil.rmtree(folder) if deed == "deleted" else folder.rename(tmp_path / "old")
            if deed == "repointed":
                link.unlink()
                link.symlink_to(tmp_path / "new")
            link.resolve().mkdir()

    with pytest.raises(BusyError, match="was taken over or removed while this process held it"):
        resume_and_train(link, 8, each=tamper)
    assert list(link.iterdir()) == []


def test_a_lock_file_that_a_purge_deleted_is_taken_again(tmp_path, said):
    def purge(run, step):
        run.wait()
        if step == 1:
            (tmp_path / ".restpoint/lock").unlink()
        if step == 3:
            assert read_json(tmp_path / ".restpoint/lock")["pid"] == os.getpid()

    resumes(tmp_path, 0, 4, each=purge)
    assert "has been made again" in said()


@pytest.fixture(params=["size=1m", "size=1m,nr_inodes=100"], ids=["no bytes", "no inodes"])
def small_disk(request, tmp_path):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", request.param, "none", tmp_path], capture_output=True)
    if mounted.returncode:
        parts.absent(f"needs root, to mount a small disk: {mounted.stderr.decode()}")

    def fill():
        with pytest.raises(OSError, match="No space"):
            for number in range(1000):
                (tmp_path / f"filler-{number}").write_bytes(bytes(0 if "inodes" in request.param else 4096))

    yield fill
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parts
def test_prune_frees_a_full_disk(tmp_path, small_disk):
    run = write_scored_run(tmp_path / "run", 40)
    small_disk()
    done = cli("prune", run, "--keep", 2, "--full", 1)
    assert (done.code, names(run)) == (0, ["checkpoint-30", "checkpoint-40"]), done.err
    assert not (run / "checkpoint-30/state").exists()
    assert cli("verify", run).code == 0


def test_a_delete_that_is_cut_short_on_a_full_disk_is_finished_by_the_next_prune(run):
    size = (run / "checkpoint-10/model.safetensors").stat().st_size
    (run / "checkpoint-10/restpoint.json").rename(run / "checkpoint-10/restpoint.unfinished.json")
    foreseen = cli("prune", run, "--keep", 3, "--dry-run", "--json").json["freed_bytes"]
    assert cli("prune", run, "--keep", 3, "--json").json["freed_bytes"] == foreseen > size
    assert names(run) == ["checkpoint-20", "checkpoint-30", "checkpoint-40"]


@pytest.mark.parametrize("name", ["lost+found", "private"])
def test_a_folder_that_may_not_be_read_is_no_obstacle(tmp_path, monkeypatch, name):
    def refusing(real):
        def call(path, *arguments, **options):
            if f"/{name}/" in f"{path}{'/' * (real is scandir)}":
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path, *arguments, **options)

        return call

    run, scandir = tmp_path / "run", os.scandir
    (run / name).mkdir(parents=True)
    for function in ("scandir", "stat"):  # Root may read anything.
        monkeypatch.setattr(os, function, refusing(getattr(os, function)))
    resumes(run, 0, 2)
    resumes(run, 2, 4)
    for command in (["ls"], ["verify"], ["copy", tmp_path / "copy"], ["prune", "--keep", 1]):
        assert cli(command[0], run, *command[1:]).code == 0


def test_rows_that_another_program_edited_are_kept_or_reported(tmp_path, said):
    resume_and_train(tmp_path, 4)
    rows = [{"step": 1.0, "loss": 1.0, "val": None}, {"step": 2, "loss": 0.5, "note": "lr halved", "big": 10**400}]
    odd = [{"loss": 3.0}, {"step": 10**30, "loss": 1.0}]
    (tmp_path / "metrics.jsonl").write_text("\r\n".join(map(json.dumps, [*odd, *rows])))
    assert cli("report", tmp_path, "--quick", "--output", tmp_path / "page.html").code == 0
    assert "They are left out: 2 in all" in said()
    resume_and_train(tmp_path, 5)
    assert metric_rows(tmp_path)[:2] == [{"step": 1, "loss": 1.0}, rows[1]]
    assert "They are moved to .restpoint/superseded-metrics-000002.jsonl: 2 in all" in said()
    aside = (tmp_path / ".restpoint/superseded-metrics-000002.jsonl").read_text()
    assert [*map(json.loads, aside.splitlines())] == odd


def test_a_last_row_without_its_newline_is_not_run_into_the_next(tmp_path):
    resume_and_train(tmp_path, 2)
    (tmp_path / "metrics.jsonl").write_text((tmp_path / "metrics.jsonl").read_text().rstrip())
    resume_and_train(tmp_path, 3)
    assert [row["step"] for row in metric_rows(tmp_path)] == [1, 2, 3]
