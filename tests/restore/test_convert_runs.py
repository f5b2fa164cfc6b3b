"""A run goes on from another tool's checkpoints."""

import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import restpoint
from restpoint import CheckpointError, MismatchError
from restpoint._foreign.locate import open_reader
from restpoint._ops.diff import diff
from restpoint._stores import store_at
from support import foreign as made
from support.checks import outcomes, verify
from support.comparing import assert_same_state, copy_of_state
from support.files import flip_bit, flip_tensor_bit, read_files
from support.foreign import Net, training_state
from support.minio import Minio
from support.training import quiet_run


def test_a_run_goes_on_from_accelerate_bit_for_bit_and_deletes_nothing(tmp_path, said):
    old = training_state() | {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}
    made.save_accelerate(tmp_path / "checkpoint-9", *training_state(3).values())
    made.save_accelerate(tmp_path / "checkpoint-10", *list(old.values())[:3], custom=[old["scaler"]])
    theirs = read_files(tmp_path)
    draws = random.random(), np.random.rand()
    made.train_net(old["model"], old["optimizer"], old["scheduler"], steps=3)

    new = training_state(1, steps=0) | {"scaler": torch.amp.GradScaler("cpu")}
    data = restpoint.resumable(DataLoader(range(4)))
    with quiet_run(tmp_path, new | {"data": data}, every=1, keep=1) as resumed:
        assert (resumed.step, resumed.resumed_from.step) == (10, 10)
        assert (random.random(), np.random.rand()) == draws
        for _ in resumed.steps(13):
            made.train_net(new["model"], new["optimizer"], new["scheduler"], steps=1)
    assert_same_state(new, copy_of_state(old))
    assert "position and shape" in said()
    assert "does not hold data" in said()
    assert read_files(tmp_path).items() >= theirs.items()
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
    return copy_of_state({"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler})


def test_a_run_goes_on_from_the_trainer_with_its_epoch(tmp_path, said):
    trainer = made.run_trainer(tmp_path, made.tiny_gpt())
    trainer.save_model()
    state = as_the_trainer_builds_it(made.tiny_gpt(1))
    data = restpoint.resumable(DataLoader(range(12), batch_size=4))
    with quiet_run(tmp_path, state | {"data": data}) as resumed:
        assert (resumed.step, data.epoch, next(iter(data)).tolist()) == (4, 1, [4, 5, 6, 7])
    assert_same_state(state, as_the_trainer_left_it(trainer))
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
    with quiet_run(tmp_path, state) as resumed:
        assert resumed.step == 4
    assert "does not hold optimizer, scheduler, the global RNGs" in said()
    assert_same_state(state, copy_of_state({"model": trainer.model}))


@pytest.mark.parametrize("kind", ["peft", "lokr"])
def test_a_run_goes_on_from_ace_step(tmp_path, kind):
    def build(seed):
        base, adapter = made.lokr_net(seed) if kind == "lokr" else (made.lora_net(seed),) * 2
        optimizer = torch.optim.AdamW([p for p in adapter.parameters() if p.requires_grad])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return base.eval(), {"model": adapter, "optimizer": optimizer, "scheduler": scheduler}

    base, old = build(0)
    made.train_net(base, old["optimizer"], old["scheduler"])
    folder = tmp_path / "checkpoints" / "epoch_3_loss_0.5000"
    made.save_lokr(folder, old["model"]) if kind == "lokr" else old["model"].save_pretrained(folder / "adapter")
    made.save_ace_state(folder, 3, 12, old["optimizer"], old["scheduler"])
    _, new = build(1)
    state = new | {"data": restpoint.resumable(DataLoader(range(4))), "epoch": 0}
    with quiet_run(tmp_path, state) as resumed:
        assert (resumed.step, state["data"].epoch, state["epoch"]) == (12, 3, 3)
    assert_same_state(new, copy_of_state(old))


@pytest.mark.parametrize("fault", ["flipped", "cut", "unfinished", "weights only"])
def test_a_run_falls_back_past_a_broken_one(tmp_path, said, fault):
    good, bad = training_state(), training_state(1)
    made.save_accelerate(tmp_path / "checkpoint-2", *good.values())
    newest = made.save_accelerate(tmp_path / "checkpoint-4", *bad.values())
    if fault == "flipped":
        flip_tensor_bit(newest / "optimizer.bin", bad["optimizer"].state_dict()["state"][0]["exp_avg"])
    elif fault == "cut":
        (newest / "model.safetensors").write_bytes((newest / "model.safetensors").read_bytes()[:-9])
    else:
        for file in newest.glob("*.pkl" if fault == "unfinished" else "[!m]*"):
            file.unlink()
    theirs, state = read_files(newest), training_state(2, steps=0)
    with quiet_run(tmp_path, state) as resumed:
        assert resumed.step == 2
    assert_same_state(state, copy_of_state(good))
    assert "checkpoint-4 is damaged" in said()
    assert read_files(newest) == theirs


def unknown_step(folder, state):
    made.save_accelerate(folder / "checkpoints" / "checkpoint_0", *state.values())


def all_broken(folder, state):
    (made.save_accelerate(folder / "checkpoint-2", *state.values()) / "random_states_0.pkl").unlink()


def all_flipped(folder, state):
    flip_bit(made.save_accelerate(folder / "checkpoint-2", *state.values()) / "optimizer.bin", 100)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (unknown_step, "checkpoint_0 does not record its step"),
        (all_broken, "holds no whole checkpoint"),
        (all_flipped, "optimizer.bin"),
        (lambda folder, state: made.save_accelerate(folder, *state.values()), "is itself"),
        (lambda folder, state: torch.save(copy_of_state(state) | {"step": 3}, folder / "ckpt.pt"), "resume_from="),
        (lambda folder, state: made.save_cosmos(folder, 5, Net(), Net(), state["optimizer"]), "a cosmos checkpoint"),
    ],
)
def test_a_run_never_starts_from_zero_beside_them(tmp_path, write, message):
    write(tmp_path, training_state())
    theirs = read_files(tmp_path)
    with pytest.raises(CheckpointError, match=message), quiet_run(tmp_path, training_state(1, steps=0)):
        pass
    assert read_files(tmp_path).items() >= theirs.items()


