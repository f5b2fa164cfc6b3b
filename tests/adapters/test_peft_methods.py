"""PEFT's methods that keep state outside the state dict, or whose file is not simply their live tensors."""

import json
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import restpoint
from restpoint import MismatchError
from support.adapters import adam, same, tensors_of
from support.versions import needs, require

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
ATTENTION = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
PROMPT = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def llama(**settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | settings))


def mixtral():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=2))


def adapted(config, seed=0, base=llama):
    torch.manual_seed(seed)
    return peft.get_peft_model(base(), config).train()


def predict(model, tokens, **inputs):
    if getattr(model, "peft_type", None) == peft.PeftType.CPT:
        inputs |= {"labels": tokens, "input_type_mask": torch.full_like(tokens, 4)}
    return model(input_ids=tokens, **inputs)


@torch.no_grad()
def logits(model):
    return predict(model.eval(), torch.arange(model.config.vocab_size)[None]).logits


def train(location, model, steps, entry=None):
    """Train in a run that saves at every step, or without restpoint if there is no location."""
    optimizer = adam(model)
    state = {"model": entry or model, "optimizer": optimizer}
    with restpoint.Run(location, state, every=1, progress=False) if location else nullcontext() as run:
        for step in run.steps(steps) if run else range(1, steps + 1):
            tokens = torch.randint(model.config.vocab_size, (2, 6))
            predict(model, tokens, labels=tokens).loss.backward()
            optimizer.step()
            if hasattr(model.base_model, "update_and_allocate"):
                model.base_model.update_and_allocate(step)
            optimizer.zero_grad()
    return model


def restored(location, model):
    restpoint.open(location).restore({"model": model})
    return model


def adalora(**settings):
    return peft.AdaLoraConfig(**{"init_r": 4, "target_r": 2, "total_step": 6, "tfinal": 2} | ATTENTION | settings)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2} | ATTENTION | settings)


STATEFUL = {
    "adalora": adalora,
    "adalora, pruning at every other step": lambda: adalora(deltaT=2, total_step=12),
    "adalora, ranks fixed": lambda: adalora(tfinal=4),
    "adamss": lambda: peft.AdamssConfig(
        r=4,
        num_subspaces=2,
        use_asa=True,
        asa_target_subspaces=2,
        init_warmup=1,
        final_warmup=5,
        mask_interval=2,
        **ATTENTION,
    ),
    "velora": lambda: lora(velora_config=peft.VeloraConfig(num_groups=4, init_type="batch_average_once")),
    "monteclora": lambda: lora(monteclora_config={"buffer_size": 4}),
    "pvera": lambda: peft.PveraConfig(r=2, generator_seed=3, **ATTENTION),
    "shira": lambda: peft.ShiraConfig(r=2, **ATTENTION),
    "cpt": lambda: peft.CPTConfig(cpt_token_ids=[5, 6, 7], opt_projection_epsilon=0.01, task_type="CAUSAL_LM"),
    "p-tuning with dropout": lambda: peft.PromptEncoderConfig(
        encoder_reparameterization_type="LSTM", encoder_dropout=0.5, **PROMPT
    ),
}


@pytest.mark.parametrize("method", STATEFUL)
def test_a_resumed_run_ends_where_training_without_restpoint_does_and_peft_loads_it(tmp_path, said, method):
    if method in ("adamss", "velora", "monteclora", "pvera"):
        require("peft", "0.22")
    config = STATEFUL[method]
    unbroken = train(None, adapted(config()), 5)
    train(tmp_path, adapted(config()), 3)
    resumed = train(tmp_path, adapted(config(), seed=1), 5)
    assert same(tensors_of(resumed), tensors_of(unbroken))
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "checkpoint-5")
    torch.testing.assert_close(logits(loaded), logits(unbroken), atol=1e-6, rtol=0)
    assert "does not hold" not in said()
    restpoint.open(tmp_path).verify()


