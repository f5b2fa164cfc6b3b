"""Scripts that fork inside a Run."""

import multiprocessing
import os
import signal
import sys
import time

import restpoint


def child_exits_through_the_run(location):
    parent = os.getpid()
    try:
        with restpoint.Run(location, {}) as run:
            for _ in run.steps(2):
                if not (child := os.fork()):
                    signal.alarm(60)
                    sys.exit(7)
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    except SystemExit as stop:
        assert os.getpid() != parent
        os._exit(stop.code)


def children_are_terminated_at_once(location):
    with restpoint.Run(location, {}):
        for _ in range(20):
            child = multiprocessing.Process(target=time.sleep, args=(30,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
