import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import restpoint
from restpoint._adapters.effect import EffectOutcome, effects
from restpoint._adapters.parts import read_adapters
from restpoint._adapters.updates import values_of
from restpoint._foreign.locate import open_reader
from support import processes
from support.adapters import (
    Classifier,
    Convolutional,
    adam,
    after_steps,
    behaviour,
    fit_one_batch,
    gpt2,
    lora,
    lycoris,
    unet,
)
from support.versions import needs, require

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def judged(location, value=None):
    if value is not None:
        restpoint.save(location, {"model": value})
    (effect,) = effects(open_reader(location))
    return effect


def with_peft(config):
    return peft.get_peft_model(Convolutional(), config), None


def with_lycoris(*args, **settings):
    base = Convolutional()
    return base, lycoris(base, *args, **settings)


LAYERS = ["conv", "block.0"]
MERGEABLE = {
    "lora": lambda: (lora(target_modules=["c_attn", "wpe"], alpha_pattern={"h.1.attn.c_attn": 9}), None),
    "dora": lambda: (lora(target_modules=["c_attn", "wpe"], use_dora=True, use_rslora=True), None),
    "lora bias": lambda: (lora(lora_bias=True, bias="all", modules_to_save=["ln_f"]), None),
    "conv dora": lambda: with_peft(peft.LoraConfig(r=2, target_modules=LAYERS, use_dora=True)),
    "peft loha": lambda: with_peft(peft.LoHaConfig(r=2, alpha=6, target_modules=LAYERS, use_effective_conv2d=True)),
    "peft lokr": lambda: with_peft(peft.LoKrConfig(r=2, alpha=6, target_modules=LAYERS)),
    "lokr": lambda: with_lycoris(linear_alpha=6, multiplier=0.5, train_norm=True),
    "lokr full": lambda: with_lycoris(linear_alpha=6, full_matrix=True),
    "lokr tucker": lambda: with_lycoris(use_tucker=True, decompose_both=True, linear_dim=1, linear_alpha=3),
    "lokr dora": lambda: with_lycoris(dora_wd=True, multiplier=0.5, use_scalar=True),
    "locon": lambda: with_lycoris("locon", use_tucker=True, dora_wd=True, wd_on_output=False),
    "loha": lambda: with_lycoris("loha", linear_alpha=6),
}
OTHERS = {
    "ia3": lambda: with_peft(peft.IA3Config(target_modules=["block.0"], feedforward_modules=[])),
    "oft": lambda: with_peft(peft.OFTConfig(oft_block_size=4, target_modules=["block.0"])),
    "lycoris ia3": lambda: with_lycoris("ia3"),
    "glora": lambda: with_lycoris("glora"),
}


@pytest.mark.parametrize("kind", MERGEABLE | OTHERS)
def test_untrained_fails_and_trained_passes(tmp_path, kind):
    if kind == "lycoris ia3":
        require("lycoris-lora", "4")
    model, network = (MERGEABLE | OTHERS)[kind]()
    check = judged(tmp_path / "before", network or model).check
    assert (check.outcome, check.detail[:9]) == ("failed", "no effect")
    after_steps(model, network)
    assert judged(tmp_path / "after", network or model).check.outcome == "passed"
    (adapter,) = read_adapters(open_reader(tmp_path / "after").weight_set())
    assert (adapter.unmergeable is None) == (kind in MERGEABLE)


@pytest.mark.parametrize("kind", MERGEABLE)
def test_the_parsed_factors_compute_what_the_library_does(tmp_path, kind):
    model, network = MERGEABLE[kind]()
    after_steps(model, network, steps=5)
    restpoint.save(tmp_path / "c", {"model": network or model})
    (adapter,) = read_adapters(open_reader(tmp_path / "c").weight_set())
    base = gpt2() if kind in ("lora", "dora", "lora bias") else Convolutional()
    untouched, tensors = behaviour(base), base.state_dict()
    for name, stored in adapter.replacements.items():
        tensors[name].copy_(torch.from_numpy(values_of(stored)))
    for update in adapter.updates:
        module = update.module.replace("_", ".") if adapter.underscored else update.module
        tensors[f"{module}.weight"].copy_(torch.from_numpy(update.merged(tensors[f"{module}.weight"].numpy())))
        if (change := update.bias_change()) is not None:
            tensors[f"{module}.bias"] += torch.from_numpy(change)
    torch.testing.assert_close(behaviour(base), behaviour(model), atol=2e-5, rtol=1e-4)
    assert (behaviour(base) - untouched).abs().max() > 1e-3


