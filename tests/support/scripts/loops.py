"""Training scripts for one child process, which is signalled or killed."""

import os
import random
import signal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import restpoint
from support.training import tiny_state, train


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
