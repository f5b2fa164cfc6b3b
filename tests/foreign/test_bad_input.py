"""Broken files each get an error that names the file and the cause."""

import json
import pickle
import struct

import pytest
import torch
from safetensors.torch import save, save_file

from restpoint import DamagedError, NotFoundError
from restpoint._foreign.locate import open_reader
from restpoint._ops.verify import verify
from support import foreign as made
from support.checks import complaint
from support.foreign import Net, saved_bytes

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12345\n"
IMPOSTORS = [(LFS, "Git LFS pointer"), (b"<!DOCTYPE html><title>403</title>", "web page"), (b"", "empty")]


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
    verdict = verify(tmp_path)
    assert (verdict.chosen.reader.name, verdict.outcome) == ("checkpoint-2", "failed")
