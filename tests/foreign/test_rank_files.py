"""The files of verl, of DCP's safetensors writer, and of the tools that keep their step beside or inside a DCP."""

import shutil

import pytest
import torch

import restpoint
from restpoint import CheckpointError, DamagedError
from restpoint._foreign.locate import find, open_reader
from support import foreign as made
from support.checks import assert_every_file_opens_it, complaint, opened, outcomes, roles, verify
from support.cli import cli
from support.comparing import assert_holds, assert_same_weights
from support.frozen_shards import expected
from support.scripts import rank_files, ranks

PART = "shard-{:05d}-model-{:05d}-of-{:05d}.safetensors"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    assert ranks.launch(tmp_path_factory.mktemp("meeting"), 4, rank_files.write_with_torch, folder) == [None] * 4
    return folder


def assert_moments(state, live, names):
    for name, fields in zip(names, state.values(), strict=True):
        assert torch.equal(torch.from_numpy(fields["exp_avg"].read()), live["moments"][name]["exp_avg"]), name


@pytest.mark.parametrize("name", ["verl-fsdp2", "verl-fsdp1", "verl-fsdp1-no-mesh"])
def test_verls_own_files(frozen, tmp_path, name):
    from transformers import AutoModelForCausalLM

    reader, live = opened(frozen / name, "verl", 2), expected(frozen, name)
    assert_holds(reader.weight_set(), live["weights"])
    assert set(roles(reader).values()) == {"weights", "optimizer", "scheduler", "rng"}
    assert outcomes(verify(reader))["zip CRCs"] == "passed"
    assert outcomes(verify(reader))["finite values"] == ("passed" if "fsdp2" in name else "not checked")
    assert_every_file_opens_it(
        opened(frozen / name / "global_step_2/actor", "verl", 2), frozen / name / "global_step_2"
    )
    assert cli("export", frozen / name, tmp_path, "--no-processor").code == 0
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), live["weights"])


def test_verls_consolidated_model_stays_the_default(frozen):
    reader, live = opened(frozen / "verl-fsdp2-consolidated", "verl", 2), expected(frozen, "verl-fsdp2-consolidated")
    assert reader.weight_set().file_keys[0] == "actor/huggingface/model.safetensors"
    assert_holds(reader.weight_set("masters"), live["weights"])


def test_a_run_goes_on_from_verl(frozen, tmp_path):
    state, live = rank_files.training_state(made.tiny_gpt(1)), expected(frozen, "verl-fsdp2")
    with pytest.raises(CheckpointError, match="FSDP1's flat parameters"):
        restpoint.Run(tmp_path, state, resume_from=frozen / "verl-fsdp1").__enter__()
    with restpoint.Run(tmp_path, state, resume_from=frozen / "verl-fsdp2") as run:
        assert (run.step, state["scheduler"].last_epoch) == (2, 2)
        assert_same_weights(state["model"], live["weights"])
        for name, parameter in state["model"].named_parameters():
            assert_same_weights(state["optimizer"].state[parameter], live["moments"][name])


@pytest.mark.parametrize("kind", ["fsdp", "hsdp", "tp"])
def test_pickled_dtensors_on_any_mesh(fresh, kind):
    reader, live = opened(fresh / kind / "global_step_2", "verl", 2), expected(fresh, kind)
    assert_holds(reader.weight_set(), live["weights"])
    assert reader.weight_set().tensors["out.weight"] is reader.weight_set().tensors["embed.weight"]
    assert_moments(reader.entries["optimizer"].value()["state"], live, dict(rank_files.Net().named_parameters()))
    assert set(outcomes(verify(reader)).values()) == {"passed"}


def test_a_strided_shard_is_named_and_not_joined(fresh, tmp_path):
    reader = opened(fresh / "fsdp-tp", "verl", 2)
    assert_holds(reader.weight_set(), expected(fresh, "fsdp-tp")["weights"], but=["up.weight", "up.bias"])
    assert outcomes(verify(reader))["other tensors"] == "not checked"
    with pytest.raises(CheckpointError, match=r"up\.weight \(a DTensor with the placement _StridedShard"):
        restpoint.open(fresh / "fsdp-tp").export(tmp_path)


def test_the_critic_is_a_set_of_its_own(fresh):
    step, critic = fresh / "fsdp" / "global_step_3", expected(fresh, "critic")["weights"]
    assert_holds(opened(fresh / "fsdp", "verl", 3).weight_set("critic"), critic)
    for path in (step / "critic", *(step / "critic").iterdir()):
        assert_holds(open_reader(path).weight_set(), critic)


def test_verls_file_of_the_latest_step_chooses(fresh, tmp_path):
    run = shutil.copytree(fresh / "fsdp", tmp_path / "run")
    (run / "latest_checkpointed_iteration.txt").write_text("2")
    assert restpoint.open(run).step == restpoint.open(run / "latest_checkpointed_iteration.txt").step == 2
    assert not find(run).unreadable


