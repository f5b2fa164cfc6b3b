"""Has torch, Lightning, verl and Megatron write their sharded checkpoints, each beside the values that it holds."""

import json
import os
import random
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import foreign as made


class Net(nn.Module):
    """Has a tied weight, a buffer, and fewer rows in its head than there are ranks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.out = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.up, self.down, self.head = nn.Linear(5, 8), nn.Linear(8, 5), nn.Linear(7, 1)
        self.out.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(5))

    def forward(self, tokens):
        return self.head(self.out(self.down(self.up(self.embed(tokens) + self.shift).tanh()))).square().mean()


def training_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)}


def train(state, loss=lambda model: model(torch.arange(7)), steps=2):
    for _ in range(steps):
        loss(state["model"]).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def _record(name, state):
    weights, moments = get_state_dict(
        state["model"], state["optimizer"], options=StateDictOptions(full_state_dict=True)
    )
    if dist.get_rank() == 0:
        torch.save({"weights": weights, "moments": moments["state"]}, f"{name}.expected")


def _sharded(kind, seed=0):
    model, size = Net(seed), dist.get_world_size()
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if kind == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("outer", "inner"))
    if kind == "hsdp":
        return fully_shard(model, mesh=mesh)
    parallelize_module(model, mesh["inner"], plan)
    return model if kind == "tp" else fully_shard(model, mesh=mesh["outer"])


def _save_as_verl_does(folder, state):
    rank, size = dist.get_rank(), dist.get_world_size()
    Path(folder).mkdir(parents=True, exist_ok=True)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    extra = {"lr_scheduler": state["scheduler"].state_dict(), "rng": rng}
    saved = {"model": state["model"].state_dict(), "optim": state["optimizer"].state_dict(), "extra_state": extra}
    for kind, value in saved.items():
        torch.save(value, f"{folder}/{kind}_world_size_{size}_rank_{rank}.pt")


def write_with_torch(folder):
    """One of four ranks: verl's layout on several meshes, torchtitan's, and DCP's safetensors."""
    os.chdir(folder)
    for kind in ("hsdp", "tp", "fsdp-tp", "fsdp"):
        state = train(training_state(_sharded(kind)))
        _save_as_verl_does(f"{kind}/global_step_2/actor", state)
        _record(kind, state)
    weights, moments = get_state_dict(
        state["model"], state["optimizer"], options=StateDictOptions(flatten_optimizer_state_dict=True)
    )
    rest = {"optimizer": moments, "lr_scheduler": {"last_epoch": 2}, "train_state": {"step": 2, "ntokens_seen": 28}}
    dcp.save(weights | rest, checkpoint_id="titan/step-2")
    dcp.save(weights, checkpoint_id="titan/step-10")
    weights = {name: tensor.clone() for name, tensor in weights.items()}  # safetensors refuses ties.
    two_files = {name: 1 + name.startswith(("up", "down")) for name in weights}
    for name, options in {
        "safetensors": {},
        "safetensors-in-two": {"fqn_to_index_mapping": two_files},
        "safetensors-consolidated": {"enable_consolidation": True},
    }.items():
        dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(name, save_distributed=True, **options))
    _save_as_verl_does("fsdp/global_step_3/actor", train(state, steps=1))
    _save_as_verl_does("fsdp/global_step_3/critic", critic := train(training_state(_sharded("fsdp", 1))))
    _record("critic", critic)


def write_with_verl(folder):
    """One of two ranks: verl's own checkpoint manager, on FSDP2 and on both forms of FSDP1."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    os.chdir(folder)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    wrappers = {
        "fsdp2": lambda model: fully_shard(model, mesh=mesh),
        "fsdp2-consolidated": lambda model: fully_shard(model, mesh=mesh),
        "fsdp1": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"), device_mesh=mesh),
        "fsdp1-no-mesh": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    }
    tokens = made.token_rows(1)[0]["input_ids"][None]
    for name, wrap in wrappers.items():
        model = made.tiny_gpt()
        model.config.architectures = ["GPT2ForCausalLM" if "consolidated" in name else type(model).__name__]
        state = train(training_state(wrap(model)), lambda model: model(tokens, labels=tokens).loss)
        contents = ["model", "optimizer", "extra", *["hf_model"] * ("consolidated" in name)]
        manager = FSDPCheckpointManager(*state.values(), checkpoint_config={"save_contents": contents})
        manager.save_checkpoint(f"verl-{name}/global_step_2/actor", global_step=2)
        _record(f"verl-{name}", state)


def write_with_megatron(folder):
    """One of two ranks: Megatron's own writer, with tensors and objects that are named as its models name them."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    os.chdir(folder)
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = torch.arange(48.0).view(size, 4, -1)
    name = "decoder.layers.mlp.linear_fc1.weight"

    def layer(key, values):
        return ShardedTensor.from_rank_offsets(key, values[rank], (0, rank, size), prepend_axis_num=1)

    state = {
        "iteration": 3,
        "model": {name: layer(name, whole)},
        "optimizer": {name: layer(f"optimizer.state.exp_avg.{name}", -whole)},
        "rng_state": ShardedObject("rng_state", {"seed": rank}, (size,), (rank,)),
    }
    os.makedirs("megatron/iter_0000003", exist_ok=True)
    with mock.patch.multiple(torch.cuda, synchronize=lambda: None, current_device=lambda: "cpu"):
        dist_checkpointing.save(state, "megatron/iter_0000003")
    if rank == 0:
        Path("megatron/latest_checkpointed_iteration.txt").write_text(json.dumps(3))
        torch.save({"weights": {name: whole}}, "megatron.expected")


def write_with_lightning(folder):
    """One of two ranks: Lightning's model-parallel strategy, with a ModelCheckpoint."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, tokens):
            self.log("loss", loss := self.net(tokens))
            return loss

        def configure_optimizers(self):
            state = training_state(self.net)
            return [state["optimizer"]], [state["scheduler"]]

    os.chdir(folder)
    rank, size = str(dist.get_rank()), dist.get_world_size()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(size), GROUP_RANK="0", MASTER_ADDR="127.0.0.1")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=ModelParallelStrategy(data_parallel_size=size, tensor_parallel_size=1),
        plugins=[TorchElasticEnvironment()],
        callbacks=[ModelCheckpoint("lightning", monitor="loss", save_top_k=-1)],
        max_epochs=2,
        logger=False,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.arange(21) % 7, 7))
    _record("lightning", {"model": module, "optimizer": trainer.optimizers[0]})
