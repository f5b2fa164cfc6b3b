"""How a restore reads: many requests at once, through few descriptors, and with a way round each refusal."""

import errno
import os
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import restpoint
from restpoint._format.blobs import BLOCK
from restpoint._format.spans import _STREAMS
from restpoint._stores import LocalStore
from support.comparing import same
from support.scripts.ranks import launch
from support.scripts.reading import PREADV, direct_reads, holder, is_direct

BLOCKS = 2 * _STREAMS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    values = torch.arange(BLOCKS * BLOCK // 4, dtype=torch.int32).view(torch.float32)
    return restpoint.save(tmp_path_factory.mktemp("reading") / "c", holder(values)).location, values


def restores_exactly(location, values):
    restpoint.open(location).restore(state := holder(torch.zeros_like(values)))
    return same(state["model"][0].data, values)


def test_each_stream_has_a_request_in_flight_and_opens_the_file_once(saved, monkeypatch):
    together, opened, real_open = threading.Barrier(_STREAMS, timeout=60), [], os.open

    def preadv(descriptor, buffers, position):
        if len(buffers[0]) == BLOCK:
            together.wait()
        return PREADV(descriptor, buffers, position)

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(Path(path).name) or real_open(path, *rest))
    assert restores_exactly(*saved)
    assert opened.count("model.safetensors") == _STREAMS
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(saved[0])]


@pytest.mark.parametrize("code", [errno.EFAULT, errno.EINVAL])
def test_a_direct_read_that_is_refused_goes_through_the_page_cache(saved, monkeypatch, code):
    refused = []

    def preadv(descriptor, *rest):
        if is_direct(descriptor):
            refused.append(descriptor)
            raise OSError(code, os.strerror(code))
        return PREADV(descriptor, *rest)

    monkeypatch.setattr(os, "preadv", preadv)
    assert restores_exactly(*saved)
    if not refused:
        pytest.skip("This file system has no direct I/O.")


@pytest.mark.parametrize(("deleted", "error"), [(True, restpoint.NotFoundError), (False, restpoint.StorageError)])
def test_a_descriptor_that_fails_is_opened_again_to_learn_why(tmp_path, monkeypatch, deleted, error):
    (tmp_path / "file").write_bytes(b"abcd")
    store, buffer = LocalStore(str(tmp_path)), memoryview(bytearray(2))
    with store.keeping_files_open():
        store.read_into("file", 0, buffer)
        if deleted:
            (tmp_path / "file").unlink()
        monkeypatch.setattr(os, "preadv", mock.Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        with pytest.raises(error) as caught:
            store.read_into("file", 2, buffer)
    assert caught.type is error


def test_the_ranks_of_a_host_share_the_reads_of_their_replicas(tmp_path, saved):
    for plain, replicated, sharded in launch(tmp_path, 2, direct_reads, saved[0], len(saved[1])):
        assert plain == replicated == 0
        if not sharded:
            pytest.skip("This file system has no direct I/O.")
        assert sharded <= BLOCKS // 2 + 1
