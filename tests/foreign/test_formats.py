"""Each format, as its real library writes it, against the live tensors."""

import json
import shutil
import sys
import types
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from restpoint import NotFoundError
from restpoint._foreign.locate import find, list_readers, name_of, open_reader
from restpoint._ops.verify import is_whole, verify
from support import processes
from support import reader_fixtures as made
from support.reader_fixtures import Net, assert_holds, outcomes


def opened(path, kind, step=None):
    reader = open_reader(path)
    assert (reader.kind, reader.step) == (kind, step)
    checks = verify(reader)
    assert is_whole(checks), checks
    json.dumps(reader.details)
    return reader


def assert_every_file_opens_it(reader, folder):
    for file in (file for file in folder.rglob("*") if file.is_file()):
        again = open_reader(file)
        assert (again.kind, again.location, again.step) == (reader.kind, reader.location, reader.step), file


def roles(reader):
    return {name: entry.role for name, entry in reader.entries.items()}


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


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_torch_save_gives_every_dtype_and_view(tmp_path, options):
    base = torch.randn(6, 8)
    tensors = {
        "base": base,
        "transposed": base.t(),
        "window": base[1:4, 2:7:2],
        "expanded": base[0].expand(3, 8),
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "parameter": nn.Parameter(torch.randn(3)),
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
    }
    dtypes = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128 float8_e4m3fn uint16"
    tensors |= {name: torch.rand(2, 3).mul(9).to(getattr(torch, name)) for name in dtypes.split()}
    torch.save(tensors, tmp_path / "file", **options)
    assert_holds(opened(tmp_path / "file", "torch").weight_set(), tensors)


@pytest.mark.parametrize("container", [None, "state_dict", "model", "module", "net", "model_state_dict"])
def test_wrappers_and_containers_leave_no_trace(tmp_path, container):
    model = Net()
    state = nn.DataParallel(torch.compile(model)).state_dict()
    assert "module._orig_mod.embed.weight" in state
    torch.save({container: state, "epoch": 3, "loss": torch.tensor(0.5)} if container else state, tmp_path / "a.pt")
    weights = opened(tmp_path / "a.pt", "torch").weight_set()
    assert_holds(weights, model.state_dict())
    assert weights.tensors["out.weight"] is weights.tensors["embed.weight"]


def test_real_children_called_module_or_model_keep_their_names(tmp_path):
    model = nn.ModuleDict({"module": nn.Linear(2, 2), "model": nn.Linear(2, 2)})
    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert_holds(open_reader(tmp_path / "a.pt").weight_set(), model.state_dict())


def test_a_training_dict_is_sorted_into_entries(tmp_path):
    state, critic = made.training_state(), Net(1)
    saved = {"generator": state["model"], "discriminator": critic, "opt": state["optimizer"], "lr": state["scheduler"]}
    torch.save({k: v.state_dict() for k, v in saved.items()} | {"global_step": 7, "loss": 0.25}, tmp_path / "gan.pth")
    reader = opened(tmp_path / "gan.pth", "torch", step=7)
    assert roles(reader) == {
        **dict.fromkeys(["generator", "discriminator"], "weights"),
        "opt": "optimizer",
        "lr": "scheduler",
        "global_step": "value",
        "loss": "value",
    }
    assert_holds(reader.weight_set("discriminator"), critic.state_dict())
    assert reader.metrics == {"loss": 0.25}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_module_that_was_pickled_whole(tmp_path, zipped):
    model = Net()
    model.register_buffer("cache", torch.ones(2), persistent=False)
    torch.save(model, tmp_path / "whole.pt", _use_new_zipfile_serialization=zipped)
    assert_holds(opened(tmp_path / "whole.pt", "torch").weight_set(), model.state_dict())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_plain_containers_are_rebuilt(tmp_path, protocol):
    array = np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3))
    plain = [{1, 2}, frozenset("a"), b"\xff", bytearray(b"x"), Counter({3: 1}), 2**70, 1j, np.float32(1.5), (None,)]
    torch.save(
        {"model": Net().state_dict(), "extra": [plain, array, array]}, tmp_path / "a.pt", pickle_protocol=protocol
    )
    again, first, second = open_reader(tmp_path / "a.pt").entries["extra"].value()
    assert [(type(value), value) for value in again] == [(type(value), value) for value in plain]
    assert first.tolist() == second.tolist() == array.tolist()


def test_lightning_opens_without_its_classes(tmp_path, monkeypatch):
    import lightning

    home = types.ModuleType("their_project")
    home.Settings = type("Settings", (), {"__module__": "their_project"})
    monkeypatch.setitem(sys.modules, "their_project", home)
    settings = home.Settings()
    settings.width = 6

    class Task(lightning.LightningModule):
        def __init__(self, settings, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()

        def training_step(self, tokens):
            self.log("loss", loss := nn.functional.cross_entropy(self.net(tokens), tokens))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    task = Task(settings)
    keep = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "checkpoints", monitor="loss", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[keep], **quiet).fit(
        task, torch.utils.data.DataLoader(torch.arange(24) % 11, 8)
    )
    del sys.modules["their_project"]
    reader = opened(tmp_path, "lightning", step=6)
    assert "their_project" not in sys.modules
    assert_holds(reader.weight_set(), task.state_dict())
    assert reader.details["hyper_parameters"] == {"settings": {"<their_project.Settings>": {"width": 6}}, "rate": 0.1}
    assert roles(reader).items() >= {"optimizer": "optimizer", "scheduler": "scheduler"}.items()
    assert open_reader(tmp_path, step="lowest:loss").location == keep.best_model_path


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
    assert [name_of(other) for other in find(tmp_path).others] == ["checkpoint-best", tmp_path.name]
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


