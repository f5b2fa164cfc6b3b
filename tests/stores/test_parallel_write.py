"""A large file is written on several streams, with the same bytes and the same safety as on one."""

import itertools
import os
import threading

import numpy as np
import pytest
import safetensors.numpy

from restpoint import StorageError
from restpoint._format.blobs import aligned_buffer
from restpoint._stores import LocalStore, parallel_write
from support.faults import Faults
from support.mounts import take_features_away

MIB = 1 << 20
DATA = safetensors.numpy.save({"t": np.random.default_rng(0).integers(0, 256, 17 * MIB + 5, np.uint8)})


def chunks(size, transient):
    """Transient chunks share one buffer, as those of a streamed save do."""
    buffer = aligned_buffer(size)
    for start in range(0, len(DATA), size):
        part, buffer = DATA[start : start + size], buffer if transient else aligned_buffer(size)
        buffer[: len(part)] = part
        yield buffer[: len(part)]


def write(folder, size=8 * MIB, transient=False):
    LocalStore(str(folder)).write_staged("file", len(DATA), chunks(size, transient), transient=transient)


@pytest.mark.parametrize("transient", [False, True])
@pytest.mark.parametrize("size", [MIB, 4 * MIB, 64 * MIB])
@pytest.mark.parametrize("mount", ["disk", "in order only"])
def test_the_file_has_the_same_bytes(tmp_path, monkeypatch, mount, size, transient):
    (tmp_path / "file").write_bytes(DATA + b"older")
    if mount != "disk":
        take_features_away(monkeypatch, tmp_path)
    write(tmp_path, size, transient)
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("transient", [False, True])
def test_several_requests_are_in_flight(tmp_path, monkeypatch, transient):
    together, numbers, real = threading.Barrier(4), itertools.count(), os.write

    def held(descriptor, data):
        if threading.current_thread().name == "restpoint" and next(numbers) < 4:
            together.wait(60)
        return real(descriptor, data)

    monkeypatch.setattr(os, "write", held)
    write(tmp_path, transient=transient)
    assert next(numbers) > 4


def test_whichever_call_fails_it_is_reported_and_no_loader_takes_a_file_with_holes(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel_write, "_STREAMS", 3)
    hit = set()
    for first in itertools.count(1):
        (tmp_path / "file").write_bytes(b"")
        with monkeypatch.context() as patch:
            faults = Faults(patch, tmp_path, first, calls=["open", "write", "fsync", "close", "posix_fallocate"])
            faults.armed = True
            try:
                write(tmp_path)
            except StorageError as error:
                assert "the disk is full" in str(error)
            else:
                assert not faults.hit
                break
        hit.add(faults.hit[0])
        left = (tmp_path / "file").read_bytes()
        assert left == DATA or not any(left[:8])
    assert hit >= {"open", "write", "fsync", "close"}


def test_an_error_of_the_source_passes_through(tmp_path):
    def failing():
        yield from itertools.islice(chunks(4 * MIB, False), 2)
        raise OSError("the source")

    with pytest.raises(OSError, match="the source"):
        LocalStore(str(tmp_path)).write_staged("file", len(DATA), failing())
