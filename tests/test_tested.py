"""A feature that relies on a library's insides names a version that is not tested."""

import re
import sys

import peft
import pytest
import torch

import restpoint
from restpoint._tested import TESTED, is_tested, minor_version, warn_if_untested
from support import models
from support.processes import ROOT


@pytest.fixture
def pretend(monkeypatch):
    warn_if_untested.cache_clear()
    yield lambda package, version: monkeypatch.setattr(sys.modules[package], "__version__", version)
    warn_if_untested.cache_clear()


def lora():
    return peft.get_peft_model(models.gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def test_the_tested_versions_are_those_that_ci_pins():
    def pins(file):
        rows = re.findall(r"^([\w-]+)==(\S+)", (ROOT / file).read_text(), re.MULTILINE)
        return {name.replace("_", "-").lower(): minor_version(version) for name, version in rows}

    newest, oldest = pins("constraints.txt"), pins(".ci/oldest.txt")
    for name, tested in TESTED.items():
        if (key := name.replace("_", "-")) != "python":
            assert tested == (oldest.get(key, newest[key]), newest[key]), name


@pytest.mark.parametrize(
    ("version", "expected"),
    [("4.56.2", False), ("4.57.0", True), ("5.0.0rc1", False), ("5.2.0", False), ("5.3.0.dev0", True), ("6", False)],
)
def test_the_range_of_transformers_has_a_gap(version, expected):
    assert is_tested("transformers", version) == expected


@pytest.mark.parametrize("version", ["0.17.1", "1.99.0"])
def test_an_untested_peft_is_named_once_and_only_for_adapters(pretend, version, tmp_path, said):
    pretend("peft", version)
    restpoint.save(tmp_path / "plain", {"model": torch.nn.Linear(1, 1)})
    assert version not in said()
    for name in "ab":
        restpoint.save(tmp_path / name, {"model": lora()})
    assert said().count(f"and this is {version}") == 1


def test_a_peft_that_lacks_what_restpoint_builds_on_is_refused_only_for_adapters(tmp_path, monkeypatch):
    model = lora()
    monkeypatch.setitem(sys.modules, "restpoint._adapters.entries.peft", None)
    restpoint.save(tmp_path / "plain", {"model": torch.nn.Linear(1, 1)})
    with pytest.raises(restpoint.CheckpointError, match=f"adapters of PEFT {peft.__version__}"):
        restpoint.save(tmp_path / "adapter", {"model": model})


def test_an_export_names_a_transformers_that_is_too_old_to_ask(pretend, tmp_path, said):
    checkpoint = restpoint.save(tmp_path / "saved", {"model": models.llava()})
    pretend("transformers", "4.54.1")
    checkpoint.export(tmp_path / "out", no_processor=True)
    assert "and this is 4.54.1. It is not asked about names and ties" in said()