@pytest.mark.parametrize("safe", [True, False])
def test_peft_adapter_keeps_its_names(tmp_path, safe):
    from peft import get_peft_model_state_dict

    model = made.lora_net()
    model.save_pretrained(tmp_path, safe_serialization=safe)
    reader = opened(tmp_path, "peft")
    assert_holds(reader.weight_set(), get_peft_model_state_dict(model))
    assert reader.weight_set().details["config"]["r"] == 2
    assert_every_file_opens_it(reader, tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    assert "config is missing" in made.failures(verify(open_reader(tmp_path)))


def test_an_untrained_adapter_fails(tmp_path):
    made.lora_net(trained=False).save_pretrained(tmp_path)
    assert "no effect" in made.failures(verify(open_reader(tmp_path)))


def test_diffusers_lora(tmp_path):
    from diffusers import StableDiffusionPipeline
    from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

    unet = made.tiny_unet()
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False), unet)
    StableDiffusionPipeline.save_lora_weights(tmp_path, unet_lora_layers=get_peft_model_state_dict(unet))
    expected = load_file(tmp_path / "pytorch_lora_weights.safetensors")
    assert_holds(opened(tmp_path, "diffusers-lora").weight_set(), expected)
    (tmp_path / "pytorch_lora_weights.safetensors").rename(tmp_path / "style.safetensors")
    assert_holds(opened(tmp_path / "style.safetensors", "diffusers-lora").weight_set(), expected)


def test_lokr_under_any_name(tmp_path):
    base, network = made.lokr_net()
    made.train(base, torch.optim.SGD(network.parameters(), lr=1))
    made.save_lokr(tmp_path, network)
    (tmp_path / "lokr_weights.safetensors").rename(tmp_path / "voice.v2.safetensors")
    weights = opened(tmp_path, "lycoris").weight_set()
    assert_holds(weights, network.state_dict())
    assert weights.details["config"]["factor"] == 2


@pytest.mark.parametrize("inner", ["", "adapter"])
def test_ace_step_run(tmp_path, inner):
    model, state = made.lora_net(), made.training_state()
    for epoch, loss in ((9, 0.25), (10, 0.5)):
        folder = tmp_path / "checkpoints" / f"epoch_{epoch}_loss_{loss:.4f}"
        model.save_pretrained(folder / inner)
        made.save_ace_state(folder, epoch, epoch * 7, state["optimizer"], state["scheduler"])
    model.save_pretrained(tmp_path / "final" / inner)
    reader = opened(tmp_path, "ace-step", step=70)
    assert (reader.epoch, roles(reader)["optimizer"]) == (10, "optimizer")
    assert_holds(reader.weight_set(), load_file(folder / inner / "adapter_model.safetensors"))
    assert open_reader(tmp_path, step="lowest:loss").step == 63
    assert open_reader(tmp_path / "final").step is None
    assert_every_file_opens_it(reader, folder)


def test_head_file(tmp_path):
    tensors = {"head.weight": torch.randn(2, 3)}
    save_file(tensors, tmp_path / "tone.safetensors", {"format": "pw-decide-head/1", "backbone": "org/encoder"})
    reader = opened(tmp_path / "tone.safetensors", "head")
    assert_holds(reader.weight_set(), tensors)
    assert reader.details["metadata"]["backbone"] == "org/encoder"


def test_paths_with_spaces_accents_a_tilde_or_a_slash(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    made.save_accelerate(tmp_path / "modèle no 1" / "checkpoint-5", *made.training_state().values())
    for path in ("~/modèle no 1/", "~/modèle no 1/checkpoint-5/", "~/modèle no 1/checkpoint-5/optimizer.bin"):
        assert open_reader(path).step == 5


def test_json_that_was_edited(tmp_path):
    model = made.tiny_gpt()
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    for file in tmp_path.glob("*.json"):
        edited = json.dumps(dict(reversed(json.loads(file.read_text()).items())), indent="\t")
        file.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_holds(opened(tmp_path, "transformers").weight_set(), model.state_dict(), but=["lm_head.weight"])


def test_files_are_ordered_by_number_and_never_by_a_guess(tmp_path):
    for name in ("epoch_9.pt", "epoch_10.pt"):
        torch.save(Net().state_dict(), tmp_path / name)
    reader = opened(tmp_path, "torch")
    assert name_of(reader) == "epoch_10.pt"
    (tmp_path / "epoch_9.pt").rename(tmp_path / "generator.pt")
    (tmp_path / "epoch_10.pt").rename(tmp_path / "critic.pt")
    with pytest.raises(NotFoundError, match=r"Nothing says which.*critic.pt, generator.pt"):
        open_reader(tmp_path)
