"""Broken and hostile files: each gets an error that names the file and the cause, and runs nothing."""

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
from safetensors.torch import save, save_file

from restpoint import CheckpointError, DamagedError, NotFoundError
from restpoint._foreign.locate import find, name_of, open_reader
from restpoint._foreign.pickle import unpickle as pickles
from restpoint._foreign.values import plain
from restpoint._ops.diff import diff
from restpoint._ops.verify import is_whole, verify, verify_run
from support import reader_fixtures as made
from support.reader_fixtures import Net, failures

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12345\n"
IMPOSTORS = [(LFS, "Git LFS pointer"), (b"<!DOCTYPE html><title>403</title>", "web page"), (b"", "empty")]


def complaint(path):
    """What a user is told, whether by opening or by verifying."""
    try:
        return failures(verify(open_reader(path)))
    except DamagedError as error:
        return str(error)


def zipped(path, data, **members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"data.pkl": data, **members}.items():
            archive.writestr(f"archive/{name}", content)
    return path


def saved_bytes(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize(("content", "cause"), IMPOSTORS)
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "last.ckpt", "a.pt"])
def test_a_failed_download(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(DamagedError, match=f"{name} is .*{cause}"):
            open_reader(path)


@pytest.mark.parametrize(("content", "cause"), IMPOSTORS)
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_failed_download_in_a_dcp(tmp_path, name, content, cause):
    made.save_dcp(tmp_path, Net().state_dict())
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DamagedError, match=f"{name} is .*{cause}"):
        open_reader(tmp_path)


@pytest.mark.parametrize("kept", [0.02, 0.3, 0.99])
@pytest.mark.parametrize("name", ["a.safetensors", "zip.pt", "legacy.pt"])
def test_a_file_that_is_cut_off(tmp_path, name, kept):
    state = {"weight": torch.randn(30, 30)}
    data = save(state) if name[0] == "a" else saved_bytes(state, _use_new_zipfile_serialization=name == "zip.pt")
    (tmp_path / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(DamagedError, match=f"{name} is cut off"):
        open_reader(tmp_path / name)


@pytest.fixture
def shards(tmp_path):
    for number, name in enumerate("ab", 1):
        save_file({name: torch.ones(2)}, tmp_path / f"model-0000{number}-of-00002.safetensors")

    def index(**homes):
        homes = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"} | homes
        content = {"metadata": {}, "weight_map": {name: file for name, file in homes.items() if file}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(content))

    return index


@pytest.mark.parametrize(
    ("homes", "message"),
    [
        ({"c": "gone.safetensors"}, "gone.safetensors is missing"),
        ({"c": "model-00001-of-00002.safetensors"}, "00001-of-00002.safetensors lacks c"),
        ({"b": "../b.safetensors"}, "index.json names the shard '../b.safetensors', which leads out of the folder"),
        ({"b": "/etc/b.safetensors"}, "leads out of the folder"),
        ({"b": None}, "does not list model-00002-of-00002.safetensors"),
        ({"b": 3}, "has no weight_map"),
    ],
)
def test_an_index_that_does_not_fit_its_shards(tmp_path, shards, homes, message):
    shards(**homes)
    assert message in complaint(tmp_path)


def test_shards_without_their_index(tmp_path, shards):
    assert "model.safetensors.index.json is missing" in complaint(tmp_path)


def test_overlapping_offsets(tmp_path):
    records = {name: {"dtype": "U8", "shape": [4], "data_offsets": [at, at + 4]} for name, at in (("a", 0), ("b", 2))}
    header = json.dumps(records).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(6))
    assert "a.safetensors has wrong offsets: b overlaps a" in complaint(tmp_path / "a.safetensors")


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(next(iter(m.storage_data.values())), "relative_path", "../x"), "leads out of the folder"),
        (lambda m: setattr(m.state_dict_metadata["w"], "size", torch.Size([5, 4])), "overlap or leave a gap"),
        (lambda m: setattr(m.state_dict_metadata["w"].properties, "dtype", torch.int32), "another chunk of w"),
        (lambda m: m.storage_data.clear(), "is not valid DCP metadata"),
    ],
)
def test_dcp_metadata_that_does_not_fit(tmp_path, change, message):
    edit_metadata(made.save_dcp(tmp_path, {"w": torch.ones(4, 4)}), change)
    assert message in complaint(tmp_path)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_dcp_that_lacks_a_file(tmp_path, name):
    (made.save_dcp(tmp_path, {"w": torch.ones(4, 4)}) / name).unlink()
    assert f"{name} is missing" in complaint(tmp_path)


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


def test_what_is_no_checkpoint(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "a.pt")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    for name in ("notes.txt", "empty", "absent"):
        with pytest.raises(NotFoundError, match=name):
            open_reader(tmp_path / name)


@pytest.mark.parametrize(
    "lost", ["trainer_state.json", "*.pt *.pth *.bin trainer_state.json", "optimizer.pt", "model.*"]
)
def test_a_run_passes_over_a_save_that_did_not_finish(tmp_path, said, lost):
    made.run_trainer(tmp_path, made.tiny_gpt())
    for file in (file for pattern in lost.split() for file in (tmp_path / "checkpoint-4").glob(pattern)):
        file.unlink()
    assert open_reader(tmp_path).step == 2
    assert "checkpoint-4 is damaged" in said()
    verdict = verify_run(find(tmp_path))
    assert (name_of(verdict.newest_whole), verdict.whole) == ("checkpoint-2", False)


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


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    state = {name: part.state_dict() for name, part in made.training_state().items()}
    torch.save(state, folder / "zip.pt")
    torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file({"a": torch.ones(2, 2), "b": torch.ones(1).long()}, folder / "a.safetensors", {"k": "v"})
    made.save_dcp(folder / "dcp", {"model": {"w": torch.ones(2, 2)}, "step": 3})
    return folder


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "a.safetensors", "dcp/.metadata", "dcp/__0_0.distcp"])
@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True))
def test_damaged_bytes_give_our_error_or_a_readable_checkpoint(originals, name, random):
    original = (originals / name).read_bytes()
    data = bytearray(original)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data))
        data[at : at + random.choice([1, 1, 1, 0, 9])] = random.randbytes(1)
    (originals / name).write_bytes(data)
    try:
        with contextlib.suppress(CheckpointError):
            reader = open_reader(originals / name.partition("/")[0])
            verify(reader)
            json.dumps([reader.details, reader.metrics])
            diff(reader, reader)
    finally:
        (originals / name).write_bytes(original)