def test_any_missing_or_stray_file_of_verl_fails(fresh, tmp_path):
    folder = shutil.copytree(fresh / "fsdp" / "global_step_2", tmp_path / "global_step_2")
    for file in sorted(folder.rglob("*.pt")):
        file.rename(tmp_path / "aside")
        assert f"{file.name} is missing" in complaint(folder)
        assert f"{file.name} is missing" in complaint(next(folder.rglob("*.pt")))
        (tmp_path / "aside").rename(file)
    shutil.copy(fresh / "fsdp/global_step_3/actor/optim_world_size_4_rank_2.pt", folder / "actor")
    assert "has another state.0.step" in complaint(folder)
    shutil.copy(folder / "actor/model_world_size_4_rank_0.pt", folder / "actor/model_world_size_4_rank_1.pt")
    assert "do not make up the whole" in complaint(folder)


@pytest.mark.parametrize("name", ["safetensors", "safetensors-in-two", "safetensors-consolidated/sharded"])
def test_dcps_safetensors_for_each_rank(fresh, tmp_path, name):
    reader = opened(fresh / name, "dcp-safetensors")
    assert_holds(reader.weight_set(), expected(fresh, "fsdp")["weights"])
    assert outcomes(verify(reader))["ranks"] == "not checked"
    assert_every_file_opens_it(reader, fresh / name)
    assert cli("export", fresh / name, tmp_path).code == 0
    assert cli("diff", tmp_path, fresh / "safetensors-consolidated").code == 0


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ([(1, 1), (1, 2)], "shard-00001-model-00001-of-00002.safetensors is missing"),
        ([(3, 1), (3, 2)], "shard-00003-model-00001-of-00002.safetensors is missing"),
        ([(2, 1)], "shard-00002-model-00001-of-00002.safetensors is missing"),
        ([(4, 2)], "shard-00004-model-00002-of-00002.safetensors is missing"),
        ([(rank, 2) for rank in (1, 2, 3, 4)], "model-00002-of-00002.safetensors is missing"),
        ([(rank, index) for rank in (2, 3, 4) for index in (1, 2)], "all other ranks are missing"),
    ],
)
def test_a_missing_safetensors_shard_fails(fresh, tmp_path, lost, cause):
    folder = shutil.copytree(fresh / "safetensors-in-two", tmp_path / "model")
    for rank, index in lost:
        (folder / PART.format(rank, index, 2)).unlink()
    assert cause in complaint(folder)
    assert cli("verify", folder).code == 1


def test_safetensors_shards_that_overlap_fail(fresh, tmp_path):
    folder = shutil.copytree(fresh / "safetensors", tmp_path / "model")
    shutil.copy(folder / PART.format(1, 1, 1), folder / PART.format(2, 1, 1))
    with pytest.raises(DamagedError, match="leaves a gap or overlaps"):
        restpoint.open(folder)


def test_the_step_of_torchtitan(fresh, tmp_path):
    assert [reader.step for reader in find(fresh / "titan").checkpoints] == [2, 10]
    renamed = shutil.copytree(fresh / "titan" / "step-2", tmp_path / "best")
    assert_holds(opened(renamed, "dcp", 2).weight_set(), expected(fresh, "fsdp")["weights"])


def test_the_step_of_megatron(frozen, tmp_path):
    reader = opened(frozen / "megatron", "dcp", 3)
    assert_holds(reader.weight_set(), expected(frozen, "megatron")["weights"])
    assert roles(reader)["optimizer"] == "optimizer"
    assert "other files" not in outcomes(verify(reader))
    assert opened(shutil.copytree(frozen / "megatron" / "iter_0000003", tmp_path / "renamed"), "dcp", 3)


def test_lightnings_sharded_folder(frozen, copy_of, tmp_path):
    assert [reader.step for reader in find(frozen / "lightning").checkpoints] == [3, 6]
    reader, live = opened(frozen / "lightning", "dcp", 6), expected(frozen, "lightning")
    assert_holds(reader.weight_set(), live["weights"])
    assert list(reader.metrics) == ["loss"]
    state = rank_files.training_state(torch.nn.ModuleDict({"net": rank_files.Net(1)}))
    with restpoint.Run(tmp_path / "run", state, resume_from=frozen / "lightning") as run:
        assert (run.step, state["scheduler"].last_epoch) == (6, 2)
        assert_same_weights(state["model"], live["weights"])
    (copy_of("lightning") / reader.name / "meta.pt").unlink()
    assert restpoint.open(tmp_path / "lightning").step == 3


@pytest.mark.parametrize(
    ("counters", "step"),
    [({"iter_num": 250}, 250), ({"iteration": 7, "checkpoint_version": 3.0}, 7), ({"iteration": 7}, None)],
)
def test_the_step_of_nanogpt_and_of_megatrons_single_file(tmp_path, counters, step):
    torch.save({"model": made.Net().state_dict(prefix="_orig_mod.")} | counters, tmp_path / "ckpt.pt")
    assert_holds(opened(tmp_path, "torch", step).weight_set(), made.Net().state_dict())
