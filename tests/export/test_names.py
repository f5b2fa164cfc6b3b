"""How stored names are matched with a model's: without Transformers where that is safe, and otherwise by asking it."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import restpoint
from restpoint._hf.outline import CONVENTIONS
from restpoint._hf.skeleton import needs_no_vocabulary, skeleton_of
from support import models
from support.comparing import assert_same_weights
from support.exports import export
from support.files import read_json, tensors_in
from support.models import loaded, logits, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def opt(seed=0):
    """A model with tied embeddings, of an architecture whose ties only the library knows."""
    assert "OPTForCausalLM" not in CONVENTIONS
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 24, "num_attention_heads": 2}
    return transformers.OPTForCausalLM(
        transformers.OPTConfig(vocab_size=64, num_hidden_layers=1, init_std=0.5, **sizes)
    )


def with_lora(model, *modules):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(modules), init_lora_weights=False))


@pytest.fixture(scope="module")
def opt_base(tmp_path_factory):
    return models.publish(opt(), tmp_path_factory.mktemp("opt"))


@pytest.mark.parametrize("name", CONVENTIONS)
def test_the_listed_conventions_are_the_librarys(name):
    config = getattr(transformers, name).config_class(num_hidden_layers=1, tie_word_embeddings=True).to_dict()
    skeleton, conventions = skeleton_of(config | {"architectures": [name]}), CONVENTIONS[name]
    assert conventions.ties == skeleton.ties
    assert conventions.prefix == skeleton.prefix
    bare = {live.removeprefix(conventions.prefix): live for live in skeleton.shapes if ".experts." not in live}
    assert skeleton.routes(dict.fromkeys(bare)).renamed == bare


def test_matching_names_need_no_library(base, opt_base, tmp_path):
    with_lora(loaded(base), "c_attn").save_pretrained(tmp_path / "gpt2-lora")
    with_lora(loaded(opt_base), "q_proj").save_pretrained(tmp_path / "opt-lora")
    restpoint.save(tmp_path / "gpt2-checkpoint", {"model": models.gpt2(), "tokenizer": models.tokenizer()})
    saved(opt(seed=1), tmp_path / "opt.pt")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, **sizes))
    saved(bert, tmp_path / "bert.pt")
    jobs = {
        "bert.pt": {"base": str(models.publish(bert, tmp_path / "bert"))},
        "opt.pt": {"base": str(opt_base)},
        "gpt2-checkpoint": {},
        "gpt2-lora": {"merge": True},
        "opt-lora": {"merge": True},
    }
    script = """
import json, sys, restpoint
for source, options in json.loads(sys.argv[1]).items():
    restpoint.open(source).export(source + "-out", **options)
print(*sys.modules)
"""
    jobs = {str(tmp_path / name): options for name, options in jobs.items()}
    done = subprocess.run([sys.executable, "-c", script, json.dumps(jobs)], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers"} & set(done.stdout.split())
    assert tensors_in(tmp_path / "bert.pt-out").keys() == tensors_in(tmp_path / "bert").keys()
    assert tensors_in(tmp_path / "opt.pt-out").keys() == tensors_in(opt_base).keys()
    assert_same_weights(loaded(tmp_path / "opt.pt-out"), opt(seed=1))
    assert tensors_in(tmp_path / "gpt2-checkpoint-out").keys() == tensors_in(base).keys()


def test_a_tie_is_stored_once_without_a_base(opt_base, tmp_path, out):
    model = opt(seed=1)
    model.value_head = torch.nn.Linear(16, 1, bias=False)
    restpoint.save(tmp_path / "checkpoint", {"model": model, "tokenizer": models.tokenizer()})
    export(tmp_path / "checkpoint", out)
    assert tensors_in(out).keys() == {*tensors_in(opt_base), "value_head.weight"}


@pytest.mark.parametrize("copies_in_base", [1, 2])
def test_embeddings_that_were_trained_apart_are_refused(copies_in_base, opt_base, tmp_path, out):
    stock = shutil.copytree(opt_base, tmp_path / "stock")
    if copies_in_base == 2:
        save_file({name: tensor.clone() for name, tensor in opt().state_dict().items()}, stock / "model.safetensors")
    state = opt(seed=1).state_dict()
    export(saved(state, tmp_path / "tied.pt"), out, base=stock)
    assert tensors_in(out).keys() == tensors_in(opt_base).keys()
    state["lm_head.weight"] = state["lm_head.weight"] + 1
    with pytest.raises(restpoint.MismatchError, match="trained apart"):
        export(saved(state, tmp_path / "apart.pt"), tmp_path / "apart", base=stock)


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_a_merge_into_one_tied_tensor_unties_it(module, opt_base, tmp_path, out):
    model = with_lora(loaded(opt_base), module)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    export(tmp_path / "adapter", out, merge=True)
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=2e-4, rtol=1e-4)


def test_an_adapter_of_the_bare_model_merges_into_a_base_with_a_head(opt_base, tmp_path, out):
    model = loaded(opt_base)
    with_lora(model.model, "q_proj").save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, base=opt_base, merge=True)
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=2e-4, rtol=1e-4)
    assert not torch.allclose(logits(model), logits(opt()), atol=0.01)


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
