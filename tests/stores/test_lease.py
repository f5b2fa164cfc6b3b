"""One writer on an object store."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from restpoint import BusyError, StorageError
from restpoint._stores import store_at
from support import processes
from support.scripts import storage as jobs
from support.servers import wait_until

pytestmark = pytest.mark.parts


@pytest.fixture
def owner(minio):
    """Another process that holds a lease."""
    ours, theirs = processes.context.Pipe()
    url = minio.url()
    process = processes.start(jobs.hold_lease, minio.environment, url, theirs)
    assert ours.poll(processes.TIMEOUT)
    assert ours.recv() == "holding"
    yield store_at(url), process, ours
    process.kill()
    process.join()


def test_a_live_owner_is_watched_for_one_period_and_then_named(owner):
    store, process, _ = owner
    start = time.monotonic()
    with pytest.raises(BusyError, match=f"PID {process.pid} on host"):
        store.acquire_lock("lock", "the run")
    assert time.monotonic() - start >= jobs.LEASE


def test_a_dead_owner_is_replaced_by_one_of_two_rivals(owner, said):
    store, process, _ = owner
    process.kill()
    with ThreadPoolExecutor(2) as pool:
        rivals = [pool.submit(store.acquire_lock, "lock", "the run") for _ in range(2)]
    assert sorted(type(rival.exception()).__name__ for rival in rivals) == ["BusyError", "NoneType"]
    next(rival.result() for rival in rivals if not rival.exception()).release()
    assert f"leased to PID {process.pid}" in said()


@pytest.mark.parametrize("then", ["holds", "released", "removed"])
def test_an_owner_that_wakes_up_stops_at_its_first_check(owner, then):
    store, process, pipe = owner
    os.kill(process.pid, signal.SIGSTOP)
    claim = store.acquire_lock("lock", "the run")
    if then != "holds":
        claim.release(remove=then == "removed")
    pipe.send("check")
    os.kill(process.pid, signal.SIGCONT)
    assert "was taken over by" in pipe.recv()
    assert processes.finish(process) == 0
    claim.check()
    assert (store.size("lock") is None) == (then == "removed")
    claim.release()


def test_a_released_lease_is_taken_without_a_wait(minio, said):
    store = store_at(minio.url())
    for _ in range(2):
        store.acquire_lock("lock", "the run").release()
    assert said() == ""


def test_an_outage_holds_up_commits_but_not_steps(minio, proxy, monkeypatch, said):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "1")
    claim = store_at(minio.url()).acquire_lock("lock", "the run")
    working, proxy.rule = proxy.rule, lambda request, forward: (503, {}, b"")
    wait_until(lambda: "Still trying" in said(), "a renewal has failed")
    claim.check(confirm=False)
    with pytest.raises(StorageError, match="503"):
        claim.check()
    proxy.rule = working
    claim.check()
    claim.release()


@pytest.mark.parametrize("fault", ["ignores", "refuses"])
def test_a_server_without_conditional_writes_works_and_is_named_once(minio, aim, said, fault):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    from support.minio import KEY, SECRET
    from support.proxy import Proxy

    def rule(request, forward):
        if request.method == "PUT" and {"if-match", "if-none-match"} & request.headers.keys():
            if fault == "refuses":
                return 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
            plain = AWSRequest("PUT", minio.endpoint + request.path, data=request.body)
            S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(plain)
            request.headers = dict(plain.headers)
        return forward()

    with Proxy(minio.port) as proxy:
        proxy.rule = rule
        aim(proxy.environment)
        store = store_at(minio.url())
        for _ in range(2):
            claim = store.acquire_lock("lock", store.location)
            claim.release()
        assert [store.publish("name", b"1"), store.publish("name", b"2"), store.read("name")] == [True, False, b"1"]
    assert said().count("One writer cannot be guaranteed") == 1


def test_a_wrong_period_is_refused(minio, monkeypatch):
    monkeypatch.setenv("RESTPOINT_LEASE_SECONDS", "soon")
    with pytest.raises(ValueError, match="RESTPOINT_LEASE_SECONDS is 'soon'"):
        store_at(minio.url()).acquire_lock("lock", "the run")
