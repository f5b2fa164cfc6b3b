"""Small real runs for the tests of the commands."""

import torch

import restpoint

ANSI = "\x1b[31m[bold]red\x07"
"""Text that would steer a terminal, or be taken for markup."""


def small_model():
    torch.manual_seed(0)
    layers = {"frozen": torch.nn.Linear(4, 4), "slow": torch.nn.Linear(4, 4), "fast": torch.nn.Linear(4, 2)}
    return torch.nn.ModuleDict(layers).requires_grad_(False)


def train(location, total, *, metrics=lambda step: {"loss": abs(step - 20) / 10 + 0.5}, **options):
    """Saves every 10 steps. The loss is lowest at step 20."""
    model = small_model()
    state = {"model": model, "moments": {"first": torch.zeros(1000)}}
    with restpoint.Run(location, state, **{"every": 10, "progress": False, "signals": False} | options) as run:
        for step in run.steps(total):
            model.slow.weight += 0.001
            model.fast.weight += 0.01
            run.log(metrics(step))
    return location


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