def test_figures_for_each_module(tmp_path):
    model = after_steps(lora())
    first, second = (block.attn.c_attn for block in model.transformer.h)
    first.lora_B.default.weight.data[12:] = 0
    second.lora_B.default.weight.data.zero_()
    effect = judged(tmp_path / "c", model)
    assert [(m.module, m.parameters, m.nonzero, m.changed) for m in effect.modules] == [
        ("transformer.h.0.attn.c_attn", 128, 0.25, True),
        ("transformer.h.1.attn.c_attn", 128, 0.0, False),
    ]
    assert effect.modules[0].largest == pytest.approx(first.get_delta_weight("default").abs().max().item())
    assert effect.check.outcome == "passed"
    assert "leaves 1 unchanged: transformer.h.1.attn.c_attn" in effect.check.detail


@pytest.mark.parametrize("fault", ["NaN", "Inf", "no tensors", "config is missing", "empty", "do not make"])
def test_faults_in_another_tools_folder(tmp_path, fault):
    model = after_steps(lora())
    model.save_pretrained(tmp_path)
    tensors = peft.get_peft_model_state_dict(model)
    first = next(iter(tensors))
    if fault == "config is missing":
        (tmp_path / "adapter_config.json").unlink()
    elif fault in ("NaN", "Inf"):
        tensors[first][0, 0] = float(fault)
    elif fault == "empty":
        tensors = {name: torch.empty(0) for name in tensors}
    else:
        tensors = {} if fault == "no tensors" else {name: t for name, t in tensors.items() if name != first}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    check = judged(tmp_path).check
    assert check.outcome == "failed"
    assert fault in check.detail


def test_what_cannot_be_worked_out_is_not_passed(tmp_path):
    prompt = peft.get_peft_model(gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert judged(tmp_path / "prompt", prompt).check.outcome == "not checked"
    assert judged(tmp_path / "pissa", lora(init_lora_weights="pissa")).check.outcome == "not checked"


def test_diffusers_files_are_judged_too(tmp_path):
    model = unet()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    assert judged(tmp_path / "before", model).check.outcome == "failed"
    after_steps(model).save_lora_adapter(tmp_path / "after")
    assert judged(tmp_path / "after").check.outcome == "passed"


@pytest.mark.parametrize("kind", ["lora", "trainable"])
@pytest.mark.parametrize("rate", [0.0, 0.01])
def test_a_run_warns_once_of_an_adapter_that_does_not_learn(tmp_path, said, kind, rate):
    model = lora(modules_to_save=["ln_f"]) if kind == "lora" else Classifier()
    optimizer = adam(model)
    optimizer.param_groups[0]["lr"] = rate
    state = {"model": model if kind == "lora" else restpoint.trainable(model), "optimizer": optimizer}
    with restpoint.Run(tmp_path, state, every=1, progress=False) as run:
        for _ in run.steps(3):
            fit_one_batch(model, optimizer)
    assert said().count("still has no effect") == (rate == 0)
    assert judged(tmp_path / "checkpoint-3").check.outcome == ("passed" if rate else "failed")


def test_a_head_that_starts_to_learn_only_after_a_resume_has_an_effect(tmp_path):
    for steps, rate in ((1, 0.0), (2, 0.0), (3, 0.01)):
        model = Classifier()
        optimizer = adam(model)
        with restpoint.Run(tmp_path, {"model": restpoint.trainable(model), "optimizer": optimizer}) as run:
            optimizer.param_groups[0]["lr"] = rate
            for _ in run.steps(steps):
                fit_one_batch(model, optimizer)
        assert judged(tmp_path).check.outcome == ("passed" if rate else "failed")


def test_the_command_fails_an_untrained_adapter(tmp_path):
    lora().save_pretrained(tmp_path)
    done = processes.restpoint_command("verify", tmp_path)
    assert done.returncode == 1
    assert "no effect" in done.stdout
    assert "transformer.h.1.attn.c_attn" in done.stdout


def grouped(groups, kernel=3, convolution=torch.nn.Conv2d):
    torch.manual_seed(0)
    return torch.nn.Sequential(convolution(8, 16, kernel, groups=groups))


def randomised(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) / 4)
    return module


