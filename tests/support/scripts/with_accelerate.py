"""A training script on Accelerate. It also runs under `accelerate launch`."""

import os
import signal
import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import restpoint
from support.frameworks import Pairs, PairStream, network


def fresh_accelerator(**options):
    AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())
    GradientState._reset_state()
    return Accelerator(cpu=True, **options)


def train_epochs(folder, *, seed=0, stop_at=None, kill=False, stream=False, workers=0, scaled=False, **loading):
    """Three epochs, each ending in a short accumulation. Returns the weights, or None if it was stopped."""
    accelerator = fresh_accelerator(gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(**loading))
    set_seed(seed, device_specific=True)
    if scaled:  # Accelerate makes one only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    dataset, size = (PairStream(), 4) if stream else (Pairs(30), 6 // accelerator.num_processes)
    loader = DataLoader(dataset, batch_size=size, shuffle=not stream, num_workers=workers)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    state["scaler"] = accelerator.scaler

    with restpoint.Run(folder, state, every=1, progress=False) as run:
        for _ in range(loader.iteration, 3):
            for inputs, targets in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    run.advance()
                    if run.step == stop_at:
                        if kill:
                            run.wait()
                            accelerator.wait_for_everyone()
                            os.kill(os.getpid(), signal.SIGKILL)
                        return None
    return accelerator.unwrap_model(model).state_dict() | {
        "scale": torch.tensor(scaled and state["scaler"].get_scale())
    }


def launched(folder, phase):
    """Starting processes is the slow part, so each launch does its share of every scenario."""
    for name, options in {"dispatched": {"stream": True}, "dealt": {"workers": 1}}.items():
        if phase == "first":
            train_epochs(f"{folder}/{name}-unbroken", **options)
            train_epochs(
                f"{folder}/{name}-broken", stop_at=3 if name == "dispatched" else 4, kill=name == "dealt", **options
            )
        else:
            train_epochs(f"{folder}/{name}-broken", seed=7, **options)


if __name__ == "__main__":
    launched(*sys.argv[1:])
