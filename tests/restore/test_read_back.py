"""A restore reads back what the objects hold, and so catches faults that its own plan has."""

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import restpoint
from restpoint import MismatchError
from restpoint._format.blobs import BLOCK
from restpoint._format.tensors import StoredTensor
from restpoint._state.module_restore import ModuleRestore
from restpoint._state.plan import RestorePlan
from support import models
from support.comparing import same
from support.scripts import strided
from support.scripts.ranks import launch
from support.training import tiny_state, train
from support.versions import needs

NOT_AS_SAVED = "did not come back as saved"


def experts_lora(seed):
    import peft

    base = models.mixtral()
    torch.manual_seed(seed)
    places = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=places, init_lora_weights=False)
    return {"model": peft.get_peft_model(base, config)}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("accounting", [True, False])
@needs("transformers", "5")
def test_a_lora_on_fused_experts_is_caught_if_a_renaming_merges_its_names(tmp_path, monkeypatch, accounting):
    def merging(plan, entry, *sides):
        if not accounting:
            plan._used.update(sides[0].values())
        match(plan, entry, *({name.replace(".base_layer", ""): t for name, t in side.items()} for side in sides))

    match, checkpoint = RestorePlan.match, restpoint.save(tmp_path / "c", experts_lora(1))
    monkeypatch.setattr(RestorePlan, "match", merging)
    cause = r"no place here: \S+experts\S+lora_A" if accounting else rf"experts\S+lora_A.*{NOT_AS_SAVED}"
    with pytest.raises(MismatchError, match=cause):
        checkpoint.restore(experts_lora(2))


def with_buffer(values):
    module = nn.Module()
    module.register_buffer("counts", values)
    return module


@pytest.mark.parametrize("values", [torch.arange(4.0), torch.full((4,), 7.0)], ids=["differing", "equal"])
def test_an_expanded_buffer_comes_back_and_stays_expanded_if_it_can(tmp_path, values):
    fresh = with_buffer(torch.zeros(1).expand(4))
    restpoint.save(tmp_path / "c", {"model": with_buffer(values)}).restore({"model": fresh})
    assert same(fresh.counts, values)
    assert fresh.counts.stride() == ((0,) if values.std() == 0 else (1,))


def test_an_expanded_buffer_is_caught_if_it_is_filled_in_place(tmp_path, monkeypatch):
    checkpoint = restpoint.save(tmp_path / "c", {"model": with_buffer(torch.arange(4.0))})
    monkeypatch.setattr(ModuleRestore, "_plan_replaced_buffers", lambda *_: None)
    with pytest.raises(MismatchError, match=rf"model\.counts {NOT_AS_SAVED}"):
        checkpoint.restore({"model": with_buffer(torch.zeros(1).expand(4))})


@needs("torch", "2.13")
def test_strided_shards_are_restored_and_saved_and_are_caught_if_taken_for_one_region(tmp_path):
    restpoint.save(tmp_path / "plain", strided.holder(strided.WHOLE))
    wanted = {name: tensor.tolist() for name, tensor in strided.WHOLE.items()}
    for values, error in launch(tmp_path, 4, strided.round_trip, tmp_path):
        assert values == wanted
        assert NOT_AS_SAVED in error
        assert "model.packed" in error
    assert same(dict(restpoint.open(tmp_path / "strided").weights()), strided.WHOLE)


def test_parameters_that_overlap_only_here_are_caught(tmp_path):
    flat = torch.zeros(6)
    saved, fresh = (nn.ParameterList(pair) for pair in (torch.randn(2, 4).unbind(), (flat[:4], flat[2:])))
    with pytest.raises(MismatchError, match=NOT_AS_SAVED):
        restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})


@pytest.mark.parametrize("index", [0, BLOCK // 4 + 5, -1])
def test_one_value_that_a_load_hook_changes_is_an_error_that_names_its_tensor(tmp_path, index):
    saved, fresh = (nn.Linear(1024, 3 * 1024) for _ in range(2))
    fresh.register_load_state_dict_post_hook(lambda module, keys: module.weight.data.view(-1)[index].neg_() and None)
    with pytest.raises(MismatchError, match=rf"but model\.weight {NOT_AS_SAVED}(?s:.*)partly restored"):
        restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})


