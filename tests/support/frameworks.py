"""Data with random augmentation, and the network that the tests of the frameworks train."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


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
