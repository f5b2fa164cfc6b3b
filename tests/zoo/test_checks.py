"""The zoo can fail: each kind of fault, put into restpoint or into a library, gets its own outcome."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import restpoint
from zoo import optimizers, transformers_models
from zoo.results import Check, Outcome
from zoo.subject import ADAPTER_CHECKS, WHOLE_CHECKS, Case
from zoo.sweep import run_case

pytestmark = pytest.mark.slow

WHOLE = Case("causal", "llama", "", WHOLE_CHECKS, partial(transformers_models.whole_model, "llama", "LlamaForCausalLM"))
LORA = Case("causal", "llama", "", ADAPTER_CHECKS, partial(transformers_models.with_lora, "llama", "LlamaForCausalLM"))


def optimizer_case(optimizer_class):
    return Case("torch", "", "", (Check.RESUME, Check.EXPORT), partial(optimizers.subject_for, optimizer_class))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers_models.miniature.cache_clear()


def not_right(case):
    verdicts, _ = run_case(case)
    assert tuple(verdicts) == case.checks
    return {check: verdict.outcome for check, verdict in verdicts.items() if verdict.outcome is not Outcome.RIGHT}


def after_export(monkeypatch, change):
    export = restpoint.Checkpoint.export

    def faulty(self, folder, **options):
        location = export(self, folder, **options)
        for path in Path(folder).glob("*.safetensors"):
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
            change(tensors)
            save_file(tensors, path, {"format": "pt"})
        return location

    monkeypatch.setattr(restpoint.Checkpoint, "export", faulty)


@pytest.mark.parametrize("case", [WHOLE, LORA], ids=["whole", "lora"])
def test_without_a_fault_every_check_is_right(case):
    assert not_right(case) == {}


@pytest.mark.parametrize("left_out", ["optimizer", "restpoint.rng", "model.1.weight"])
def test_a_resume_that_leaves_something_out_is_wrong(monkeypatch, left_out):
    run_class = restpoint.Run

    def faulty(location, state, **options):
        return run_class(location, state, skip=[left_out] if os.path.exists(location) else [], **options)

    monkeypatch.setattr(restpoint, "Run", faulty)
    assert not_right(optimizer_case(torch.optim.Adam)) == {Check.RESUME: Outcome.WRONG}


def test_an_export_is_wrong_with_one_bit_changed_where_the_batch_does_not_look(monkeypatch):
    after_export(monkeypatch, lambda tensors: tensors["model.embed_tokens.weight"].view(torch.int32)[100, 0].add_(1))
    assert not_right(WHOLE) == {Check.EXPORT: Outcome.WRONG}


def test_a_merge_that_leaves_out_one_layer_is_wrong(monkeypatch):
    def undo_one_layer(tensors):
        if (name := "model.layers.1.self_attn.k_proj.weight") in tensors:
            tensors[name] = load_file("base/model.safetensors")[name]

    after_export(monkeypatch, undo_one_layer)
    assert not_right(LORA) == {Check.MERGE: Outcome.WRONG}


def test_a_refusal_is_told_from_a_crash(monkeypatch):
    export = restpoint.Checkpoint.export
    monkeypatch.setattr(restpoint.Checkpoint, "export", lambda self, folder, **_: export(self, folder, dtype="int3"))
    monkeypatch.setattr(restpoint.Checkpoint, "verify", lambda self: int("a ValueError from elsewhere"))
    assert not_right(WHOLE) == {Check.EXPORT: Outcome.REFUSED, Check.VERIFY: Outcome.CRASHED}


def test_a_check_does_not_count_where_the_library_itself_fails():
    class Forgetful(torch.optim.Adam):
        def load_state_dict(self, state_dict):
            pass

    assert not_right(optimizer_case(Forgetful)) == {Check.RESUME: Outcome.LIBRARY_FAILS}


def test_a_model_that_stays_large_is_never_built(monkeypatch):
    monkeypatch.setattr(transformers_models, "shrink", lambda config, *_: config)
    monkeypatch.setattr(transformers_models, "SCALES", [None])
    verdict = run_case(WHOLE)[0][Check.RESUME]
    assert verdict.outcome is Outcome.NO_MINIATURE
    assert "6,738,415,616 parameters" in verdict.detail