def test_a_finished_adalora_is_cut_down_as_peft_cuts_it(tmp_path):
    model = train(tmp_path / "run", adapted(adalora()), 6)
    model.save_pretrained(tmp_path / "theirs")
    restpoint.open(tmp_path / "run").export(tmp_path / "export")
    theirs = load_file(tmp_path / "theirs/adapter_model.safetensors")
    assert sum(len(tensor) for name, tensor in theirs.items() if "lora_E" in name) == 4
    for folder in ("run/checkpoint-6", "export"):
        torch.testing.assert_close(load_file(tmp_path / folder / "adapter_model.safetensors"), theirs, atol=0, rtol=0)
    for folder in ("run", "export", "theirs"):
        whole = restored(tmp_path / folder, adapted(adalora(), seed=1))
        assert torch.equal(logits(whole), logits(model))
        assert list(whole.peft_config["default"].rank_pattern.values()) == [
            *model.peft_config["default"].rank_pattern.values()
        ]
    cut = peft.PeftModel.from_pretrained(llama(), tmp_path / "theirs")
    restpoint.save(tmp_path / "again", {"model": restored(tmp_path / "run", cut)})
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "again")), logits(cut))


def test_whole_factors_beside_a_rank_pattern_resume_and_export(tmp_path):
    """Release 0.1.0 wrote them so."""
    model = train(None, adapted(adalora(tfinal=4)), 3)
    config = model.peft_config["default"]
    pattern, config.rank_pattern = config.rank_pattern, None
    model.save_pretrained(tmp_path / "old")
    config.rank_pattern = pattern
    config.save_pretrained(tmp_path / "old")
    assert restored(tmp_path / "old", adapted(adalora(tfinal=4), seed=1)).peft_config["default"].rank_pattern == pattern
    restpoint.open(tmp_path / "old").export(tmp_path / "export")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "export")), logits(model))


@pytest.mark.parametrize("how", ["activation checkpointing", "trainable"])
def test_adalora_resumes_inside_wrappers(tmp_path, how):
    def go(location, steps):
        model = adapted(adalora())
        if how == "trainable":
            return train(location, model, steps, restpoint.trainable(torch.nn.ModuleDict({"inside": model})))
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "LlamaAttention")
        return train(location, model, steps)

    go(tmp_path, 2)
    assert same(tensors_of(go(tmp_path, 5)), tensors_of(go(None, 5)))


def test_state_that_a_checkpoint_lacks_is_named_and_starting_weights_bring_none(tmp_path, said):
    model = train(tmp_path / "run", adapted(adalora()), 2)
    fresh = adapted(adalora(), seed=1)
    with restpoint.Run(tmp_path / "next", {"model": fresh}, init=tmp_path / "run", progress=False):
        assert torch.equal(logits(fresh), logits(model))
        assert not fresh.base_model.rankallocator.exp_avg_ipt
    assert "does not hold" not in said()
    model.save_pretrained(tmp_path / "theirs")
    restored(tmp_path / "theirs", fresh)
    assert "does not hold AdaLoRA's importance scores" in said()


def test_a_renamed_adalora_takes_the_state(tmp_path):
    model = train(tmp_path, adapted(adalora()), 2)
    other = restored(tmp_path, peft.get_peft_model(llama(), adalora(), adapter_name="other"))
    scores = (list(each.base_model.rankallocator.exp_avg_unc.values()) for each in (model, other))
    assert same(*scores)


@pytest.mark.parametrize(
    "config",
    [STATEFUL["shira"], lambda: peft.PromptTuningConfig(**PROMPT), lambda: peft.PrefixTuningConfig(**PROMPT)],
    ids=["shira", "prompt", "prefix"],
)
def test_pefts_own_folder_restores(tmp_path, config):
    model = train(None, adapted(config()), 1)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(restored(tmp_path, adapted(config(), seed=1))), logits(model))


def test_a_prompt_without_its_encoder_is_refused_with_the_reason(tmp_path):
    config = STATEFUL["p-tuning with dropout"]
    adapted(config()).save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="holds only what was computed"):
        restored(tmp_path, adapted(config()))


def on_experts(parameters=EXPERTS, seed=0):
    return adapted(lora(target_parameters=parameters), seed, mixtral)


def test_both_adapters_of_fused_experts_resume(tmp_path):
    unbroken = train(None, on_experts(), 4)
    train(tmp_path, on_experts(), 2)
    other_spelling = ["experts.down_proj", "experts.gate_up_proj"]
    assert torch.equal(logits(train(tmp_path, on_experts(other_spelling, seed=1), 4)), logits(unbroken))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(mixtral(), tmp_path / "checkpoint-4")), logits(unbroken))


