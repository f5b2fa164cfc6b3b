"""Models by name, against a small Hub on loopback; and once against the real one."""

import hashlib
import json
import os
import re
from pathlib import Path

import pytest
from huggingface_hub import constants

from restpoint import NotFoundError, StorageError
from restpoint._stores import HubStore, Listing, LocalStore, hub_store, source_at
from support.hub import hub_on_loopback, set_offline

COMMIT = "ab" * 20
BIG = os.urandom(1 << 20) * 5
FILES = {"config.json": b"{}", "model.safetensors": BIG, "vae/config.json": b"[1]"}


def answer(request, forward):
    path = request.path.partition("?")[0]
    if "org/name" not in path:
        return 404, {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"}, b""
    if "/revision/" in path:
        known = path.endswith(("main", COMMIT))
        info = json.dumps({"id": "org/name", "sha": COMMIT}).encode()
        return (200, {}, info) if known else (404, {"X-Error-Code": "RevisionNotFound"}, b"")
    if f"/tree/{COMMIT}" in path:
        tree = [{"type": "file", "path": key, "size": len(data), "oid": "0"} for key, data in FILES.items()]
        return 200, {}, json.dumps([*tree, {"type": "directory", "path": "vae", "oid": "0"}]).encode()
    data = FILES[path.partition(f"/resolve/{COMMIT}/")[2]]
    headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
    if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
        headers["Content-Range"] = f"bytes {span[1]}-{span[2]}/{len(data)}"
        return 206, headers, data[int(span[1]) : int(span[2]) + 1]
    return 200, headers, data


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    set_offline(monkeypatch, False)
    monkeypatch.chdir(tmp_path)
    return lambda: sorted(file.name for file in tmp_path.glob("hub/*/snapshots/*/*"))


@pytest.fixture
def hub(cache):
    with hub_on_loopback(answer) as server:
        yield server


def test_a_model_is_pinned_and_listed_without_downloads(hub, cache):
    store = source_at("org/name@main:vae")
    assert (store.repo_id, store.commit, store.list()) == ("org/name", COMMIT, Listing({"config.json": 3}))
    root, name = store.split()
    assert (name, root.split()[1], root.walk()) == ("vae", "", {key: len(data) for key, data in FILES.items()})
    assert cache() == []
    assert store.read("config.json") == b"[1]"
    with pytest.raises(NotFoundError, match="org/name@main:vae/other"):
        store.read("other")
    with pytest.raises(StorageError, match="only reads"):
        store.publish("other", b"")


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_is_listed_and_its_download_says_what_to_do(hub, status):
    refusal = status, {"X-Error-Code": "GatedRepo"}, b""
    hub.rule = lambda request, forward: refusal if "/resolve/" in request.path else answer(request, forward)
    store = hub_store("org/name")
    for key in ("config.json", "model.safetensors"):
        with pytest.raises(StorageError, match=r"org/name is gated.*hf auth login"):
            store.read(key, 0, 2)


def test_a_header_comes_by_range_and_values_by_download(hub, cache):
    store = hub_store("org/name")
    assert store.read("model.safetensors", 8, 1000) == BIG[8:1008]
    assert cache() == []
    assert store.read("model.safetensors", 1000) == BIG[1000:]
    assert cache() == ["model.safetensors"]


def test_a_server_that_ignores_ranges_gives_the_right_bytes(hub):
    def whole(request, forward):
        request.headers.pop("range", None)
        return answer(request, forward)

    hub.rule = whole
    assert hub_store("org/name").read("model.safetensors", 8, 10) == BIG[8:18]


def test_in_an_outage_the_cache_serves_and_the_rest_is_not_called_missing(hub, said):
    hub_store("org/name").read("config.json")
    hub.rule = lambda request, forward: (500, {}, b"")
    store = hub_store("org/name")
    assert (store.commit, store.read("config.json"), store.size("model.safetensors")) == (COMMIT, b"{}", len(BIG))
    assert "Using the cached commit abababab" in said()
    with pytest.raises(StorageError, match="not in the Hub cache"):
        store.read("model.safetensors", 0, 8)
    with pytest.raises(StorageError, match="cannot be reached"):
        source_at("org/other")


def test_offline_a_cache_that_another_library_filled_is_used(hub, monkeypatch):
    folder = Path(constants.HF_HUB_CACHE, "models--org--name")
    for key, text in {"refs/main": COMMIT, f"snapshots/{COMMIT}/config.json": "{}"}.items():
        (folder / key).parent.mkdir(parents=True)
        (folder / key).write_text(text)
    set_offline(monkeypatch, True)
    assert source_at("org/name").read("config.json") == b"{}"
    with pytest.raises(NotFoundError, match="HF_HUB_OFFLINE"):
        source_at("org/other")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("spec", "kind", "message"),
    [
        ("org/typo", NotFoundError, "no file or folder .*org/typo. The Hub has no model org/typo"),
        ("org/name@v9", NotFoundError, "no branch, tag or commit v9"),
        ("org/name:unet", NotFoundError, "Its folders: vae"),
        ("org/gated", StorageError, "is gated"),
    ],
)
def test_errors_name_the_cause(hub, spec, kind, message):
    with pytest.raises(kind, match=message):
        source_at(spec)


@pytest.mark.parametrize("spec", ["./tok", "a/b/c", "model.pt", "exp/checkpoint-5", "runs/typo", Path("org/name")])
def test_a_mistyped_path_is_never_sent_to_the_hub(hub, spec):
    os.mkdir("runs")
    with pytest.raises(NotFoundError, match="There is no file or folder /"):
        source_at(spec)
    assert hub.requests == []


def test_an_existing_path_wins(hub):
    assert isinstance(source_at("org/name"), HubStore)
    os.makedirs("org/name")
    assert isinstance(source_at("org/name"), LocalStore)
    with pytest.raises(ValueError, match="revision is for models on the Hub"):
        source_at("org/name", "main")


@pytest.mark.slow
def test_the_header_of_a_real_model_is_read_without_its_weights(cache):
    from restpoint._format.blobs import blob_at
    from restpoint._format.tensorfile import read_tensor_file

    store = source_at("distilbert/distilgpt2")
    assert read_tensor_file(blob_at(store, "model.safetensors")).tensors["transformer.wte.weight"].shape == (50257, 768)
    assert cache() == []
