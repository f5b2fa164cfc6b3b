"""Each way to save a model and its optimizer, with its best settings, behind one interface."""

import mmap
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.cuda._pin_memory_utils import pin_memory, unpin_memory
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import restpoint
from benchmarks.harness import files_in, keep_freed_memory, quiet, ready_free_memory


def gpt2(device: torch.device | str = "cpu", **sizes: int) -> dict:
    """GPT-2 and AdamW. With the default sizes, it has 124M parameters, and the state has 1.49 GB after a step."""
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)}


def device_of(state: dict) -> torch.device:
    return next(state["model"].parameters()).device


def synchronize(state: dict) -> None:
    if (device := device_of(state)).type == "cuda":
        torch.cuda.synchronize(device)


def train_step(state: dict, lock: AbstractContextManager | None = None, tokens: int = 16) -> None:
    batch = torch.randint(50_000, (1, tokens), device=device_of(state))
    state["model"](batch, labels=batch).loss.backward()
    with lock or nullcontext():
        state["optimizer"].step()
    state["optimizer"].zero_grad(set_to_none=False)


def trained_gpt2() -> dict:
    quiet()
    keep_freed_memory()
    state = gpt2()
    train_step(state)
    return state


def flat_tensors(state: dict) -> dict[str, torch.Tensor]:
    tensors = dict(state["model"].named_parameters())
    for name, parameter in list(tensors.items()):
        tensors |= {f"{name}/{key}": value for key, value in state["optimizer"].state[parameter].items()}
    return {name: tensor.detach() for name, tensor in tensors.items()}


def fsync(path: Path) -> None:
    for name in (*files_in(path), path):
        descriptor = os.open(name, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Peer:
    """`save` returns when training may go on, and `wait` when the checkpoint is durable."""

    def __init__(self, state: dict, folder: Path) -> None:
        self.state, self.folder, self.path = state, folder, folder / "checkpoint"
        folder.mkdir(exist_ok=True)

    def state_dicts(self) -> dict:
        return {name: value.state_dict() for name, value in self.state.items()}

    def prepare(self) -> None:
        """Called before a save, outside the timing."""
        ready_free_memory()

    def count_step(self) -> None:
        """Called after a training step, outside the timing."""

    def save(self) -> None: ...

    def wait(self) -> None: ...

    def lock(self) -> AbstractContextManager:
        """What the user must hold around optimizer.step()."""
        return nullcontext()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        fsync(self.folder)

    def close(self) -> None: ...


class Bare(Peer):
    """The machine's limits: one copy of the tensors into warm memory, and one direct write of that memory."""

    def __init__(self, state: dict, folder: Path) -> None:
        super().__init__(state, folder)
        self.tensors = list(flat_tensors(state).values())
        sizes = [tensor.numel() for tensor in self.tensors]
        self.memory = mmap.mmap(-1, -(-4 * sum(sizes) // 4096) * 4096, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.targets = torch.frombuffer(self.memory, dtype=torch.float32)[: sum(sizes)].split(sizes)
        self.pinned = device_of(state).type == "cuda"
        if self.pinned:
            pin_memory(self.targets[0].data_ptr(), len(self.memory))
        self.copy()

    def copy(self) -> None:
        for target, tensor in zip(self.targets, self.tensors, strict=True):
            target.copy_(tensor.view(-1), non_blocking=self.pinned)
        synchronize(self.state)

    def close(self) -> None:
        if self.pinned:
            unpin_memory(self.targets[0].data_ptr())

    def write(self) -> None:
        self.path.mkdir()
        descriptor = os.open(self.path / "bytes", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        for start in range(0, len(self.memory), 64 << 20):
            os.write(descriptor, memoryview(self.memory)[start : start + (64 << 20)])
        os.close(descriptor)
        fsync(self.path)


class Restpoint(Peer):
    overlap = False

    def __init__(self, state: dict, folder: Path) -> None:
        super().__init__(state, folder)
        self.run = restpoint.Run(folder, state, overlap=self.overlap, progress=False, signals=False).__enter__()
        self.path = folder / "checkpoint-0"

    def prepare(self) -> None:
        """Like the bare write, it takes no new memory."""

    def count_step(self) -> None:
        self.run.advance()
        self.path = self.folder / f"checkpoint-{self.run.step}"

    def save(self) -> None:
        self.run.save()

    def wait(self) -> None:
        self.run.wait()

    def close(self) -> None:
        self.run.__exit__(None, None, None)


class RestpointOverlap(Restpoint):
    overlap = True


class TorchSave(Peer):
    def save(self) -> None:
        self.path.mkdir()
        torch.save(self.state_dicts(), self.path / "state.pt")
        fsync(self.path)


class Safetensors(Peer):
    def save(self) -> None:
        self.path.mkdir()
        safetensors.torch.save_file(flat_tensors(self.state), self.path / "state.safetensors")
        fsync(self.path)


class DcpSync(Peer):
    def save(self) -> None:
        dcp.save(self.state_dicts(), storage_writer=dcp.FileSystemWriter(self.path, sync_files=True))


class DcpAsync(Peer):
    def __init__(self, state: dict, folder: Path) -> None:
        super().__init__(state, folder)
        on_gpu = device_of(state).type == "cuda"
        options = StagingOptions(
            use_pinned_memory=on_gpu, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=on_gpu
        )
        self.stager = DefaultStager(options)
        self.group = torch.distributed.new_group(backend="gloo") if torch.distributed.is_initialized() else None

    def save(self) -> None:
        writer = dcp.FileSystemWriter(self.path, sync_files=True)
        self.pending = dcp.async_save(
            self.state_dicts(), storage_writer=writer, async_stager=self.stager, process_group=self.group
        )

    def wait(self) -> None:
        getattr(self.pending, "upload_completion", self.pending).result()

    def close(self) -> None:
        self.stager.close()


class Torchsnapshot(Peer):
    def save(self) -> None:
        import torchsnapshot

        self.pending = torchsnapshot.Snapshot.async_take(str(self.path), self.state)

    def wait(self) -> None:
        self.pending.wait()
        fsync(self.path)


class TorchCheckpointing(Peer):
    def __init__(self, state: dict, folder: Path) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(state, folder)
        # Its direct I/O fails on ext4.
        self.manager = CheckpointManager.Config(
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False)
        ).build()
        self.manager.prewarm_staging(self.state_dicts())

    def save(self) -> None:
        self.pending = self.manager.save(str(self.path), self.state_dicts())

    def wait(self) -> None:
        self.pending.result()
        fsync(self.path)

    def lock(self) -> AbstractContextManager:
        return self.manager.lock()

    def close(self) -> None:
        self.manager.close()


OURS = {"restpoint": Restpoint, "restpoint, overlap": RestpointOverlap}
OTHERS = {
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "DCP async_save": DcpAsync,
    "torchsnapshot": Torchsnapshot,
    "torch-checkpointing": TorchCheckpointing,
}
