"""Disks and mounts, beyond the contract."""

import errno
import fcntl
import os
import stat
import time
from unittest.mock import Mock

import psutil
import pytest

from restpoint import BusyError, StorageError
from restpoint._native.transaction import FolderTransaction
from restpoint._stores import LocalStore
from support.cli import cli
from support.runs import steps
from support.scripts import storage as jobs
from support.servers import wait_until


@pytest.fixture
def mounted_as(tmp_path, monkeypatch):
    """Make the table of mounts show another file system at a folder."""

    def mount(kind, options="rw"):
        point = tmp_path / "a mount"
        escaped = str(point).replace(" ", r"\040")
        (tmp_path / "proc/self").mkdir(parents=True)
        (tmp_path / "proc/self/mounts").write_text(f"/dev/sda / ext4 rw 0 0\nsource {escaped} {kind} {options} 0 0\n")
        monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"))
        return LocalStore(str(point / "run"))

    return mount


@pytest.mark.parametrize(
    ("kind", "options", "fenced", "moves"),
    [
        ("nfs4", "rw,local_lock=none", True, True),
        ("nfs", "rw,nolock", False, True),
        ("lustre", "rw,flock", True, True),
        ("lustre", "rw,localflock", False, True),
        ("gpfs", "rw", False, True),
        ("beegfs", "rw", False, True),
        ("fuse", "rw", False, False),
        ("fuse.gcsfuse", "rw", False, False),
    ],
)
def test_a_mount_that_cannot_exclude_other_hosts_says_so_once(mounted_as, said, kind, options, fenced, moves):
    store = mounted_as(kind, options)
    for _ in range(2):
        lock = store.acquire_lock("lock", store.location)
        lock.release()
    assert lock.fenced == fenced
    assert said().count("One writer cannot be guaranteed") == (not fenced)
    assert store.appendable == (store.folder_moves("export") != "none") == moves
    assert LocalStore(store.split()[0].location + " beside").mount.kind == "ext4"


@pytest.fixture
def other_hosts(monkeypatch):
    """Make every flock succeed, as it does for rivals on different hosts of GPFS and BeeGFS."""
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)


def test_on_gpfs_a_range_lock_keeps_another_host_out(mounted_as, other_hosts):
    store = mounted_as("gpfs")
    lock = store.acquire_lock("lock", "the run")
    with pytest.raises(BusyError, match=f"being written by PID {os.getpid()}"):
        store.acquire_lock("lock", "the run")
    lock.check()
    lock.release()
    store.acquire_lock("lock", "the run").release()


def test_on_gpfs_the_flock_of_release_0_1_0_is_still_refused(mounted_as):
    store = mounted_as("gpfs")
    lock = store.acquire_lock("lock", "the run")
    with open(store.locate("lock")) as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    lock.release()


def test_where_no_lock_holds_a_second_job_in_mid_save_cannot_destroy_the_run(tmp_path, other_hosts, monkeypatch):
    def enter_before_the_commit(transaction, *arguments, real=FolderTransaction.commit):
        if transaction.store.location.endswith("checkpoint-4"):
            jobs.resume_and_train(tmp_path, 2)
        real(transaction, *arguments)

    monkeypatch.setattr(FolderTransaction, "commit", enter_before_the_commit)
    with pytest.raises(BusyError, match="taken over by PID"):
        jobs.resume_and_train(tmp_path, 4, keep=1)
    assert (steps(tmp_path), cli("verify", tmp_path).code) == ([2], 0)


def test_on_nfs_the_lock_of_a_host_that_died_is_waited_out(mounted_as, monkeypatch, said):
    monkeypatch.setenv("RESTPOINT_LEASE_SECONDS", "0.05")
    store = mounted_as("nfs4")
    store.publish("lock", b'{"host": "other", "pid": 7}')
    with open(store.locate("lock")) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(BusyError, match="PID 7 on host other"):
            store.acquire_lock("lock", "the run")
        monkeypatch.setattr(time, "sleep", lambda seconds: fcntl.flock(file, fcntl.LOCK_UN))
        store.acquire_lock("lock", "the run").release()
    assert "in case that host has died" in said()


def test_a_lock_that_nfs_has_dropped_stops_the_writer(tmp_path, monkeypatch):
    lock = LocalStore(str(tmp_path)).acquire_lock("lock", "the run")
    monkeypatch.setattr(os, "pread", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    with pytest.raises(StorageError, match="Could not confirm the lock on the run"):
        lock.check()
    lock.release()


def test_an_owner_stops_once_it_sees_another_host_s_signature(mounted_as, monkeypatch):
    monkeypatch.setenv("RESTPOINT_LEASE_SECONDS", "0.1")
    store = mounted_as("fuse")
    lock = store.acquire_lock("lock", "the run")
    store.publish("lock", b'{"host": "other", "pid": 7, "token": "x"}', replace=True)
    with pytest.raises(BusyError, match="taken over by PID 7 on host other"):
        wait_until(lock.check, "the check fails", timeout=10)
    lock.release(remove=True)
    assert store.size("lock")


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_get_the_umask(tmp_path, umask):
    store = LocalStore(str(tmp_path / "run"))
    before = os.umask(umask)
    try:
        store.write("a/data", 1, [b"x"])
        store.publish("created", b"x")
        store.publish("replaced", b"x", replace=True)
        store.append("log", b"x", durable=True)
        store.acquire_lock("lock", "the run").release()
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("call", ["write", "fsync", "close"])
def test_a_full_disk_is_named_and_the_earlier_file_stays(tmp_path, monkeypatch, call):
    store = LocalStore(str(tmp_path))
    store.publish("head", b"earlier")
    real = getattr(os, call)

    def full(*args):
        real(*args)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="the disk is full"):
        patch.setattr(os, call, full)
        store.publish("head", b"later", replace=True)
    assert (store.read("head"), os.listdir(tmp_path)) == (b"earlier", ["head"])


@pytest.mark.parametrize(("call", "code"), [("replace", errno.ENOENT), ("link", errno.EEXIST)])
def test_a_failure_that_nfs_reports_after_succeeding_is_a_success(tmp_path, monkeypatch, call, code):
    real = getattr(os, call)

    def twice(*args):
        real(*args)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, twice)
    store = LocalStore(str(tmp_path))
    assert store.publish("file", b"data", replace=call == "replace")
    assert store.read("file") == b"data"


def test_a_folder_is_swapped_in_with_the_user_s_files(tmp_path):
    store = LocalStore(str(tmp_path))
    for key in ("old/ours/shard", "old/both", "old/notes/mine", "new/both", "outside/file"):
        store.publish(key, key.encode())
    (tmp_path / "old/empty").mkdir(0o700)
    (tmp_path / "old/link").symlink_to(tmp_path / "outside")
    store.link_tree("old", "new", skip={"ours/shard"})
    assert store.folder_moves("old") == "exchange"
    store.move_folder("new", "old", exchange=True)
    store.remove_tree("new")
    assert sorted(os.listdir(tmp_path)) == ["old", "outside"]
    assert sorted(os.listdir(tmp_path / "old")) == ["both", "empty", "link", "notes"]
    assert [store.read(f"old/{key}") for key in ("both", "notes/mine", "link/file")] == [
        b"new/both",
        b"old/notes/mine",
        b"outside/file",
    ]
    assert stat.S_IMODE((tmp_path / "old/empty").stat().st_mode) == 0o700
