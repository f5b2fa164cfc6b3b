"""Wherever a stock Trainer resumes exactly, restpoint's does. Set RESTPOINT_DIFFERENTIAL to run that many jobs."""

import json
import os
import subprocess
import sys

import pytest

import support.processes  # noqa: F401  It lets child processes import `support`.

pytestmark = [pytest.mark.slow, pytest.mark.timeout(0)]
SEEDS = range(int(os.environ.get("RESTPOINT_DIFFERENTIAL", 6)))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    command = [sys.executable, "-m", "support.scripts.differential", str(folder), *map(str, SEEDS)]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True, timeout=200 * len(SEEDS))
    assert done.returncode == 0, done.stderr[-6000:]
    return {seed: json.loads((folder / str(seed) / "result.json").read_text()) for seed in SEEDS}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_that_is_killed_ends_as_an_unbroken_one_does_or_says_why_not(results, seed):
    result = results[seed]
    if result["stock"] == "exact" or "This resume is not exact" not in result["said"]:
        assert result["ours"] == "exact", result
    else:
        assert result["ours"] in ("exact", "differs"), result


def test_the_sample_has_jobs_that_the_stock_trainer_resumes_exactly_and_jobs_that_it_does_not(results):
    assert {"exact", "differs"} <= {result["stock"] for result in results.values()}
