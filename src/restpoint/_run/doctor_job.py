"""The small training job that `restpoint doctor` kills and resumes. It prints its verdict as JSON."""

import os
import signal
import sys
from typing import Any

import msgspec
import torch

from restpoint._device import device_at
from restpoint._format.integrity import Check
from restpoint._run.run import Run
from restpoint._stores import store_at

_STEPS, _EVERY, _KILLED_IN = 9, 3, 7


class _Model(torch.nn.Module):
    """Works value by value, so that every device repeats it exactly. Its dropout draws on the device's RNG."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(size))
        self.scale = torch.nn.Parameter(torch.randn(size).bfloat16())
        self.register_buffer("mean", torch.zeros(size))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch.nn.functional.dropout(inputs * self.weight, 0.1) * self.scale
        self.get_buffer("mean").lerp_(outputs.detach(), 0.1)
        return outputs.square().sum()


class _TrialJob:
    def __init__(self, device: torch.device, size: int, seed: int) -> None:
        torch.manual_seed(seed)
        self.model = _Model(size).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.state: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}

    def step(self) -> None:
        self.model(torch.randn_like(self.model.weight)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def equals(self, other: "_TrialJob") -> bool:
        return all(torch.equal(mine, theirs) for mine, theirs in zip(self._tensors(), other._tensors(), strict=True))

    def _tensors(self) -> list[torch.Tensor]:
        states = [self.optimizer.state[parameter] for parameter in self.model.parameters()]
        return [*self.model.state_dict().values(), *(state[key] for state in states for key in sorted(state))]


def _unbroken(device: torch.device, size: int) -> _TrialJob:
    job = _TrialJob(device, size, seed=0)
    for _ in range(_STEPS):
        job.step()
    return job


def _trial(phase: str, location: str, device_name: str, *options: str) -> Check:
    """Train until the kill if `phase` is "die". Otherwise resume, and compare with a job that never saved."""
    device, store = torch.device(device_name), store_at(location)
    # On a disk, a tensor spans several blocks. In a bucket, a kill must not leave a multipart upload behind.
    size = 1 << (16 if store.remote else 21)
    fast = device_at(device) if device.type != "cpu" and device_at(device).has_fast_path else None
    job = _TrialJob(device, size, seed=0 if phase == "die" else 1)
    with Run(store, job.state, every=_EVERY, overlap="overlap" in options, progress=False) as run:
        first = run.step
        for step in run.steps(_STEPS):
            if phase == "die" and step == _KILLED_IN:  # The second save has only just begun.
                os.kill(os.getpid(), signal.SIGKILL)
            job.step()
    if not first:
        return Check(phase, "failed", "the job started afresh, though it had saved a checkpoint")
    if not job.equals(unbroken := _unbroken(device, size)):
        if not unbroken.equals(_unbroken(device, size)):
            return Check(phase, "not checked", "this device gives different results even without a kill")
        return Check(phase, "failed", f"after a resume from step {first}, the job ended unlike an unbroken one")
    if fast and not fast.has_fast_path:
        return Check(phase, "failed", "the resume was exact, but the fast copy failed, so saves use a slower one")
    return Check(phase, "passed", f"killed as it saved, resumed from step {first}, and ended as an unbroken job does")


if __name__ == "__main__":
    print(msgspec.json.encode(_trial(*sys.argv[1:])).decode())
