"""Adapters: merged, where the forward pass is the judge, and alone."""

import peft
import pytest
import torch
import transformers

import restpoint
from support import models
from support.adapters import adam
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import read_files, read_json, tensors_in
from support.foreign import lycoris_targets
from support.merging import adapted, assert_behaves_as, llama_base, lora, perturb
from support.models import loaded, logits
from support.versions import has, needs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {"h.1.attn.c_attn": 3}, "alpha_pattern": {"h.0.attn.c_attn": 11}},
    "bias": {"bias": "all"},
    "lora_bias": {"lora_bias": True},
    "saved norm": {"modules_to_save": ["ln_f"]},
    "tied embedding": {"target_modules": ["wte", "c_attn"]},
    "tied head": {"target_modules": ["lm_head"]},
    "saved tied head": {"modules_to_save": ["lm_head"]},
    "saved tied embedding": {"modules_to_save": ["wte"]},
    "trainable tokens": {"trainable_token_indices": [27, 3]},
    "tokens of the tied head": {"trainable_token_indices": {"lm_head": [5, 9]}},
    "other tokens on each side": {"trainable_token_indices": {"wte": [3], "lm_head": [5, 9]}},
    "a parameter": {"target_modules": [], "target_parameters": ["wpe.weight"]},
    "asked in vain to keep the tie": {"modules_to_save": ["wte"], "ensure_weight_tying": True},
}


@pytest.mark.parametrize("writer", ["peft", "restpoint"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_merged_lora_computes_what_the_adapted_model_did(variant, writer, base, tmp_path, out):
    model = adapted(base, lora(**VARIANTS[variant]))
    if writer == "peft":
        model.save_pretrained(tmp_path / "adapter")
    else:
        restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)
    assert not torch.allclose(logits(model), logits(models.gpt2()), atol=0.01)
    assert "adapter_config.json" not in read_files(out)
    assert "tokenizer.json" in read_files(out)


@pytest.mark.parametrize("make", [models.mixtral, models.llava])
def test_a_lora_finds_its_modules_under_the_hubs_names(make, tmp_path, out):
    stock = models.publish(make(), tmp_path / "base")
    model = adapted(stock, lora(target_modules=["q_proj"]), type(make()))
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, merge=True, no_processor=True)
    assert_behaves_as(out, model)
    assert tensors_in(out).keys() == tensors_in(stock).keys()


@needs("transformers", "5")
def test_trained_experts_replace_those_that_the_base_stores_apart(tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.publish(models.mixtral(), tmp_path / "base"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "gate_up_proj" in name
    restpoint.save(tmp_path / "checkpoint", {"model": restpoint.trainable(perturb(model))})
    export(tmp_path / "checkpoint", out, merge=True)
    assert_behaves_as(out, model)


@pytest.mark.parametrize("where", ["modules_to_save", "target_modules"])
def test_an_adapter_that_keeps_the_tie(where, tmp_path, out):
    config = transformers.LlamaConfig(**models.text_sizes(), tie_word_embeddings=True)
    stock = models.publish(transformers.LlamaForCausalLM(config), tmp_path / "base")
    model = adapted(stock, lora(**{"target_modules": ["q_proj"], where: ["embed_tokens"]}, ensure_weight_tying=True))
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)


def test_untying_leaves_the_arithmetic_alone(tmp_path, out):
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    stock = models.publish(transformers.T5ForConditionalGeneration(config), tmp_path / "base")
    model = adapted(stock, lora(target_modules=["lm_head"]), transformers.T5ForConditionalGeneration).eval()
    model.save_pretrained(tmp_path / "adapter")
    if not has("transformers", "5"):
        with pytest.raises(restpoint.MismatchError, match="Transformers 4 cannot load this model so"):
            export(tmp_path / "adapter", out, merge=True)
        return
    export(tmp_path / "adapter", out, merge=True)
    ids = {"input_ids": torch.tensor([[3, 4]]), "decoder_input_ids": torch.tensor([[0, 5]])}
    torch.testing.assert_close(loaded(out)(**ids).logits, model(**ids).logits, atol=1e-4, rtol=1e-4)


def test_a_new_head_changes_the_class_and_the_labels(base, tmp_path, out):
    model = adapted(base, lora(task_type="SEQ_CLS"), transformers.AutoModelForSequenceClassification, num_labels=5)
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, merge=True)
    assert read_json(out / "config.json")["architectures"] == ["GPT2ForSequenceClassification"]
    assert_behaves_as(out, model)


