"""How stored names are matched with a model's: without Transformers where that is safe, and otherwise by asking it."""

import json
import shutil
import subprocess
import sys

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import restpoint
from restpoint._hf.conventions import DIFFUSERS_CONVENTIONS, TRANSFORMERS_CONVENTIONS
from restpoint._hf.skeleton import needs_no_vocabulary, skeleton_of
from restpoint._hf.versions import has_conversion_rules
from support import models
from support.comparing import assert_same_weights
from support.exports import export
from support.files import read_json, tensors_in
from support.models import loaded, logits, saved
from support.versions import require

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def xglm(seed=0):
    """A model with tied embeddings, of an architecture whose ties only the library knows."""
    assert "XGLMForCausalLM" not in TRANSFORMERS_CONVENTIONS
    torch.manual_seed(seed)
    sizes = {"d_model": 16, "ffn_dim": 24, "attention_heads": 2}
    return transformers.XGLMForCausalLM(transformers.XGLMConfig(vocab_size=64, num_layers=1, init_std=0.5, **sizes))


def with_lora(model, *modules):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(modules), init_lora_weights=False))


@pytest.fixture(scope="module")
def xglm_base(tmp_path_factory):
    return models.publish(xglm(), tmp_path_factory.mktemp("xglm"))


def renaming_rules(model):
    if not has_conversion_rules():
        return model._checkpoint_conversion_mapping
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=False)


@pytest.mark.parametrize("name", TRANSFORMERS_CONVENTIONS)
def test_the_listed_conventions_are_the_librarys(name):
    if name == "Gemma3ForCausalLM":
        require("transformers", "5")  # Version 4 gives it a prefix that none of its tensors has.
    conventions, config = TRANSFORMERS_CONVENTIONS[name], getattr(transformers, name).config_class()
    config.num_hidden_layers, config.tie_word_embeddings = 1, True
    config = config.to_dict() | {"architectures": [name]}
    config |= {"layer_types": config["layer_types"][:1]} if config.get("layer_types") else {}
    for dtype in ("float16", "bfloat16"):
        skeleton = skeleton_of(config | {"dtype": dtype})
        assert bool(skeleton.kept_in_float32(skeleton.shapes)) == (dtype in conventions.keeps_float32)
    assert conventions.ties == skeleton.ties
    assert conventions.prefix in ("", skeleton.prefix)
    assert conventions.renamed or not renaming_rules(skeleton._model)
    bare = {live.removeprefix(conventions.prefix): live for live in skeleton.shapes if ".experts." not in live}
    assert skeleton.routes(dict.fromkeys(bare)).renamed == bare


@pytest.mark.parametrize("name", DIFFUSERS_CONVENTIONS)
def test_the_listed_models_of_diffusers_keep_nothing_in_float32(name):
    assert not getattr(diffusers, name)._keep_in_fp32_modules


def test_matching_names_need_no_library(base, xglm_base, tmp_path):
    with_lora(loaded(base), "c_attn").save_pretrained(tmp_path / "gpt2-lora")
    with_lora(loaded(xglm_base), "q_proj").save_pretrained(tmp_path / "xglm-lora")
    restpoint.save(tmp_path / "gpt2-checkpoint", {"model": models.gpt2(), "tokenizer": models.tokenizer()})
    saved(xglm(seed=1), tmp_path / "xglm.pt")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, **sizes))
    saved(bert, tmp_path / "bert.pt")
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, d_model=16, num_layers=1))
    for name, model in {"t5-checkpoint": t5, "xglm-checkpoint": xglm()}.items():
        restpoint.save(tmp_path / name, {"model": model, "tokenizer": models.tokenizer()})
    jobs = {
        "t5-checkpoint": {"dtype": "bfloat16"},
        "xglm-checkpoint": {},
        "bert.pt": {"base": str(models.publish(bert, tmp_path / "bert"))},
        "xglm.pt": {"base": str(xglm_base)},
        "gpt2-checkpoint": {},
        "gpt2-lora": {"merge": True},
        "xglm-lora": {"merge": True},
    }
    script = """
import json, sys, restpoint
from support.versions import require
for source, options in json.loads(sys.argv[1]).items():
    restpoint.open(source).export(source + "-out", **options)
print(*sys.modules)
"""
    jobs = {str(tmp_path / name): options for name, options in jobs.items()}
    done = subprocess.run([sys.executable, "-c", script, json.dumps(jobs)], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers"} & set(done.stdout.split())
    assert_same_weights(loaded(tmp_path / "t5-checkpoint-out"), t5.to(torch.bfloat16))
    assert tensors_in(tmp_path / "xglm-checkpoint-out").keys() == tensors_in(xglm_base).keys()
    assert tensors_in(tmp_path / "bert.pt-out").keys() == tensors_in(tmp_path / "bert").keys()
    assert tensors_in(tmp_path / "xglm.pt-out").keys() == tensors_in(xglm_base).keys()
    assert_same_weights(loaded(tmp_path / "xglm.pt-out"), xglm(seed=1))
    assert tensors_in(tmp_path / "gpt2-checkpoint-out").keys() == tensors_in(base).keys()


def test_a_tie_is_stored_once_without_a_base(xglm_base, tmp_path, out):
    model = xglm(seed=1)
    model.value_head = torch.nn.Linear(16, 1, bias=False)
    restpoint.save(tmp_path / "checkpoint", {"model": model, "tokenizer": models.tokenizer()})
    export(tmp_path / "checkpoint", out)
    assert tensors_in(out).keys() == {*tensors_in(xglm_base), "value_head.weight"}


@pytest.mark.parametrize("copies_in_base", [1, 2])
def test_embeddings_that_were_trained_apart_are_refused(copies_in_base, xglm_base, tmp_path, out):
    stock = shutil.copytree(xglm_base, tmp_path / "stock")
    if copies_in_base == 2:
        save_file({name: tensor.clone() for name, tensor in xglm().state_dict().items()}, stock / "model.safetensors")
    state = xglm(seed=1).state_dict()
    export(saved(state, tmp_path / "tied.pt"), out, base=stock)
    assert tensors_in(out).keys() == tensors_in(xglm_base).keys()
    state["lm_head.weight"] = state["lm_head.weight"] + 1
    with pytest.raises(restpoint.MismatchError, match="trained apart"):
        export(saved(state, tmp_path / "apart.pt"), tmp_path / "apart", base=stock)


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_merge_into_one_tied_tensor_unties_it(module, xglm_base, tmp_path, out):
    model = with_lora(loaded(xglm_base), module)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    export(tmp_path / "adapter", out, merge=True)
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=2e-4, rtol=1e-4)


def test_an_adapter_of_the_bare_model_merges_into_a_base_with_a_head(xglm_base, tmp_path, out):
    model = loaded(xglm_base)
    with_lora(model.model, "q_proj").save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, base=xglm_base, merge=True)
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=2e-4, rtol=1e-4)
    assert not torch.allclose(logits(model), logits(xglm()), atol=0.01)


@pytest.mark.parametrize(
    ("name", "needs_none"),
    [
        ("ByT5Tokenizer", True),
        ("CanineTokenizer", True),
        ("GPT2Tokenizer", False),
        ("PreTrainedTokenizer", False),
        ("PreTrainedTokenizerFast", False),
        ("NoSuchTokenizer", False),
    ],
)
def test_which_tokenizers_need_no_vocabulary(name, needs_none):
    assert needs_no_vocabulary(name) is needs_none
