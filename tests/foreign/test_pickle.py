"""The pickle reader reads plain values, runs nothing, and stays within its limits."""

import contextlib
import io
import json
import pickle
import pickletools
import struct
import sys
import tracemalloc
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from restpoint import DamagedError
from restpoint._foreign.locate import open_reader
from restpoint._foreign.pickle import unpickle as pickles
from restpoint._foreign.values import plain
from support.checks import complaint, is_whole, verify
from support.foreign import Net, saved_bytes


def zipped(path, data, **members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"data.pkl": data, **members}.items():
            archive.writestr(f"archive/{name}", content)
    return path


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_that_a_pickle_names_is_imported_or_called(tmp_path):
    proof = tmp_path / "ran"
    calls = [Calls(open, (str(proof), "w")), Calls(exec, (f"open({str(proof)!r}, 'w')",))]
    torch.save({"model": Net().state_dict(), "calls": calls}, tmp_path / "a.pt")
    reader = open_reader(tmp_path / "a.pt")
    assert is_whole(verify(reader))
    assert reader.details["calls"][0] == {
        "<_io.open>" if sys.version_info >= (3, 12) else "<io.open>": [str(proof), "w"]
    }
    assert open_reader(zipped(tmp_path / "b.pt", b"cthis\ns\n.")).details == {"value": "<this.s>"}
    assert not proof.exists()
    assert "this" not in sys.modules


def doubling(opening, levels):
    """Each level holds the one below it twice."""
    return opening + b"2\x86" * levels


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"]" * 5000 + b"a" * 4999 + b".", "nests deeper than the limit of 100"),
        (b"]2a.", "nests deeper than the limit of 100"),
        (doubling(b"N", 80) + b".", "unfolds to more values than the limit"),
        (b"}" + doubling(b"N", 80) + b"Ns." + bytes(8), "more parts than the limit"),
        (b"}N" + b"\x85" * 200_000 + b"Ns." + bytes(8), "more parts than the limit"),
        (b"\x8e" + struct.pack("<Q", 1 << 50) + b".", "is cut off"),
        (b"\x8b" + struct.pack("<I", 10_000) + bytes(10_000) + b".", "past the limit of 1,024"),
        (b"cbuiltins\nbytearray\n\x94B\x00\x00\x01\x00" + bytes(65536) + b"\x85\x94" + b"h\x00h\x01R" * 9999, "copies"),
        (b"\x8f" * 1_000_000 + b".", "copies"),
        (b"N" * 5_000_001 + b".", "more opcodes than the limit of 5,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_past_a_limit(tmp_path, data, cause):
    with pytest.raises(DamagedError, match=f"a.pt .*{cause}"):
        open_reader(zipped(tmp_path / "a.pt", data))


@pytest.mark.parametrize(
    "data",
    [
        b"Nr\xff\xff\xff\x7f.",
        b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
        b"cm\nC\n" + doubling(b"N", 80) + b"R.",
        b"cm\nC\n)R" + doubling(b"N", 80) + b"b.",
        b"cm\nC\n)R\x94}(\x8c\x0b_parameters}\x8c\x08_modules}(\x8c\x01ah\x00\x8c\x01bh\x00uub.",
    ],
    ids=["memo slot", "bytearray", "arguments", "state", "module that holds itself"],
)
def test_a_small_pickle_takes_little_memory(tmp_path, data):
    zipped(tmp_path / "a.pt", data)
    tracemalloc.start()
    try:
        json.dumps(open_reader(tmp_path / "a.pt").details)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_pickle_that_unpacks_past_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", bytes(pickles.SIZE_LIMIT + 1))
    assert "past the limit of 100,000,000" in complaint(tmp_path / "a.pt")


def test_views_that_would_take_years_to_read(tmp_path):
    torch.save({"w": torch.zeros(1).expand(1 << 24, 1 << 24)}, tmp_path / "a.pt")
    assert "past the limit of 16 times its size" in complaint(tmp_path / "a.pt")


def test_a_tensor_that_reaches_past_its_storage(tmp_path):
    data = zipfile.ZipFile(io.BytesIO(saved_bytes({"w": torch.zeros(77)[:55]}))).read("archive/data.pkl")
    zipped(tmp_path / "a.pt", data.replace(b"K\x37", b"K\x7f"), **{"data/0": bytes(4 * 77)})
    assert "reaches past the 308 bytes of its storage" in complaint(tmp_path / "a.pt")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
        | st.frozensets(st.integers())
        | st.sets(st.text())
    ),
)


@given(VALUES, st.integers(0, 5))
def test_plain_values_read_as_pickle_reads_them(value, protocol):
    data = pickle.dumps([value, value], protocol)
    assert pickles.unpickle(data) == ([value, value], len(data))


_NAMES = ["collections\nOrderedDict", "torch._utils\n_rebuild_tensor_v2", "numpy.core.multiarray\n_reconstruct"]
_NAMES += ["numpy\ndtype", "builtins\nset", "torch._tensor\n_rebuild_from_type_v2", "torch\nSize", "_codecs\nencode"]
_OPCODES = [op.code.encode("latin-1") for op in pickletools.opcodes if op.arg is None]
_OPCODES += [b"K\x01", b"\x8c\x01a", b"C\x01a", b"h\x00", *(f"c{name}\n".encode() for name in _NAMES)]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(_OPCODES) | st.binary(max_size=3), max_size=30))
def test_any_run_of_opcodes_gives_a_value_or_our_error(opcodes):
    with contextlib.suppress(pickles.PickleError):
        json.dumps(plain(pickles.unpickle(b"(NN" + b"".join(opcodes) + b".")[0]))