class TwoMatrices(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        for name in names:
            self.register_parameter(name, torch.nn.Parameter(torch.ones(4, 4)))


@pytest.mark.parametrize(
    ("saved", "live", "problem"),
    [
        (("ab", ["0.a"]), ("ab", ["0.b"]), r"target_parameters is \['a'\] in the checkpoint"),
        (("ab", ["0.a", "0.b"]), ("ba", ["0.a", "0.b"]), "0 adapts b in the checkpoint, but a here"),
    ],
)
def test_an_adapter_never_lands_on_another_parameter_of_its_module(tmp_path, saved, live, problem):
    def build(names, targets):
        return peft.get_peft_model(torch.nn.Sequential(TwoMatrices(names)), peft.LoraConfig(target_parameters=targets))

    restpoint.save(tmp_path, {"model": build(*saved)})
    with pytest.raises(MismatchError, match=problem):
        restored(tmp_path, build(*live))


def test_lists_of_names_compare_as_sets_and_lists_of_tokens_do_not(tmp_path):
    def ia3():
        modules = ["up_proj", "down_proj", "gate_proj"]
        return adapted(peft.IA3Config(target_modules=modules, feedforward_modules=modules))

    ia3().save_pretrained(tmp_path / "ia3")
    file = tmp_path / "ia3/adapter_config.json"
    settings = json.loads(file.read_text())
    settings["feedforward_modules"].sort(reverse=True)
    file.write_text(json.dumps(settings))
    restored(tmp_path / "ia3", ia3())
    restpoint.save(tmp_path / "tokens", {"model": adapted(lora(trainable_token_indices=[1, 2]))})
    with pytest.raises(MismatchError, match="trainable_token_indices"):
        restored(tmp_path / "tokens", adapted(lora(trainable_token_indices=[2, 1])))


@needs("peft", "0.22")
def test_psoft_is_refused_on_other_frozen_factors(tmp_path):
    restpoint.save(tmp_path, {"model": adapted(peft.PsoftConfig(r=2, **ATTENTION))})
    with pytest.raises(MismatchError, match="ab_svd_init"):
        restored(tmp_path, adapted(peft.PsoftConfig(r=2, ab_svd_init="pissa_init", **ATTENTION)))


GROWN = {
    "frozen": lora,
    "modules to save": lambda: lora(modules_to_save=["embed_tokens"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[24]),
    "adapted": lambda: lora(target_modules=["embed_tokens"]),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
}


@pytest.mark.parametrize(("kind", "tied"), [("frozen", False), *((kind, True) for kind in GROWN)])
def test_resized_embeddings_are_saved_with_their_new_rows(tmp_path, kind, tied):
    def grown():
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(26, mean_resizing=False)
        return model

    llama(tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    model = train(tmp_path / "run", adapted(GROWN[kind](), base=grown), 1)
    model.save_pretrained(tmp_path / "theirs")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(grown(), tmp_path / "run/checkpoint-1")), logits(model))
    for folder in ("run", "theirs"):
        assert torch.equal(logits(restored(tmp_path / folder, adapted(GROWN[kind](), 1, grown))), logits(model))


@pytest.mark.parametrize("config", ["intact", "absent", "broken"])
def test_embeddings_of_the_bases_own_size_are_not_saved(tmp_path, config):
    llama().save_pretrained(tmp_path / "base")
    model = adapted(lora(), base=lambda: transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"))
    if config == "absent":
        (tmp_path / "base/config.json").unlink()
    elif config == "broken":
        (tmp_path / "base/config.json").write_text("{")
    assert all("lora_" in name for name in restpoint.save(tmp_path / "c", {"model": model}).weights())


def test_a_new_vocabulary_is_saved_by_a_model_that_has_no_input_embeddings(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(conv_dim=[4], conv_stride=[2], conv_kernel=[2], **sizes)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "base")
    base = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path / "base", vocab_size=9, ignore_mismatched_sizes=True)
    saved = restpoint.save(tmp_path / "c", {"model": peft.get_peft_model(base, lora(task_type=None))}).weights()
    assert {"base_model.model.lm_head.weight", "base_model.model.lm_head.bias"} <= saved.keys()
