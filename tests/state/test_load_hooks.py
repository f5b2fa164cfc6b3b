"""Modules that take part in their own loading end as `load_state_dict` would leave them."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import restpoint
from restpoint import MismatchError
from support.comparing import copy_of, same
from support.training import resumes_exactly, train_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def assert_loads_as_in_torch(tmp_path, saved, build):
    """Restore from a checkpoint of ours and from `torch.save`, and compare each with torch's own load."""
    torch.save(saved.state_dict(), tmp_path / "saved.pt")
    control = build()
    control.load_state_dict(torch.load(tmp_path / "saved.pt"))
    for checkpoint in (restpoint.save(tmp_path / "c", {"model": saved}), restpoint.open(tmp_path / "saved.pt")):
        checkpoint.restore({"model": (fresh := build())})
        assert same(fresh.state_dict(), control.state_dict())


class ResetsInHook(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        self.reset_parameters()
        super()._load_from_state_dict(*arguments)


class ResetsInLoad(nn.Linear):
    def load_state_dict(self, state_dict):
        self.reset_parameters()
        return super().load_state_dict(state_dict)


class ResetsInExtraState(nn.Sequential):
    def get_extra_state(self):
        return {"width": 2}

    def set_extra_state(self, state):
        self[0].reset_parameters()


class RebuildsItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(3))

    def _load_from_state_dict(self, state_dict, prefix, *_):
        self.table = state_dict[f"{prefix}table"].clone()


def stored_transposed():
    def turn(module, state_dict, prefix, *_):
        state_dict[f"{prefix}weight"] = state_dict[f"{prefix}weight"].T.contiguous()

    layer = nn.Linear(3, 3)
    layer.register_state_dict_post_hook(turn)
    layer.register_load_state_dict_pre_hook(turn)
    return layer


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(2, 2), ResetsInHook(2, 2)),
        lambda: ResetsInLoad(2, 2),
        lambda: ResetsInExtraState(nn.Linear(2, 2)),
        RebuildsItsBuffer,
        stored_transposed,
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    ],
)
def test_a_modules_own_loading_gets_copies_and_not_its_live_tensors(tmp_path, said, build):
    assert_loads_as_in_torch(tmp_path, build(), build)
    assert "After loading" not in said()


@pytest.mark.parametrize("wrap", [lambda layer: layer, checkpoint_wrapper])
def test_names_that_a_load_hook_translates_are_taken_and_found_again(tmp_path, said, wrap):
    def build(norm):
        return nn.Sequential(nn.Linear(300, 300), wrap(norm(nn.Linear(300, 300))))

    assert_loads_as_in_torch(
        tmp_path, build(nn.utils.weight_norm), lambda: build(nn.utils.parametrizations.weight_norm)
    )
    assert "load hooks" not in said()


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Parameter(torch.randn(4, 2))
        self.register_load_state_dict_pre_hook(Fused.fuse)

    def fuse(self, state_dict, prefix, *_):
        if f"{prefix}a" in state_dict:
            state_dict[f"{prefix}both"] = torch.cat([state_dict.pop(prefix + name) for name in "ab"])


def test_what_a_load_hook_converts_is_named_as_not_checked(tmp_path, said):
    assert_loads_as_in_torch(tmp_path, nn.ParameterDict({"a": torch.randn(2, 2), "b": torch.randn(2, 2)}), Fused)
    assert "load hooks of model took a, b from the checkpoint, and saw to both here" in said()


class Lenient(nn.Linear):
    def load_state_dict(self, state_dict):
        return super().load_state_dict(state_dict, strict=False)


@pytest.mark.parametrize(
    ("saved", "fresh", "cause"),
    [
        (nn.ParameterDict({"a": torch.randn(2, 2), "b": torch.randn(3, 2)}), Fused(), "not in the checkpoint: both"),
        (nn.Linear(2, 2, bias=False), Lenient(2, 2), "not in the checkpoint: bias"),
        (nn.Linear(2, 3), ResetsInHook(2, 2), r"weight has shape \[3, 2\]"),
    ],
)
def test_what_the_hooks_do_not_take_is_refused_before_anything_changes(tmp_path, saved, fresh, cause):
    before = copy_of(fresh)
    with pytest.raises(MismatchError, match=f"{cause}(?s:.*)Nothing was changed"):
        restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})
    assert same(copy_of(fresh), before)


