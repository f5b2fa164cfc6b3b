"""Fails the Nth call or request on either side of a mirror, for every N.

That takes ten minutes, so by default it is every seventh N. RESTPOINT_EVERY_FAULT=1 runs them all.
"""

import itertools
import os
import shutil
import time
from contextlib import suppress

import pytest

import restpoint
from restpoint import CheckpointError, Keep
from support.comparing import stored_state
from support.faults import Faults
from support.mirrors import contents, logged
from support.training import train

pytestmark = pytest.mark.timeout(1800)
STRIDE = 1 if os.environ.get("RESTPOINT_EVERY_FAULT") else 7
KEEP = Keep(last=2, full=1)


def assert_resumable(location, unbroken, least):
    """Every checkpoint there is whole, and the newest is one of the unbroken run's."""
    for checkpoint in restpoint.checkpoints(location):
        checkpoint.verify()
    newest = restpoint.open(location)
    assert newest.step >= least
    assert stored_state(newest.location) == unbroken[0][newest.step][0]


def assert_goes_on(local, mirror, unbroken):
    train(local, 4, every=1, keep=KEEP, mirror=mirror)
    for place in (local, mirror):
        assert contents(place)[4] == unbroken[0][4]
        assert logged(place) == unbroken[1][:4]


@pytest.mark.slow
@pytest.mark.parametrize("fatal", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize(("side", "disk"), [("mirror", "kept"), ("local", "kept"), ("local", "empty")])
def test_whichever_call_fails_the_mirror_has_a_whole_checkpoint(tmp_path, monkeypatch, unbroken, side, disk, fatal):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "0.01")
    start, work = tmp_path / "start", tmp_path / "work"
    local, mirror = work / "local", work / "mirror"
    train(local, 2, every=1, keep=KEEP, mirror=mirror)
    if disk == "empty":
        shutil.rmtree(local)
    work.rename(start)
    for first in itertools.count(1, STRIDE):
        shutil.copytree(start, work)
        ended_cleanly = False
        with monkeypatch.context() as patch, suppress(CheckpointError):
            faults = Faults(patch, work / side, first, fatal=fatal)
            faults.armed = True
            train(local, 3 if disk == "kept" else 2, every=1, keep=KEEP, mirror=mirror)
            ended_cleanly = True
        if not faults.hit:
            break
        assert_resumable(mirror, unbroken, 3 if ended_cleanly and disk == "kept" else 2)
        if disk == "kept":
            assert_resumable(local, unbroken, 2)
        if side == "mirror" and first % 2:
            shutil.rmtree(local)
        assert_goes_on(local, mirror, unbroken)
        shutil.rmtree(work)
    assert first > 50


def reset_after_it_worked(request, forward):
    forward()


def stall(request, forward):
    time.sleep(0.1)


def answer(status, code):
    return lambda request, forward: (status, {}, f"<Error><Code>{code}</Code></Error>".encode())


FAULTS = [
    lambda request, forward: None,
    reset_after_it_worked,
    stall,
    answer(400, "BadRequest"),
    answer(503, "SlowDown"),
]


@pytest.mark.slow
@pytest.mark.parts
@pytest.mark.parametrize("disk", ["kept", "empty"])
def test_whichever_request_fails_the_mirror_has_a_whole_checkpoint(tmp_path, minio, proxy, monkeypatch, unbroken, disk):
    """Each request meets one of the faults, in turn, and so do the next few, so that some outlast the retries."""
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "0.05")
    passing = proxy.rule
    for first in itertools.count(1, STRIDE):
        local, mirror = tmp_path / str(first), minio.url()
        train(local, 2, keep=KEEP, mirror=mirror)
        if disk == "empty":
            shutil.rmtree(local)
        fault, numbers = FAULTS[first % len(FAULTS)], itertools.count(1)
        failing = range(first, first + 1 + 2 * (first % 2))

        def rule(request, forward, fault=fault, numbers=numbers, failing=failing):
            return (fault if next(numbers) in failing else passing)(request, forward)

        proxy.rule, ended_cleanly = rule, False
        with suppress(CheckpointError):
            train(local, 3 if disk == "kept" else 2, keep=KEEP, mirror=mirror)
            ended_cleanly = True
        proxy.rule = passing
        proxy.requests.clear()
        if next(numbers) <= first:
            break
        assert_resumable(mirror, unbroken, 3 if ended_cleanly and disk == "kept" else 2)
        if first % 3 == 0:
            shutil.rmtree(local, ignore_errors=True)
        assert_goes_on(local, mirror, unbroken)
    assert first > 30
