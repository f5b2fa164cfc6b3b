"""Restoring another tool's checkpoint into live objects."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import restpoint
from restpoint import DamagedError, MismatchError
from support import foreign as made
from support.comparing import assert_same_state, copy_of_state
from support.files import flip_tensor_bit
from support.foreign import Net, training_state
from support.training import quiet_run
from support.versions import needs


def dcp_by_name(folder, state, **options):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    weights, moments = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    made.save_dcp(folder, {"model": weights, "optim": moments, "lr": state["scheduler"].state_dict(), "step": 2})


def lightning_file(path, state):
    weights, optimizer, scheduler = copy_of_state(state).values()
    torch.save(
        {"state_dict": weights, "optimizer_states": [optimizer], "lr_schedulers": [scheduler], "global_step": 2}, path
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda path, state: torch.save(copy_of_state(state) | {"step": 2}, path),
        lambda path, state: torch.save(copy_of_state(state) | {"step": 2}, path, _use_new_zipfile_serialization=False),
        lambda path, state: made.save_dcp(path, copy_of_state(state) | {"step": 2}),
        dcp_by_name,
        lambda path, state: dcp_by_name(path, state, flatten_optimizer_state_dict=True),
        lightning_file,
    ],
    ids=["zip", "legacy", "dcp", "dcp by name", "flat dcp", "lightning"],
)
def test_restore_resume_from_and_init(tmp_path, write):
    old = training_state()
    write(tmp_path / "theirs", old)
    restored, resumed, started = (training_state(1, steps=0) for _ in range(3))
    generator = torch.get_rng_state()
    restpoint.open(tmp_path / "theirs").restore(restored)
    assert torch.equal(torch.get_rng_state(), generator)
    with quiet_run(tmp_path / "a", resumed, resume_from=tmp_path / "theirs") as a:
        assert a.step == 2
    with quiet_run(tmp_path / "b", started, init=tmp_path / "theirs") as b:
        assert (b.step, started["optimizer"].state) == (0, {})
    assert_same_state(restored, copy_of_state(old))
    assert_same_state(resumed, copy_of_state(old))
    assert_same_state(started, copy_of_state({"model": old["model"]}))


def test_named_parameters_follow_their_names(tmp_path, said):
    old, new = Net(), Net(1)
    optimizers = [torch.optim.Adam(list(model.named_parameters())[::way]) for model, way in ((old, 1), (new, -1))]
    made.train_net(old, optimizers[0])
    torch.save(copy_of_state({"model": old, "optimizer": optimizers[0]}), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore({"model": new, "optimizer": optimizers[1]})
    for a, b in zip(old.parameters(), new.parameters(), strict=True):
        assert torch.equal(optimizers[0].state[a]["exp_avg"], optimizers[1].state[b]["exp_avg"])
    assert "by name" in said()


def changed(**parts):
    def change(state):
        return state | {name: make(state) for name, make in parts.items()}

    return change


def widened(state):
    state["model"].extra = nn.Linear(1, 1)
    del state["model"].body[1].bias
    return {"model": state["model"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (widened, r"(?s)not in the checkpoint: extra.weight.*only in the checkpoint: body.1.bias"),
        (changed(optimizer=lambda s: torch.optim.AdamW(list(s["model"].parameters())[::-1])), "in its place has"),
        (changed(optimizer=lambda s: torch.optim.SGD(s["model"].parameters())), "another optimizer than SGD"),
        pytest.param(
            changed(optimizer=lambda s: torch.optim.Adam(s["model"].parameters())),
            "another optimizer than Adam",
            marks=needs("torch", "2.7"),  # Before, Adam's state dict is the same as AdamW's.
        ),
        (changed(scheduler=lambda s: torch.optim.lr_scheduler.LinearLR(s["optimizer"])), "another scheduler"),
        (changed(ema=lambda s: Net()), "ema is not in the checkpoint"),
        (changed(model=lambda s: s["model"].double()), "float32 in the checkpoint, float64 here"),
        (
            changed(options=lambda s: None),
            "options is a pickled __builtin__.xrange",
        ),
    ],
)
def test_a_restore_is_as_strict_as_ours_and_changes_nothing(tmp_path, change, message):
    torch.save(copy_of_state(training_state()) | {"options": range(3)}, tmp_path / "a.pt")
    state = change(training_state(1, steps=0))
    before = copy_of_state({"model": state["model"]})
    with pytest.raises(MismatchError, match=message):
        restpoint.open(tmp_path / "a.pt").restore(state)
    assert_same_state(state, before)


def test_a_restore_checks_the_crcs_first(tmp_path):
    old = training_state()
    torch.save(copy_of_state(old), tmp_path / "a.pt")
    flip_tensor_bit(tmp_path / "a.pt", old["model"].body[0].weight)
    with pytest.raises(DamagedError, match="zip CRC"):
        restpoint.open(tmp_path / "a.pt").restore(training_state(1))
    with pytest.raises(DamagedError, match="zip CRC"):
        restpoint.open(tmp_path / "a.pt").restore({"model": Net(1)})


@pytest.mark.parametrize("name", ["SGD", "Adafactor", "RMSprop", "NAdam", "RAdam", "Adagrad", "Adadelta", "ASGD"])
def test_each_optimizer_trains_on_as_it_would_have(tmp_path, name):
    def build(seed):
        model = Net(seed)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer, "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])}

    old, new = build(0), build(1)
    made.train_net(*old.values())
    torch.save(copy_of_state(old), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore(new)
    for state in (old, new):
        torch.manual_seed(0)
        made.train_net(*state.values())
    assert_same_state(new, copy_of_state(old))


@pytest.mark.parametrize("build", [Net, made.tiny_gpt])
def test_an_averaged_model(tmp_path, build):
    old, new = (torch.optim.swa_utils.AveragedModel(build(seed)) for seed in (0, 1))
    old.update_parameters(build(2))
    torch.save(copy_of_state({"ema": old}), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore({"ema": new})
    assert_same_state({"ema": new}, copy_of_state({"ema": old}))


def test_a_peft_model_that_accelerate_saved_whole(tmp_path):
    old, new = made.lora_net(), made.lora_net(1)
    restpoint.open(made.save_accelerate(tmp_path, old)).restore({"model": new})
    assert_same_state({"model": new}, copy_of_state({"model": old}))


def test_an_average_never_stands_in_for_its_model(tmp_path):
    net, ema = Net(), Net(1)
    made.save_cosmos(tmp_path, 5, net, ema, training_state()["optimizer"])
    for state in ({"ema": Net(2), "model": Net(2)}, {"ema": Net(2)}, {"model": Net(2)}):
        restpoint.open(tmp_path).restore(state)
        assert_same_state(state, {name: {"model": net, "ema": ema}[name].state_dict() for name in state})
    both = nn.ModuleDict({"net": Net(2), "net_ema": Net(2)})
    restpoint.open(tmp_path).restore({"model": both})
    assert_same_state(both, copy_of_state({"net": net, "net_ema": ema}))


def test_a_loss_scale_that_has_backed_off(tmp_path):
    from accelerate.checkpointing import save_accelerator_state

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    made.save_accelerate(tmp_path, model := Net())
    save_accelerator_state(tmp_path, [model.state_dict()], [], [], [], 0, 0, scaler)
    restpoint.open(tmp_path).restore({"scaler": (fresh := torch.amp.GradScaler("cpu"))})
    assert fresh.get_scale() == 4


def test_a_choice_between_sets_is_the_users(tmp_path):
    torch.save(copy_of_state({"generator": Net(), "critic": Net(1)}), tmp_path / "a.pt")
    with pytest.raises(MismatchError, match="could be the checkpoint's generator, critic"):
        restpoint.open(tmp_path / "a.pt").restore({"model": Net(2)})


def test_a_sole_child_called_module(tmp_path):
    old, new = (nn.ModuleDict({"module": Net(seed)}) for seed in (0, 1))
    torch.save(old.state_dict(), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore({"model": new})
    assert_same_state({"model": new}, copy_of_state({"model": old}))


def test_an_untied_model_does_not_take_a_file_without_the_copy(tmp_path):
    save_file({name: t for name, t in Net().state_dict().items() if name != "out.weight"}, tmp_path / "a.safetensors")
    model = Net(1)
    model.out.weight = nn.Parameter(model.out.weight.clone())
    with pytest.raises(MismatchError, match=r"not in the checkpoint: out\.weight"):
        restpoint.open(tmp_path / "a.safetensors").restore({"model": model})


@needs("transformers", "5.27")
@pytest.mark.parametrize("name", ["Mixtral", "ViT", "GPTNeoX"])
def test_names_that_transformers_changes_as_it_saves(tmp_path, name):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    extra = {"Mixtral": {"num_key_value_heads": 2, "num_local_experts": 11}, "ViT": {"image_size": 16}}.get(name, {})
    config = getattr(transformers, f"{name}Config")(vocab_size=16, **sizes, **extra)
    kind = getattr(transformers, f"{name}ForImageClassification" if name == "ViT" else f"{name}ForCausalLM")
    old, new = kind(config), kind(config)
    old.save_pretrained(tmp_path)
    assert set(restpoint.open(tmp_path).weights()) != set(old.state_dict())
    restpoint.open(tmp_path).restore({"model": new})
    assert_same_state({"model": new}, copy_of_state({"model": old}))
