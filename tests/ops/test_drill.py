"""`restpoint drill` on scripts that resume exactly, and on flawed ones."""

import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch

import restpoint
from restpoint._foreign.locate import open_reader
from restpoint._ops.drill.differences import differences
from restpoint._ops.drill.processes import run_until
from support.cli import cli
from support.processes import ROOT, TIMEOUT

SCRIPT = ROOT / "tests/support/scripts/drilled.py"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def drill(*flaws, options=("--kills", 1, "--json")):
    return cli("drill", *options, "--", sys.executable, SCRIPT, "{run}", *flaws)


def test_a_sound_script_passes_though_it_is_fast_and_seeds_only_torch(scratch):
    done = drill(options=["--json"])
    assert (done.code, done.json["verdict"]) == (0, "exact")
    assert len(done.json["killed_at"]) == 2
    assert done.json["compared"] == [5, 10, 15, 20]
    assert done.json["unseeded"] == ["restpoint.rng/numpy", "restpoint.rng/python"]
    assert not list(scratch.iterdir())


def test_missing_state_names_the_first_step_and_the_entries(scratch):
    done = drill("forgets-momentum", options=("--kills", 1))
    assert done.code == 1
    assert "Something is missing from your state" in done.out
    assert "step 10 saved, the run first differs at step 15" in done.out
    assert ["model", "weight"] in [line.split() for line in done.out.splitlines()]
    (kept,) = scratch.iterdir()
    assert str(kept) in done.out
    assert cli("diff", kept / "unbroken", kept / "killed").code == 1


def test_an_unseeded_script_is_told_from_one_that_lacks_state():
    done = drill("unseeded")
    assert (done.code, done.json["verdict"], done.json["step"]) == (3, "not deterministic", 5)
    assert "model" in done.json["entries"]


def test_a_script_that_starts_over_fails_though_it_would_end_in_the_same_place():
    done = drill("starts-over")
    assert (done.code, done.json["verdict"]) == (1, "no resume")


def test_a_script_that_saves_only_at_its_end_is_not_checked():
    done = drill("saves-once")
    assert (done.code, done.json["outcome"], done.json["killed_at"]) == (3, "not checked", [])


@pytest.mark.slow
def test_entries_other_than_weights_count_unless_they_are_ignored():
    done = drill("forgets-counter", "clock", options=("--kills", 1, "--json", "--ignore", "stats/clock"))
    assert (done.json["verdict"], done.json["entries"]) == ("missing state", {"stats": ["seen"]})


@pytest.mark.slow
def test_a_crash_on_resume_fails():
    done = drill("crashes-on-resume")
    assert (done.code, done.json["verdict"]) == (1, "no resume")
    assert done.json["output"].endswith("the output folder already exists")


def test_a_failing_script_is_not_checked_and_its_last_words_stay_text():
    done = cli("drill", "sh", "-c", r"printf 'no \033[31mdata\n'; exit 7", "{run}")
    assert done.code == 3
    assert "status 7 even unbroken" in done.out
    assert r"no \x1b[31mdata" in done.out


def test_a_script_that_saves_nothing_is_not_checked():
    done = cli("drill", "--json", "--", "true", "{run}")
    assert (done.code, done.json["verdict"]) == (3, "not interrupted")


def test_wrong_usage_runs_nothing_and_leaves_nothing(tmp_path, scratch):
    assert cli("drill", "--", "touch", tmp_path / "ran").code == 2
    assert cli("drill", "--folder", tmp_path, "--", "touch", tmp_path / "ran", "{run}").code == 2
    missing = cli("drill", "--", tmp_path / "no-such-program", "{run}")
    assert (missing.code, "Cannot start" in missing.err) == (2, True)
    assert list(tmp_path.rglob("*")) == [scratch]


# As under torchrun: a child in a session of its own, which has a child too.
FAMILY = """
import os, signal, sys
if not os.fork():
    os.setsid()
    if not os.fork():
        with open(sys.argv[1] + ".draft", "w") as file:
            file.write(f"{os.getppid()} {os.getpid()}")
        os.rename(sys.argv[1] + ".draft", sys.argv[1])
        print("ready", file=sys.stderr, flush=True)
signal.pause()
"""


def survivors(pids_file):
    pids = [int(pid) for pid in pids_file.read_text().split()]
    return [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_a_kill_reaches_processes_in_other_sessions(tmp_path):
    pids = tmp_path / "pids"
    assert run_until([sys.executable, "-c", FAMILY, str(pids)], os.environ, subprocess.DEVNULL, pids.exists) is None
    assert survivors(pids) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_drill_that_is_stopped_takes_its_command_with_it(number, tmp_path, scratch):
    pids = tmp_path / "pids"
    command = [sys.executable, "-m", "restpoint", "drill", "-v", "--", sys.executable, "-c", FAMILY, pids, "{run}"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it ignored.
    ) as process:
        assert b"ready\n" in iter(process.stderr.readline, b"")
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 128 + number
    assert survivors(pids) == []
    assert not list(scratch.iterdir())


def test_every_kind_of_value_is_compared_by_its_bits(tmp_path):
    def values():
        return {"nan": float("nan"), "zero": 0.0, "kind": 1, "list": [1], "array": torch.zeros(3).numpy(), "set": {1}}

    def state(**changes):
        return {"same": values(), "values": values() | changes, "tensor": torch.tensor([changes.get("zero", 0.0)])}

    restpoint.save(tmp_path / "a", state())
    changes = {"zero": -0.0, "kind": True, "list": [1, 2], "array": torch.ones(3).numpy(), "set": {2}, "new": None}
    restpoint.save(tmp_path / "b", state(**changes) | {"extra": 1})
    found = differences(open_reader(tmp_path / "a"), open_reader(tmp_path / "b"))
    assert {str(item) for item in found} == {"tensor", "extra", *(f"values/{name}" for name in changes)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "verdict"), [("trainer", "exact"), ("lightning", "exact"), ("stock_trainer", "missing state")]
)
def test_a_frameworks_loop_can_be_drilled(framework, verdict):
    script = SCRIPT.with_name("drilled_frameworks.py")
    done = cli("drill", "--kills", 1, "--json", "--", sys.executable, script, framework, "{run}")
    assert (done.json["verdict"], done.json["killed_at"]) == (verdict, [10]), done.out
