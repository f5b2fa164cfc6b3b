"""Every checkpoint loads, as it lies, in its model's own library."""

import json
import tempfile

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models

import restpoint
from restpoint._save import plan
from restpoint._stores import LocalStore
from support.comparing import same

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=30, n_positions=8)),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(vocab_size=30, **SMALL)),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(vocab_size=30, num_key_value_heads=2, **SMALL)),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(image_size=8, patch_size=4, **SMALL)).bfloat16(),
}


def tokenizer(*words):
    vocabulary = {word: number for number, word in enumerate(("?", *words))}
    return tf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "?")))


def loads_whole(model, folder):
    options = {"dtype": "auto"} if isinstance(model, tf.PreTrainedModel) else {}
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return same(dict(loaded.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_the_model_and_its_average(tmp_path, name):
    model = MODELS[name]()
    average = torch.optim.swa_utils.AveragedModel(MODELS[name]())
    average.n_averaged += 7
    before = model.config.to_dict()
    checkpoint = restpoint.save(tmp_path, {"model": torch.compile(model), "ema": average})
    assert loads_whole(model, tmp_path)
    assert loads_whole(average.module, tmp_path / "ema")
    assert model.config.to_dict() == before
    assert tf.AutoConfig.from_pretrained(tmp_path).architectures == [type(model).__name__]
    checkpoint.restore({"ema": (fresh := torch.optim.swa_utils.AveragedModel(MODELS[name]()))})
    assert same(fresh.state_dict(), average.state_dict())


def test_a_tie_that_the_config_does_not_declare_still_loads(tmp_path):
    model = MODELS["mixtral"]()
    model.lm_head.weight = model.model.embed_tokens.weight
    restpoint.save(tmp_path, {"model": model}).restore({"model": model})
    assert loads_whole(model, tmp_path)


def test_large_weights_are_sharded_and_what_makes_them_load_comes_last(tmp_path, monkeypatch):
    from diffusers import UNet2DModel

    unet = UNet2DModel(
        block_out_channels=(8,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), norm_num_groups=4
    )
    model, written, write = MODELS["gpt2"](), [], LocalStore.write
    monkeypatch.setattr(plan, "SHARD_LIMIT", 5000)
    monkeypatch.setattr(
        LocalStore, "write", lambda self, key, *a, **k: (written.append(key), write(self, key, *a, **k))
    )
    restpoint.save(tmp_path, {"model": model, "unet": unet})
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2
    assert loads_whole(model, tmp_path)
    assert loads_whole(unet, tmp_path / "unet")
    is_weights = [key.endswith(".safetensors") for key in written]
    assert is_weights == sorted(is_weights, reverse=True)


def test_tokenizers_lie_beside_the_weights_and_follow_edits(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "no such folder"))
    state = {"model": MODELS["gpt2"](), "tokenizer": tokenizer("a"), "second": tokenizer("b", "c")}
    with restpoint.Run(tmp_path, state, every=1) as run:
        run.advance()
        state["tokenizer"].add_tokens(["new"])
        state["model"].config.resid_pdrop = 0.25
        run.advance()
    monkeypatch.undo()
    vocabularies = [
        sorted(tf.AutoTokenizer.from_pretrained(tmp_path / folder).get_vocab())
        for folder in ("checkpoint-1", "checkpoint-2", "checkpoint-2/second")
    ]
    assert vocabularies == [["?", "a"], ["?", "a", "new"], ["?", "b", "c"]]
    assert tf.AutoConfig.from_pretrained(tmp_path / "checkpoint-2").resid_pdrop == 0.25
    with restpoint.Run(tmp_path, {"model": state["model"]}) as run:
        assert run.step == 2