class Halved(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *arguments):
        if metadata["version"] < 2:
            state_dict[f"{prefix}weight"] = state_dict[f"{prefix}weight"] / 2
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)


@pytest.mark.parametrize(("kind", "factor"), [(nn.Linear, 2), (Halved, 1)])
def test_a_module_is_told_the_version_that_it_was_saved_in(tmp_path, kind, factor):
    saved, fresh = nn.Sequential(kind(2, 2)), nn.Sequential(Halved(2, 2))
    restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})
    assert torch.equal(fresh[0].weight * factor, saved[0].weight)


def lazy():
    return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(1))


def test_lazy_layers_take_their_shapes_from_the_checkpoint(tmp_path):
    (saved := lazy())(torch.randn(3, 4))
    assert_loads_as_in_torch(tmp_path, saved, lazy)


def test_a_run_with_lazy_layers_resumes_exactly(tmp_path):
    def build():
        model = lazy()
        return {"model": model, "optimizer": optim.AdamW(model.parameters())}

    assert resumes_exactly(tmp_path, build, train_step)


def test_a_lazy_layer_that_never_ran_stays_lazy_and_fills_no_other(tmp_path):
    saved, fresh = (nn.ModuleList([nn.Linear(2, 2), nn.LazyLinear(2)]) for _ in range(2))
    checkpoint = restpoint.save(tmp_path / "c", {"model": saved})
    checkpoint.restore({"model": fresh})
    assert same(fresh[0].weight, saved[0].weight)
    assert fresh[1].has_uninitialized_params()
    with pytest.raises(MismatchError, match=r"not in the checkpoint: 1\.weight"):
        checkpoint.restore({"model": nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])})
    with pytest.raises(MismatchError, match=r"not in the checkpoint: 2\.weight"):
        checkpoint.restore({"model": fresh.append(nn.LazyLinear(2))})


class Assigns(nn.Linear):
    def load_state_dict(self, state_dict):
        return super().load_state_dict(state_dict, assign=True)


class SavesDoubles(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination.update({prefix + name: tensor.detach().double() for name, tensor in self._parameters.items()})


@pytest.mark.parametrize("kind", [Assigns, SavesDoubles])
def test_a_module_that_swaps_or_converts_its_tensors_keeps_its_optimizer(tmp_path, kind):
    def build():
        model = kind(4, 1)
        return {"model": model, "optimizer": optim.AdamW(model.parameters())}

    assert resumes_exactly(tmp_path, build, train_step)


def test_a_load_hook_finds_the_module_as_the_script_built_it(tmp_path):
    def refuse_another_vocabulary(module, state_dict, prefix, *_):
        if not torch.equal(state_dict[f"{prefix}weight"], module.weight):
            raise ValueError("another vocabulary")

    (fresh := nn.Embedding(3, 2)).register_load_state_dict_pre_hook(refuse_another_vocabulary)
    with pytest.raises(MismatchError, match="another vocabulary"):
        restpoint.save(tmp_path / "c", {"model": nn.Embedding(3, 2)}).restore({"model": fresh})


@pytest.mark.parametrize("skip", [[], ["bias"]])
def test_a_tensor_that_the_modules_own_code_leaves_out_is_filled_unless_it_is_skipped(tmp_path, said, skip):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    fresh.register_load_state_dict_pre_hook(lambda module, state_dict, *_: state_dict.update(bias=module.bias))
    wanted = copy_of(saved) | ({"bias": fresh.bias.detach().clone()} if skip else {})
    restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh}, skip=skip)
    assert same(copy_of(fresh), wanted)
    assert ("left out bias, so restpoint filled that in" in said()) == (not skip)
