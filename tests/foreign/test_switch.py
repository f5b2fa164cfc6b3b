"""Going on from another tool's checkpoint."""

import copy
import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

import restpoint
from restpoint import CheckpointError, DamagedError, MismatchError
from restpoint._foreign.locate import open_reader
from restpoint._ops.diff import diff
from restpoint._ops.verify import verify
from restpoint._stores import store_at
from support import reader_fixtures as made
from support.reader_fixtures import Net, training_state
from support.storage_minio import Minio


def snapshot(state):
    with torch.no_grad():
        return copy.deepcopy({name: part.state_dict() for name, part in state.items()})


def assert_same(state, expected):
    for name, saved in expected.items():
        live = state[name].state_dict()
        if "param_groups" in saved:
            assert [group["lr"] for group in live["param_groups"]] == [group["lr"] for group in saved["param_groups"]]
            live, saved = live["state"], saved["state"]
        if "last_epoch" in saved:
            assert (live["last_epoch"], live["_last_lr"]) == (saved["last_epoch"], saved["_last_lr"])
        else:
            torch.testing.assert_close(live, saved, rtol=0, atol=0)


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def run(location, state, **options):
    return restpoint.Run(location, state, progress=False, **options)


def test_a_run_goes_on_from_accelerate_bit_for_bit_and_deletes_nothing(tmp_path, said):
    old = training_state() | {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}
    made.save_accelerate(tmp_path / "checkpoint-9", *training_state(3).values())
    made.save_accelerate(tmp_path / "checkpoint-10", *list(old.values())[:3], custom=[old["scaler"]])
    theirs = files_of(tmp_path)
    draws = random.random(), np.random.rand()
    made.train(old["model"], old["optimizer"], old["scheduler"], steps=3)

    new = training_state(1, steps=0) | {"scaler": torch.amp.GradScaler("cpu")}
    data = restpoint.resumable(DataLoader(range(4)))
    with run(tmp_path, new | {"data": data}, every=1, keep=1) as resumed:
        assert (resumed.step, resumed.resumed_from.step) == (10, 10)
        assert (random.random(), np.random.rand()) == draws
        for _ in resumed.steps(13):
            made.train(new["model"], new["optimizer"], new["scheduler"], steps=1)
    assert_same(new, snapshot(old))
    assert "position and shape" in said()
    assert "does not hold data" in said()
    assert files_of(tmp_path).items() >= theirs.items()
    assert restpoint.open(tmp_path).step == 13
    assert restpoint.open(tmp_path, step=9).location == str(tmp_path / "checkpoint-9")


def as_the_trainer_builds_it(model, steps=6):
    from transformers import get_linear_schedule_with_warmup

    decayed = [
        p for name, p in model.named_parameters() if "bias" not in name and "ln_" not in name and "norm" not in name
    ]
    others = [p for p in model.parameters() if not any(p is other for other in decayed)]
    optimizer = torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0.0}], lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": get_linear_schedule_with_warmup(optimizer, 0, steps)}


