"""A Run goes on from DeepSpeed's own checkpoint as the unbroken DeepSpeed job did."""

import pytest
import torch

import restpoint
from restpoint import CheckpointError, MismatchError
from support import foreign as made
from support.comparing import assert_same_weights
from support.frozen_shards import expected
from support.scripts import deepspeed_files as job
from support.scripts.deepspeed_files import LAST_STEP, MOMENTS, SAVED_AT, VARIANTS


def go_on(run, state):
    for step in run.steps(LAST_STEP):
        state["model"](job.batch(step)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


def assert_restored(state, live):
    weights = {name: tensor.to(live["weights"][name].dtype) for name, tensor in state["model"].state_dict().items()}
    assert_same_weights(weights, live["weights"])
    parameters = dict(state["model"].named_parameters())
    for name, moments in live["moments"].items():
        held = state["optimizer"].state[parameters[name]]
        assert_same_weights({key: held[key] for key in MOMENTS}, moments)


@pytest.mark.parametrize("name", [name for name in VARIANTS if "elastic" not in name])
def test_a_plain_model_goes_on_in_deepspeeds_folder(frozen, copy_of, name):
    state, live = job.training_state(seed=1), expected(frozen, name)
    with restpoint.Run(folder := copy_of(name), state) as run:
        assert run.step == SAVED_AT
        assert_restored(state, live)
        assert [group["lr"] for group in state["optimizer"].param_groups] == [0.005, 0.00005]
        go_on(run, state)
    assert {float(own["step"]) for own in state["optimizer"].state.values()} == {
        LAST_STEP + job.steps_on_starting(name)
    }
    # Each of the two steps moves a weight by about 0.003. A 16-bit forward pass gives slightly other gradients.
    most = 5e-4 if "16" in name else 1e-6
    later = {key: tensor.to(state["model"].state_dict()[key].dtype) for key, tensor in live["later"].items()}
    torch.testing.assert_close(dict(state["model"].state_dict()), later, rtol=0, atol=most)
    assert restpoint.open(folder).location == str(folder / f"checkpoint-{LAST_STEP}")


def test_an_elastic_checkpoint_has_no_settings_so_the_scripts_stay(frozen, tmp_path, said):
    state = job.training_state(seed=1)
    with restpoint.Run(tmp_path, state, resume_from=frozen / "zero2-elastic"):
        assert_restored(state, expected(frozen, "zero2-elastic"))
    assert "does not hold the settings" in said()


def test_the_loss_scale_goes_into_a_grad_scaler(frozen, tmp_path):
    state = job.training_state(seed=1) | {"scaler": torch.amp.GradScaler("cpu")}
    with restpoint.Run(tmp_path, state, resume_from=frozen / "zero2-fp16"):
        assert state["scaler"].get_scale() == expected(frozen, "zero2-fp16")["loss_scale"] == 128
        assert state["scaler"].get_growth_interval() == 2


def test_the_optimizer_may_list_frozen_parameters_and_another_order(frozen, tmp_path):
    model = job.Net(1)
    groups = [[p for name, p in model.named_parameters() if ("norms" in name) == side][::-1] for side in (False, True)]
    state = {"model": model, "adam": torch.optim.AdamW([{"params": group} for group in groups])}
    with restpoint.Run(tmp_path, state, resume_from=frozen / "zero3"):
        assert_restored({"model": model, "optimizer": state["adam"]}, expected(frozen, "zero3"))


def trainers_state(model):
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [[p for name, p in trained if ("ln_" in name or "bias" in name) == side] for side in (False, True)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    return {
        "net": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1),
    }


@pytest.mark.parametrize("name", ["trainer-zero2", "trainer-zero3", "trainer-lora"])
def test_a_run_takes_the_masters_of_a_trainers_checkpoint(frozen, copy_of, name):
    model = job.lora_gpt(1).bfloat16().float() if "lora" in name else made.tiny_gpt(1)
    with restpoint.Run(copy_of(name), state := trainers_state(model)) as run:
        assert run.step == 2
        assert_restored({"model": model, "optimizer": state["optimizer"]}, expected(frozen, name))


def test_starting_weights_are_the_consolidated_ones(frozen, tmp_path):
    model = made.tiny_gpt(1)
    with restpoint.Run(tmp_path, {"net": model}, init=frozen / "trainer-zero2"):
        rounded = {name: t.bfloat16().float() for name, t in expected(frozen, "trainer-zero2")["weights"].items()}
        assert_same_weights(model, rounded)


@pytest.mark.parametrize(
    ("name", "build"), [("accelerate-zero3", job.Net), ("accelerate-lora", job.lora_net), ("lora", job.lora_net)]
)
def test_accelerate_and_adapters(frozen, copy_of, name, build):
    state = job.training_state(model=build(1))
    with restpoint.Run(copy_of(name), state) as run:
        assert run.step == SAVED_AT
        assert_restored(state, expected(frozen, name))
        go_on(run, state)
    taken = state["scheduler"].last_epoch
    assert taken == LAST_STEP + 2 * SAVED_AT * name.startswith("accelerate")  # It steps once for each of three ranks.
    assert state["optimizer"].param_groups[0]["lr"] == 0.01 * 0.5 ** (taken // 2)


def test_what_deepspeed_did_not_save_must_be_skipped(frozen, tmp_path):
    state = job.training_state()
    with pytest.raises(MismatchError, match=r"not in the checkpoint: frozen\.weight"):
        restpoint.Run(tmp_path, state, resume_from=frozen / "without-frozen").__enter__()
    with restpoint.Run(tmp_path, state, resume_from=frozen / "without-frozen", skip=["model.frozen.*"]):
        assert_restored(state, expected(frozen, "zero3"))
    with pytest.raises(MismatchError, match="gain cannot be read: DeepSpeed did not save"):
        restpoint.open(frozen / "unoptimized").restore({"model": job.Net()})


def test_a_run_never_starts_fresh_beside_lost_shards(copy_of):
    run = copy_of("trainer-zero2")
    next(run.rglob("*rank_1_*optim_states.pt")).unlink()
    with pytest.raises(CheckpointError, match=r"rank_1_mp_rank_00_optim_states\.pt is missing"):
        restpoint.Run(run, trainers_state(made.tiny_gpt())).__enter__()
