import json
import os
import socket

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import restpoint
from restpoint import BusyError, CheckpointError, DamagedError, MismatchError, NotFoundError
from restpoint._stores import LocalStore
from support import processes
from support.adapters import Classifier, after_steps, behaviour, gpt2, same, tensors_of
from support.minio import Minio
from support.scripts.adapters import hold_claim, save_head_and_die_at_rename


@pytest.fixture
def path(tmp_path):
    return tmp_path / "heads" / "spam.v1.safetensors"


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def refused(path, model, error, match, **options):
    before = tensors_of(model)
    with pytest.raises(error, match=match) as caught:
        restpoint.load_head(path, model, **options)
    assert same(before, tensors_of(model))
    return str(caught.value)


def test_a_head_comes_back_with_the_statistics_of_its_frozen_backbone(path):
    model = after_steps(Classifier())
    restpoint.save_head(path, model, label="spam")
    fresh = Classifier(head_seed=1)
    assert restpoint.load_head(path, fresh)["label"] == "spam"
    assert torch.equal(behaviour(fresh), behaviour(model))
    assert {name.rpartition(".")[0] for name in load_file(path)} == {"head.0", "head.2", "encoder.1"}
    assert "encoder.1.weight" not in load_file(path)


def test_it_writes_another_tools_layout(path):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("encoder", "head", "scorer", "type_emb", "head_2")})
    extras = {"format": "pw-decide-head/1", "model": "m", "epoch": 3, "classes": ["a", "b"], "tuned": None}
    modules = ["head", "scorer", "type_emb", "act_head"]
    restpoint.save_head(path, model, modules=modules, label="größe", backbone="org/encoder", metadata=extras)
    assert set(load_file(path)) == {f"{module}.{name}" for module in modules[:3] for name in ("weight", "bias")}
    assert {key: text for key, text in metadata_of(path).items() if not key.startswith("restpoint.")} == {
        "format": "pw-decide-head/1",
        "model": "m",
        "epoch": "3",
        "classes": '["a", "b"]',
        "tuned": "null",
        "label": "größe",
        "backbone": "org/encoder",
    }


def test_equal_content_gives_equal_bytes(tmp_path):
    restpoint.save_head(tmp_path / "a", Classifier(), metadata={"x": {"b": 1, "a": 2}, "y": 1})
    restpoint.save_head(tmp_path / "b", Classifier(), modules=["head"], metadata={"y": 1, "x": {"a": 2, "b": 1}})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"modules": ["nothing"]}, ValueError, "would be empty"),
        ({"modules": []}, ValueError, "would be empty"),
        ({"modules": ["head.1"]}, CheckpointError, "no tensors"),
        ({"metadata": {"restpoint.base": "x"}}, ValueError, "restpoint's own"),
        ({"metadata": {"when": object()}}, TypeError, "when"),
        ({"metadata": {1: "x"}}, TypeError, "must be strings"),
        ({"metadata": {"label": "a"}, "label": "b"}, ValueError, "only one"),
    ],
)
def test_a_refused_save_keeps_the_earlier_head(path, options, error, match):
    restpoint.save_head(path, Classifier())
    before = path.read_bytes()
    with pytest.raises(error, match=match):
        restpoint.save_head(path, Classifier(head_seed=1), **options)
    assert path.read_bytes() == before


def test_it_does_not_replace_a_models_weights(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="not a head"):
        restpoint.save_head(tmp_path / "model.safetensors", Classifier())
    assert list(load_file(tmp_path / "model.safetensors")) == ["w"]


def test_a_crash_leaves_the_earlier_head_and_blocks_nothing(path):
    restpoint.save_head(path, Classifier(), label="first")
    assert processes.run(save_head_and_die_at_rename, path) == 9
    assert restpoint.load_head(path, Classifier())["label"] == "first"
    restpoint.save_head(path, Classifier(), label="third")
    assert [name for name in os.listdir(path.parent) if not name.endswith(".lock")] == [path.name]


def test_the_file_is_synced_before_it_appears_and_its_folder_after(path, monkeypatch):
    restpoint.save_head(path, Classifier())
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    restpoint.save_head(path, Classifier())
    assert events[-3:] == [path.stat().st_ino, "rename", path.parent.stat().st_ino]


def test_another_encoder_refuses_the_head(path):
    restpoint.save_head(path, Classifier(), backbone="org/first")
    other = Classifier(seed=1)
    message = refused(path, other, MismatchError, "another base", backbone="org/second")
    assert "org/first" in message
    assert "org/second" in message
    assert "check_base=False" in message
    refused(path, other, MismatchError, "encoder.0.weight", backbone="org/first")
    restpoint.load_head(path, other, check_base=False)
    assert same(tensors_of(other.head), tensors_of(Classifier().head))


def test_the_right_encoder_in_bfloat16_takes_the_head(path):
    model = after_steps(Classifier())
    restpoint.save_head(path, model)
    half = Classifier(head_seed=1).bfloat16()
    restpoint.load_head(path, half)
    assert same(tensors_of(half), tensors_of(model.bfloat16()))


