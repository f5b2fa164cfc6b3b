"""What a long run costs: a save with 1,000 checkpoints kept, and a resume after a million logged steps."""

import shutil
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import restpoint
from benchmarks.harness import ROUNDS, Figures, interleave, quiet, ratio, scratch, table, timed, whole_process

STEPS = 1_000_000
RULES = {
    "milestones": lambda count: restpoint.Keep(every=1),
    "the last N and the best": lambda count: restpoint.Keep(last=count, lowest={"loss": 3}),
}
RESUME = """
import sys, restpoint
with restpoint.Run(sys.argv[1], {}, mirror=sys.argv[2] or None, progress=False) as run:
    assert run.step == int(sys.argv[3])
    run.log(loss=1.0)
"""
ROW = '{"step":%d,"loss":%r,"lr":%r,"grad_norm":%r}\n'


def saves(folder: Path, rule: str) -> None:
    """Each run has a small model, so that what grows with the run is not hidden."""

    def save(run: restpoint.Run) -> Figures:
        run.log(loss=1 / (run.step + 1), step=run.step + 1)
        start = time.process_time()
        seconds = timed(lambda: (run.advance(), run.wait()))
        return {"until durable, ms": 1000 * seconds, "CPU ms": 1000 * (time.process_time() - start)}

    with ExitStack() as stack:
        cases = {}
        for count in (10, 1000):
            state = {"model": torch.nn.ParameterList(torch.ones(1024) for _ in range(150))}
            options = {"keep": RULES[rule](count), "every": 1, "progress": False, "signals": False}
            run = stack.enter_context(restpoint.Run(folder / f"{count} {rule}", state, **options))
            for _ in range(count):
                save(run)
            cases[f"{count:,} kept"] = partial(save, run)
        rows = interleave(cases, 4 * ROUNDS)
    table(f"A save in a run that keeps {rule}", rows)
    for column in ("until durable, ms", "CPU ms"):
        ratio(f"{column}, 1,000 kept to 10", rows["1,000 kept"][column], rows["10 kept"][column], 1.2)


def resume(folder: Path, steps: int, *, killed: bool = False, mirror: str = "") -> Figures:
    """Resume from a real checkpoint. The log is written here, as that many steps would have left it."""
    run, copy = folder / "run", folder / "mirror" if mirror else ""
    with restpoint.Run(run, {}, mirror=copy or None, every=steps, progress=False) as first:
        for _ in first.steps(steps):
            pass
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1 + 100 * killed):
            file.write(ROW % (step, 2 + 9 / step**0.3, 3e-4 / step**0.5, 1 / step**0.1))
            if killed and step % 1000 == 0:  # An evaluation, logged after the step's row was written.
                file.write(f'{{"step":{step},"val_loss":2.5}}\n')
    if copy:
        shutil.copy(run / "metrics.jsonl", copy)
    if mirror == "alone":
        shutil.rmtree(run)
    figures = whole_process([sys.executable, "-c", RESUME, run, copy, steps])
    with (run / "metrics.jsonl").open() as file:
        assert sum(1 for _ in file) == steps
    shutil.rmtree(folder)
    return figures


def resumes(folder: Path) -> None:
    rows = {
        "100 steps": resume(folder, 100),
        "a million": resume(folder, STEPS),
        "a million, after a kill": resume(folder, STEPS, killed=True),
        "a million, from the mirror on a new host": resume(folder, STEPS, mirror="alone"),
    }
    table("A process that resumes a run and leaves it", rows)
    most = max(row["peak MB"] for row in rows.values()) - rows["100 steps"]["peak MB"]
    ratio("the most MB beyond the short run, to 100", most, 100, 1)


if __name__ == "__main__":
    quiet()
    with scratch() as folder:
        for rule in RULES:
            saves(folder, rule)
        resumes(folder / "resumed")
