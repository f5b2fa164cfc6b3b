"""The true base is recognised although the adapter changed it, or Transformers did in loading it."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import restpoint
from restpoint import MismatchError
from restpoint._adapters.entries.base_check import check_shifted_weights
from restpoint._adapters.fingerprints.base import check_stored_base, recorded_base
from restpoint._foreign.locate import open_reader
from support.adapters import Classifier, after_steps, behaviour, gpt2, lora
from support.models import mixtral
from support.versions import needs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TARGET = "transformer.h.1.attn.c_attn.weight"


def checked(checkpoint, base, **options):
    return check_stored_base(recorded_base(entry_of(checkpoint)), entry_of(base).tensors, **options)


def entry_of(location):
    return open_reader(location).weight_set()


def tuned(name, amount=0.01):
    model = gpt2()
    model.get_parameter(name).data.add_(amount)
    return model


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_weights_that_the_adapter_changed_are_not_held_against_the_files(tmp_path, start):
    restpoint.save(tmp_path / "c", {"model": lora(init_lora_weights=start)})
    gpt2().save_pretrained(tmp_path / "base")
    check = checked(tmp_path / "c", tmp_path / "base")
    assert check.outcome == "not checked"
    assert f"init_lora_weights='{start}' changed 2 of its weights" in check.detail
    tuned("transformer.ln_f.weight").save_pretrained(tmp_path / "other")
    check = checked(tmp_path / "c", tmp_path / "other")
    assert check.outcome == "failed"
    assert "another base: 1 of" in check.detail


@needs("peft", "0.22")
def test_kasa_changes_its_base_too(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["encoder.0"], kasa_config=peft.KasaConfig())
    restpoint.save(tmp_path / "c", {"model": peft.get_peft_model(Classifier(), config)})
    save_file(Classifier().state_dict(), tmp_path / "base.safetensors")
    assert "kasa_config changed 1 of" in checked(tmp_path / "c", tmp_path / "base.safetensors").detail


def test_the_weights_that_peft_makes_of_a_base_show_whether_it_is_the_true_one(tmp_path):
    restpoint.save(tmp_path, {"model": lora(init_lora_weights="pissa")})
    outcomes = [
        check_shifted_weights(entry_of(tmp_path), lora(base, init_lora_weights="pissa").get_base_model()).outcome
        for base in (gpt2(), tuned(TARGET, 1e-8), tuned(TARGET))
    ]
    assert outcomes == ["passed", "not checked", "failed"]


def test_a_decomposition_that_differs_in_its_last_bits_restores_with_a_warning(tmp_path, said):
    model = after_steps(lora(init_lora_weights="pissa"))
    restpoint.save(tmp_path, {"model": model})
    nearly = lora(tuned(TARGET, 1e-8), init_lora_weights="pissa")
    restpoint.open(tmp_path).restore({"model": nearly})
    assert "nearly, but not bit for bit" in said()
    torch.testing.assert_close(behaviour(nearly), behaviour(model))
    for other in (lora(), lora(init_lora_weights="olora"), lora(tuned(TARGET), init_lora_weights="pissa")):
        with pytest.raises(MismatchError, match="did not come out as they did in training"):
            restpoint.open(tmp_path).restore({"model": other})


def test_repeated_layers_are_found_under_their_old_numbers(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    base = transformers.LlamaForCausalLM(config)
    base.save_pretrained(tmp_path / "base")
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], layer_replication=[(0, 1), (0, 2)])
    restpoint.save(tmp_path / "c", {"model": peft.get_peft_model(base, adapter)})
    assert checked(tmp_path / "c", tmp_path / "base").outcome == "passed"


def nomic_bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=8, **sizes))


@pytest.mark.parametrize(("build", "part"), [(mixtral, "experts.1.w3"), (nomic_bert, "Wqkv")], ids=["joined", "split"])
@needs("transformers", "5.27")
def test_tensors_that_transformers_converts_are_compared_as_it_loads_them(tmp_path, build, part):
    base = build()
    base.save_pretrained(tmp_path / "base")
    restpoint.save(tmp_path / "c", {"model": peft.get_peft_model(base, peft.LoraConfig(target_modules=["o_proj"]))})
    assert checked(tmp_path / "c", tmp_path / "base").outcome == "passed"

    # A checkpoint of an older release has no config, so the base's own must serve.
    older, files = recorded_base(entry_of(tmp_path / "c")), entry_of(tmp_path / "base").tensors
    older.config = None
    assert check_stored_base(older, files).outcome == "not checked"
    config = json.loads((tmp_path / "base/config.json").read_text())
    assert check_stored_base(older, files, config=config).outcome == "passed"

    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "base/model.safetensors").items()}
    tensors[next(name for name in tensors if part in name)][-1, 3] += 0.01
    save_file(tensors, tmp_path / "base/model.safetensors")
    assert "another base: 1 of" in checked(tmp_path / "c", tmp_path / "base").detail


def test_new_rows_that_a_checkpoint_lacks_are_not_blamed_on_the_base(tmp_path):
    base = gpt2()
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(52, mean_resizing=False)  # It was not loaded from files, so nothing shows this.
    restpoint.save(tmp_path / "c", {"model": lora(base)})
    check = checked(tmp_path / "c", tmp_path / "base", name="org/base")
    assert check.outcome == "failed"
    assert check.detail.startswith("transformer.wte.weight had 52 rows in training, and 50 in org/base")


def test_pissa_is_merged_only_into_the_weights_that_it_was_trained_on(tmp_path):
    model = after_steps(lora(init_lora_weights="pissa"))
    checkpoint = restpoint.save(tmp_path / "c", {"model": model})
    gpt2().save_pretrained(tmp_path / "base")
    checkpoint.export(tmp_path / "merged", base=tmp_path / "base", merge=True, no_processor=True)
    merged = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(behaviour(merged), behaviour(model))
    tuned(TARGET).save_pretrained(tmp_path / "other")
    with pytest.raises(restpoint.CheckpointError, match="did not come out as they did in training"):
        checkpoint.export(tmp_path / "wrong", base=tmp_path / "other", merge=True, no_processor=True)
    assert not (tmp_path / "wrong").exists()


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2"])
def test_an_export_warns_if_peft_cannot_change_the_base_again(tmp_path, said, start):
    restpoint.save(tmp_path / "c", {"model": lora(init_lora_weights=start)}).export(tmp_path / "out")
    assert ("with random numbers or data" in said()) == (start != "pissa")
