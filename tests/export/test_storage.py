"""Sources and destinations that are not a disk: the Hub, a bucket, and mounts."""

import hashlib
import json
import os
import re
import shutil
import stat

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

import restpoint
from restpoint._stores import store_at
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import read_files
from support.hub import hub_on_loopback, set_offline
from support.mounts import rclone_mount, take_features_away

COMMIT = "ab" * 20


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback that serves tmp_path/repo as org/name. Call it for the files that were downloaded."""
    repo = tmp_path / "repo"

    def answer(request, forward):
        path = request.path.partition("?")[0]
        if "/revision/" in path:
            return 200, {}, json.dumps({"id": "org/name", "sha": COMMIT}).encode()
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": k, "size": (repo / k).stat().st_size, "oid": "0"} for k in read_files(repo)
            ]
            return 200, {}, json.dumps(tree).encode()
        data = (repo / path.partition(f"/resolve/{COMMIT}/")[2]).read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(data)}"
            return 206, headers, data[int(span[1]) : int(span[2]) + 1]
        return 200, headers, data

    with hub_on_loopback(answer):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.chdir(tmp_path)
        yield lambda: read_files(tmp_path / "hub" / "models--org--name" / "snapshots" / COMMIT).keys()


def test_the_hub_is_pinned_and_only_what_ships_is_downloaded(hub, tmp_path, out):
    wide = {"vocab_size": 100_000}  # Large enough that its file is not simply downloaded.
    repo = models.publish(models.gpt2(**wide), tmp_path / "repo", None)
    models.tokenizer().save_pretrained(repo / "words")
    (repo / "tower").mkdir()
    save_file({"w": torch.ones(2, 2)}, repo / "tower" / "model.safetensors")
    for unneeded in ("pytorch_model.bin", "tf_model.h5", "README.md", "tower/pytorch_model.bin"):
        (repo / unneeded).write_text("not needed")
    source = models.saved(models.gpt2(seed=1, **wide), tmp_path / "last.pt")
    flags = ["--base", "org/name", "--revision", "main", "--processor", "org/name@main:words"]
    assert cli("export", source, out, *flags, "--bundle", "tower=org/name@main:tower").code == 0
    assert hub() <= {
        "config.json",
        "generation_config.json",
        "words/special_tokens_map.json",
        "words/tokenizer.json",
        "words/tokenizer_config.json",
        "tower/model.safetensors",
    }
    record, pinned = provenance(out), {"repository": "org/name", "commit": COMMIT}
    assert record["base"] == pinned | {"bundled": False}
    assert record["processor"] == pinned | {"bundled": True, "from": "--processor", "subfolder": "words"}
    assert record["bundles"]["tower"].items() > pinned.items()
    assert not any(file.is_symlink() for file in out.rglob("*"))


def test_offline_a_file_of_the_base_that_is_not_in_the_cache_is_named(
    hub, weights_file, tmp_path, out, said, monkeypatch
):
    repo = models.publish(models.gpt2(), tmp_path / "repo")
    (repo / "modules.json").write_text("[]")
    (repo / "model.safetensors").unlink()
    export(weights_file, tmp_path / "online", base="org/name", without=["modules.json"])
    set_offline(monkeypatch, True)
    export(weights_file, out, base="org/name")
    assert "(these could not be read): modules.json." in said()
    assert read_files(out).keys() == read_files(tmp_path / "online").keys()


def test_a_mount_without_rename_or_locks(weights_file, base, tmp_path, monkeypatch):
    out = tmp_path / "mount" / "out"
    out.parent.mkdir()
    take_features_away(monkeypatch, out.parent)
    export(weights_file, out, base=base, max_shard_size="20kB")
    with pytest.raises(restpoint.CheckpointError, match="cannot swap"):
        export(weights_file, out, base=base, overwrite=True)
    monkeypatch.undo()
    assert_same_weights(models.loaded(out), models.gpt2(seed=1))
    assert not [name for name in os.listdir(out) if name.startswith(".")]
    assert cli("verify", out).code == 0


def test_files_get_the_users_umask(weights_file, base, out):
    before = os.umask(0o027)
    try:
        export(weights_file, out, base=base)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())} == {0o750, 0o640}


@pytest.mark.parts
@pytest.mark.slow
def test_from_a_bucket_to_a_bucket_and_back(minio, base, out):
    model = models.gpt2(seed=1, n_inner=175_000)  # Several parts of a multipart upload.
    source, destination = minio.url(), minio.url()
    restpoint.save(source, {"model": model, "tokenizer": models.tokenizer()})
    done = cli("export", source, destination, "--verify")
    assert done.code == 0
    assert "writes text" in done.out
    assert store_at(destination).walk().keys() == read_files(base).keys() | {"restpoint.json"}
    assert cli("verify", destination).code == 0
    assert "already exists" in cli("export", source, destination).err
    assert "cannot swap" in cli("export", source, destination, "--overwrite").err
    assert "must not change" in cli("export", source, f"{source}/inner").err
    export(destination, out)
    assert_same_weights(models.loaded(out), model)


@pytest.mark.parts
def test_a_failed_export_leaves_a_bucket_empty(minio, tmp_path):
    state = {"fine": torch.ones(4_000, 4_000), "huge": torch.full((2, 2), 7e4)}
    source, destination = models.saved(state, tmp_path / "last.pt"), minio.url()
    assert "overflows" in cli("export", source, destination, "--dtype", "fp16", "--max-shard-size", "1MB").err
    assert store_at(destination).walk() == {}
    assert cli("export", source, destination).code == 0


@pytest.mark.parts
def test_an_rclone_mount(minio, weights_file, base, tmp_path, out):
    with rclone_mount(minio, tmp_path / "mount") as point:
        assert cli("export", weights_file, point / "export", "--base", base, "--max-shard-size", "20kB").code == 0
        assert "cannot swap" in cli("export", weights_file, point / "export", "--overwrite").err
        shutil.copytree(point / "export", out)
    assert cli("verify", f"s3://{minio.bucket}/export").code == 0
    assert_same_weights(models.loaded(out), models.gpt2(seed=1))
