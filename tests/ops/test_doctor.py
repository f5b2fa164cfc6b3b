"""`restpoint doctor` passes a sound machine, fails each thing that is broken, and leaves nothing behind."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib import metadata

import pytest

import restpoint
from restpoint._format.integrity import Check
from restpoint._ops import doctor
from restpoint._ops.doctor import resuming, scratch, speed, storage, versions
from restpoint._stores import lock, store_at
from support.cli import cli
from support.mounts import take_features_away
from support.servers import wait_until
from support.training import tiny_state


def outcomes(checks):
    return {check.name: check.outcome for check in checks}


def features_of(location):
    with scratch.scratch_in(store_at(location)) as folder:
        return outcomes([storage.write_check(folder), *storage.feature_checks(folder)])


@pytest.fixture
def small_speeds(monkeypatch):
    monkeypatch.setattr(speed, "_FIRST_SIZE", 8 << 20)
    monkeypatch.setattr(speed, "_LARGEST_SIZE", 24 << 20)


@pytest.fixture
def no_jobs(monkeypatch, small_speeds):
    monkeypatch.setattr(doctor, "resume_check", lambda _, device, overlap: Check(device, "not checked"))


@pytest.mark.slow
def test_a_sound_machine_passes_and_nothing_stays(tmp_path, monkeypatch, small_speeds):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    (tmp_path / "torch.py").write_text("raise SystemExit('A file of the working folder was imported.')")
    monkeypatch.chdir(tmp_path)
    done = cli("doctor", "not/yet/there", "--json")
    assert (done.code, done.json["outcome"]) == (0, "passed"), done.out
    resumes = {check["name"]: check["outcome"] for check in done.json["checks"]["resume"]}
    assert resumes.items() >= {"cpu": "passed", "cpu, with overlap": "passed"}.items()
    speeds = done.json["speeds"][0]
    assert speeds["stall_per_gb"] == 1e9 / speeds["copy"] <= speeds["streamed_stall_per_gb"]
    assert speeds[speeds["limit"]] == min(speeds[stage] for stage in ("copy", "hash", "write"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["tmp", "torch.py"]


@pytest.mark.slow
@pytest.mark.parts
def test_a_bucket_passes_and_nothing_stays(minio, small_speeds):
    url = minio.url()
    with scratch.scratch_in(store_at(url)) as folder:
        assert resuming.resume_check(folder, "cpu", overlap=True).outcome == "passed"
        assert speed.speed_check(folder, None)[0].outcome == "passed"
    expected = {"write and read": "passed", "locks": "passed", "conditional writes": "passed"}
    assert features_of(url) == expected | {"rename": "not checked", "direct I/O": "not checked"}
    assert store_at(url).walk() == {}
    assert "Uploads" not in minio.client().list_multipart_uploads(Bucket=minio.bucket, Prefix=url.split("/", 3)[3])


@pytest.mark.slow
def test_a_resume_that_is_not_exact_fails(tmp_path, monkeypatch):
    fault = "import restpoint._state.rng as rng; rng.set_rng_state = lambda generator, state: None"
    command = scratch.module_command

    def with_fault(module, phase, *arguments):
        python, flag, program, *rest = command(module, phase, *arguments)
        return [python, flag, f"{fault}; {program}", *rest]

    monkeypatch.setattr(scratch, "module_command", with_fault)
    check = resuming.resume_check(store_at(tmp_path), "cpu", overlap=False)
    assert (check.outcome, "unlike an unbroken one" in check.detail) == ("failed", True), check


def test_a_job_that_crashes_fails_with_its_error(tmp_path):
    check = resuming.resume_check(store_at(tmp_path), "abacus", overlap=False)
    assert (check.outcome, "abacus" in check.detail) == ("failed", True)


def test_it_ends_with_the_stall_and_does_not_disturb_a_live_run(tmp_path, no_jobs):
    with restpoint.Run(tmp_path, tiny_state(), every=1, keep=1) as run:
        run.advance()
        run.wait()
        before = store_at(tmp_path).walk()
        done = cli("doctor", tmp_path)
        assert store_at(tmp_path).walk() == before
        run.advance()
    assert re.search(r"passed +locks", done.out)
    assert re.match(r"On \S+, expect a stall of [\d,]+ ms for each GB", done.out.splitlines()[-1])
    assert restpoint.open(tmp_path).step == 2


def test_what_a_killed_doctor_leaves_is_no_obstacle_to_a_run(tmp_path):
    with restpoint.Run(tmp_path / ".restpoint-doctor-0123abcd/run", tiny_state()) as run:
        run.advance()
    with restpoint.Run(tmp_path, tiny_state()) as run:
        assert run.step == 0
        run.advance()
    assert restpoint.open(tmp_path).location == str(tmp_path / "checkpoint-1")


@pytest.mark.slow
def test_a_doctor_that_is_told_to_end_leaves_nothing(tmp_path):
    with subprocess.Popen([sys.executable, "-m", "restpoint", "doctor", tmp_path / "runs"]) as process:
        wait_until(lambda: list(tmp_path.glob("runs/*/run")), "the job has begun")
        process.terminate()
    assert (process.returncode, os.listdir(tmp_path)) == (128 + signal.SIGTERM, [])


def test_a_mount_without_rename_or_direct_io_fails_those_checks(tmp_path, monkeypatch):
    take_features_away(monkeypatch, tmp_path)
    opening = os.open

    def without_direct(path, flags, *mode, **options):
        if flags & os.O_DIRECT:
            raise OSError(22, "Invalid argument")
        return opening(path, flags, *mode, **options)

    monkeypatch.setattr(os, "open", without_direct)
    assert features_of(tmp_path).items() >= {"rename": "failed", "direct I/O": "failed"}.items()
    assert os.listdir(tmp_path) == []


def test_a_lock_that_excludes_nobody_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
    assert features_of(tmp_path)["locks"] == "failed"


@pytest.mark.parts
def test_a_buckets_mount_cannot_show_that_its_locks_reach_other_hosts(rclone):
    assert features_of(rclone / "doctored")["locks"] == "not checked"
    assert not (rclone / "doctored").exists()


@pytest.mark.parts
def test_a_server_that_ignores_conditions_fails_that_check(minio, proxy):
    def ignoring(request, forward):
        if request.headers.get("if-none-match"):
            return 200, {"ETag": '"written"'}, b""
        return forward()

    proxy.rule = ignoring
    assert storage.probes.has_conditional_writes(store_at(minio.url())) is False


def test_a_storage_that_cannot_be_written_fails_and_the_rest_is_not_checked(tmp_path):
    (tmp_path / "file").touch()
    done = cli("doctor", tmp_path / "file/runs", "--json")
    found = {topic: [check["outcome"] for check in checks] for topic, checks in done.json["checks"].items()}
    assert (done.code, found["storage"], found["resume"], found["speed"]) == (1, ["failed"], *[["not checked"]] * 2)
    refused = cli("doctor", tmp_path / "file")
    assert (refused.code, "is a file" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("version", "outcome"), [("2.8.0a0+5228986c39.nv25.6", "passed"), ("2.5.1", "not checked"), ("3", "not checked")]
)
def test_a_version_outside_the_tested_ones_is_not_checked(monkeypatch, version, outcome):
    def installed(name):
        if name != "torch":
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", installed)
    assert list(outcomes(versions.version_checks()).items())[1:] == [("torch", outcome)]
