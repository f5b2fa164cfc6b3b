import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import restpoint
from restpoint import CheckpointError, MismatchError, trainable
from restpoint._adapters.entries import changes
from support import processes
from support.adapters import (
    Classifier,
    adam,
    after_steps,
    behaviour,
    finetune,
    gpt2,
    lora,
    same,
    tensors_of,
)
from support.scripts.adapters import train_on_ranks
from support.versions import FSDP2_ON_CPUS, require

HEAD = {"head.0.weight", "head.0.bias", "head.2.weight", "head.2.bias"}
STATISTICS = {"encoder.1.running_mean", "encoder.1.running_var", "encoder.1.num_batches_tracked"}


def saved_names(location):
    return set(restpoint.open(location).weights())


def finetune_trainable(location, model, *args, **options):
    return finetune(location, model, *args, entry=trainable(model), **options)


def test_it_saves_what_trains_and_resumes_exactly(tmp_path):
    unbroken = finetune_trainable(tmp_path / "a", Classifier(), 4)
    finetune_trainable(tmp_path / "b", Classifier(), 2)
    assert set(load_file(tmp_path / "b/checkpoint-2/trainable.safetensors")) == HEAD | STATISTICS
    assert same(tensors_of(finetune_trainable(tmp_path / "b", Classifier(head_seed=1), 4)), tensors_of(unbroken))


def test_named_modules_are_saved_whether_or_not_they_need_gradients(tmp_path):
    model = Classifier().requires_grad_(False)
    restpoint.save(tmp_path / "c", {"model": trainable(torch.compile(model, backend="eager"), ["head"])})
    assert saved_names(tmp_path / "c") == HEAD | STATISTICS
    with pytest.raises(ValueError, match=r"no submodule 'haed'\. It has: encoder, head"):
        trainable(model, ["head", "haed"])


@pytest.mark.parametrize("fused", [False, True])
def test_a_layer_that_trained_only_between_two_saves_and_before_a_resume_is_kept(tmp_path, fused):
    def go(location, steps):
        model = Classifier()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
        return finetune_trainable(
            location, model, steps, lambda step: model.encoder[3].requires_grad_(step == 2), optimizer
        )

    unbroken = go(tmp_path / "a", 7)
    for steps in (3, 5, 7):
        resumed = go(tmp_path / "b", steps)
    assert not torch.equal(resumed.encoder[3].weight, Classifier().encoder[3].weight)
    assert same(tensors_of(resumed), tensors_of(unbroken))
    assert saved_names(tmp_path / "b") == HEAD | STATISTICS | {"encoder.3.weight", "encoder.3.bias"}


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(1.01),
        lambda layer: layer.weight[3, 4].add_(1),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1, requires_grad=False)),
    ],
    ids=["through data", "one value", "replaced"],
)
def test_a_frozen_tensor_that_changes_by_hand_is_saved(tmp_path, write, said):
    model = Classifier()
    finetune_trainable(tmp_path, model, 2, lambda step: step == 2 and write(model.encoder[0]), adam(model))
    fresh = Classifier()
    restpoint.open(tmp_path).restore({"model": trainable(fresh)})
    assert same(tensors_of(fresh), tensors_of(model))
    assert "encoder.0.weight changed in this run" in said()


def test_the_base_is_read_once_a_run_and_a_rewrite_of_equal_values_saves_nothing(tmp_path, monkeypatch):
    read, take_fingerprints = [], changes.take_fingerprints
    monkeypatch.setattr(
        changes, "take_fingerprints", lambda tensors: read.extend(tensors) or take_fingerprints(tensors)
    )
    model = Classifier()
    finetune_trainable(tmp_path, model, 3, every=1)
    assert read.count("encoder.0.weight") == 1
    model = Classifier()
    finetune_trainable(tmp_path, model, 6, lambda step: step == 5 and model.encoder[3].weight.mul_(1), every=1)
    assert read.count("encoder.0.weight") == 2
    assert saved_names(tmp_path) == HEAD | STATISTICS


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(64.0))
        self.register_buffer("average", torch.zeros(32))
        self.calls = 0

    def forward(self, x):
        self.average.data.lerp_(x.mean(0), 0.1)
        self.calls += 1
        return x

    def get_extra_state(self):
        return {"calls": self.calls, "tensor": torch.ones(2)}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_buffers_that_move_and_extra_state_are_saved_and_constant_buffers_are_not(tmp_path):
    model, fresh = Classifier(), Classifier()
    for each in (model, fresh):
        each.encoder.append(Stateful())
    finetune_trainable(tmp_path, model, 2)
    assert saved_names(tmp_path) == HEAD | STATISTICS | {"encoder.6.average"}
    restpoint.open(tmp_path).restore({"model": trainable(fresh)})
    assert same(tensors_of(fresh), tensors_of(model))
    assert fresh.encoder[6].calls == 2


def test_one_trainable_remembers_across_separate_saves(tmp_path):
    model = Classifier()
    part = trainable(model)
    model.encoder[0].requires_grad_(True)
    after_steps(model).encoder.requires_grad_(False)
    for name in "ab":
        restpoint.save(tmp_path / name, {"model": part})
        assert "encoder.0.weight" in saved_names(tmp_path / name)


