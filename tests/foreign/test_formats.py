"""Each format, as its real library writes it, against the live tensors."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from restpoint import NotFoundError
from restpoint._foreign.locate import find, list_readers, open_reader
from support import foreign as made
from support import processes
from support.checks import assert_every_file_opens_it, opened, outcomes, roles, verify
from support.comparing import assert_holds
from support.foreign import Net


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt", "no extension"])
def test_safetensors_is_known_by_content(tmp_path, name):
    tensors = {"a.weight": torch.randn(3, 2).bfloat16(), "count": torch.tensor(4), "empty": torch.zeros(0, 2)}
    save_file(tensors, tmp_path / name)
    assert_holds(opened(tmp_path / name, "safetensors").weight_set(), tensors)


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_transformers_folder(tmp_path, shard_size):
    model = made.tiny_gpt()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    reader = opened(tmp_path, "transformers")
    assert_holds(reader.weight_set(), model.state_dict(), but=["lm_head.weight"])
    assert reader.details["class"] == "GPT2LMHeadModel"
    assert_every_file_opens_it(reader, tmp_path)


def test_sharded_bin(tmp_path):
    from huggingface_hub import save_torch_state_dict

    tensors = {f"layer.{n}.weight": torch.randn(16, 16) for n in range(3)}
    save_torch_state_dict(tensors, tmp_path, max_shard_size="2KB", safe_serialization=False)
    assert len(list(tmp_path.glob("*.bin"))) == 3
    reader = opened(tmp_path, "torch")
    assert_holds(reader.weight_set(), tensors)
    assert outcomes(verify(reader))["zip CRCs"] == "passed"
    assert_every_file_opens_it(reader, tmp_path)


@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "8KB"}])
def test_diffusers_folder(tmp_path, options):
    model = made.tiny_unet()
    model.save_pretrained(tmp_path, **options)
    reader = opened(tmp_path, "diffusers")
    assert_holds(reader.weight_set(), model.state_dict())
    assert_every_file_opens_it(reader, tmp_path)


def test_a_second_copy_in_the_folder_is_opened_by_its_path_and_not_passed_in_silence(tmp_path):
    model, other = made.tiny_unet(), made.tiny_unet(1)
    model.save_pretrained(tmp_path)
    other.save_pretrained(tmp_path, variant="ema")
    assert_holds(open_reader(tmp_path).weight_set(), model.state_dict())
    assert_holds(open_reader(tmp_path / "diffusion_pytorch_model.ema.safetensors").weight_set(), other.state_dict())
    assert outcomes(verify(open_reader(tmp_path)))["other files"] == "not checked"


def test_pipeline(tmp_path):
    from diffusers import DDIMScheduler, LDMPipeline, VQModel

    unet, vqvae = made.tiny_unet(), VQModel(block_out_channels=(8,), norm_num_groups=2, num_vq_embeddings=4)
    LDMPipeline(vqvae=vqvae, unet=unet, scheduler=DDIMScheduler()).save_pretrained(tmp_path)
    reader = opened(tmp_path, "pipeline")
    assert_holds(reader.weight_set("unet"), unet.state_dict())
    assert_holds(reader.weight_set("vqvae"), vqvae.state_dict())
    with pytest.raises(NotFoundError, match=r"several sets of weights.*unet, vqvae"):
        reader.weight_set()
    assert_every_file_opens_it(reader, tmp_path)
    assert open_reader(tmp_path / "vqvae" / "config.json").weight_set().name == "vqvae"
    assert_holds(opened(tmp_path / "unet", "diffusers").weight_set(), unet.state_dict())


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize(("name", "step"), [("checkpoint-30", 30), ("checkpoints/checkpoint_3", None)])
def test_accelerate(tmp_path, safe, name, step):
    state, second = made.training_state(), nn.Linear(2, 2)
    made.save_accelerate(tmp_path / name, *state.values(), second, safe_serialization=safe)
    reader = opened(tmp_path, "accelerate", step)
    assert_holds(reader.weight_set(), state["model"].state_dict(), but=["out.weight"] if safe else [])
    assert_holds(reader.weight_set("model_1"), second.state_dict())
    assert set(roles(reader).values()) == {"weights", "optimizer", "scheduler", "rng"}
    assert_every_file_opens_it(reader, tmp_path / name)
    assert open_reader(next((tmp_path / name).glob("*model_1.*"))).weight_set().name == "model_1"


def test_accelerate_with_the_save_hooks_of_diffusers(tmp_path):
    folder = made.save_accelerate(tmp_path / "checkpoint-2", *made.training_state().values())
    (folder / "model.safetensors").unlink()
    made.tiny_unet().save_pretrained(folder / "unet")
    (ema := made.tiny_unet(1)).save_pretrained(folder / "unet_ema")
    reader = opened(tmp_path, "accelerate", 2)
    assert_holds(reader.weight_set("unet_ema"), ema.state_dict())
    assert reader.weight_set("unet").layout == "diffusers"


def test_trainer_run(tmp_path, said):
    trainer = made.run_trainer(tmp_path, made.tiny_gpt(), steps=10)
    trainer.save_model()
    trainer.save_state()
    shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "checkpoint-best")
    reader = opened(tmp_path, "trainer", step=10)
    assert_holds(reader.weight_set(), trainer.model.state_dict(), but=["lm_head.weight"])
    assert [reader.step for reader in list_readers(tmp_path)] == [2, 4, 6, 8, 10]
    assert [other.name for other in find(tmp_path).others] == ["checkpoint-best", tmp_path.name]
    assert reader.details["lr_scheduler_type"] == "linear"
    losses = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row and row["step"] % 2 == 0}
    assert open_reader(tmp_path, step="highest:loss").step == max(losses, key=losses.get)
    assert_every_file_opens_it(open_reader(tmp_path, step=4), tmp_path / "checkpoint-4")
    with pytest.raises(NotFoundError, match=r"no checkpoint of step 5. It has steps 2, 4, 6, 8, 10"):
        open_reader(tmp_path, step=5)
    with pytest.raises(NotFoundError, match=r"'los'. Metrics seen: grad_norm, learning_rate, loss"):
        open_reader(tmp_path, step="lowest:los")


@pytest.mark.parametrize("world", [1, 3])
def test_dcp_of_any_world_size(tmp_path, world):
    ranks = [processes.start(made.save_sharded, rank, world, tmp_path) for rank in range(world)]
    assert [processes.finish(rank) for rank in ranks] == [0] * world
    weights, averages = torch.load(tmp_path / "expected")
    reader = opened(tmp_path / "dcp", "dcp", step=1)
    assert_holds(reader.weight_set(), weights)
    assert reader.details["ranks"] == world
    for name, state in reader.entries["optim"].value()["state"].items():
        assert np.array_equal(state["exp_avg"].read(), averages.pop(name).numpy())
    assert not averages
    assert outcomes(verify(reader))["zip CRCs"] == "passed"
    assert_every_file_opens_it(reader, tmp_path / "dcp")


def test_cosmos_run(tmp_path):
    state, ema = made.training_state(), Net(1)
    ema.net_ema = nn.Linear(1, 1)
    newest = [made.save_cosmos(tmp_path, step, state["model"], ema, state["optimizer"]) for step in (300, 100, 200)][-1]
    reader = opened(tmp_path, "cosmos", step=200)
    assert_holds(reader.weight_set("net"), state["model"].state_dict())
    assert_holds(reader.weight_set("net_ema"), ema.state_dict())
    assert list(find(tmp_path).unreadable) == ["checkpoints/iter_000000300"]
    assert open_reader(newest / "model").step == open_reader(newest.parent / "latest_checkpoint.txt").step == 200
    assert_every_file_opens_it(reader, newest)


def test_json_that_was_edited(tmp_path):
    model = made.tiny_gpt()
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    for file in tmp_path.glob("*.json"):
        edited = json.dumps(dict(reversed(json.loads(file.read_text()).items())), indent="\t")
        file.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_holds(opened(tmp_path, "transformers").weight_set(), model.state_dict(), but=["lm_head.weight"])
