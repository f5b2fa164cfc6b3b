"""`config=` is recorded without its secrets, shown and compared, and never fails a run."""

import argparse
import dataclasses
import enum
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import restpoint
from restpoint import Keep
from support.cli import cli
from support.files import read_files
from support.training import tiny_model, tiny_state, train

PLAIN = {"lr": 0.01, "data": {"path": "/data", "sizes": [1, 2]}}


@dataclasses.dataclass
class Data:
    path: Path = Path("/data")
    sizes: tuple = (1, 2)


@dataclasses.dataclass(slots=True)
class Settings:
    lr: float = 0.01
    data: Data = dataclasses.field(default_factory=Data)


def omegaconf():
    from omegaconf import OmegaConf

    return OmegaConf.create({"lr": 0.01, "data": {"path": "/data", "sizes": [1, 2]}})


def pydantic():
    from pydantic import create_model

    return create_model("Settings", lr=(float, 0.01), data=(Data, Data()))()


KINDS = {
    "dict": lambda: PLAIN,
    "namespace": lambda: argparse.Namespace(lr=np.float64(0.01), data=argparse.Namespace(**vars(Data()))),
    "dataclass": Settings,
    "omegaconf": omegaconf,
    "pydantic": pydantic,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_recorded_alike_and_read_alike_from_a_torch_save_file(tmp_path, kind):
    train(tmp_path / "run", 2, every=1, keep=Keep(last=2, full=1), config=KINDS[kind]())
    assert [checkpoint.config for checkpoint in restpoint.checkpoints(tmp_path / "run")] == [PLAIN, PLAIN]
    if kind != "pydantic":  # A class that is made in a function cannot be pickled.
        torch.save({"model": tiny_model().state_dict(), "args": KINDS[kind]()}, tmp_path / "theirs.pt")
        assert restpoint.open(tmp_path / "theirs.pt").config == PLAIN


def test_what_is_not_plain_data_becomes_text_and_is_the_same_at_the_next_start(tmp_path, said):
    from omegaconf import OmegaConf

    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    def config():
        loop = [1]
        loop.append(loop)
        return {
            "activation": torch.nn.GELU,
            "thing": object(),
            "dtype": torch.bfloat16,
            "mode": enum.Enum("Mode", "FAST").FAST,
            "clip": math.inf,
            "seed": 2**70,
            "endless": 2**20_000,
            "file": "caf\udce9",
            "tags": {"b", "a"},
            "loop": loop,
            "vocabulary": list(range(50_000)),
            "broken": Unprintable(),
            "hydra": OmegaConf.create({"missing": "???", "width": 4, "depth": "${width}"}),
            3: torch.tensor(0.5),
        }

    for total in (1, 2):
        train(tmp_path, total, config=config())
    assert restpoint.open(tmp_path).config == {
        "activation": "torch.nn.modules.activation.GELU",
        "thing": "<object object>",
        "dtype": "torch.bfloat16",
        "mode": "FAST",
        "clip": "inf",
        "seed": 2**70,
        "endless": "<int of 20,001 bits>",
        "file": "caf\\udce9",
        "tags": ["a", "b"],
        "loop": [1, "<list of 2 items>"],
        "vocabulary": "<list of 50,000 items>",
        "broken": "<could not be read: RuntimeError>",
        "hydra": {"missing": "<could not be read: MissingMandatoryValue>", "width": 4, "depth": 4},
        "3": 0.5,
    }
    assert "differs" not in said()


def test_secrets_are_not_written_and_their_lookalikes_are(tmp_path):
    secret = "s3cr3tvalue"
    hidden = dict.fromkeys(["token", "hub_token", "WANDB_API_KEY", "apiKey", "aws_secret_access_key"], secret)
    hidden |= {"db": {"password": 987654321}, "credentials": {"user": secret}, "note": "hf_" + "s3cr3tvalue" * 3}
    hidden |= {"url": f"postgres://me:{secret}@host/db", "argv": ["train.py", "--hf-token", secret, "--lr", "3"]}
    hidden |= {
        "command": f"train.py --api-key {secret} --password={secret}",
        "link": f"https://host/a?sig={secret}&b=1",
    }
    kept = {"eos_token": "</s>", "max_tokens": 9, "tokenizer": "gpt2", "image_key": "pixels", "use_auth_token": True}
    kept |= {"num_key_value_heads": 2, "api_key": None, "hub": "https://host/a?b=c"}
    train(tmp_path, 1, config=hidden | kept)
    assert [key for key, data in read_files(tmp_path).items() if b"s3cr3t" in data or b"987654321" in data] == []
    config = restpoint.open(tmp_path).config
    assert {name: config[name] for name in kept} == kept
    assert config["url"] == "postgres://<secret>@host/db"
    assert config["argv"] == ["train.py", "--hf-token", "<secret>", "--lr", "3"]


def test_changes_are_logged_shown_compared_and_reported_and_never_restored_or_exported(tmp_path, said):
    run, long = tmp_path / "run", {f"setting{n}": "x" * 300 for n in range(60)}
    train(run, 1, config=PLAIN | long | {"old": 1})
    edited = PLAIN | long | {"lr": 0.5, "note": "<b>\x1b[31m"}
    train(run, 2, config=edited)
    assert edited["lr"] == 0.5
    assert "from the last start's: lr: 0.01 -> 0.5, note is new: '<b>\\x1b[31m', old is gone." in said()
    shown = cli("show", run).out
    assert (shown.count("x" * 300), "data.sizes" in shown, "\x1b" in shown) == (60, True, False)
    assert cli("show", run, "--json").json["config"] == edited
    assert "config lr: 0.01 -> 0.5" in cli("diff", run / "checkpoint-1", run).out
    assert cli("diff", run / "checkpoint-1", run, "--json").json["config"] == [
        {"path": "lr", "a": 0.01, "b": 0.5},
        {"path": "note", "b": "<b>\x1b[31m"},
        {"path": "old", "a": 1},
    ]
    assert cli("report", run, "--output", tmp_path / "page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    assert ("lr: 0.01 -&gt; 0.5" in page, "<b>\x1b" in page) == (True, False)
    restpoint.open(run).export(tmp_path / "export")
    assert restpoint.open(tmp_path / "export").config is None
    assert not any(b"setting1" in data for data in read_files(tmp_path / "export").values())


def test_there_is_none_unless_it_is_given_and_a_path_is_not_one(tmp_path):
    train(tmp_path, 1)
    assert restpoint.open(tmp_path).config is None
    with pytest.raises(TypeError, match="config must be a mapping"):
        restpoint.Run(tmp_path, tiny_state(), config="train.yaml")