def only_update(location):
    (adapter,) = read_adapters(open_reader(location).weight_set())
    (update,) = adapter.updates
    return adapter, update


@pytest.mark.parametrize("groups", [2, 8])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_lora_on_a_grouped_convolution_changes_what_pefts_forward_pass_does(tmp_path, groups, kernel, dimensions):
    base = grouped(groups, kernel, getattr(torch.nn, f"Conv{dimensions}d"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=4, target_modules=["0"]))
    assert judged(tmp_path / "before", model).outcome is EffectOutcome.UNTRAINED
    effect = judged(tmp_path / "after", randomised(model))
    _, update = only_update(tmp_path / "after")
    change = torch.from_numpy(np.concatenate(list(update.blocks(update.read())))).view(16, 8, *[kernel] * dimensions)
    inputs = torch.randn(2, 8, *[4] * dimensions)
    expected = model(inputs) - base[0].base_layer(inputs)
    convolve = getattr(torch.nn.functional, f"conv{dimensions}d")
    torch.testing.assert_close(convolve(inputs, change), expected, atol=1e-5, rtol=1e-4)
    assert effect.outcome is EffectOutcome.EFFECTIVE
    assert effect.modules[0].largest == change.abs().max()


@pytest.mark.parametrize("dora", [False, True])
def test_lora_on_a_grouped_convolution_is_sound_but_cannot_be_merged_as_in_peft(tmp_path, dora):
    model = randomised(peft.get_peft_model(grouped(4), peft.LoraConfig(r=4, target_modules=["0"], use_dora=dora)))
    restpoint.save(tmp_path / "c", {"model": model})
    save_file(grouped(4).state_dict(), tmp_path / "base.safetensors")
    assert restpoint.open(tmp_path / "c").verify()[-1].outcome == "passed"
    with pytest.raises(NotImplementedError):
        model.merge_adapter()
    with pytest.raises(restpoint.CheckpointError, match=r"cannot merge .* grouped convolution"):
        restpoint.open(tmp_path / "c").export(tmp_path / "out", merge=True, base=tmp_path / "base.safetensors")
    assert not (tmp_path / "out").exists()


GROUPED = {
    "peft loha": lambda base: peft.get_peft_model(base, peft.LoHaConfig(r=2, alpha=6, target_modules=["0"])),
    "peft loha tucker": lambda base: peft.get_peft_model(
        base, peft.LoHaConfig(r=2, target_modules=["0"], use_effective_conv2d=True)
    ),
    "peft lokr": lambda base: peft.get_peft_model(base, peft.LoKrConfig(r=1, alpha=3, target_modules=["0"])),
    "peft lokr tucker": lambda base: peft.get_peft_model(
        base, peft.LoKrConfig(r=1, target_modules=["0"], use_effective_conv2d=True)
    ),
    "locon": lambda base: lycoris(base, "locon"),
    "locon dora": lambda base: lycoris(base, "locon", use_tucker=True, dora_wd=True),
    "loha": lambda base: lycoris(base, "loha"),
    "lokr": lambda base: lycoris(base, "lokr"),
}


@pytest.mark.parametrize("groups", [2, 8])
@pytest.mark.parametrize("kind", GROUPED)
def test_other_algorithms_merge_into_a_grouped_convolution(tmp_path, kind, groups):
    require(*(("peft", "0.22") if kind.startswith("peft") else ("lycoris-lora", "4")))
    adapted, merged = grouped(groups), grouped(groups)
    assert judged(tmp_path, randomised(GROUPED[kind](adapted))).outcome is EffectOutcome.EFFECTIVE
    adapter, update = only_update(tmp_path)
    assert adapter.unmergeable is None
    inputs = torch.randn(2, 8, 4, 4)
    assert not torch.allclose(merged(inputs), adapted(inputs), atol=1e-3)
    merged[0].weight.data = torch.from_numpy(update.merged(merged[0].weight.detach().numpy()))
    torch.testing.assert_close(merged(inputs), adapted(inputs), atol=2e-5, rtol=1e-4)


