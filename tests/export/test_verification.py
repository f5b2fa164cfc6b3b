"""`export --verify` compares the export with its source. Each kind of source passes, and fails with a fault put in."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import restpoint
from restpoint._adapters import merge
from restpoint._export import FailedSmokeTestError, job, merging
from restpoint._export.write import Files
from support import models
from support.cli import cli
from support.files import read_json
from support.foreign import lycoris_targets
from support.merging import adapted, llama_base, lora, perturb, rope
from support.models import loaded, logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUERIES = {"target_modules": ["q_proj", "v_proj"]}


@pytest.fixture
def spoil(monkeypatch):
    """Change the files of each export after it was planned, as a fault in the planning would."""

    def put(change):
        def files(package, *args, **kwargs):
            change(package)
            return Files(package, *args, **kwargs)

        monkeypatch.setattr(job, "Files", files)

    return put


def edit_config(key, **settings):
    def change(package):
        old = json.loads(package.texts[key]) if key in package.texts else package.copies.pop(key).json()
        package.texts[key] = json.dumps(old | settings).encode()

    return change


def largest_difference(check):
    return float(check.detail.partition("from the source is ")[2].partition(",")[0])


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_merge_with_the_bases_rope_fails(dtype, verified, tmp_path, out, monkeypatch):
    model = adapted(llama_base(tmp_path / "base"), lora(**QUERIES), **rope(10000.0))
    restpoint.save(tmp_path / "adapter", {"model": model})
    assert verified(tmp_path / "adapter", tmp_path / "mended", merge=True, dtype=dtype).outcome == "passed"
    monkeypatch.setattr(merging, "trained_config", lambda entry, adapter, stock, base: stock)
    monkeypatch.setattr("restpoint._export.smoke_child.compare._SETTINGS", ())  # The outputs alone must show it.
    with pytest.raises(FailedSmokeTestError, match=r"largest difference from the source is \d") as failure:
        verified(tmp_path / "adapter", out, merge=True, dtype=dtype)
    assert largest_difference(failure.value.smoke_test.checks[-1]) > 1
    assert not out.exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_merge_passes_in_each_dtype_and_fails_with_a_module_left_out(dtype, verified, tmp_path, out, monkeypatch):
    stock = llama_base(tmp_path / "base", dtype)
    adapted(stock, lora(**QUERIES), dtype=torch.float32).save_pretrained(tmp_path / "adapter")
    check = verified(tmp_path / "adapter", tmp_path / "right", merge=True)
    assert check.outcome == "passed"
    assert (largest_difference(check) < 1e-4) == (dtype == torch.float32)
    right = merge._merged_weight
    monkeypatch.setattr(merge, "_merged_weight", lambda u, weight: weight if "v_proj" in u.module else right(u, weight))
    with pytest.raises(FailedSmokeTestError):
        verified(tmp_path / "adapter", out, merge=True)


def test_a_trained_token_that_is_lost_fails(verified, tmp_path, out, monkeypatch):
    stock = llama_base(tmp_path / "base", vocab_size=5000)
    restpoint.save(tmp_path / "adapter", {"model": adapted(stock, lora(**QUERIES, trainable_token_indices=[2345]))})
    monkeypatch.setattr(merge, "_with_rows", lambda module, indices, rows, weight: weight)
    with pytest.raises(FailedSmokeTestError, match="largest difference"):
        verified(tmp_path / "adapter", out, merge=True)


@pytest.mark.parametrize("writer", ["restpoint", "transformers", "torch"])
def test_a_whole_model_is_compared_with_its_checkpoint(writer, base, verified, spoil, tmp_path, out):
    model, source = models.gpt2(seed=1), tmp_path / "source"
    save = {"restpoint": lambda: restpoint.save(source, {"model": model}), "torch": lambda: models.saved(model, source)}
    save.get(writer, lambda: model.save_pretrained(source))()
    exact = verified(source, tmp_path / "exact", base=base)
    assert (exact.outcome, largest_difference(exact)) == ("passed", 0)
    cast = verified(source, tmp_path / "cast", base=base, dtype="bf16")
    assert cast.outcome == "passed"
    assert largest_difference(cast) > 0
    assert verified(source, tmp_path / "edited", base=base, set={"activation_function": "relu"}).outcome == "passed"
    spoil(edit_config("config.json", activation_function="relu"))
    with pytest.raises(FailedSmokeTestError, match="in logits"):
        verified(source, out, base=base)


def test_another_stop_token_fails_though_the_logits_agree(base, verified, spoil, out):
    spoil(edit_config("generation_config.json", eos_token_id=9))
    with pytest.raises(FailedSmokeTestError, match="eos_token_id for generation is 9, and not 1"):
        verified(base, out)


def test_an_adapter_alone_is_compared_on_its_base(base, verified, spoil, tmp_path, out):
    restpoint.save(tmp_path / "adapter", {"model": adapted(base, lora())})
    assert verified(tmp_path / "adapter", tmp_path / "cast", dtype="bf16").outcome == "passed"
    spoil(edit_config("adapter_config.json", lora_alpha=4))
    with pytest.raises(FailedSmokeTestError, match="largest difference"):
        verified(tmp_path / "adapter", out)


@pytest.mark.slow
@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("kind", ["trainable", "lycoris", "ia3"])
def test_other_kinds_of_adapter(kind, merged, verified, tmp_path, out):
    from lycoris import create_lycoris

    entry = model = loaded(llama_base(tmp_path / "base")).requires_grad_(False)
    if kind == "trainable":
        perturb(model.model.layers[0].mlp.requires_grad_())
        entry = restpoint.trainable(model)
    elif kind == "ia3":
        entry = perturb(peft.get_peft_model(model, peft.IA3Config(**QUERIES, feedforward_modules=[])))
    else:
        with lycoris_targets(".*q_proj"):
            entry = create_lycoris(model, 1.0, linear_dim=2, linear_alpha=1, algo="loha")
        entry.apply_to()
        perturb(entry)
    restpoint.save(tmp_path / "source", {"model": entry})
    assert not torch.allclose(logits(model), logits(loaded(tmp_path / "base")), atol=1e-3)
    check = verified(tmp_path / "source", out, merge=merged, dtype="fp16")
    assert check.outcome == "passed", check


MODELS = {
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=16)
    ),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(text_config=models.text_sizes(), vision_config=models.llava().config.vision_config)
    ),
    "whisper": lambda: transformers.WhisperModel(
        transformers.WhisperConfig(
            vocab_size=64, pad_token_id=0, d_model=12, encoder_layers=1, decoder_layers=1, max_source_positions=4
        )
    ),
    "unet": models.unet,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_models_with_other_inputs(kind, verified, tmp_path, out):
    MODELS[kind]().save_pretrained(tmp_path / "source")
    check = verified(tmp_path / "source", out, no_processor=True, dtype="fp16")
    assert check.outcome == "passed", check
    assert largest_difference(check) > 0


@pytest.mark.slow
def test_a_vision_tower_is_compared_too(verified, spoil, tmp_path, out):
    source = models.publish(models.llava(), tmp_path / "source", models.llava_processor)
    assert verified(source, tmp_path / "right").outcome == "passed"
    spoil(edit_config("config.json", projector_hidden_act="relu"))
    with pytest.raises(FailedSmokeTestError, match="of input 2"):
        verified(source, out)


def test_a_sentence_encoder_with_another_pooling_fails(verified, spoil, tmp_path, out):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    sizes = {key: value for key, value in models.text_sizes().items() if key != "num_key_value_heads"}
    stock = models.publish(transformers.BertModel(transformers.BertConfig(**sizes)), tmp_path / "bert")
    sentence_transformers.SentenceTransformer(str(stock)).save(
        str(source := tmp_path / "source"), create_model_card=False
    )
    pooling = source / "1_Pooling" / "config.json"
    pooling.write_text(json.dumps(read_json(pooling) | {"pooling_mode": "cls"}))
    assert verified(source, tmp_path / "right").outcome == "passed"
    spoil(lambda package: package.copies.pop("modules.json", None) or package.texts.pop("modules.json", None))
    with pytest.raises(FailedSmokeTestError, match="in sentence embeddings"):
        verified(source, out)


def test_a_source_that_cannot_be_loaded_is_not_checked_and_the_export_stays(base, verified, tmp_path, out, monkeypatch):
    monkeypatch.setattr("restpoint._export.smoke_child.compare.available_memory", lambda: 1000)
    done = cli("export", shutil.copytree(base, tmp_path / "source"), out, "--verify", "--json")
    assert done.code == 0
    assert done.json["checks"][-1]["outcome"] == "not checked"
    assert "of memory" in done.json["checks"][-1]["detail"]
