"""The main example and the demo, run as a user runs them."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import restpoint
from restpoint._foreign.locate import open_reader
from restpoint._ops.drill.differences import differences
from support.cli import cli
from support.processes import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
PATIENCE = 900


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.chdir(tmp_path)


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    return done


def generated(output):
    return output.rpartition("The return value")[2].split() if "The return value" in output else []


@pytest.mark.parametrize(
    ("arguments", "last"),
    [(["--steps", 20, "--every", 10], 20), (["--model", "distilbert/distilgpt2", "--steps", 2, "--every", 1], 2)],
    ids=["tiny", "distilgpt2"],
)
def test_the_demo_is_killed_resumes_exactly_lists_and_generates(arguments, last):
    done = call(EXAMPLES / "demo.sh", *arguments)
    assert "Killed it with SIGKILL" in done.stderr
    assert f"ends at step {last} bit for bit" in done.stdout
    assert re.search(rf"^checkpoint-{last} .* finished$", done.stdout, re.MULTILINE)
    assert len(generated(done.stdout)) > 3


def torchrun(ranks, out, *arguments, restarts=0):
    launch = ["torchrun", "--nproc-per-node", ranks, "--max-restarts", restarts, "--local-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return [str(word) for word in (*launch, EXAMPLES / "train_lm.py", "--out", out, "--every", 4, *arguments)]


def test_fsdp_loses_a_rank_resumes_exactly_goes_on_with_three_ranks_and_exports(tmp_path):
    call(*torchrun(2, "unbroken", "--fsdp", "--steps", 8))

    flag = tmp_path / "paused"
    pause = {**os.environ, "RESTPOINT_DRILL_PAUSE": "4", "RESTPOINT_DRILL_FLAG": str(flag)}
    pause["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Or restarted ranks may dial the dead ones' addresses.
    launcher = subprocess.Popen(torchrun(2, "run", "--fsdp", "--steps", 8, restarts=1), env=pause)
    try:
        deadline = time.monotonic() + PATIENCE
        while not flag.exists():
            assert launcher.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        (victim,) = (rank for rank in psutil.Process(launcher.pid).children() if rank.environ().get("RANK") == "1")
        victim.kill()
        assert launcher.wait(PATIENCE) == 0
    finally:
        launcher.terminate()
        launcher.wait()
    starts = sorted((tmp_path / "run/.restpoint").glob("start-*.json"))
    assert [json.loads(start.read_text())["step"] for start in starts] == [0, 4]
    unseeded = ("restpoint.rng/numpy", "restpoint.rng/python")
    different = differences(open_reader("unbroken"), open_reader("run"))
    assert [item for item in different if not any(map(item.matches, unseeded))] == []

    call(*torchrun(3, "run", "--fsdp", "--steps", 12))
    assert restpoint.open("run").step == 12
    assert cli("show", "run", "--json").json["details"]["ranks"] == 3
    assert cli("export", "run", "model").code == 0
    assert cli("diff", "run", "model").code == 0
    assert len(generated(call("python", EXAMPLES / "generate.py", "model").stdout)) > 3


def test_the_drill_kills_and_compares_every_rank_of_ddp():
    done = cli("drill", "--kills", 1, "--json", "--", *torchrun(2, "{run}", "--steps", 8))
    assert (done.json["verdict"], done.json["killed_at"]) == ("exact", [4]), done.out
