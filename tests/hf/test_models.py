"""The files that a live Transformers model needs beside its weights."""

import json

import pytest
import torch
import transformers

from restpoint._hf.models import PretrainedFiles


@pytest.mark.skipif(not hasattr(transformers, "Gemma4Config"), reason="needs a Transformers with Gemma 4")
def test_a_config_whose_settings_differ_between_layers_is_rendered_again_only_after_an_edit():
    with torch.device("meta"):
        model = transformers.Gemma4ForConditionalGeneration(
            transformers.Gemma4Config(text_config={"num_hidden_layers": 6})
        )
    files = PretrainedFiles(model)
    first = files.configs(model.parameters())
    assert files.configs(model.parameters()) is first
    model.config.text_config.eos_token_id = 77
    assert json.loads(files.configs(model.parameters())["config.json"])["text_config"]["eos_token_id"] == 77
