"""States of many small pieces, where the work for each piece counts: 4,000 parameters, and replay buffers."""

import shutil
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import restpoint
from benchmarks.harness import MANY_ROUNDS, ROUNDS, Figures, interleave, quiet, ratio, scratch, table
from benchmarks.peers import fsync


def cpu_time(work: Callable[[], object]) -> Figures:
    """The time of all threads together."""
    start = time.process_time()
    work()
    return {"CPU ms": 1000 * (time.process_time() - start)}


def small_parameters(count: int) -> dict:
    """Linear layers of 32 by 32, with the state of one step of AdamW.

    They are nested in tens, since `load_state_dict` goes through all of a module's keys for each of its children.
    """

    def tens(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
        return torch.nn.Sequential(*(make() for _ in range(10)))

    model = torch.nn.ModuleList(tens(lambda: tens(lambda: torch.nn.Linear(32, 32))) for _ in range(count // 200))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


class Replay:
    """A replay buffer as DQN's tutorials have it: a deque of (state, action, reward, next state, done)."""

    def __init__(self, count: int = 0, convert: Callable = np.asarray) -> None:
        states = np.random.default_rng(0).random((count, 2, 8), np.float32)
        self.memory = deque(
            (convert(state.copy()), n % 4, n / 7, convert(following.copy()), n % 50 == 0)
            for n, (state, following) in enumerate(states)
        )

    def state_dict(self) -> dict:
        return {"memory": self.memory}

    def load_state_dict(self, state: dict) -> None:
        self.memory = state["memory"]


def torch_save(state: dict, path: Path) -> None:
    torch.save({name: value.state_dict() for name, value in state.items()}, path)
    fsync(path)


def torch_load(state: dict, path: Path) -> None:
    for name, loaded in torch.load(path, weights_only=False).items():
        state[name].load_state_dict(loaded)


def parameters(folder: Path) -> None:
    state = small_parameters(4000)
    ours = restpoint.save(folder / "ours", state).location
    torch_save(state, folder / "state.pt")
    works = {
        "restpoint": lambda: restpoint.open(ours).restore(state),
        "torch.load": partial(torch_load, state, folder / "state.pt"),
    }
    rows = interleave({name: partial(cpu_time, work) for name, work in works.items()}, MANY_ROUNDS)
    table("Restoring 4,000 small parameters with AdamW", rows)
    ratio("to torch.load", rows["restpoint"]["CPU ms"], rows["torch.load"]["CPU ms"], 1)


def replay(folder: Path, count: int, kind: str, convert: Callable) -> None:
    state, path = {"replay": Replay(count, convert)}, folder / "state.pt"
    torch_save(state, path)
    with restpoint.Run(folder / "run", state, keep=1, progress=False, signals=False) as run:
        run.save()
        run.wait()
        works = {
            "restpoint, save": lambda: (run.save(), run.wait()),
            "torch.save": partial(torch_save, state, path),
            "restpoint, restore": lambda: restpoint.open(folder / "run").restore({"replay": Replay()}),
            "torch.load": lambda: torch_load({"replay": Replay()}, path),
        }
        cases = {name: partial(cpu_time, work) for name, work in works.items()}
        rows = interleave(cases, MANY_ROUNDS if count < 10_000 else ROUNDS)
    shutil.rmtree(folder / "run")
    table(f"A replay buffer of {count:,} transitions, as {kind}", rows)
    ratio("to torch.save", rows["restpoint, save"]["CPU ms"], rows["torch.save"]["CPU ms"], 1)
    ratio("to torch.load", rows["restpoint, restore"]["CPU ms"], rows["torch.load"]["CPU ms"], 5)


def main() -> None:
    quiet()
    with scratch() as folder:
        parameters(folder)
        replay(folder, 2000, "tensors", torch.from_numpy)
        for count in (2000, 100_000):
            replay(folder, count, "NumPy arrays", np.asarray)


if __name__ == "__main__":
    main()