@pytest.mark.parametrize("settings", [{}, {"decompose_both": True, "dora_wd": True}])
def test_a_merged_lokr_computes_what_the_adapted_model_did(settings, tmp_path, out):
    from lycoris import create_lycoris

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**models.text_sizes() | {"hidden_size": 64})
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    stock = models.publish(model, tmp_path / "base")
    with lycoris_targets(".*q_proj", ".*up_proj"):
        network = create_lycoris(model, 1.0, linear_dim=2, linear_alpha=1, algo="lokr", **settings)
    network.apply_to()
    perturb(network).save_weights(str(tmp_path / "lokr_weights.safetensors"), torch.float32, {})
    export(tmp_path / "lokr_weights.safetensors", out, base=stock, merge=True)
    torch.testing.assert_close(logits(loaded(out)), logits(model), atol=2e-3, rtol=1e-3)
    assert not torch.allclose(logits(model), logits(loaded(stock)), atol=0.1)


@pytest.mark.parametrize("writer", ["trainable", "head", "torch"])
def test_trained_layers_merge_and_ties_hold(writer, base, tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "h.1." in name or "wte" in name
    source = tmp_path / "source.safetensors"
    perturb(model)
    if writer == "trainable":
        restpoint.save(source := tmp_path / "source", {"model": restpoint.trainable(model)})
    elif writer == "head":
        restpoint.save_head(source, model)
    else:
        source = models.saved({n: p.data for n, p in model.named_parameters() if p.requires_grad}, tmp_path / "last.pt")
        assert "--merge" in cli("export", source, out, "--base", base).err
    export(source, out, base=base, merge=True)
    assert_same_weights(loaded(out), model)
    assert tensors_in(out).keys() == tensors_in(base).keys()


def test_a_merge_keeps_the_bases_type(tmp_path, out):
    stock = models.publish(models.gpt2().bfloat16(), tmp_path / "base")
    model = adapted(stock, lora(), dtype=torch.float32)
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    torch.testing.assert_close(loaded(out).state_dict(), model.merge_and_unload().bfloat16().state_dict())


def test_another_base_is_refused(base, tmp_path, out):
    restpoint.save(tmp_path / "adapter", {"model": adapted(base, lora())})
    other = models.publish(models.gpt2(seed=9), tmp_path / "other")
    for flags in (["--merge"], []):
        done = cli("export", tmp_path / "adapter", out, "--base", other, *flags)
        assert done.code == 1
        assert "another base" in done.err
        assert not out.exists()
    export(tmp_path / "adapter", out, merge=True)
    assert provenance(out)["base"]["fingerprint"] == "passed"


def test_an_adapter_for_other_modules_or_sizes_is_refused(base, tmp_path, out):
    adapted(base, lora()).save_pretrained(tmp_path / "adapter")
    for name, settings in {"fewer": {"n_layer": 1}, "wider": {"n_embd": 32}}.items():
        other = models.publish(models.gpt2(**settings), tmp_path / name)
        with pytest.raises(restpoint.MismatchError, match=r"c_attn"):
            export(tmp_path / "adapter", out, base=other, merge=True)
    assert not out.exists()


def test_a_module_that_the_script_added_is_not_blamed_on_the_base(base, tmp_path, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.projector = torch.nn.Linear(4, 4)
    restpoint.save(
        tmp_path / "adapter", {"model": perturb(peft.get_peft_model(model, lora(target_modules=["projector"])))}
    )
    with pytest.raises(restpoint.MismatchError, match=r"(?s)projector.*the training script added"):
        export(tmp_path / "adapter", out, merge=True)


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr("restpoint._export.merging._merged_by_peft", lambda *_: pytest.fail("PEFT was asked"))


def experts(kind, folder, **sizes):
    torch.manual_seed(0)
    settings = models.text_sizes() | {"num_experts_per_tok": 2, "head_dim": 8} | sizes
    config = getattr(transformers, f"{kind}Config")(**settings)
    return models.publish(getattr(transformers, f"{kind}ForCausalLM")(config), folder)


BOTH = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
EXPERTS = {
    "stored apart": ("Qwen3Moe", {"num_experts": 4, "moe_intermediate_size": 12}, BOTH),
    "square": ("Qwen3Moe", {"num_experts": 4, "moe_intermediate_size": 8}, BOTH | {"rank_pattern": {"down_proj": 3}}),
    "all linear": ("Qwen3Moe", {"num_experts": 3, "moe_intermediate_size": 12}, {"target_modules": "all-linear"}),
    "older names": ("Mixtral", {"num_local_experts": 3}, BOTH | {"use_rslora": True}),
    "stored whole": ("GptOss", {"num_local_experts": 3, "intermediate_size": 16}, BOTH),
}


@pytest.mark.parametrize("case", EXPERTS)
def test_a_lora_on_fused_experts_is_streamed_into_the_bases_own_tensors(case, streamed, tmp_path, out):
    kind, sizes, settings = EXPERTS[case]
    model = adapted(stock := experts(kind, tmp_path / "base", **sizes), lora(**settings))
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)
    assert tensors_in(out).keys() == tensors_in(stock).keys()
    torch.testing.assert_close(loaded(out).state_dict(), model.merge_and_unload().state_dict())


def test_experts_and_added_tokens_together(streamed, verified, tmp_path, out):
    stock = experts("Qwen3Moe", tmp_path / "base", num_experts=3, moe_intermediate_size=16)
    model = transformers.AutoModelForCausalLM.from_pretrained(stock)
    model.resize_token_embeddings(66, mean_resizing=False)
    model = perturb(peft.get_peft_model(model, lora(**BOTH, trainable_token_indices=[64, 65])))
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)
    assert verified(tmp_path / "adapter", tmp_path / "cast", merge=True, dtype="bf16").outcome == "passed"


