"""A run with a schedule-free optimizer exports the weights that `optimizer.eval()` gives, or says that it cannot."""

import peft
import pytest
import torch

import restpoint
from support import models
from support.exports import export, provenance
from support.files import tensors_in
from support.models import loaded, logits, saved

schedulefree = pytest.importorskip("schedulefree")

WARNING = "evaluation weights of model cannot be computed"


def train(model, optimizer, loss):
    optimizer.train()
    for _ in range(5):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def squares(model):
    return model(torch.randn(4, 6)).square().mean()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 300_000))


@pytest.mark.parametrize("kind", ["AdamWScheduleFree", "SGDScheduleFree", "AdamWScheduleFreeReference"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_export_has_the_evaluation_weights(kind, mode, tmp_path, out):
    model = network()
    optimizer = getattr(schedulefree, kind)(model[1:].parameters(), lr=0.1)
    train(model, optimizer, squares)
    getattr(optimizer, mode)()
    restpoint.save(tmp_path / "checkpoint", {"model": model, "optimizer": optimizer})
    export(tmp_path / "checkpoint", out)
    optimizer.eval()
    torch.testing.assert_close(tensors_in(out), model.state_dict(), atol=0, rtol=0)
    assert provenance(out)["source"]["evaluation"] is (True if mode == "train" else None)


@pytest.mark.parametrize("part", ["whole", "an undeclared tie", "lora", "trainable"])
def test_ties_and_adapters_are_moved_too(part, base, tmp_path, out):
    model = loaded(base)
    if part == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True, modules_to_save=["ln_f"]))
    elif part == "trainable":
        model.transformer.h[0].requires_grad_(False)
    elif part == "an undeclared tie":
        model.transformer.h[1].mlp = model.transformer.h[0].mlp
    optimizer = schedulefree.AdamWScheduleFree([p for p in model.parameters() if p.requires_grad], lr=0.05)
    tokens = torch.tensor([[3, 9, 27, 5]])
    train(model, optimizer, lambda model: model(tokens, labels=tokens).loss)
    held = restpoint.trainable(model) if part == "trainable" else model
    restpoint.save(tmp_path / "checkpoint", {"model": held, "optimizer": optimizer})
    export(tmp_path / "checkpoint", out, merge=part in ("lora", "trainable"))
    in_training = logits(model)
    optimizer.eval()
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=2e-4, rtol=1e-4)
    assert not torch.allclose(in_training, logits(model), atol=0.01)


@pytest.mark.parametrize("cause", ["another tool's checkpoint", "a wrapper", "stripped"])
def test_where_they_cannot_be_computed_a_warning_says_so(cause, tmp_path, out, said):
    model = torch.nn.Linear(6, 6)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    if cause == "a wrapper":
        optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.1))
    train(model, optimizer, squares)
    source = tmp_path / "checkpoint"
    if cause == "another tool's checkpoint":
        saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, source)
    else:
        restpoint.save(source, {"model": model, "optimizer": optimizer})
    if cause == "stripped":
        (source / "restpoint.thinned.json").write_text('{"thinned":true}')
    export(source, out)
    assert WARNING in said()
    assert provenance(out)["source"]["evaluation"] is False
    torch.testing.assert_close(tensors_in(out), model.state_dict(), atol=0, rtol=0)


def test_an_average_is_left_as_it_is(tmp_path, out):
    model = models.gpt2()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    train(model, optimizer, lambda model: model(torch.tensor([[3, 9]])).logits.sum())
    average = torch.optim.swa_utils.AveragedModel(model)
    restpoint.save(tmp_path / "checkpoint", {"model": model, "ema": average, "optimizer": optimizer})
    export(tmp_path / "checkpoint", out, no_processor=True)
    assert torch.equal(logits(loaded(out)), logits(average.module))
