"""A tiny model with its optimizer, and the plain loop that trains it in a `Run`."""

import torch
from torch import nn

import restpoint
from support.comparing import same


def tiny_model(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))


def tiny_state(seed=0, width=8, **options):
    model = tiny_model(seed, width)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01, **options)}


def train_step(state):
    loss = state["model"](torch.randn(6, 4)).square().mean()
    state["optimizer"].zero_grad()
    loss.backward()
    state["optimizer"].step()
    return loss


def train(location, total, state=None, **options):
    state = tiny_state() if state is None else state
    with restpoint.Run(location, state, progress=False, **options) as run:
        for _ in run.steps(total):
            run.log(loss=train_step(state))
    return run, state


def resumes_exactly(folder, build, step):
    """Three steps, a save, a restore into new objects, and three more steps end where six unbroken ones do."""
    ends = []
    for location, stops in ((folder / "unbroken", [6]), (folder / "broken", [3, 6])):
        for total in stops:
            torch.manual_seed(0)
            state = build()
            with restpoint.Run(location, state, progress=False) as run:
                for _ in run.steps(total):
                    step(state)
        ends.append({name: value.state_dict() for name, value in state.items()})
    assert run.resumed_from.step == 3
    return same(*ends)


def quiet_run(location, state, **options):
    return restpoint.Run(location, state, progress=False, **options)
