import copy
import inspect
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import restpoint
from restpoint import MismatchError
from support.core import copy_of, same, tiny_model, tiny_state, train, train_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def subclasses(module, base):
    return [
        kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, base) and kind is not base and name[0] != "_"
    ]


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
    assert ("overrode" in said()) == (name == "ReduceLROnPlateau")  # It keeps no record of the first rate.


def test_a_scaler_that_backed_off_and_an_average_come_back(tmp_path):
    def build():
        state = tiny_state()
        average = optim.swa_utils.AveragedModel(state["model"], multi_avg_fn=optim.swa_utils.get_ema_multi_avg_fn(0.9))
        return state | {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=4), "ema": average}

    def step(state):
        state["optimizer"].zero_grad()
        state["scaler"].scale(3 * state["model"](torch.randn(6, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["ema"].update_parameters(state["model"])

    assert resumes_exactly(tmp_path, build, step)
    state = build()
    restpoint.open(tmp_path / "broken", step=3).restore(state)
    assert state["scaler"].get_scale() < 2.0**127


def draws(generators):
    own = [torch.rand(1, generator=generators["torch"]).item(), *(g.random() for g in list(generators.values())[1:])]
    return own, [random.gauss(), np.random.randn(), torch.randn(1).item()]


def test_generators_come_back_and_only_a_run_touches_the_global_ones(tmp_path):
    def build():
        return {
            "torch": torch.Generator(),
            "new": np.random.default_rng(),
            "old": np.random.RandomState(),
            "py": random.Random(),
        }

    state = build()
    draws(state)
    with restpoint.Run(tmp_path, state) as run:
        run.advance()
    own, shared = draws(state)
    restpoint.open(tmp_path).restore(state := build())
    again = draws(state)
    assert again[0] == own and not set(again[1]) & set(shared)
    with restpoint.Run(tmp_path, state := build()):
        assert draws(state) == (own, shared)


def test_saving_changes_no_state(tmp_path):
    often, never = (train(tmp_path / str(every), 5, every=every)[1] for every in (1, None))
    assert same(often["model"].state_dict(), never["model"].state_dict())


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.model = nn.Linear(2, 2), nn.Linear(2, 2)


def wrap_inside(pair):
    pair.module, pair.model = torch.compile(pair.module), checkpoint_wrapper(nn.DataParallel(pair.model))
    return pair


def fabric_wrap(pair):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup(pair)


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        nn.DataParallel,
        checkpoint_wrapper,
        wrap_inside,
        fabric_wrap,
        lambda m: nn.DataParallel(torch.compile(wrap_inside(m))),
    ],
)
def test_wrappers_leave_no_trace(tmp_path, wrap):
    def build(wrap):
        pair = Pair()
        parameters = list(pair.parameters())
        return parameters, {"model": wrap(pair), "optimizer": optim.Adagrad(parameters)}

    for number, (first, second) in enumerate([(wrap, lambda m: m), (lambda m: m, wrap)]):
        (saved, state), (fresh, other) = build(first), build(second)
        checkpoint = restpoint.save(tmp_path / str(number), state)
        assert list(checkpoint.weights()) == list(Pair().state_dict())
        assert "state/model.module.weight/sum" in checkpoint._reader.entries["optimizer"].tensors
        checkpoint.restore(other)
        assert same(fresh, saved)


def tied():
    model = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 500, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    saved, fresh, third = tied(), tied(), tied()
    checkpoint = restpoint.save(tmp_path / "c", {"model": saved})
    assert list(safetensors.torch.load_file(tmp_path / "c/model.safetensors")) == ["0.weight"]
    checkpoint.restore({"model": fresh})
    safetensors.torch.load_model(third, tmp_path / "c/model.safetensors")
    assert fresh[0].weight is fresh[1].weight
    assert same(fresh.state_dict(), saved.state_dict()) and same(third.state_dict(), saved.state_dict())


def test_weights_that_differ_cannot_fill_a_tied_pair(tmp_path):
    apart = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 500, bias=False))
    with pytest.raises(MismatchError, match="one tensor here"):
        restpoint.save(tmp_path / "c", {"model": apart}).restore({"model": tied()})


class Remembering(nn.Linear):
    memory = None

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, memory):
        self.memory = memory


def test_extra_state_comes_back_even_after_thinning(tmp_path):
    saved, fresh = Remembering(2, 2), Remembering(2, 2)
    saved.memory = {"seen": (1, 2), "mean": torch.ones(3)}
    with restpoint.Run(tmp_path, {"model": saved}, every=1, keep=restpoint.Keep(2, full=1)) as run:
        list(run.steps(2))
    thinned = restpoint.open(tmp_path, step=1)
    thinned.restore({"model": fresh})
    assert same(fresh.memory, saved.memory) and list(thinned.weights()) == ["weight", "bias"]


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


