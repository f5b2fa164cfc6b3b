"""List what a run folder holds, and make a finished run for the tests of the commands."""

import json
from pathlib import Path

import torch

import restpoint

ANSI = "\x1b[31m[bold]red\x07"
"""Text that would steer a terminal, or be taken for markup."""


def small_model():
    torch.manual_seed(0)
    layers = {"frozen": torch.nn.Linear(4, 4), "slow": torch.nn.Linear(4, 4), "fast": torch.nn.Linear(4, 2)}
    return torch.nn.ModuleDict(layers).requires_grad_(False)


def write_scored_run(location, total, *, metrics=lambda step: {"loss": abs(step - 20) / 10 + 0.5}, **options):
    """Train a small model with a save every 10 steps. The loss is lowest at step 20."""
    model = small_model()
    state = {"model": model, "moments": {"first": torch.zeros(1000)}}
    with restpoint.Run(location, state, **{"every": 10, "progress": False, "signals": False} | options) as run:
        for step in run.steps(total):
            model.slow.weight += 0.001
            model.fast.weight += 0.01
            run.log(metrics(step))
    return location


def names(location):
    return sorted(path.name for path in Path(location).iterdir() if path.is_dir() and path.name[0] != ".")


def steps(location):
    return [checkpoint.step for checkpoint in restpoint.checkpoints(location)]


def metric_rows(location):
    return [json.loads(line) for line in (location / "metrics.jsonl").read_text().splitlines()]