def as_the_trainer_left_it(trainer):
    return snapshot({"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler})


def test_a_run_goes_on_from_the_trainer_with_its_epoch(tmp_path, said):
    trainer = made.run_trainer(tmp_path, made.tiny_gpt())
    trainer.save_model()
    state = as_the_trainer_builds_it(made.tiny_gpt(1))
    data = restpoint.resumable(DataLoader(range(12), batch_size=4))
    with run(tmp_path, state | {"data": data}) as resumed:
        assert (resumed.step, data.epoch, next(iter(data)).tolist()) == (4, 1, [4, 5, 6, 7])
    assert_same(state, as_the_trainer_left_it(trainer))
    assert state["model"].lm_head.weight is state["model"].transformer.wte.weight
    assert not state["optimizer"].param_groups[0]["fused"]


def test_the_trainers_groups_are_asked_for(tmp_path):
    made.run_trainer(tmp_path, model := made.tiny_gpt())
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    with pytest.raises(MismatchError, match=r"groups of \[6, 10\] parameters in the checkpoint, and \[16\] here"):
        restpoint.open(tmp_path).restore(state)


def test_what_the_trainer_did_not_save_is_said(tmp_path, said):
    trainer = made.run_trainer(tmp_path, made.tiny_gpt(), save_only_model=True)
    state = as_the_trainer_builds_it(made.tiny_gpt(1))
    with pytest.raises(MismatchError, match="optimizer is not in the checkpoint"):
        restpoint.open(tmp_path).restore(state)
    with run(tmp_path, state) as resumed:
        assert resumed.step == 4
    assert "does not hold optimizer, scheduler, the global RNGs" in said()
    assert_same(state, snapshot({"model": trainer.model}))


@pytest.mark.parametrize("kind", ["peft", "lokr"])
def test_a_run_goes_on_from_ace_step(tmp_path, kind):
    def build(seed):
        base, adapter = made.lokr_net(seed) if kind == "lokr" else (made.lora_net(seed),) * 2
        optimizer = torch.optim.AdamW([p for p in adapter.parameters() if p.requires_grad])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return base.eval(), {"model": adapter, "optimizer": optimizer, "scheduler": scheduler}

    base, old = build(0)
    made.train(base, old["optimizer"], old["scheduler"])
    folder = tmp_path / "checkpoints" / "epoch_3_loss_0.5000"
    made.save_lokr(folder, old["model"]) if kind == "lokr" else old["model"].save_pretrained(folder / "adapter")
    made.save_ace_state(folder, 3, 12, old["optimizer"], old["scheduler"])
    _, new = build(1)
    state = new | {"data": restpoint.resumable(DataLoader(range(4))), "epoch": 0}
    with run(tmp_path, state) as resumed:
        assert (resumed.step, state["data"].epoch, state["epoch"]) == (12, 3, 3)
    assert_same(new, snapshot(old))


@pytest.mark.parametrize("fault", ["flipped", "cut", "unfinished", "weights only"])
def test_a_run_falls_back_past_a_broken_one(tmp_path, said, fault):
    good, bad = training_state(), training_state(1)
    made.save_accelerate(tmp_path / "checkpoint-2", *good.values())
    newest = made.save_accelerate(tmp_path / "checkpoint-4", *bad.values())
    if fault == "flipped":
        made.flip_in(newest / "optimizer.bin", bad["optimizer"].state_dict()["state"][0]["exp_avg"])
    elif fault == "cut":
        (newest / "model.safetensors").write_bytes((newest / "model.safetensors").read_bytes()[:-9])
    else:
        for file in newest.glob("*.pkl" if fault == "unfinished" else "[!m]*"):
            file.unlink()
    theirs, state = files_of(newest), training_state(2, steps=0)
    with run(tmp_path, state) as resumed:
        assert resumed.step == 2
    assert_same(state, snapshot(good))
    assert "checkpoint-4 is damaged" in said()
    assert files_of(newest) == theirs


def unknown_step(folder, state):
    made.save_accelerate(folder / "checkpoints" / "checkpoint_0", *state.values())


def all_broken(folder, state):
    (made.save_accelerate(folder / "checkpoint-2", *state.values()) / "random_states_0.pkl").unlink()


def all_flipped(folder, state):
    made.flip(made.save_accelerate(folder / "checkpoint-2", *state.values()) / "optimizer.bin", 100)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (unknown_step, "checkpoint_0 does not record its step"),
        (all_broken, "holds no whole checkpoint"),
        (all_flipped, "optimizer.bin"),
        (lambda folder, state: made.save_accelerate(folder, *state.values()), "is itself"),
        (lambda folder, state: torch.save(snapshot(state) | {"step": 3}, folder / "ckpt.pt"), "resume_from="),
        (lambda folder, state: made.save_cosmos(folder, 5, Net(), Net(), state["optimizer"]), "a cosmos checkpoint"),
    ],
)
def test_a_run_never_starts_from_zero_beside_them(tmp_path, write, message):
    write(tmp_path, training_state())
    theirs = files_of(tmp_path)
    with pytest.raises(CheckpointError, match=message), run(tmp_path, training_state(1, steps=0)):
        pass
    assert files_of(tmp_path).items() >= theirs.items()


def test_a_base_model_and_stray_files_are_not_in_the_way(tmp_path):
    made.tiny_gpt().save_pretrained(tmp_path / "base")
    (tmp_path / "checkpoint-best").mkdir()
    (tmp_path / "checkpoint-best" / "model.safetensors").write_text("mine")
    (tmp_path / "train.bin").write_bytes(bytes(100))
    torch.save(torch.arange(9), tmp_path / "tokens.pt")
    with run(tmp_path, training_state()) as fresh:
        assert (fresh.step, fresh.resumed_from) == (0, None)


def dcp_by_name(folder, state, **options):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    weights, moments = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    made.save_dcp(folder, {"model": weights, "optim": moments, "lr": state["scheduler"].state_dict(), "step": 2})


