"""Other libraries' models, adapters and experts under torch's engines."""

import pytest
import safetensors.torch
import torch

import restpoint
from restpoint import CheckpointError
from support.scripts import engine_models
from support.scripts.ranks import launch


@pytest.mark.slow
def test_a_pretrained_model_goes_through_stages_and_fsdp1_and_exports(tmp_path):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    def logits(model):
        return model(engine_models.TOKENS).logits.detach()

    def exported(run):
        restpoint.open(tmp_path / run).export(tmp_path / f"{run} export", no_processor=True)
        return AutoModelForCausalLM.from_pretrained(tmp_path / f"{run} export")

    (pretrained := engine_models.llama(seed=0)).save_pretrained(tmp_path / "pretrained")
    result = launch(tmp_path, 2, engine_models.pretrained_models, tmp_path)[0]
    assert isinstance(result, tuple), result
    assert torch.equal(logits(exported("stages")), logits(pretrained))
    for unbroken, resumed in result:
        assert torch.equal(unbroken, resumed)
        assert not torch.allclose(unbroken, logits(pretrained), atol=1e-3)
    assert torch.equal(logits(exported("full/resumed")), result[0][0])
    adapted = peft.PeftModel.from_pretrained(pretrained, tmp_path / "lora/resumed/checkpoint-4")
    assert torch.equal(logits(adapted), result[1][0])


def test_the_stages_of_torchs_tracer_make_the_whole_model(tmp_path):
    whole = launch(tmp_path, 2, engine_models.traced_stages, tmp_path / "saved")[0]
    assert {name: tensor.tolist() for name, tensor in restpoint.open(tmp_path / "saved").weights().items()} == whole


def test_experts_beside_a_shared_layer_resume_and_are_no_model(tmp_path):
    saved, restored = zip(*launch(tmp_path, 4, engine_models.experts, tmp_path / "run"), strict=True)
    assert saved == restored
    assert saved[0]["1.weight"] == saved[2]["1.weight"] != saved[1]["1.weight"]
    restpoint.open(tmp_path / "run").verify()
    with pytest.raises(CheckpointError, match="no one rank's are the whole model"):
        restpoint.open(tmp_path / "run").weights()


def test_an_offloaded_head_needs_no_collective_on_the_cpu(tmp_path):
    results = launch(tmp_path, 2, engine_models.offloaded_head, tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "run/checkpoint-1/trainable.safetensors")
    assert results == [(stored["1.weight"].tolist(), True)] * 2


def test_the_trained_parts_of_stages_resume_and_do_not_export(tmp_path):
    for trained, resumed in launch(tmp_path, 2, engine_models.heads_on_stages, tmp_path / "run"):
        assert trained == resumed
    with pytest.raises(CheckpointError, match="no one rank's are the whole model"):
        restpoint.open(tmp_path / "run").export(tmp_path / "export")


def test_what_fsdp1_would_lose_is_refused(tmp_path):
    causes = ["outermost wrapper", "such as trainable", "summon_full_params", "'blocks'"]
    for errors in launch(tmp_path, 2, engine_models.refused_under_fsdp1, tmp_path):
        assert [cause in error for cause, error in zip(causes, errors, strict=True)] == [True] * 4
    assert not (tmp_path / "saved").exists()