def test_a_base_model_and_stray_files_are_not_in_the_way(tmp_path):
    made.tiny_gpt().save_pretrained(tmp_path / "base")
    (tmp_path / "checkpoint-best").mkdir()
    (tmp_path / "checkpoint-best" / "model.safetensors").write_text("mine")
    (tmp_path / "train.bin").write_bytes(bytes(100))
    torch.save(torch.arange(9), tmp_path / "tokens.pt")
    with quiet_run(tmp_path, training_state()) as fresh:
        assert (fresh.step, fresh.resumed_from) == (0, None)


def test_the_weights_of_an_unfinished_save_can_start_a_run(tmp_path):
    old, new = training_state(), training_state(1, steps=0)
    all_broken(tmp_path / "old", old)
    (tmp_path / "old" / "checkpoint-2" / "optimizer.bin").write_bytes(b"")
    with quiet_run(tmp_path / "new", new, init=tmp_path / "old" / "checkpoint-2"):
        assert_same_state(new, copy_of_state({"model": old["model"]}))


@pytest.mark.parts
def test_on_an_object_store(tmp_path, monkeypatch):
    old, new = training_state(), training_state(1, steps=0)
    made.save_accelerate(tmp_path / "theirs" / "run" / "checkpoint-2", *old.values())
    made.save_dcp(tmp_path / "theirs" / "dcp", copy_of_state(old))
    with Minio(tmp_path) as minio:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in minio.environment.items():
            monkeypatch.setenv(name, value)
        store = store_at(url := minio.url())
        for key, data in read_files(tmp_path / "theirs").items():
            store.write(key, len(data), [data])
        assert diff(open_reader(f"{url}/run/checkpoint-2/optimizer.bin"), open_reader(f"{url}/dcp")).added == [
            "out.weight"
        ]
        assert outcomes(verify(open_reader(f"{url}/dcp")))["zip CRCs"] == "passed"
        with quiet_run(f"{url}/run", new) as resumed:
            assert resumed.step == 2
    assert_same_state(new, copy_of_state(old))


def test_resume_from_cosmos(tmp_path):
    old, new = training_state(), training_state(1, steps=0)
    del old["scheduler"], new["scheduler"]
    made.save_cosmos(tmp_path / "old", 5, old["model"], Net(2), old["optimizer"])
    with quiet_run(tmp_path / "new", new | {"ema": Net(3)}, resume_from=tmp_path / "old") as resumed:
        assert resumed.step == 5
    assert_same_state(new, copy_of_state(old))


def test_a_run_accounts_for_a_model_that_the_state_lacks(tmp_path):
    made.save_accelerate(tmp_path / "checkpoint-2", *training_state().values(), Net(1))
    with pytest.raises(MismatchError, match="has model_1, for which"), quiet_run(tmp_path, training_state()):
        pass
    with quiet_run(tmp_path, training_state(), skip=["model_1"]) as resumed:
        assert resumed.step == 2


@pytest.mark.slow
def test_distilgpt2_from_the_hub_and_a_trainer_run_of_it(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    from support.cli import cli

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    restpoint.open(f"{name}@main").restore({"model": blank})
    assert_same_state({"model": blank}, {"model": model.state_dict()})
    assert cli("verify", name).code == 0

    for part in (model, blank):
        part.requires_grad_(False).transformer.h[5].requires_grad_(True)
    trainer = made.run_trainer(tmp_path, model, learning_rate=1e-4)
    assert (cli("show", tmp_path, "--json").json["step"], cli("verify", tmp_path).code) == (4, 0)
    result = diff(open_reader(name), open_reader(tmp_path))
    assert {module.name for module in result.modules(3) if module.changed} == {"transformer.h.5"}
    state = as_the_trainer_builds_it(blank.transformer.h[5]) | {"model": blank}
    with quiet_run(tmp_path, state) as resumed:
        assert resumed.step == 4
    assert_same_state(state, as_the_trainer_left_it(trainer))
