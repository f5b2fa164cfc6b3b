"""Starts the user's command, and kills it together with every process that it started."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

_POLL = 0.02


def run_until(
    command: Sequence[str], environment: Mapping[str, str], output: int, due: Callable[[], bool]
) -> int | None:
    """Run a command until it exits or `due()` is true. Returns its exit status, or None if it was killed."""
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
    root = psutil.Process(process.pid)
    killed = False
    try:
        # The root is reaped only after the kill, so its number, which is its group's, cannot pass to another.
        while _alive(root) and not (killed := due()):
            time.sleep(_POLL)
    finally:
        _kill_tree(root)
        status = process.wait()
    return None if killed and status == -signal.SIGKILL else status


def _kill_tree(root: psutil.Process) -> None:
    """Kill a process and all of its descendants, and wait until they are gone.

    torchrun gives each rank a session of its own, so a signal to the group is not enough. All are suspended first,
    so that none can start another, or see one die and react.
    """
    tree: set[psutil.Process] = set()
    while found := _family(root) - tree:
        for member in found:
            with suppress(psutil.NoSuchProcess):
                member.suspend()
        tree |= found
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that holds only zombies.
        os.killpg(root.pid, signal.SIGKILL)  # Those whose parent has already exited.
    while any(_alive(member) for member in tree):  # Until then, one may still hold the run's lock.
        time.sleep(_POLL)


def _family(root: psutil.Process) -> set[psutil.Process]:
    try:
        return {root, *root.children(recursive=True)}
    except psutil.NoSuchProcess:
        return set()


def _alive(process: psutil.Process) -> bool:
    """Tell whether any thread of a process still runs.

    A process counts as a zombie once its first thread is gone, though others may still be ending a write.
    """
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.NoSuchProcess:
        return False
