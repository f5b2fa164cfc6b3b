"""`resumable` beside the bare DataLoader, on samples that take 1 ms of CPU."""

import time
from functools import partial

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import restpoint
from benchmarks.harness import ROUNDS, Figures, interleave, ratio, table, timed

SAMPLES = 512


def sample() -> torch.Tensor:
    done = time.thread_time() + 1e-3
    while time.thread_time() < done:
        pass
    return torch.rand(256)


class Samples(Dataset):
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        return sample()


class Stream(IterableDataset):
    def __iter__(self):
        return (sample() for _ in range(SAMPLES))


SETTINGS = {
    "batches of 1, no workers": {"dataset": Samples(), "batch_size": 1, "shuffle": True},
    "batches of 8, no workers": {"dataset": Samples(), "batch_size": 8, "shuffle": True},
    "batches of 1, 2 workers": {"dataset": Samples(), "batch_size": 1, "shuffle": True, "num_workers": 2},
    "batches of 8, 2 workers": {"dataset": Samples(), "batch_size": 8, "shuffle": True, "num_workers": 2},
    "iterable, batches of 8, 2 workers": {"dataset": Stream(), "batch_size": 8, "num_workers": 2},
}


def epoch(loader) -> Figures:
    return {"seconds": timed(lambda: sum(1 for _ in loader))}


def resume_late() -> float:
    """Until the first batch, nine tenths into an epoch of a million samples."""
    data = restpoint.resumable(DataLoader(range(1_000_000), batch_size=32, shuffle=True))
    data.load_state_dict(data.state_at(0, len(data) * 9 // 10))
    return timed(lambda: next(iter(data)))


def main() -> None:
    torch.set_num_threads(1)
    rows = {}
    for name, options in SETTINGS.items():
        loaders = {"DataLoader": DataLoader(**options), "resumable": restpoint.resumable(DataLoader(**options))}
        medians = interleave({key: partial(epoch, loader) for key, loader in loaders.items()}, rounds=2 * ROUNDS + 1)
        rows[name] = {key: figures["seconds"] for key, figures in medians.items()}
    table("Seconds for an epoch of 1 ms samples", rows)
    print()
    for name, row in rows.items():
        ratio(f"resumable against the bare DataLoader, {name}", row["resumable"], row["DataLoader"], 1.05)
    print(f"- first batch of a resume after 900,000 of a million samples: {resume_late():.2f} s")


if __name__ == "__main__":
    main()
