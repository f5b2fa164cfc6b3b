"""The report on a million logged steps, and `ls` on 100 checkpoints, as whole processes."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

import restpoint
from benchmarks.harness import interleave, ratio, scratch, table, whole_process

STEPS = 1_000_000
CHECKPOINTS = 100
PARSE = "import json, sys; rows = [json.loads(line) for line in open(sys.argv[1])]"


def make_run(location: Path) -> None:
    """The checkpoints are real. The log is written here, as a million steps would have left it."""
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 12)
    with restpoint.Run(location, {"model": model}, every=STEPS // CHECKPOINTS, progress=False) as run:
        for _ in run.steps(STEPS):
            pass
    random = np.random.default_rng(0)
    steps = np.arange(1, STEPS + 1)
    columns = (
        steps,
        2 + 9 / steps**0.3 + random.normal(0, 0.1, STEPS),
        3e-4 * (1 - steps / STEPS),
        random.random(STEPS),
    )
    with (location / "metrics.jsonl").open("w") as file:
        for row in zip(*(column.tolist() for column in columns), strict=True):
            file.write(json.dumps(dict(zip(("step", "loss", "lr", "grad_norm"), row, strict=True))) + "\n")


def main() -> None:
    with scratch() as folder:
        run, page = folder / "run", folder / "report.html"
        make_run(run)
        command = [sys.executable, "-m", "restpoint"]
        commands = {
            "restpoint report": [*command, "report", run, "--output", page],
            "json.loads of each line, and no more": [sys.executable, "-c", PARSE, run / "metrics.jsonl"],
            "restpoint ls": [*command, "ls", run],
            "restpoint show": [*command, "show", run],
        }
        rows = interleave(
            {name: lambda words=words: whole_process(words) for name, words in commands.items()}, rounds=3
        )
        table(f"A run of {STEPS:,} steps with 3 metrics and {CHECKPOINTS} checkpoints", rows)
        print(f"\n- The page has {page.stat().st_size / 1e3:.0f} kB.")
        for name, limit in (("restpoint report", 10), ("restpoint ls", 0.5), ("restpoint show", 0.5)):
            ratio(f"{name} against {limit} s", rows[name]["seconds"], limit, 1)


if __name__ == "__main__":
    main()
