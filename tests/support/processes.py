"""Real child processes that start in milliseconds: they fork from a server that has only imported torch.

Their targets must be importable, so they live in `support.scripts`, not in a test module.
"""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from support.servers import free_port

TIMEOUT = 180
ROOT = Path(__file__).parents[2]

# The fork server does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["support.preload"])


def _child(target, args, kwargs):
    multiprocessing.set_start_method("fork", force=True)  # As in a script of its own.
    target(*args, **kwargs)


def start(target, *args, **kwargs):
    process = context.Process(target=_child, args=(target, args, kwargs))
    process.start()
    return process


def finish(process):
    """The exit code: negative for a signal."""
    process.join(TIMEOUT)
    if process.is_alive():
        process.kill()
        raise AssertionError("the child process hung")
    return process.exitcode


def run(target, *args, **kwargs):
    return finish(start(target, *args, **kwargs))


def restpoint_command(*args, **options):
    """Run the real command line."""
    command = [sys.executable, "-m", "restpoint", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)


def torchrun(module, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command += ["--master-port", str(free_port()), "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
