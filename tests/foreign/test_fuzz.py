"""Checkpoint files with random bytes changed."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from restpoint import CheckpointError
from restpoint._foreign.locate import open_reader
from restpoint._ops.diff import diff
from support import foreign as made
from support.checks import is_whole, outcomes, verify
from support.comparing import assert_holds

FILES = ["zip.pt", "legacy.pt", "a.safetensors", "dcp/.metadata", "dcp/__0_0.distcp"]
UNDER_CRCS = {"zip.pt", "dcp/__0_0.distcp"}


@pytest.fixture(scope="module")
def state():
    return {name: part.state_dict() for name, part in made.training_state().items()}


@pytest.fixture(scope="module")
def originals(tmp_path_factory, state):
    folder = tmp_path_factory.mktemp("originals")
    torch.save(state, folder / "zip.pt")
    torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file({key: tensor.clone() for key, tensor in state["model"].items()}, folder / "a.safetensors", {"k": "v"})
    made.save_dcp(folder / "dcp", {"model": state["model"], "step": 3})
    return folder


def open_checkpoint(originals, name):
    return open_reader(originals / name.partition("/")[0])


def passes_by_crcs(checks):
    return is_whole(checks) and outcomes(checks).get("zip CRCs") == "passed" and "checksums" not in outcomes(checks)


def values_in(reader):
    tensors = {
        (name, key): (tensor.dtype.name, tensor.shape, tensor.read_bits().tobytes())
        for name, entry in reader.entries.items()
        for key, tensor in entry.tensors.items()
    }
    return reader.step, tensors


@pytest.mark.parametrize("name", FILES)
def test_the_unchanged_file_passes_and_holds_the_weights(originals, state, name):
    reader = open_checkpoint(originals, name)
    checks = verify(reader)
    assert is_whole(checks), checks
    assert passes_by_crcs(checks) or name not in UNDER_CRCS, checks
    assert_holds(reader.weight_set(), state["model"])


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True))
def test_damaged_bytes_give_our_error_or_a_readable_checkpoint(originals, name, random):
    """A changed file that passes by its CRCs must also give the original values."""
    expected = values_in(open_checkpoint(originals, name))
    original = (originals / name).read_bytes()
    data = bytearray(original)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data))
        data[at : at + random.choice([1, 1, 1, 0, 9])] = random.randbytes(1)
    (originals / name).write_bytes(data)
    try:
        checks = []
        with contextlib.suppress(CheckpointError):
            reader = open_checkpoint(originals, name)
            checks = verify(reader)
            json.dumps([reader.details, reader.metrics])
            diff(reader, reader)
        if name in UNDER_CRCS and passes_by_crcs(checks):
            assert values_in(reader) == expected
    finally:
        (originals / name).write_bytes(original)
