"""Small models, a whole training script, and ways to break things."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import restpoint


def tiny_model(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))


def tiny_state(seed=0, width=8, **options):
    model = tiny_model(seed, width)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01, **options)}


def train_step(state):
    loss = state["model"](torch.randn(6, 4)).square().mean()
    state["optimizer"].zero_grad()
    loss.backward()
    state["optimizer"].step()
    return loss


def train(location, total, state=None, **options):
    state = tiny_state() if state is None else state
    with restpoint.Run(location, state, progress=False, **options) as run:
        for _ in run.steps(total):
            run.log(loss=train_step(state))
    return run, state


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.full((4,), index / 22) + torch.rand(4) + random.random() + float(np.random.rand())


def script(location, total, *, workers=0, send=None, at=None, group=False, **options):
    """A user's script. At step `at` it sends itself, or its process group, the signals in `send`."""
    if group:
        os.setsid()
    random.seed(0)
    np.random.seed(0)
    state = tiny_state()
    state["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(state["optimizer"], 30)
    state["data"] = restpoint.resumable(DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=workers))
    state["seen"] = {"samples": 0}
    with restpoint.Run(location, state, progress=False, **{"every": 3, **options}) as run:
        batches = state["data"].forever()
        for step in run.steps(total):
            state["optimizer"].zero_grad()
            for _ in range(2):
                batch = next(batches)
                loss = state["model"](batch + random.random() + np.random.rand()).square().mean()
                loss.backward()
                state["seen"]["samples"] += len(batch)
            for number in send if step == at else ():
                if number == signal.SIGKILL:
                    run.wait()
                (os.killpg if group else os.kill)(os.getpid(), number)
            state["optimizer"].step()
            state["scheduler"].step()
            run.log(loss=loss)


def contents(location):
    """All that a checkpoint holds, in a form that compares bit for bit."""
    reader = restpoint.open(location)._reader
    return {
        (rank, name): (repr(entry.value()), {key: t.read_bits().tobytes() for key, t in entry.tensors.items()})
        for rank in range(reader.summary.ranks)
        for name, entry in reader.entries_of_rank(rank).items()
    }


def same(a, b):
    """Equal in type, and bit for bit."""
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and bytes_of(a) == bytes_of(b)
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b if isinstance(a, set | frozenset) else repr(a) == repr(b)


def bytes_of(tensor):
    tensor = tensor.detach().cpu()
    dense = (tensor.to_dense() if tensor.is_sparse else tensor).resolve_conj().resolve_neg()
    flat = dense.clone(memory_format=torch.contiguous_format).reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes()


def copy_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def names(location):
    return sorted(path.name for path in Path(location).iterdir() if path.is_dir() and path.name[0] != ".")


def steps(location):
    return [checkpoint.step for checkpoint in restpoint.checkpoints(location)]


def flip_bit(path, position=-1, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1 << bit
    Path(path).write_bytes(data)


def tree_of(location):
    """Every file's bytes, but for the lock, which names its latest holder."""
    files = (path for path in Path(location).rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(location)): path.read_bytes() for path in files}


def hold_run(location, ready, workers):
    """Own a run until killed, with forked children that outlive the owner."""
    with restpoint.Run(location, tiny_state(), progress=False):
        children = []
        for _ in range(workers):
            if not (child := os.fork()):
                signal.pause()
                os._exit(0)
            children.append(child)
        ready.put(children)
        while True:
            signal.pause()


def die_while_writing(location, file_number):
    """Be killed once the given file of step 2's checkpoint is written."""
    from restpoint._stores import LocalStore

    write, count = LocalStore.write, iter(range(1, 100))

    def fatal(self, key, *args, **options):
        write(self, key, *args, **options)
        if self.location.endswith("checkpoint-2") and next(count) == file_number:
            os.kill(os.getpid(), signal.SIGKILL)

    LocalStore.write = fatal
    train(location, 2, every=1)
