"""A kill leaves the page cache, so only a power cut can show a missing fsync."""

import pytest

from support import parts, processes
from support.scripts.power_cuts import (
    Copying,
    Exporting,
    ExportingInPlace,
    Heads,
    Pruning,
    Saving,
    SavingInParallel,
    Training,
    cut_power,
)

pytestmark = pytest.mark.parts


def cut(folder, scenario, commit_journal, without_fsync_of=None):
    results = processes.context.SimpleQueue()
    faults = {"commit_journal": commit_journal, "without_fsync_of": without_fsync_of}
    assert processes.run(cut_power, results, folder, parts.require("mkfs.ext4"), scenario(), **faults) == 0
    result = results.get()
    if isinstance(result, str):
        parts.absent(result)
    print(f"{result[0]} different outcomes checked")
    return result


@pytest.mark.parametrize("commit_journal", [False, True], ids=["at once", "after a journal commit"])
@pytest.mark.parametrize(
    "scenario", [Training, Pruning, Heads, Saving, SavingInParallel, Exporting, ExportingInPlace, Copying]
)
@pytest.mark.slow
def test_what_was_reported_durable_is_whole_and_work_goes_on(tmp_path, scenario, commit_journal):
    outcomes, failure = cut(tmp_path, scenario, commit_journal)
    assert failure is None
    assert outcomes >= 5


@pytest.mark.parametrize(
    ("scenario", "commit_journal", "without_fsync_of"),
    [
        (Training, True, "files"),
        (SavingInParallel, True, "files"),
        (Exporting, True, "files"),
        (Heads, False, "folders"),
    ],
)
def test_the_cuts_show_an_fsync_that_is_taken_out(tmp_path, scenario, commit_journal, without_fsync_of):
    _, failure = cut(tmp_path, scenario, commit_journal, without_fsync_of)
    assert "damaged" in failure or "an earlier head" in failure
    print(failure)
