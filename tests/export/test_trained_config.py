"""A merged model gets the config that it was trained with."""

import json
import math

import peft
import pytest
import torch
import transformers

import restpoint
from support.exports import export
from support.files import read_json, tensors_in
from support.merging import adapted, assert_behaves_as, llama_base, lora, perturb, rope
from support.models import loaded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROPE = rope(500.0)
QUERIES = {"target_modules": ["q_proj"]}


def test_rope_and_the_stop_token_ship_and_the_cache_stays_on(tmp_path, out, caplog):
    model = adapted(llama_base(tmp_path / "base"), lora(**QUERIES), **ROPE, use_cache=False)
    model.generation_config.eos_token_id = [2, 7]
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)
    merged = loaded(out)
    assert merged.generation_config.eos_token_id == [2, 7]
    assert merged.config.use_cache
    assert merged.generation_config.use_cache is not False
    assert "does not record the config" not in caplog.text


@pytest.mark.parametrize("options", [{}, ROPE])
def test_a_base_with_the_older_keys_for_rope_keeps_them(options, tmp_path, out):
    stock = llama_base(tmp_path / "base")
    config = read_json(stock / "config.json") | {"rope_theta": 500.0, "rope_scaling": None}
    config.pop("rope_parameters", None)
    (stock / "config.json").write_text(json.dumps(config))
    model = perturb(
        peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(stock, **options), lora(**QUERIES))
    )
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)
    shipped = read_json(out / "config.json")
    assert shipped["rope_theta"] == 500
    assert shipped.get("rope_scaling") == ({"rope_type": "linear", "factor": 4.0} if options else None)


def test_labels_ship_by_name(base, tmp_path, out):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    model = adapted(base, lora(task_type="SEQ_CLS"), transformers.AutoModelForSequenceClassification, id2label=labels)
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert loaded(out).config.id2label == labels
    assert_behaves_as(out, model)


class Subclass(transformers.LlamaForCausalLM):
    pass


@pytest.mark.parametrize("kind", [transformers.LlamaModel, Subclass])
def test_the_bare_model_or_a_subclass_keeps_the_bases_class(kind, verified, tmp_path, out):
    stock = llama_base(tmp_path / "base")
    restpoint.save(tmp_path / "adapter", {"model": adapted(stock, lora(**QUERIES), kind)})
    assert verified(tmp_path / "adapter", out, merge=True).outcome == "passed"
    assert type(loaded(out)) is transformers.LlamaForCausalLM


def test_a_checkpoint_without_the_config_gets_a_warning(base, tmp_path, out, caplog):
    adapted(base, lora()).save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, merge=True)
    assert "does not record the config" in caplog.text


@pytest.mark.parametrize("writer", ["peft", "restpoint"])
def test_an_adapter_alone_runs_on_its_base_as_that_was_trained(writer, verified, tmp_path, out, caplog):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_base(tmp_path / "base", tie_word_embeddings=True))
    model.resize_token_embeddings(66, mean_resizing=False)
    config = peft.TrainableTokensConfig(token_indices=[64, 65], target_modules=["embed_tokens"])
    model = perturb(peft.get_peft_model(model, config))
    if writer == "peft":
        model.save_pretrained(tmp_path / "adapter")
    else:
        restpoint.save(tmp_path / "adapter", {"model": model})
    check = verified(tmp_path / "adapter", out)
    assert check.outcome == "passed", check
    assert ("other values of vocab_size than" in caplog.text) == (writer == "restpoint")


GROWN = {
    "saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "one saved": {"modules_to_save": ["embed_tokens"]},
    "tokens": {"trainable_token_indices": [64, 65]},
    "frozen": {},
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("writer", "kind"), [("peft", "saved"), ("peft", "tokens"), *(("restpoint", k) for k in GROWN)]
)
def test_a_grown_vocabulary(writer, kind, tied, verified, tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama_base(tmp_path / "base", tie_word_embeddings=tied))
    model.resize_token_embeddings(66, mean_resizing=False)
    model = perturb(peft.get_peft_model(model, lora(**QUERIES, **GROWN[kind])))
    if writer == "peft":
        model.save_pretrained(tmp_path / "adapter")
    else:
        restpoint.save(tmp_path / "adapter", {"model": model})
    check = verified(tmp_path / "adapter", out, merge=True)
    assert check.outcome == "passed", check
    ids = torch.tensor([[3, 64, 65, 5]])
    torch.testing.assert_close(loaded(out)(ids).logits, model(ids).logits, atol=2e-4, rtol=1e-4)
    assert ("lm_head.weight" in tensors_in(out)) == (not tied or "saved" in kind)


def test_an_infinite_setting_ships_as_transformers_reads_it(tmp_path, out):
    model = adapted(llama_base(tmp_path / "base", limits=[0.0, math.inf]), lora(**QUERIES))
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert loaded(out).config.limits == [0.0, math.inf]