def test_tied_weights_are_stored_once(tmp_path):
    model, fresh = gpt2().requires_grad_(False), gpt2().requires_grad_(False)
    model.lm_head.requires_grad_(True)
    restpoint.save(tmp_path / "c", {"model": trainable(after_steps(model))})
    assert list(load_file(tmp_path / "c/trainable.safetensors")) == ["transformer.wte.weight"]
    restpoint.open(tmp_path / "c").restore({"model": trainable(fresh)})
    assert torch.equal(behaviour(fresh), behaviour(model))


def test_another_base_is_refused_until_the_check_is_waived(tmp_path, said):
    finetune_trainable(tmp_path, Classifier(), 2)
    other = Classifier(seed=1)
    before = tensors_of(other)
    with pytest.raises(MismatchError, match=r"another base.*encoder\.0\.bias.*skip=\['restpoint.base'\]"):
        finetune_trainable(tmp_path, other, 4)
    assert same(before, tensors_of(other))
    finetune_trainable(tmp_path, other, 4, skip=["restpoint.base"])
    assert "was not checked, as you asked" in said()
    finetune_trainable(tmp_path, Classifier(seed=1), 5)
    with pytest.raises(MismatchError, match="another base"):
        finetune_trainable(tmp_path, Classifier(), 6)


def test_the_base_may_be_in_another_precision(tmp_path):
    model = finetune_trainable(tmp_path, Classifier(), 2)
    half = Classifier(head_seed=1).bfloat16()
    restpoint.open(tmp_path).restore({"model": trainable(half)})
    assert same(tensors_of(half), tensors_of(model.bfloat16()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantised_base_is_said_to_be_unchecked(tmp_path, said):
    model = finetune_trainable(tmp_path, Classifier(), 2)
    small = Classifier(head_seed=1)
    small.encoder = torch.ao.quantization.quantize_dynamic(small.encoder, {nn.Linear})
    restpoint.open(tmp_path).restore({"model": trainable(small)})
    assert same(tensors_of(small.head), tensors_of(model.head))
    assert "base was not checked" in said()
    assert "quantised" in said()


def test_a_skipped_head_may_have_another_shape(tmp_path):
    finetune_trainable(tmp_path / "a", Classifier(), 2)
    model = Classifier()
    model.head[2] = nn.Linear(8, 5)
    finetune_trainable(tmp_path / "b", model, 1, init=tmp_path / "a", skip=["model.head.2"])
    assert restpoint.open(tmp_path / "b").weights()["head.2.bias"].shape == (5,)


def test_starting_weights_from_a_whole_checkpoint_survive_a_resume(tmp_path):
    restpoint.save(tmp_path / "whole", {"model": Classifier(seed=3)})
    model = finetune_trainable(tmp_path / "run", Classifier(), 2, init=tmp_path / "whole")
    assert same(
        tensors_of(finetune_trainable(tmp_path / "run", Classifier(), 2, init=tmp_path / "whole")), tensors_of(model)
    )


def test_nothing_to_save_and_empty_placeholders_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no tensors to save"):
        restpoint.save(tmp_path / "a", {"model": trainable(Classifier().requires_grad_(False))})
    model = Classifier()
    model.head[0].weight.data = torch.empty(0)
    with pytest.raises(CheckpointError, match=r"head\.0\.weight is empty, with shape \[0\]"):
        restpoint.save(tmp_path / "b", {"model": trainable(model)})
    assert not list(tmp_path.glob("*/restpoint.json"))


@pytest.mark.parametrize(
    ("kind", "engine"),
    [("head", "ddp"), ("head", "fsdp"), *(pytest.param("lora", e, marks=pytest.mark.slow) for e in ("ddp", "fsdp"))],
)
def test_ranks_resume_exactly_and_one_process_loads_the_result(tmp_path, kind, engine):
    if engine == "fsdp":
        require(*FSDP2_ON_CPUS)
    for name, stop in (("unbroken", None), ("broken", 2), ("broken", None)):
        (tmp_path / f"{name}-{stop}").mkdir()
        ranks = [processes.start(train_on_ranks, n, 2, tmp_path, kind, engine, name, stop) for n in (0, 1)]
        assert [processes.finish(rank) for rank in ranks] == [0, 0]
    first, second = (restpoint.open(tmp_path / name).weights() for name in ("unbroken", "broken"))
    assert all(torch.equal(first[name], second[name]) for name in first)
    model = lora() if kind == "lora" else Classifier()
    untrained = behaviour(model)
    restpoint.open(tmp_path / "broken").restore({"model": model if kind == "lora" else trainable(model)})
    assert not torch.equal(behaviour(model), untrained)
    if kind == "lora":
        from peft import PeftModel

        other = PeftModel.from_pretrained(gpt2(), tmp_path / "broken/checkpoint-4")
    else:
        restpoint.load_head(tmp_path / "broken.safetensors", other := Classifier())
    assert torch.equal(behaviour(other), behaviour(model))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_layer_without_outputs_is_no_placeholder(tmp_path):
    layers = torch.nn.ModuleList([torch.nn.Linear(2, 2), torch.nn.Linear(2, 0, bias=False)])
    weights = restpoint.save(tmp_path / "c", {"model": trainable(layers)}).weights()
    assert weights["1.weight"].shape == (0, 2)
