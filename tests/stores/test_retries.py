"""The faults of networks and services that obstore does not ride out by itself."""

import itertools
import os
import socket
import struct
import threading
import time

import pytest

import restpoint
from restpoint._stores import bucket, store_at
from support.azurite import azure_environment
from support.proxy import Proxy
from support.scripts import storage as jobs

MB = 1 << 20
IDLE = 400, {}, b"<Error><Code>RequestTimeout</Code></Error>"
FAULTS = {
    "reset": lambda forward: None,
    "answer lost": lambda forward: forward() and None,
    "RequestTimeout": lambda forward: IDLE,
}


@pytest.fixture
def service(request, aim):
    """A new location, and the proxy through which it is reached."""
    server = request.getfixturevalue(request.param)
    if request.param == "gcs":
        yield server.url(), server
        return
    with Proxy(server.port) as proxy:
        aim(proxy.environment if request.param == "minio" else azure_environment(proxy.endpoint))
        yield server.url(), proxy


@pytest.mark.parametrize(
    ("service", "fault"),
    [("gcs", "RequestTimeout"), ("minio", "reset"), ("minio", "answer lost"), ("azure", "answer lost")],
    indirect=["service"],
)
@pytest.mark.parts
def test_a_run_outlasts_a_fault_on_the_first_write_of_each_key(service, fault):
    url, proxy = service
    hit, resetting = set(), threading.local()

    def hang_up(connection):
        if vars(resetting).pop("now", False):  # obstore retries by itself where a connection is closed in good order.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()

    def rule(request, forward):
        if request.method == "PUT" and request.path not in hit:
            hit.add(request.path)
            resetting.now = fault != "RequestTimeout"
            return FAULTS[fault](forward)
        return forward()

    proxy.rule, proxy.shutdown_request = rule, hang_up
    weights, _ = jobs.resume_and_train(url, 2)
    assert len(hit) > 8
    assert jobs.same(dict(restpoint.open(url).weights()), weights)
    assert store_at(url).list().folders == [".restpoint", "checkpoint-2"]


def test_a_lost_answer_is_recognised_on_a_gateway_that_drops_metadata(gcs):
    lost = []

    def rule(request, forward):
        request.headers.pop("x-goog-meta-restpoint", None)
        answer = forward()
        return lost.append(request) if request.method == "PUT" and not lost else answer

    gcs.rule = rule
    store = store_at(gcs.url())
    assert [store.publish("name", b"ours"), store.publish("name", b"other")] == [True, False]


def test_an_upload_begins_again_after_a_part_timed_out_on_the_server(gcs):
    faults = [IDLE]
    gcs.rule = lambda request, forward: faults.pop() if "partNumber=2" in request.path and faults else forward()
    store, data = store_at(gcs.url()), os.urandom(MB) * 33
    store.write("big", len(data), (memoryview(data)[at : at + MB] for at in range(0, len(data), MB)))
    assert (faults, store.read("big") == data) == ([], True)
    faults.append(IDLE)
    with pytest.raises(restpoint.StorageError, match="RequestTimeout"):
        store.write("streamed", len(data), [data], transient=True)
    assert store.size("streamed") is None


def test_retries_end_and_are_signed_afresh_on_the_way(gcs, monkeypatch):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "1")
    monkeypatch.setattr(bucket, "_SIGNATURE_LIFE", 0.01)
    store = store_at(gcs.url())
    store.publish("file", b"x")
    faults = [(503, {}, b"")] * 4
    gcs.rule = lambda request, forward: faults.pop() if faults else forward()
    assert store.read("file") == b"x"
    gcs.rule = lambda request, forward: IDLE
    with pytest.raises(restpoint.StorageError, match="answered RequestTimeout"):
        store.read("file")


def test_a_large_body_may_take_longer_than_a_request_may_be_silent(gcs, monkeypatch):
    monkeypatch.setattr(bucket, "_SILENCE", 0.5)
    gcs.rule = lambda request, forward: (len(request.body) > MB and time.sleep(0.8)) or forward()
    store = store_at(gcs.url())
    for size in (2 * MB, 9 * MB):
        store.write("big", size, [bytes(size)])
    assert sum(len(request.body) > MB for request in gcs.requests) == 2


def test_parts_that_time_out_together_are_sent_one_at_a_time(gcs, monkeypatch):
    monkeypatch.setenv("RESTPOINT_RETRY_SECONDS", "1")
    monkeypatch.setattr(bucket, "_SILENCE", 0.25)
    done = threading.Event()

    def rule(request, forward):
        if "partNumber" in request.path and sum("uploads" in earlier.path for earlier in gcs.requests) == 1:
            done.wait()
        return forward()

    gcs.rule = rule
    store = store_at(gcs.url())
    try:
        store.write("big", 17 * MB, [bytes(17 * MB)])
    finally:
        done.set()
    assert (store.size("big"), store._bucket._parts_at_once) == (17 * MB, 1)


def test_a_lease_is_claimed_through_seconds_of_slow_down(gcs):
    until = time.monotonic() + 3
    slow = 503, {}, b"<Error><Code>SlowDown</Code></Error>"
    gcs.rule = lambda request, forward: slow if request.method == "PUT" and time.monotonic() < until else forward()
    store_at(gcs.url()).acquire_lock("lock", "the run").release()


def test_a_save_keeps_within_a_limit_of_one_write_a_second_to_an_object(gcs, monkeypatch, said):
    monkeypatch.delenv("RESTPOINT_LEASE_SECONDS")
    written, refusals = {}, itertools.count()

    def rule(request, forward):
        if request.method in ("PUT", "DELETE") and request.path.endswith("Flock"):
            if time.monotonic() - written.get(request.path, -1) < 1:
                next(refusals)
                return 429, {}, b""
            written[request.path] = time.monotonic()
        return forward()

    gcs.rule = rule
    url = gcs.url()
    restpoint.save(url, {"number": 1})
    assert next(refusals)
    assert (said(), [key for key in store_at(url).walk() if "lock" in key]) == ("", [])
