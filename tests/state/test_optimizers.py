"""Optimizers and schedulers in a state."""

import inspect

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import restpoint
from restpoint import MismatchError
from support.comparing import same
from support.training import resumes_exactly, tiny_state, train, train_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def subclasses(module, base):
    return [
        kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, base) and kind is not base and name[0] != "_"
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", subclasses(optim, optim.Optimizer), ids=lambda kind: kind.__name__)
def test_every_optimizer_resumes_exactly(tmp_path, kind, dtype):
    def build():
        model = nn.Embedding(5, 3, sparse=kind is optim.SparseAdam, dtype=dtype)
        options = {"momentum": 0.9} if kind in (optim.SGD, optim.RMSprop) else {}
        return {"model": model, "optimizer": kind(model.parameters(), lr=0.01, **options)}

    def step(state):
        rows = torch.randint(5, (4,))

        def closure():
            state["optimizer"].zero_grad()
            loss = state["model"](rows).sin().sum()
            loss.backward()
            return loss

        state["optimizer"].step(closure)

    assert resumes_exactly(tmp_path, build, step)


def test_sparse_momentum_resumes_exactly(tmp_path):
    def build():
        model = nn.Embedding(5, 3, sparse=True)
        return {"model": model, "optimizer": optim.SGD(model.parameters(), lr=0.1, momentum=0.9)}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.randint(5, (4,))).sin().sum().backward()
        state["optimizer"].step()

    assert resumes_exactly(tmp_path, build, step)


SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda n: 1 / (n + 1)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda n: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 4, 4]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o),
    "LinearLR": lambda o: schedulers.LinearLR(o),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.9),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [2]),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 9),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 9),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 2)]),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.001, 0.1, 2),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, 10),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("name", [*(k.__name__ for k in subclasses(schedulers, schedulers.LRScheduler)), "SWALR"])
def test_every_scheduler_resumes_exactly_and_overrides_nothing(tmp_path, said, name):
    def build():
        state = tiny_state()
        return state | {"scheduler": SCHEDULERS[name](state["optimizer"])}

    def step(state):
        loss = train_step(state)
        state["scheduler"].step(*[loss.item()] * (name == "ReduceLROnPlateau"))

    assert resumes_exactly(tmp_path, build, step)
    assert "After loading" not in said()
    assert "overrode" not in said()


def grouped(order, scheduled=False):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    groups = [{"params": [model[i].weight for i in group], "lr": 0.1 * (1 + min(group))} for group in order]
    state = {"model": model, "optimizer": optim.Adam(groups)}
    return state | ({"scheduler": schedulers.StepLR(state["optimizer"], 1)} if scheduled else {})


def test_optimizer_state_follows_names(tmp_path):
    _, saved = train(tmp_path, 2, grouped([[0, 1], [2]]))
    restpoint.open(tmp_path).restore(fresh := grouped([[2], [1, 0]]))
    for old, new in zip(saved["model"].parameters(), fresh["model"].parameters(), strict=True):
        assert same(saved["optimizer"].state[old], fresh["optimizer"].state[new])
    assert [group["lr"] for group in fresh["optimizer"].param_groups] == [0.1 * 3, 0.1]


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ([[2], [0, 1]], "another order"),
        ([[0], [1, 2]], "grouped differently"),
        ([[0, 1]], "only in the checkpoint: model.2"),
    ],
)
def test_groups_that_cannot_be_matched_are_refused(tmp_path, order, cause):
    train(tmp_path, 1, grouped([[0, 1], [2]], scheduled=True))
    with pytest.raises(MismatchError, match=cause):
        restpoint.open(tmp_path).restore(grouped(order, scheduled=True))


def test_a_resume_names_the_settings_that_it_overrode(tmp_path, said):
    train(tmp_path, 1)
    state = tiny_state()
    state["optimizer"].param_groups[0]["lr"] = 0.5
    train(tmp_path, 1, state)
    assert state["optimizer"].param_groups[0]["lr"] == 0.01
    assert "lr is 0.01, not 0.5" in said()


def test_float32_moments_of_a_bfloat16_model_are_not_rounded(tmp_path):
    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    saved, fresh = optim.SGD(model.parameters()), optim.SGD(model.parameters())
    saved.state[model.weight] = {"master": torch.rand(2, 2), "codes": torch.ones(4, dtype=torch.uint8), "mode": "on"}
    restpoint.save(tmp_path / "c", {"model": model, "optimizer": saved}).restore({"model": model, "optimizer": fresh})
    assert same(fresh.state[model.weight], saved.state[model.weight])
