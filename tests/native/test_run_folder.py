"""A folder has one writer at a time."""

import os
import signal
import time

import pytest

import restpoint
from restpoint import CheckpointError, Run
from support import processes
from support.files import read_run_files
from support.runs import steps
from support.scripts.loops import hold_run
from support.training import train


def test_one_writer_and_the_lock_does_not_outlive_it(tmp_path):
    ready = processes.context.Queue()
    owner = processes.start(hold_run, tmp_path, ready, 2)
    workers = ready.get(timeout=processes.TIMEOUT)
    try:
        with pytest.raises(restpoint.BusyError, match=f"PID {owner.pid} on host {os.uname().nodename}"):
            train(tmp_path, 1)
        owner.kill()
        while owner.exitcode is None:  # join() would wait for the workers, which hold its sentinel.
            time.sleep(0.01)
        train(tmp_path, 1)
    finally:
        owner.kill()
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
    assert steps(tmp_path) == [1]


def test_a_second_run_in_one_process_is_refused_too(tmp_path):
    with Run(tmp_path, {}), pytest.raises(restpoint.BusyError):
        Run(tmp_path, {}).__enter__()


def test_save_refuses_a_folder_that_is_in_use(tmp_path):
    restpoint.save(tmp_path / "c", {"a": 1})
    before = read_run_files(tmp_path)
    for location in (tmp_path / "c", tmp_path):
        with pytest.raises(CheckpointError, match="already"):
            restpoint.save(location, {"a": 2})
    assert read_run_files(tmp_path) == before
