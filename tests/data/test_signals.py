import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from support import processes
from support.datasets import wrapped
from support.scripts.signalled import SIGNALS, Decoding, Stuck, die_with_a_stuck_worker, load_through_signals


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_outlast_signals_to_the_group_and_run_none_of_the_parents_handlers(method, tmp_path):
    assert processes.run(load_through_signals, method, tmp_path) == 0
    assert {path.name for path in tmp_path.iterdir()} == {f"{int(number)} in True" for number in SIGNALS}


def stuck_worker():
    data = wrapped(Stuck(), num_workers=1)
    pid = int(next(iter(data)))
    return data, next(child for child in multiprocessing.active_children() if child.pid == pid)


def test_a_stuck_worker_ends_when_it_is_terminated():
    data, worker = stuck_worker()
    worker.terminate()
    assert worker.exitcode == 0
    del data


def test_a_stuck_worker_ends_when_its_parent_is_killed():
    ours, theirs = processes.context.Pipe(duplex=False)
    parent = processes.start(die_with_a_stuck_worker, theirs)
    theirs.close()
    worker = ours.recv()
    if not ours.poll(30):
        os.kill(worker, signal.SIGKILL)
        pytest.fail("the worker lives on")
    with pytest.raises(EOFError):
        ours.recv()
    assert processes.finish(parent) == -signal.SIGKILL


def test_programs_that_a_dataset_starts_can_still_be_terminated():
    assert list(wrapped(Decoding(), num_workers=1)) == [-signal.SIGTERM]


def test_a_script_that_still_holds_its_workers_exits_quietly():
    script = (
        "from support.datasets import wrapped; from support.scripts.signalled import Stuck\n"
        "held = [wrapped(Stuck(), num_workers=2, persistent_workers=kept).forever() for kept in (False, True)]\n"
        "for batches in held: next(batches)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=processes.TIMEOUT)
    assert (done.returncode, done.stderr) == (0, "")