def test_every_tensor_is_accounted_for(path):
    restpoint.save_head(path, Classifier())
    longer, shorter, wider = (Classifier(head_seed=1) for _ in range(3))
    longer.head.append(nn.Linear(3, 3))
    del shorter.head[2]
    wider.head[2] = nn.Linear(8, 4)
    refused(path, longer, MismatchError, r"head\.3\.weight")
    refused(path, longer, MismatchError, r"head\.3\.weight", check_base=False)
    refused(path, shorter, MismatchError, r"head\.2\.weight")
    refused(path, wider, MismatchError, r"\[3, 8\]")


def test_no_flipped_bit_is_loaded(path):
    restpoint.save_head(path, Classifier(), label="spam", backbone="org/first")
    good, model = path.read_bytes(), Classifier(head_seed=1)
    for place in [*range(0, len(good), 61), good.index(b"spam"), good.index(b"restpoint.seal")]:
        path.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        refused(path, model, DamagedError, path.name)
    path.write_bytes(good[:-4])
    refused(path, model, DamagedError, "cut off")
    refused(path.with_name("none"), model, NotFoundError, "none")


def test_another_tools_head_is_checked_by_its_backbone(tmp_path, said):
    path, source = tmp_path / "theirs.safetensors", after_steps(Classifier())
    tensors = source.head.state_dict(prefix="head.")
    save_file(tensors, path, {"format": "pw-decide-head/1", "backbone": "org/first"})
    model = Classifier(head_seed=1)
    refused(path, model, MismatchError, "org/first.*org/second", backbone="org/second")
    restpoint.load_head(path, model, backbone="org/first")
    assert same(tensors_of(model.head), tensors_of(source.head))
    assert "not checked" not in said()
    restpoint.load_head(path, model)
    assert "was not checked" in said()
    model.encoder.add_module("text", gpt2())
    model.encoder.text.config.name_or_path = "org/second"
    refused(path, model, MismatchError, "org/first.*org/second")

    save_file(tensors, path)
    refused(path, model, MismatchError, "names no backbone", backbone="org/first")
    save_file({k: t for k, t in tensors.items() if "head.2" not in k}, path, {"backbone": "org/first"})
    refused(path, model, MismatchError, r"head\.2\.weight", backbone="org/first")


def test_a_hub_id_is_recorded_and_a_local_path_is_not(path, tmp_path):
    model = gpt2(kind="GPT2ForSequenceClassification")
    model.config.name_or_path = "org/base"
    restpoint.save_head(path, model, modules=["score"])
    assert metadata_of(path)["backbone"] == "org/base"
    model.config.name_or_path = str(tmp_path)
    restpoint.save_head(path, model, modules=["score"])
    assert str(tmp_path).encode() not in path.read_bytes()


def test_a_claim_keeps_other_processes_out(path):
    held, release = processes.context.Event(), processes.context.Event()
    owner = processes.start(hold_claim, path, held, release)
    assert held.wait(processes.TIMEOUT)
    named = f"PID {owner.pid} on host {socket.gethostname()}"
    with pytest.raises(BusyError, match=named), restpoint.claim(path):
        pass
    with pytest.raises(BusyError, match=named):
        restpoint.save_head(path, Classifier())
    assert not path.exists()
    restpoint.save_head(path.with_name("other"), Classifier())
    owner.kill()
    processes.finish(owner)
    with restpoint.claim(str(path)):
        restpoint.save_head(path, Classifier())
    assert path.exists()


@pytest.mark.parts
def test_a_head_on_an_object_store(tmp_path, monkeypatch):
    with Minio(tmp_path) as minio:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in minio.environment.items():
            monkeypatch.setenv(name, value)
        url, model, fresh = f"{minio.url()}/head.safetensors", after_steps(Classifier()), Classifier(head_seed=1)
        restpoint.save_head(url, Classifier())
        with restpoint.claim(url):
            restpoint.save_head(url, model)
        restpoint.load_head(url, fresh)
    assert same(tensors_of(fresh), tensors_of(model))


def test_show_reads_the_header_alone(path, monkeypatch):
    restpoint.save_head(path, Classifier(), label="spam", metadata={"accuracy": 0.75})
    tensors = load_file(path)
    size = sum(tensor.nbytes for tensor in tensors.values())
    ends, read = [], LocalStore.read_into
    monkeypatch.setattr(
        LocalStore, "read_into", lambda s, k, at, into: ends.append(at + len(into)) or read(s, k, at, into)
    )
    assert restpoint.open(path).step is None
    assert max(ends) <= path.stat().st_size - size
    shown = json.loads(processes.restpoint_command("show", path, "--json").stdout)
    assert (shown["kind"], shown["tensors"]) == ("head", len(tensors))
    assert shown["bytes"] in (size, path.stat().st_size)
    text = processes.restpoint_command("show", path).stdout
    assert "spam" in text
    assert "0.75" in text
