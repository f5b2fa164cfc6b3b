"""What the tests of the frameworks share: data with random augmentation, and comparing results."""

import random
import socket
import subprocess
import sys

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from support import processes


def augmented(index):
    inputs = torch.randn(4, generator=torch.Generator().manual_seed(index))
    return inputs + 0.1 * (torch.randn(4) + np.random.standard_normal() + random.random()), inputs.sum(0, True)


class Pairs(Dataset):
    def __init__(self, length=24):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return augmented(index)


class PairStream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return map(augmented, range(info.id, 24, info.num_workers) if info else range(24))


def network():
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
    )


def differing(one, other):
    """The names whose tensors are not bit for bit the same."""
    assert one.keys() == other.keys()
    return [name for name in one if not torch.equal(one[name], other[name])]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(module, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command += ["--master-port", str(free_port()), "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=processes.TIMEOUT)