def test_further_adapters_are_named(base, tmp_path, out, caplog):
    model = adapted(base, lora())
    model.add_adapter("second", lora())
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)
    assert "and not second" in caplog.text
    assert ["second"] in [record["names"] for record in provenance(out)["left_out"]]


def test_peft_is_asked_where_shapes_do_not_show_which_way_experts_lie(tmp_path, out):
    stock = experts("GptOss", tmp_path / "base", num_local_experts=3, intermediate_size=16)
    model = adapted(stock, lora(target_modules=[], target_parameters=["mlp.experts.down_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", out, merge=True)
    assert_behaves_as(out, model)


@pytest.mark.slow
def test_a_lora_on_qwen3_moe_takes_one_command(tmp_path, out):
    stock = experts("Qwen3Moe", tmp_path / "base", num_experts=4, moe_intermediate_size=12, num_hidden_layers=2)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(stock), lora(**BOTH))
    optimizer = adam(model)
    with restpoint.Run(tmp_path / "run", {"model": model, "optimizer": optimizer}, progress=False) as run:
        for _ in run.steps(4):
            model(input_ids=(ids := torch.randint(64, (2, 8))), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    done = cli("export", tmp_path / "run", out, "--merge", "--verify", "--json")
    assert done.code == 0
    assert {check["name"]: check["outcome"] for check in done.json["checks"]}["same outputs"] == "passed"
    assert_behaves_as(out, model)
    assert not torch.allclose(logits(model), logits(loaded(stock)), atol=0.01)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.attn, self.out = torch.nn.MultiheadAttention(6, 2), torch.nn.Linear(6, 6)

    def forward(self, x):
        return self.out(self.attn(x, x, x)[0])


@pytest.mark.parametrize(
    "config",
    [
        lora(target_modules=["attn"], alpha_pattern={"attn": 7}),
        peft.IA3Config(target_modules=["out"], feedforward_modules=[]),
        peft.VeraConfig(r=4, target_modules=["out"]),
    ],
    ids=["attention", "ia3", "vera"],
)
def test_a_model_of_no_library_is_merged_from_its_weights_alone(config, tmp_path, out):
    model = perturb(peft.get_peft_model(Attention(), config)).eval()
    restpoint.save(tmp_path / "adapter", {"model": model})
    export(tmp_path / "adapter", out, base=models.saved(Attention(), tmp_path / "base.pt"), merge=True)
    (merged := Attention()).load_state_dict(tensors_in(out))
    x = torch.randn(4, 6)
    torch.testing.assert_close(merged(x), model(x))
    assert not torch.allclose(merged(x), Attention()(x), atol=0.01)


BY_PEFT = {
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "oft": lambda: peft.OFTConfig(oft_block_size=4, target_modules=["q_proj"], modules_to_save=["norm"]),
    "pissa": lambda: lora(target_modules=["q_proj"], init_lora_weights="pissa"),
    "the tied head": lambda: peft.IA3Config(target_modules=["lm_head"], feedforward_modules=[]),
}


@pytest.mark.parametrize("writer", ["peft", "restpoint"])
@pytest.mark.parametrize("method", BY_PEFT)
def test_peft_merges_the_other_methods(method, writer, tmp_path, out, caplog):
    stock = llama_base(tmp_path / "base", tie_word_embeddings=True)
    model = adapted(stock, BY_PEFT[method]())
    if writer == "peft":
        model.save_pretrained(tmp_path / "adapter")
    else:
        restpoint.save(tmp_path / "adapter", {"model": model})
    rng = torch.get_rng_state()
    with caplog.at_level("INFO", "restpoint"):
        export(tmp_path / "adapter", out, merge=True)
    assert torch.equal(torch.get_rng_state(), rng)
    assert "kB of memory" in caplog.text
    assert_behaves_as(out, model)
    assert ("lm_head.weight" in tensors_in(out)) == (method == "the tied head")


def test_a_merge_by_peft_that_would_not_fit_the_memory_is_refused(base, tmp_path, out, monkeypatch):
    adapted(base, peft.IA3Config(target_modules=["c_attn"], feedforward_modules=[])).save_pretrained(tmp_path / "a")
    monkeypatch.setattr("restpoint._export.library.merge.available_memory", lambda: 1000)
    with pytest.raises(restpoint.CheckpointError, match=r"about [\d.]+ kB of memory"):
        export(tmp_path / "a", out, merge=True)
    assert not out.exists()


def test_a_merge_by_peft_that_changes_the_outputs_is_refused(base, tmp_path, out, monkeypatch):
    adapted(base, peft.IA3Config(target_modules=["c_attn"], feedforward_modules=[])).save_pretrained(tmp_path / "a")
    monkeypatch.setattr("peft.tuners.ia3.layer.Linear.merge", lambda *_, **__: None)
    with pytest.raises(restpoint.CheckpointError, match="does not keep the model's outputs"):
        export(tmp_path / "a", out, merge=True)
    assert not out.exists()


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt_tuning"),
        (lora(alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "alora"),
    ],
)
def test_a_method_without_a_merge_is_refused_by_name(config, name, base, tmp_path, out):
    adapted(base, config).save_pretrained(tmp_path / "adapter")
    done = cli("export", tmp_path / "adapter", out, "--merge")
    assert done.code == 1
    assert f"uses {name}" in done.err
    assert "another base" not in done.err
    assert not out.exists()
    assert cli("export", tmp_path / "adapter", out).code == 0


def test_an_adapter_alone_is_final_and_still_bound_to_its_base(base, tmp_path, out):
    model = adapted(base, lora(use_dora=True))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)
    restpoint.save(tmp_path / "checkpoint", {"model": model, "optimizer": optimizer})
    export(tmp_path / "checkpoint", out)
    assert read_files(out).keys() == {"adapter_model.safetensors", "adapter_config.json", "restpoint.json"}
    assert read_json(out / "adapter_config.json")["inference_mode"] is True
    assert not any(str(base).encode() in file.read_bytes() for file in out.iterdir())
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(loaded(base), out)), logits(model))
    with pytest.raises(restpoint.MismatchError, match="another base"):
        export(out, tmp_path / "wrong", base=models.publish(models.gpt2(seed=9), tmp_path / "other"), merge=True)
    export(out, tmp_path / "merged", base=base, merge=True)
    assert_behaves_as(tmp_path / "merged", model)
