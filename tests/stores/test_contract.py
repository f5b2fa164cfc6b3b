"""What every store promises."""

import mmap
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from restpoint import BusyError, NotFoundError
from restpoint._stores import Listing, store_at
from support.mounts import take_features_away

MB = 1 << 20
KINDS = [
    "disk",
    "bare mount",
    "gcs",
    *(pytest.param(kind, marks=pytest.mark.parts) for kind in ("minio", "azure", "rclone")),
]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def store(kind, request, tmp_path, monkeypatch):
    if kind in ("minio", "azure", "gcs"):
        return store_at(request.getfixturevalue(kind).url())
    if kind == "rclone":
        return store_at(request.getfixturevalue("rclone") / tmp_path.name)
    if kind == "bare mount":
        take_features_away(monkeypatch, tmp_path)
    return store_at(tmp_path / "root")


def put(store, key, data):
    store.write(key, len(data), [data])


def test_a_new_location_is_empty(store):
    assert (store.list(), store.list("a/b"), store.walk(), store.size("a")) == (Listing(), Listing(), {}, None)
    for read in (lambda: store.read("a"), lambda: store.read("a", 0, 0), lambda: store.read("a/b", 2, 3)):
        with pytest.raises(NotFoundError, match="There is no file"):
            read()
    store.delete("a")
    store.remove_folder("a")
    store.sync(["", "a"])


def test_listings_show_one_level_and_walks_all(store):
    sizes = {"top": 3, "empty": 0, "a/one": 1, "a/b/two": 2, "ab/odd é%20#[x] +.bin": 4}
    for key, size in sizes.items():
        put(store, key, bytes(size))
    assert store.list() == Listing({"top": 3, "empty": 0}, ["a", "ab"])
    assert store.list("a") == store.child("a").list() == Listing({"one": 1}, ["b"])
    assert store.walk() == sizes == {key: store.size(key) for key in sizes}
    assert store.walk("a") == {"one": 1, "b/two": 2}
    assert (store.size("a"), store.list("top")) == (None, Listing())


def test_split_undoes_child(store):
    put(store, "a/b/file", b"x")
    parent, name = store.child("a/b").split()
    assert (parent.location, name, parent.read("b/file")) == (store.locate("a"), "b", b"x")


def test_reads_are_short_only_at_the_end(store):
    put(store, "file", b"0123456789")
    put(store, "empty", b"")
    cases = {(0, None): b"0123456789", (7, None): b"789", (2, 3): b"234", (8, 9): b"89", (3, 0): b""}
    cases |= {(10, 1): b"", (50, None): b""}
    assert {case: store.read("file", *case) for case in cases} == cases
    assert store.read("empty") == store.read("empty", 0, 5) == b""
    buffer = bytearray(b"....")
    assert (store.read_into("file", 8, memoryview(buffer)), buffer) == (2, b"89..")


@pytest.mark.parametrize("size", [3 * MB + 5, 35 * MB + 5])
def test_pieces_may_share_one_buffer_if_transient(store, size):
    data = random.Random(0).randbytes(size)
    reused = memoryview(mmap.mmap(-1, 2 * MB))

    def pieces():
        for start in range(0, size, len(reused)):
            piece = data[start : start + len(reused)]
            reused[: len(piece)] = piece
            yield reused[: len(piece)]

    store.write("big", size, pieces(), transient=True)
    back = memoryview(mmap.mmap(-1, size))
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda at: store.read_into("big", at, back[at : at + 4 * MB]), range(0, size, 4 * MB))
    assert sum(counts) == size
    assert back.tobytes() == data


def test_pieces_may_come_from_the_same_store(store):
    put(store, "source", b"x" * MB)
    store.write("copy", 10 * MB, (store.read("source") for _ in range(10)))
    assert store.size("copy") == 10 * MB


@pytest.mark.parametrize("size", [MB, 20 * MB])
@pytest.mark.parametrize("error", [OSError(28, "the source's own"), KeyboardInterrupt()], ids=repr)
def test_an_error_from_the_pieces_passes_unchanged(store, size, error):
    def pieces():
        yield bytes(size - 1)
        raise error

    with pytest.raises(type(error)) as raised:
        store.write("file", size, pieces())
    assert raised.value is error
    assert store.size("file") != size


def test_a_write_replaces_what_was_there(store):
    put(store, "file", b"a long one")
    put(store, "file", b"short")
    assert store.read("file") == b"short"


def test_publish_creates_once_and_replaces_on_request(store):
    assert store.publish("a/note", b"first")
    assert not store.publish("a/note", b"first")
    assert not store.publish("a/note", b"second")
    assert store.read("a/note") == b"first"
    assert store.publish("a/note", b"3rd", replace=True)
    assert (store.read("a/note"), store.walk()) == (b"3rd", {"a/note": 3})


def test_one_of_many_rivals_publishes(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.publish("name", b"%d" % n), range(8)))
    assert sum(won) == 1
    assert store.read("name") == b"%d" % won.index(True)


def test_append_works_where_it_is_offered(store, kind):
    assert store.appendable == (kind in ("disk", "bare mount"))
    if store.appendable:
        put(store, "other", b"")
        store.append("log", b"one\n", durable=False)
        store.append("log", b"two\n", durable=True)
        assert store.read("log") == b"one\ntwo\n"


def test_only_an_empty_folder_is_removed(store):
    put(store, "a/file", b"x")
    store.remove_folder("a")
    assert store.read("a/file") == b"x"
    store.delete("a/file")
    store.remove_folder("a")
    assert store.list() == Listing()


def test_a_claim_keeps_others_out_until_it_is_released(store, kind):
    claim = store.acquire_lock("sub/lock", "the run")
    assert claim.fenced == (kind == "disk")
    with pytest.raises(
        BusyError, match=f"the run is being written by PID {os.getpid()} on host {socket.gethostname()}"
    ):
        store.acquire_lock("sub/lock", "the run")
    claim.check()
    claim.release()
    claim.release()
    store.acquire_lock("sub/lock", "the run").release(remove=True)
    assert store.walk() == {}
