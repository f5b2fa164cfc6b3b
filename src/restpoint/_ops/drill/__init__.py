"""Tests that a training script resumes exactly, by killing and restarting it."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from restpoint._errors import UsageError
from restpoint._log import log, option
from restpoint._ops.drill.passes import Drill, DrillFinding
from restpoint._ops.drill.sandbox import PLACEHOLDER, Sandbox


@dataclass(frozen=True)
class DrillResult:
    """What a drill found, and what it did to find that."""

    finding: DrillFinding
    killed_at: list[int]
    """For each kill, the newest step that had been saved."""
    compared: list[int]
    """The steps that both the unbroken and the killed run saved."""
    unseeded: list[str]
    """The global RNGs that differ even without a kill. If training drew from one, other entries differ too."""
    folder: Path | None
    """Where the runs were left, unless they were deleted."""


def drill(
    command: Sequence[str],
    *,
    kills: int = 2,
    ignore: Sequence[str] = (),
    folder: Path | None = None,
    verbose: bool = False,
) -> DrillResult:
    """Run `command` unbroken and with kills, and compare the checkpoints that it saves under "{run}".

    The runs stay in `folder`. Without one, they go to a temporary folder, which is kept only if the drill ends with
    a verdict other than "exact".
    """
    if not any(PLACEHOLDER in word for word in command):
        example = "restpoint drill -- python train.py --out {run}"
        raise UsageError(f"The command needs {PLACEHOLDER}, so that it cannot touch a real run: {example}")
    scratch = folder.expanduser().absolute() if folder else Path(tempfile.mkdtemp(prefix="restpoint-drill-"))
    scratch.mkdir(parents=True, exist_ok=True)
    if any(scratch.iterdir()):
        raise UsageError(f"{scratch} is not empty. Give {option('folder')} a new or empty one.")
    if not verbose:
        log.info("The command's output goes to the .log files in %s.", scratch)
    passes = Drill(Sandbox(scratch, command, verbose=verbose), kills=kills, ignore=ignore)
    kept = folder is not None
    try:
        finding = passes.run()
        kept |= finding.outcome != "passed"
    finally:
        if not kept:
            shutil.rmtree(scratch)
    unseeded = sorted(map(str, passes.unseeded))
    return DrillResult(finding, passes.killed_at, passes.compared, unseeded, scratch if kept else None)
