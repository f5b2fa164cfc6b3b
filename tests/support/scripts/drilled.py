"""A training script for the drill. Its flaws are switched on by the words after the run's location."""

import os
import sys
import time

import torch

import restpoint

location, *flaws = sys.argv[1:]
torch.manual_seed(int.from_bytes(os.urandom(4), "big") if "unseeded" in flaws else 0)
model = torch.nn.Linear(4, 1).requires_grad_(False)
momentum = {"velocity": torch.zeros(1, 4)}
stats = {"seen": 0, "nan": float("nan"), "where": location}
uncounted = 0
state = {"model": model, "stats": stats} | ({} if "forgets-momentum" in flaws else {"momentum": momentum})
if "starts-over" in flaws:
    location = os.path.join(location, str(time.time_ns()))
if "crashes-on-resume" in flaws and os.path.exists(location):
    sys.exit("the output folder already exists")

with restpoint.Run(location, state, every=None if "saves-once" in flaws else 5, keep=1) as run:
    for _ in run.steps(20):
        momentum["velocity"].mul_(0.9).add_(torch.randn(1, 4))
        model.weight.add_(momentum["velocity"])
        uncounted += 1
        stats["seen"] = uncounted if "forgets-counter" in flaws else stats["seen"] + 1
        if "clock" in flaws:
            stats["clock"] = time.time()