def test_a_run_with_lora_on_a_depthwise_convolution_commits_every_step(tmp_path, said):
    model = randomised(peft.get_peft_model(grouped(8), peft.LoraConfig(r=8, target_modules=["0"])))
    commits = []
    with restpoint.Run(tmp_path, {"model": model}, every=1, on_commit=commits.append, progress=False) as run:
        for _ in run.steps(2):
            pass
    assert [checkpoint.step for checkpoint in commits] == [1, 2]
    assert "Could not check" not in said()


@pytest.mark.parametrize("fault", [None, restpoint.StorageError("no answer"), ZeroDivisionError("a slip")])
def test_a_run_reads_its_adapter_back_once_and_goes_on_if_that_fails(tmp_path, said, monkeypatch, fault):
    reads = []

    def read(entry):
        reads.append(entry.name)
        if fault:
            raise fault
        return read_adapters(entry)

    monkeypatch.setattr("restpoint._adapters.effect.read_adapters", read)
    commits = []
    with restpoint.Run(
        tmp_path, {"model": after_steps(lora())}, every=1, on_commit=commits.append, progress=False
    ) as run:
        for _ in run.steps(3):
            pass
    assert len(commits) == 3
    assert reads == ["model"]
    assert said().count(f"({type(fault).__name__}: {fault}). The checkpoint is saved") == bool(fault)


@needs("peft", "0.22")
def test_block_diagonal_lora_is_not_checked(tmp_path):
    blocks = peft.BdLoraConfig(target_modules_bd_a=[], target_modules_bd_b=["0"], nblocks=2)
    base = torch.nn.Sequential(torch.nn.Linear(8, 8))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["0"], use_bdlora=blocks))
    assert judged(tmp_path, randomised(model)).check.outcome == "not checked"


@pytest.mark.parametrize(("layer", "outcome"), [("conv", EffectOutcome.UNKNOWN), ("block.0", EffectOutcome.BROKEN)])
def test_ranks_that_differ_are_a_fault_only_between_plain_matrices(tmp_path, layer, outcome):
    randomised(with_peft(peft.LoraConfig(r=3, target_modules=LAYERS))[0]).save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "adapter_model.safetensors"), f"base_model.model.{layer}.lora_B.weight"
    save_file(tensors | {name: tensors[name][:, :2].clone()}, tmp_path / "adapter_model.safetensors")
    effect = judged(tmp_path)
    assert effect.outcome is outcome
    assert effect.damaged == (outcome is EffectOutcome.BROKEN)
    assert f"The factors of {layer} " in effect.detail


def test_a_module_that_adalora_pruned_away_is_no_fault(tmp_path):
    config = peft.AdaLoraConfig(init_r=2, target_r=1, total_step=9, target_modules=["c_attn"], fan_in_fan_out=True)
    model = randomised(peft.get_peft_model(gpt2(), config))
    gates = [name.removeprefix("base_model.model.") for name, _ in model.named_parameters() if "lora_E" in name]
    model.peft_config["default"].rank_pattern = dict(zip(gates, ([False, False], [True, False]), strict=True))
    model.save_pretrained(tmp_path)
    effect = judged(tmp_path)
    assert effect.outcome is EffectOutcome.EFFECTIVE
    assert [(module.parameters > 0, module.changed) for module in effect.modules] == [(False, False), (True, True)]


def test_dora_that_trains_only_its_magnitudes_is_not_called_untrained(tmp_path, said):
    model = lora(use_dora=True)
    optimizer = torch.optim.SGD([p for name, p in model.named_parameters() if "magnitude" in name], lr=1)
    with restpoint.Run(tmp_path, {"model": model}, progress=False) as run:
        for _ in run.steps(1):
            fit_one_batch(model, optimizer)
    assert judged(tmp_path).outcome is EffectOutcome.UNKNOWN
    assert "still has no effect" not in said()


def test_a_module_with_only_a_bias_has_an_effect(tmp_path):
    metadata = {"format": "lycoris", "algo": "lokr", "lokr_config": json.dumps({})}
    save_file({"lycoris_norm.diff_b": torch.ones(4)}, tmp_path / "lokr_weights.safetensors", metadata)
    assert judged(tmp_path / "lokr_weights.safetensors").outcome is EffectOutcome.EFFECTIVE
