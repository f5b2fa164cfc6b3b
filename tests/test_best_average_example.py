import re
import subprocess
import sys

import pytest
import torch

import restpoint
from support.exports import provenance
from support.files import tensors_in
from support.processes import ROOT
from support.runs import metric_rows, steps


@pytest.mark.slow
def test_it_is_evaluated_killed_resumed_pinned_and_averaged(tmp_path):
    command = [sys.executable, ROOT / "examples/best_average.py", "--out", tmp_path, "--steps", "60", "--every", "10"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stderr
    run, model = tmp_path / "run", tmp_path / "model"

    assert re.findall(r"Step (\d+) has a validation loss", done.stdout)[-3:] == ["40", "50", "60"]
    rates = {row["step"]: row["lr"] for row in metric_rows(run) if "lr" in row}
    assert rates == {step: 2e-3 if step <= 30 else 5e-4 for step in range(1, 61)}
    assert restpoint.open(run).config == {"lr": 5e-4}

    best = sorted(restpoint.checkpoints(run), key=lambda checkpoint: checkpoint.metrics["val_loss"])[:3]
    assert len(steps(run)) <= 4
    assert restpoint.open(run, step="pinned:best") == best[0]
    assert [member["step"] for member in provenance(model)["average"]] == [checkpoint.step for checkpoint in best]
    for name, tensor in tensors_in(model).items():
        assert torch.equal(tensor, (sum(checkpoint.weights()[name].double() for checkpoint in best) / 3).float())
    assert re.fullmatch(r"The return value.{20,}", done.stdout.splitlines()[-1])