@pytest.mark.parametrize("size", [4, 100_000])
def test_a_tensor_that_lands_in_the_wrong_place_is_caught_though_only_torch_loads_it(tmp_path, monkeypatch, size):
    def crossed(plan, entry, saved, live):
        match(plan, entry, saved, dict(zip(live, reversed(live.values()), strict=True)))

    saved, fresh = (nn.ParameterList(torch.randn(size) for _ in range(2)) for _ in range(2))
    match, checkpoint = RestorePlan.match, restpoint.save(tmp_path / "c", {"model": saved})
    monkeypatch.setattr(RestorePlan, "match", crossed)
    with pytest.raises(MismatchError, match=rf"model\.0, model\.1 {NOT_AS_SAVED}"):
        checkpoint.restore({"model": fresh})


@pytest.mark.parametrize(
    "harm", [lambda t: t.view(torch.int32), lambda t: t.view(3, 2), lambda t: t.view(3, 2).T, torch._neg_view]
)
def test_the_same_bytes_as_other_values_are_caught(tmp_path, harm):
    saved, fresh = with_buffer(torch.arange(1.0, 7).view(2, 3)), with_buffer(torch.zeros(2, 3))
    fresh.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "counts", harm(module.counts)))
    with pytest.raises(MismatchError, match=rf"model\.counts {NOT_AS_SAVED}"):
        restpoint.save(tmp_path / "c", {"model": saved}).restore({"model": fresh})


def test_restored_tensors_can_still_be_offloaded_by_freeing_their_storage(tmp_path):
    train(tmp_path, 1, tiny_state(width=20_000))
    state = tiny_state(width=20_000)
    restpoint.open(tmp_path).restore(state)
    moments = [tensor for fields in state["optimizer"].state.values() for tensor in fields.values()]
    assert all(tensor.untyped_storage().resizable() for tensor in (*state["model"].parameters(), *moments))


class Average:
    def __init__(self, model):
        self.values = [parameter.data for parameter in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        for own, saved in zip(self.values, state["values"], strict=True):
            own.copy_(saved)


def test_an_object_that_loads_into_the_models_memory_is_caught(tmp_path):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    checkpoint = restpoint.save(tmp_path / "c", {"model": saved, "average": Average(nn.Linear(2, 2))})
    with pytest.raises(MismatchError, match=rf"model\.weight.*{NOT_AS_SAVED}"):
        checkpoint.restore({"model": fresh, "average": Average(fresh)})


@pytest.mark.parametrize("harm", [lambda fields: fields["exp_avg"].zero_(), lambda fields: fields.pop("exp_avg")])
def test_an_optimizer_that_loses_a_moment_as_it_loads_is_an_error(tmp_path, harm):
    train(tmp_path, 2)
    state = tiny_state()
    state["optimizer"].register_load_state_dict_post_hook(lambda loaded: harm(loaded.state[state["model"][3].bias]))
    with pytest.raises(MismatchError, match=rf"optimizer\.state\.model\.3\.bias\.exp_avg {NOT_AS_SAVED}"):
        train(tmp_path, 3, state)


class Forgetful:
    def __init__(self, seen=0):
        self.seen, self.mean, self.peak = seen, torch.full((2,), float(seen)), torch.tensor(seen)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        self.peak = state["peak"]


def test_an_own_object_that_differs_after_loading_gets_a_warning(tmp_path, said):
    restpoint.save(tmp_path / "c", {"stats": Forgetful(3)}).restore({"stats": Forgetful()})
    assert "After loading, stats.seen, stats.mean did not hold what was saved" in said()


@pytest.mark.parametrize("source", ["own", "safetensors", "cast"])
def test_a_sound_restore_reads_nothing_twice_and_warns_of_no_difference(tmp_path, monkeypatch, said, source):
    def build(dtype=torch.float32):
        convolution = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        model = nn.Sequential(nn.Linear(1024, 2100), nn.BatchNorm1d(3), convolution).to(dtype)
        return {"model": model, "optimizer": optim.Adagrad(model.parameters(), initial_accumulator_value=2)}

    saved, fresh = build(), build(torch.bfloat16 if source == "cast" else torch.float32)
    weights = {name: tensor.contiguous() for name, tensor in saved["model"].state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    restpoint.save(tmp_path / "c", saved)
    monkeypatch.delattr(StoredTensor, "read_bits")
    if source == "own":
        restpoint.open(tmp_path / "c").restore(fresh)
    else:
        with restpoint.Run(tmp_path / "run", fresh, init=tmp_path / "model.safetensors", progress=False):
            pass
    assert same(fresh["model"][0].weight.data, saved["model"][0].weight.data.to(fresh["model"][0].weight.dtype))
    assert "After loading" not in said()
    assert "rounded" not in said()
