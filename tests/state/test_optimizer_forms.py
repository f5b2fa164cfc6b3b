"""Optimizers as they are found outside torch: wrappers, other state dicts, growing groups and quantised state."""

import pytest
import torch
from torch import nn, optim

import restpoint
from restpoint import MismatchError
from support.comparing import copy_of, same
from support.scripts import quantised
from support.scripts.ranks import launch
from support.training import quiet_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)).to(dtype)


def descend(state, step):
    def closure():
        state["model"].zero_grad()
        loss = state["model"](inputs).float().square().mean()
        loss.backward()
        return loss

    inputs = torch.randn(4, 64).to(state["model"][0].weight.dtype)
    closure()
    state["optimizer"].step(closure)
    if "scheduler" in state:
        state["scheduler"].step()


def job(location, total, build, step=descend):
    state = build()
    with quiet_run(location, state) as run:
        for number in run.steps(total):
            step(state, number)
    return state


def assert_resumes_exactly(tmp_path, build, step=descend):
    unbroken = job(tmp_path / "unbroken", 8, build, step)
    broken = [job(tmp_path / "broken", total, build, step) for total in (2, 4, 5, 8)][-1]
    assert same(copy_of(broken["model"]), copy_of(unbroken["model"]))


def with_optimizer(make, dtype=torch.float32):
    model = network(dtype)
    return {"model": model, "optimizer": make(list(model.parameters()))}


def from_library(name):
    if name.startswith("AdamW"):
        return getattr(pytest.importorskip("torchao.optim"), name)
    library = pytest.importorskip("pytorch_optimizer")

    return {
        "Lookahead": lambda p: library.Lookahead(optim.AdamW(p, 0.01), k=3),
        "Lookahead over float32 state": lambda p: library.Lookahead(optim.NAdam(p, 0.01), k=3),
        "SAM": lambda p: library.SAM(p, optim.AdamW, lr=0.01),
        "SOAP": lambda p: library.SOAP(p, precondition_frequency=3),
        "SCION": library.SCION,
        "GaLore": lambda p: library.GaLore(
            [{"params": p, "rank": 2, "update_proj_gap": 3, "scale": 1, "projection_type": "std"}]
        ),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "Lookahead",
        "Lookahead over float32 state",
        "SAM",
        "SOAP",
        "SCION",
        "GaLore",
        "AdamW8bit",
        "AdamW4bit",
        "AdamWFp8",
    ],
)
def test_optimizers_of_other_libraries_resume_exactly(tmp_path, said, name):
    dtype = torch.bfloat16 if "float32" in name else torch.float32
    with torch.compiler.set_stance("force_eager"):
        assert_resumes_exactly(tmp_path, lambda: with_optimizer(from_library(name), dtype))
    assert "loading" not in said().lower()


@pytest.mark.slow
def test_quantised_state_under_fsdp_resumes_exactly_and_is_not_resharded(tmp_path):
    assert launch(tmp_path, 2, quantised.resumes_exactly, tmp_path) == [{"AdamW8bit": True, "AdamW4bit": True}] * 2
    with pytest.raises(MismatchError, match="each rank's own quantised shard"):
        restpoint.open(tmp_path / "AdamW8bit/broken").restore(quantised.build("AdamW8bit", lambda model: model))


def test_a_state_dict_of_another_shape_needs_its_parameters_as_they_were(tmp_path):
    make = from_library("Lookahead")
    saved = job(tmp_path / "run", 4, lambda: with_optimizer(make))
    checkpoint = restpoint.open(tmp_path / "run")
    with pytest.raises(MismatchError, match="another order"):
        checkpoint.restore(with_optimizer(lambda parameters: make(parameters[::-1])))
    with pytest.raises(MismatchError, match="skip optimizer too"):
        checkpoint.restore(with_optimizer(make), skip=["model.2"])
    (tmp_path / "accelerate").mkdir()
    for name, file in {"model": "pytorch_model.bin", "optimizer": "optimizer.bin"}.items():
        torch.save(saved[name].state_dict(), tmp_path / "accelerate" / file)
    torch.save({}, tmp_path / "accelerate/random_states_0.pkl")
    restpoint.open(tmp_path / "accelerate").restore(fresh := with_optimizer(make))
    assert same(fresh["optimizer"].state_dict()["lookahead_state"], saved["optimizer"].state_dict()["lookahead_state"])


class Wrapper(optim.Optimizer):
    """It leaves its inner optimizer's state out of its state dict, as the usual hand-written SAM does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "activation": torch.tanh})
        self.inner = optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self, closure):
        self.inner.step()


class SharesOnLoading(Wrapper):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.state = self.state


class HoldsItInGroups(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "inner": optim.Adam(parameters)})

    def step(self, closure):
        self.param_groups[0]["inner"].step()


class KeyedByParameter(Wrapper):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.slow = {parameter: parameter.detach().clone() for parameter in parameters}

    def step(self, closure):
        self.inner.step()
        for parameter, slow in self.slow.items():
            parameter.data.copy_(slow.lerp_(parameter.data, 0.5))

    def state_dict(self):
        return {"slow": self.slow, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        self.inner.load_state_dict(state["inner"])


class MasterCopies(optim.Optimizer):
    def __init__(self, parameters):
        self.masters = {parameter: parameter.detach().double() for parameter in parameters}
        self.inner = optim.Adam(self.masters.values())
        super().__init__(self.inner.param_groups, {})

    def step(self, closure):
        for parameter, master in self.masters.items():
            master.grad = parameter.grad.double()
        self.inner.step()
        for parameter, master in self.masters.items():
            parameter.data.copy_(master)


@pytest.mark.parametrize("kind", [Wrapper, SharesOnLoading, HoldsItInGroups, KeyedByParameter, MasterCopies])
def test_an_optimizer_that_holds_another_resumes_exactly(tmp_path, kind):
    def build():
        state = with_optimizer(kind)
        if kind is MasterCopies:
            return state
        return state | {"scheduler": optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.8)}

    assert_resumes_exactly(tmp_path, build)


def test_a_wrapper_whose_model_is_not_in_the_state_is_still_refused(tmp_path):
    with pytest.raises(ValueError, match="no entry of the state holds"):
        restpoint.save(tmp_path / "c", {"optimizer": KeyedByParameter(list(network().parameters()))})


@pytest.mark.parametrize("how", ["group", "named group", "same group"])
def test_parameters_that_the_run_added_are_added_again_and_thawed(tmp_path, how):
    def of(layer):
        return list(layer.named_parameters() if how == "named group" else layer.parameters())

    def build():
        model = network()
        model[0].requires_grad_(False)
        return {"model": model, "optimizer": optim.Adam(of(model[2]))}

    def step(state, number):
        if number == 3:
            thawed = of(state["model"][0].requires_grad_())
            if how == "same group":
                state["optimizer"].param_groups[0]["params"] += thawed
            else:
                state["optimizer"].add_param_group({"params": thawed, "lr": 0.05})
        descend(state, number)

    assert_resumes_exactly(tmp_path, build, step)
