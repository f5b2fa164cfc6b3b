"""Training processes whose whole process group is signalled. Each leads a group of its own."""

import os
import signal
import subprocess
import sys
import threading

import torch
from torch.utils.data import DataLoader, Dataset

import restpoint

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def signal_own_group(leader):
    assert os.getpgid(0) == os.getsid(0) == leader
    for number in SIGNALS:
        os.killpg(leader, number)


class Signalling(Dataset):
    """Signals the group while a worker starts, and again while it loads."""

    def __init__(self):
        self.leader = os.getpid()

    def __setstate__(self, state):
        vars(self).update(state)
        signal_own_group(self.leader)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 3:
            signal_own_group(self.leader)
        return index


def load_through_signals(method, folder):
    os.setsid()
    leader = os.getpid()
    for number in SIGNALS:
        signal.signal(number, lambda number, _: (folder / f"{number} in {os.getpid() == leader}").touch())
    os.register_at_fork(after_in_child=lambda: signal_own_group(leader) if method == "fork" else None)
    data = restpoint.resumable(DataLoader(Signalling(), num_workers=1, multiprocessing_context=method))
    batches = iter(data)
    seen = [next(batches)]
    signal_own_group(leader)
    assert torch.cat([*seen, *batches]).tolist() == list(range(8))
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


class Stuck(Dataset):
    """Its first sample is the worker's process id, and its second never comes."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return threading.Event().wait() if index else os.getpid()


def die_with_a_stuck_worker(connection):
    """The worker inherits the connection, so the other end closes when both are gone."""
    data = restpoint.resumable(DataLoader(Stuck(), num_workers=1))
    connection.send(int(next(iter(data))))
    os.kill(os.getpid(), signal.SIGKILL)


class Decoding(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as program:
            program.terminate()
            return program.wait(30)
