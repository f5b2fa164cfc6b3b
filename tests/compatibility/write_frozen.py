"""Write the frozen files with the restpoint that is installed.

    PYTHONPATH=tests python -m compatibility.write_frozen tests/compatibility/frozen/release-VERSION

The folder must be new. What a release wrote is never written again; a later release gets a folder of its own.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from itertools import islice
from pathlib import Path

import restpoint
from compatibility import scenarios, surface
from compatibility.scenarios import FIRST_SEED, FROZEN_STEP


def write_json(path, value):
    Path(path).write_text(json.dumps(value) + "\n")


def write_runs(scratch):
    for name, train in scenarios.SCRIPTS.items():
        unbroken = train(f"{scratch}/{name}", FIRST_SEED)
        write_json(f"{name}.expected.json", unbroken | {"batches": unbroken["batches"][FROZEN_STEP:]})
        with suppress(scenarios.Crash):
            train(name, FIRST_SEED, crash=True)


def write_head():
    model = scenarios.classifier(FIRST_SEED)
    restpoint.save_head("head.safetensors", model, label="spam", backbone="tiny", metadata={"classes": ["ham", "spam"]})


def write_positions():
    for kind, workers in (("map", 0), ("iterable", 0), ("iterable", 2)):
        data = scenarios.loader(kind, workers, FIRST_SEED)
        list(data)
        list(islice(data, 1))
        Path(f"position-{kind}-{workers}.txt").write_text(f"{data.state_dict()!r}\n")


def write_surface():
    with tempfile.TemporaryDirectory() as scratch, chdir(shutil.copytree(".", f"{scratch}/copy")):
        parts = {name: list(describe()) for name, describe in surface.PARTS.items()}
    for name, facts in parts.items():
        Path(f"surface-{name}.txt").write_text("".join(f"{fact}\n" for fact in dict.fromkeys(facts)))


def main(folder):
    os.makedirs(folder)
    os.chdir(folder)  # Relative locations keep this machine's paths out of the files.
    with tempfile.TemporaryDirectory() as scratch:
        write_runs(scratch)
        scenarios.export_language_model(f"{scratch}/source", "export", FIRST_SEED)
    write_head()
    write_positions()
    write_surface()
    for lock in Path().rglob("*lock"):
        lock.write_bytes(b"")  # It names the host and the process that held it.


if __name__ == "__main__":
    main(*sys.argv[1:])
