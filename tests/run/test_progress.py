"""Progress on a terminal and in a log file."""

import sys

import torch

from restpoint import Run
from support.training import tiny_state, train


def test_a_log_file_gets_plain_lines_at_a_calm_pace(tmp_path, capsys):
    state = tiny_state()
    state["optimizer"].param_groups[0]["lr"] = 3e-5
    with Run(tmp_path, state) as run:
        for _ in run.steps(300):
            run.log({"tiny": 2e-7}, loss=torch.tensor(0.12341))
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Step")]
    assert lines[-1] == "Step 300 | loss: 0.1234 | tiny: 2.00e-07 | lr: 3.00e-05"
    assert len(lines) < 20


def test_a_terminal_gets_a_bar_from_the_resumed_step(tmp_path, capsys, monkeypatch):
    train(tmp_path, 4)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Run(tmp_path, tiny_state()) as run:
        for _ in run.steps(6):
            run.log(loss=0.5)
    shown = capsys.readouterr().err
    assert "4/6" in shown
    assert "0/6" not in shown
    assert "6/6" in shown
    assert "loss=0.5000, lr=1.00e-02" in shown
