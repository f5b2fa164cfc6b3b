"""A sentence-transformers model keeps its pooling, its further modules and its prompts."""

import peft
import pytest
import torch
import transformers

import restpoint
from support import models
from support.exports import export
from support.files import read_files
from support.models import saved

SentenceTransformer = pytest.importorskip("sentence_transformers").SentenceTransformer
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

SENTENCES = ["w1 w2 w3", "w9 w8 w7 w6 w5 w4 w3 w2"]


def bert(head="BertModel"):
    sizes = {key: value for key, value in models.text_sizes().items() if key != "num_key_value_heads"}
    return getattr(transformers, head)(transformers.BertConfig(**sizes))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    backbone = modules.Transformer(str(models.publish(bert(), folder / "bert")))
    parts = [backbone, modules.Pooling(16, "cls"), modules.Dense(16, 16), modules.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder / "base"), create_model_card=False)
    return folder / "base"


def trained(folder):
    model = SentenceTransformer(str(folder), device="cpu")
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    return model


def assert_same_embeddings(folder, model):
    shipped = SentenceTransformer(str(folder), device="cpu")
    torch.testing.assert_close(shipped.encode(SENTENCES), model.encode(SENTENCES), atol=1e-5, rtol=1e-5)


def test_its_own_folder(encoder, tmp_path, out):
    model = trained(encoder)
    model.save(str(tmp_path / "trained"), create_model_card=False)
    export(tmp_path / "trained", out, base=encoder)
    assert_same_embeddings(out, model)
    assert read_files(out).keys() == {*read_files(encoder), "restpoint.json"}


def test_a_run_records_what_the_script_changed(encoder, verified, tmp_path, out):
    model = trained(encoder)
    model[1] = modules.Pooling(16, "max")
    model.max_seq_length, model.prompts, model.default_prompt_name = 5, {"query": "w20 "}, "query"
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    assert verified(tmp_path / "checkpoint", out).outcome == "passed"
    assert_same_embeddings(out, model)
    assert read_files(out).keys() == {*read_files(encoder), "restpoint.json"}
    export(out, tmp_path / "again")
    assert_same_embeddings(tmp_path / "again", model)
    fresh = trained(encoder)
    restpoint.open(tmp_path / "checkpoint").restore({"model": fresh})
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())


def test_a_state_dict_takes_its_modules_from_the_base(encoder, tmp_path, out, said):
    model = trained(encoder)
    export(saved(model, tmp_path / "last.pt"), out, base=encoder)
    assert_same_embeddings(out, model)
    assert "does not record the pooling" in said()


def test_the_transformers_model_alone_keeps_the_modules_of_its_base(encoder, tmp_path, out):
    model = SentenceTransformer(str(encoder), device="cpu")
    model[0].auto_model.load_state_dict(bert().state_dict())
    restpoint.save(tmp_path / "checkpoint", {"model": model[0].auto_model})
    export(tmp_path / "checkpoint", out)
    assert_same_embeddings(out, model)


def test_a_classifier_of_an_encoder_is_no_encoder(encoder, tmp_path, out, said):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    export(tmp_path / "checkpoint", out)
    assert not {"modules.json", "1_Pooling/config.json"} & read_files(out).keys()
    assert "modules.json" in said()


def test_a_lora_of_an_encoder_merges(encoder, verified, tmp_path, out):
    model = SentenceTransformer(str(encoder), device="cpu")
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=5, target_modules=["query"], init_lora_weights=False))
    for part in (model[0].auto_model.embeddings.LayerNorm, model[2].linear):
        part.weight.requires_grad_().data += torch.rand_like(part.weight)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    assert verified(tmp_path / "checkpoint", out, merge=True).outcome == "passed"
    assert_same_embeddings(out, model)
    export(tmp_path / "checkpoint", tmp_path / "alone", set={"base_model_name_or_path": "org/name"})
    assert {"adapter_model.safetensors", "2_Dense/model.safetensors"} < read_files(tmp_path / "alone").keys()
    assert "config.json" not in read_files(tmp_path / "alone")

    model.add_adapter(peft.LoraConfig(r=2, target_modules=["value"]), "second")
    restpoint.save(tmp_path / "two", {"model": model})
    with pytest.raises(restpoint.MismatchError, match="saved with an adapter inside it"):
        export(tmp_path / "two", tmp_path / "refused")
