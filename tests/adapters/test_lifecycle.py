"""Adapters beside the rest of a run's life: damage, thinning, other tools' runs, and changes in mid-run."""

import json

import pytest
import torch
from peft import PeftModel

import restpoint
from restpoint import DamagedError, Keep, MismatchError
from restpoint._adapters.effect import effects
from restpoint._foreign.locate import open_reader
from restpoint._restore import restore
from support.adapters import (
    adam,
    after_steps,
    behaviour,
    finetune,
    fit_one_batch,
    gpt2,
    lora,
    lora_config,
    same,
    tensors_of,
)
from support.files import flip_bit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("overlap", [False, True])
def test_a_damaged_adapter_falls_back_exactly(tmp_path, overlap):
    unbroken = finetune(tmp_path, lora(), 4, every=2, overlap=overlap)
    flip_bit(tmp_path / "checkpoint-4/adapter_model.safetensors")
    assert same(tensors_of(finetune(tmp_path, lora(), 4)), tensors_of(unbroken))


def test_a_fallback_never_keeps_a_layer_from_the_damaged_checkpoint(tmp_path, monkeypatch):
    def go():
        model = lora()
        return finetune(tmp_path, model, 4, lambda step: model.transformer.ln_f.requires_grad_(step > 2), every=2)

    unbroken = go()
    fill = restore.fill

    def fill_and_find_damage(*args):
        fill(*args)
        monkeypatch.undo()
        raise DamagedError("Its last block is damaged.")

    monkeypatch.setattr(restore, "fill", fill_and_find_damage)
    assert same(tensors_of(go()), tensors_of(unbroken))
    assert (tmp_path / "checkpoint-4-2").exists()


def test_a_thinned_checkpoint_keeps_its_adapter(tmp_path):
    finetune(tmp_path / "run", lora(), 2, every=1, keep=Keep(last=2, full=1))
    expected = behaviour(finetune(tmp_path / "short", lora(), 1))
    model = lora()
    restpoint.open(tmp_path / "run", step=1).restore({"model": model})
    for other in (model, PeftModel.from_pretrained(gpt2(), tmp_path / "run/checkpoint-1")):
        assert torch.equal(behaviour(other), expected)


def test_an_adapter_added_in_mid_run_is_saved(tmp_path):
    def second(model):
        model.add_adapter("second", lora_config(target_modules=["c_fc"]))
        return model

    model = lora()
    finetune(tmp_path, model, 2, lambda step: step == 2 and second(model), every=1)
    fresh = second(lora())
    restpoint.open(tmp_path).restore({"model": fresh})
    assert same(tensors_of(fresh), tensors_of(model))
    assert all("lora_" in name for name in restpoint.open(tmp_path).weights())


def test_a_base_cast_in_mid_run_is_not_taken_for_trained(tmp_path):
    model = lora()
    finetune(tmp_path, model, 2, lambda step: step == 2 and model.transformer.wpe.bfloat16(), every=1)
    assert all("lora_" in name for name in restpoint.open(tmp_path).weights())


def test_adapters_under_other_names_lie_in_their_own_folders(tmp_path):
    first, second = after_steps(lora()), after_steps(lora(gpt2(seed=1), r=3))
    with torch.inference_mode():
        restpoint.save(tmp_path / "c", {"actor": first, "critic": second})
    assert torch.equal(behaviour(PeftModel.from_pretrained(gpt2(seed=1), tmp_path / "c/critic")), behaviour(second))
    with pytest.raises(MismatchError, match=r"actor: it was trained on"):
        restpoint.open(tmp_path / "c").restore({"actor": lora(gpt2(seed=1)), "critic": second})


def test_a_run_goes_on_from_accelerates_checkpoint_of_the_whole_model(tmp_path):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), lora()
    model, optimizer = accelerator.prepare(model, adam(model))
    fit_one_batch(model, optimizer)
    accelerator.save_state(tmp_path / "checkpoint-1")
    fresh = lora()
    with restpoint.Run(tmp_path, {"model": fresh, "optimizer": adam(fresh)}, progress=False) as run:
        assert same(tensors_of(fresh), tensors_of(model))
        run.advance()
    assert all("lora_" in name for name in restpoint.open(tmp_path).weights())


@pytest.mark.parametrize("edit", [{"lora_alpha": "x"}, {"alpha_pattern": {"(": 1}}, {"alpha_pattern": [1]}], ids=str)
def test_a_config_that_makes_no_sense_fails_with_a_message(tmp_path, edit):
    after_steps(lora()).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    (check,) = (effect.check for effect in effects(open_reader(tmp_path)))
    assert check.outcome == "failed"
    assert "give no scale" in check.detail