def test_all_mismatches_come_together_before_anything_changes(tmp_path):
    train(tmp_path, 1, tiny_state() | {"dropped": 1})
    model = tiny_model(seed=1)
    model[3] = nn.Linear(8, 2, bias=False)
    model[1].double()
    model.append(nn.Linear(2, 2))
    before = copy_of(model)
    state = {"model": model, "optimizer": optim.SGD(model.parameters()), "added": 1}
    with pytest.raises(MismatchError) as caught:
        restpoint.Run(tmp_path, state).__enter__()
    for part in ("3.weight has shape [1, 8]", "1.weight is float32", "4.weight", "3.bias", "AdamW", "added", "dropped"):
        assert part in str(caught.value)
    assert same(copy_of(model), before)


def test_a_resume_names_the_settings_that_it_overrode(tmp_path, said):
    train(tmp_path, 1)
    state = tiny_state()
    state["optimizer"].param_groups[0]["lr"] = 0.5
    train(tmp_path, 1, state)
    assert state["optimizer"].param_groups[0]["lr"] == 0.01 and "lr is 0.01, not 0.5" in said()


class Shadow:
    """It starts out sharing the model's memory, as hand-written averages often do."""

    def __init__(self, model):
        self.values = [parameter.detach() for parameter in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_own_objects_and_bare_parameters_resume_exactly(tmp_path):
    def build():
        model, scale = tiny_model(), nn.Parameter(torch.ones(()))
        return {
            "shadow": Shadow(model),
            "model": model,
            "scale": scale,
            "optimizer": optim.Adam([scale, *model.parameters()]),
        }

    saved = build()
    (saved["scale"] * saved["model"](torch.randn(3, 4))).sum().backward()
    saved["optimizer"].step()
    saved["shadow"].values = [value + 1 for value in saved["shadow"].values]
    fresh = build()
    scale = fresh["scale"]
    restpoint.save(tmp_path / "c", saved).restore(fresh)
    assert fresh["scale"] is scale and same(scale, saved["scale"])
    assert all(same(fresh[name].state_dict(), saved[name].state_dict()) for name in ("shadow", "model", "optimizer"))


def test_float32_moments_of_a_bfloat16_model_are_not_rounded(tmp_path):
    model = nn.Linear(2, 2, dtype=torch.bfloat16)
    saved, fresh = optim.SGD(model.parameters()), optim.SGD(model.parameters())
    saved.state[model.weight] = {"master": torch.rand(2, 2), "codes": torch.ones(4, dtype=torch.uint8), "mode": "on"}
    restpoint.save(tmp_path / "c", {"model": model, "optimizer": saved}).restore({"model": model, "optimizer": fresh})
    assert same(fresh.state[model.weight], saved.state[model.weight])


def zero_three():
    model = nn.Linear(2, 2)
    model.weight.ds_id = 0
    return model


@pytest.mark.parametrize(
    ("state", "error", "cause"),
    [
        ({"data": DataLoader([1])}, TypeError, "resumable"),
        ({"optimizer": optim.SGD(nn.Linear(3, 2).parameters())}, ValueError, r"shape \[2, 3\] that no entry"),
        ({"state": nn.Linear(1, 1)}, ValueError, "collide"),
        ({"ema": nn.Linear(1, 1), "EMA": nn.Linear(1, 1)}, ValueError, "collide"),
        ({"model": nn.Linear(1, 1), "model.safetensors": nn.Linear(1, 1)}, ValueError, "collide"),
        ({"../up": nn.Linear(1, 1)}, ValueError, "folder"),
        ({"model": nn.LazyLinear(2)}, TypeError, "lazy"),
        ({"model": zero_three()}, restpoint.CheckpointError, "ZeRO-3"),
        ({3: 1}, TypeError, "names"),
    ],
)
def test_a_state_that_cannot_work_fails_on_entering(tmp_path, state, error, cause):
    with pytest.raises(error, match=cause):
        restpoint.Run(tmp_path, copy.copy(state)).__enter__()


def test_a_location_that_cannot_be_written_fails_on_entering(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(restpoint.StorageError, match="file/run"):
        restpoint.Run(tmp_path / "file/run", tiny_state()).__enter__()


def test_views_of_one_buffer_are_filled_and_a_dict_in_two_entries_comes_apart(tmp_path):
    saved = {"stats": [torch.ones(2), torch.full((2,), 2.0)], "config": {"lr": 2}, "best": {"lr": 1}}
    flat, shared = torch.zeros(2, 2), {"lr": 0}
    fresh = {"stats": list(flat), "config": shared, "best": shared}
    restpoint.save(tmp_path / "c", saved).restore(fresh)
    assert same(fresh, saved) and flat.tolist() == [[1, 1], [2, 2]]


def test_skipping_a_tied_weight_by_either_name_resets_its_moments(tmp_path):
    def build():
        model = tied()
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    saved, fresh = build(), build()
    saved["model"](torch.arange(3)).sum().backward()
    saved["optimizer"].step()
    restpoint.save(tmp_path / "c", saved).restore(fresh, skip=["model.1"])
    assert not fresh["optimizer"].state and not same(fresh["model"][0].weight, saved["model"][0].weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_buffers_that_their_module_resizes_come_back(tmp_path):
    saved, fresh = (nn.Sequential(torch.ao.quantization.default_per_channel_weight_fake_quant()) for _ in range(2))
    saved(torch.randn(3, 4))
    restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})
    assert same(fresh.state_dict(), saved.state_dict())
