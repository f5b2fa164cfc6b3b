"""Scripts in which something happens to one rank only. Start them with `ranks.launch`."""

import os
import signal
from pathlib import Path

import torch.distributed as dist
from torch import nn

import restpoint


def source_on_rank_0_only(folder, option):
    source = Path(folder) / ("source" if dist.get_rank() == 0 else "missing")
    with restpoint.Run(Path(folder) / "run", {"model": nn.Linear(2, 2)}, timeout="20s", **{option: source}):
        pass


def trainer_signalled_in_its_last_step(folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    from support.scripts.with_trainer import Interrupt, fit

    callbacks = [Interrupt(2, signal.SIGUSR1)] if dist.get_rank() == 1 else []
    fit(folder, *callbacks, resume=True, max_steps=2, save_strategy="no")