def lightning_file(path, state):
    weights, optimizer, scheduler = snapshot(state).values()
    torch.save(
        {"state_dict": weights, "optimizer_states": [optimizer], "lr_schedulers": [scheduler], "global_step": 2}, path
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda path, state: torch.save(snapshot(state) | {"step": 2}, path),
        lambda path, state: torch.save(snapshot(state) | {"step": 2}, path, _use_new_zipfile_serialization=False),
        lambda path, state: made.save_dcp(path, snapshot(state) | {"step": 2}),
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
    with run(tmp_path / "a", resumed, resume_from=tmp_path / "theirs") as a:
        assert a.step == 2
    with run(tmp_path / "b", started, init=tmp_path / "theirs") as b:
        assert (b.step, started["optimizer"].state) == (0, {})
    assert_same(restored, snapshot(old))
    assert_same(resumed, snapshot(old))
    assert_same(started, snapshot({"model": old["model"]}))


def test_named_parameters_follow_their_names(tmp_path, said):
    old, new = Net(), Net(1)
    optimizers = [torch.optim.Adam(list(model.named_parameters())[::way]) for model, way in ((old, 1), (new, -1))]
    made.train(old, optimizers[0])
    torch.save(snapshot({"model": old, "optimizer": optimizers[0]}), tmp_path / "a.pt")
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
        (changed(optimizer=lambda s: torch.optim.Adam(s["model"].parameters())), "another optimizer than Adam"),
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
    torch.save(snapshot(training_state()) | {"options": range(3)}, tmp_path / "a.pt")
    state = change(training_state(1, steps=0))
    before = snapshot({"model": state["model"]})
    with pytest.raises(MismatchError, match=message):
        restpoint.open(tmp_path / "a.pt").restore(state)
    assert_same(state, before)


def test_a_restore_checks_the_crcs_first(tmp_path):
    old = training_state()
    torch.save(snapshot(old), tmp_path / "a.pt")
    made.flip_in(tmp_path / "a.pt", old["model"].body[0].weight)
    with pytest.raises(DamagedError, match="zip CRC"):
        restpoint.open(tmp_path / "a.pt").restore(training_state(1))
    with pytest.raises(DamagedError, match="zip CRC"):
        restpoint.open(tmp_path / "a.pt").restore({"model": Net(1)})


def test_the_weights_of_an_unfinished_save_can_start_a_run(tmp_path):
    old, new = training_state(), training_state(1, steps=0)
    all_broken(tmp_path / "old", old)
    (tmp_path / "old" / "checkpoint-2" / "optimizer.bin").write_bytes(b"")
    with run(tmp_path / "new", new, init=tmp_path / "old" / "checkpoint-2"):
        assert_same(new, snapshot({"model": old["model"]}))


@pytest.mark.parametrize("name", ["SGD", "Adafactor", "RMSprop", "NAdam", "RAdam", "Adagrad", "Adadelta", "ASGD"])
def test_each_optimizer_trains_on_as_it_would_have(tmp_path, name):
    def build(seed):
        model = Net(seed)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer, "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])}

    old, new = build(0), build(1)
    made.train(*old.values())
    torch.save(snapshot(old), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore(new)
    for state in (old, new):
        torch.manual_seed(0)
        made.train(*state.values())
    assert_same(new, snapshot(old))


@pytest.mark.parametrize("build", [Net, made.tiny_gpt])
def test_an_averaged_model(tmp_path, build):
    old, new = (torch.optim.swa_utils.AveragedModel(build(seed)) for seed in (0, 1))
    old.update_parameters(build(2))
    torch.save(snapshot({"ema": old}), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore({"ema": new})
    assert_same({"ema": new}, snapshot({"ema": old}))


def test_a_peft_model_that_accelerate_saved_whole(tmp_path):
    old, new = made.lora_net(), made.lora_net(1)
    restpoint.open(made.save_accelerate(tmp_path, old)).restore({"model": new})
    assert_same({"model": new}, snapshot({"model": old}))


@pytest.mark.parts
def test_on_an_object_store(tmp_path, monkeypatch):
    old, new = training_state(), training_state(1, steps=0)
    made.save_accelerate(tmp_path / "theirs" / "run" / "checkpoint-2", *old.values())
    made.save_dcp(tmp_path / "theirs" / "dcp", snapshot(old))
    with Minio(tmp_path) as minio:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in minio.environment.items():
            monkeypatch.setenv(name, value)
        store = store_at(url := minio.url())
        for file, data in files_of(tmp_path / "theirs").items():
            store.write(str(file.relative_to(tmp_path / "theirs")), len(data), [data])
        assert diff(open_reader(f"{url}/run/checkpoint-2/optimizer.bin"), open_reader(f"{url}/dcp")).added == [
            "out.weight"
        ]
        assert made.outcomes(verify(open_reader(f"{url}/dcp")))["zip CRCs"] == "passed"
        with run(f"{url}/run", new) as resumed:
            assert resumed.step == 2
    assert_same(new, snapshot(old))


def test_an_average_never_stands_in_for_its_model(tmp_path):
    net, ema = Net(), Net(1)
    made.save_cosmos(tmp_path, 5, net, ema, training_state()["optimizer"])
    for state in ({"ema": Net(2), "model": Net(2)}, {"ema": Net(2)}, {"model": Net(2)}):
        restpoint.open(tmp_path).restore(state)
        assert_same(state, {name: {"model": net, "ema": ema}[name].state_dict() for name in state})
    both = nn.ModuleDict({"net": Net(2), "net_ema": Net(2)})
    restpoint.open(tmp_path).restore({"model": both})
    assert_same(both, snapshot({"net": net, "net_ema": ema}))


def test_a_loss_scale_that_has_backed_off(tmp_path):
    from accelerate.checkpointing import save_accelerator_state

    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    made.save_accelerate(tmp_path, model := Net())
    save_accelerator_state(tmp_path, [model.state_dict()], [], [], [], 0, 0, scaler)
    restpoint.open(tmp_path).restore({"scaler": (fresh := torch.amp.GradScaler("cpu"))})
    assert fresh.get_scale() == 4


def test_resume_from_cosmos(tmp_path):
    old, new = training_state(), training_state(1, steps=0)
    del old["scheduler"], new["scheduler"]
    made.save_cosmos(tmp_path / "old", 5, old["model"], Net(2), old["optimizer"])
    with run(tmp_path / "new", new | {"ema": Net(3)}, resume_from=tmp_path / "old") as resumed:
        assert resumed.step == 5
    assert_same(new, snapshot(old))


def test_a_choice_between_sets_is_the_users(tmp_path):
    torch.save(snapshot({"generator": Net(), "critic": Net(1)}), tmp_path / "a.pt")
    with pytest.raises(MismatchError, match="could be the checkpoint's generator, critic"):
        restpoint.open(tmp_path / "a.pt").restore({"model": Net(2)})


def test_a_run_accounts_for_a_model_that_the_state_lacks(tmp_path):
    made.save_accelerate(tmp_path / "checkpoint-2", *training_state().values(), Net(1))
    with pytest.raises(MismatchError, match="has model_1, for which"), run(tmp_path, training_state()):
        pass
    with run(tmp_path, training_state(), skip=["model_1"]) as resumed:
        assert resumed.step == 2


def test_a_sole_child_called_module(tmp_path):
    old, new = (nn.ModuleDict({"module": Net(seed)}) for seed in (0, 1))
    torch.save(old.state_dict(), tmp_path / "a.pt")
    restpoint.open(tmp_path / "a.pt").restore({"model": new})
    assert_same({"model": new}, snapshot({"model": old}))


def test_an_untied_model_does_not_take_a_file_without_the_copy(tmp_path):
    save_file({name: t for name, t in Net().state_dict().items() if name != "out.weight"}, tmp_path / "a.safetensors")
    model = Net(1)
    model.out.weight = nn.Parameter(model.out.weight.clone())
    with pytest.raises(MismatchError, match=r"not in the checkpoint: out\.weight"):
        restpoint.open(tmp_path / "a.safetensors").restore({"model": model})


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
    assert_same({"model": new}, snapshot({"model": old}))


@pytest.mark.slow
def test_distilgpt2_from_the_hub_and_a_trainer_run_of_it(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    from support.cli import cli

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    restpoint.open(f"{name}@main").restore({"model": blank})
    assert_same({"model": blank}, {"model": model.state_dict()})
    assert cli("verify", name).code == 0

    for part in (model, blank):
        part.requires_grad_(False).transformer.h[5].requires_grad_(True)
    trainer = made.run_trainer(tmp_path, model, learning_rate=1e-4)
    assert (cli("show", tmp_path, "--json").json["step"], cli("verify", tmp_path).code) == (4, 0)
    result = diff(open_reader(name), open_reader(tmp_path))
    assert {module.name for module in result.modules(3) if module.changed} == {"transformer.h.5"}
    state = as_the_trainer_builds_it(blank.transformer.h[5]) | {"model": blank}
    with run(tmp_path, state) as resumed:
        assert resumed.step == 4
    assert_same(state, as_the_trainer_left_it(trainer))
