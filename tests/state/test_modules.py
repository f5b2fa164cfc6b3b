"""Modules in a state: wrappers, tied weights, buffers and extra state."""

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import restpoint
from restpoint import MismatchError
from support.comparing import same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
    assert same(fresh.state_dict(), saved.state_dict())
    assert same(third.state_dict(), saved.state_dict())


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
    assert same(fresh.memory, saved.memory)
    assert list(thinned.weights()) == ["weight", "bias"]


def test_skipping_a_tied_weight_by_either_name_resets_its_moments(tmp_path):
    def build():
        model = tied()
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    saved, fresh = build(), build()
    saved["model"](torch.arange(3)).sum().backward()
    saved["optimizer"].step()
    restpoint.save(tmp_path / "c", saved).restore(fresh, skip=["model.1"])
    assert not fresh["optimizer"].state
    assert not same(fresh["model"][0].weight, saved["model"][0].weight)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_buffers_that_their_module_resizes_come_back(tmp_path):
    saved, fresh = (nn.Sequential(torch.ao.quantization.default_per_channel_weight_fake_quant()) for _ in range(2))
    saved(torch.randn(3, 4))
    restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})
    assert same(fresh.state_dict(), saved.state_dict())
