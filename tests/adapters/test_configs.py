import json
import math

import pytest
import transformers

import restpoint
from restpoint._adapters.details import details_of
from restpoint._foreign.locate import open_reader
from support.adapters import Classifier, gpt2, lora, lora_config, lycoris, unet
from support.versions import needs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def recorded(location):
    return details_of(open_reader(location).weight_set())


@pytest.mark.parametrize("adapt", [lora, lycoris, lambda base: restpoint.trainable(base, "transformer.ln_f")])
def test_each_save_records_the_configs_as_they_are_then(tmp_path, adapt):
    base = gpt2()
    with restpoint.Run(tmp_path, {"model": adapt(base)}, every=1, keep=2, progress=False) as run:
        for step in run.steps(2):
            base.generation_config.eos_token_id = [0, 7 + step]
            base.config.layer_norm_epsilon = 0.5 + step
    first, second = (recorded(tmp_path / f"checkpoint-{step}") for step in (1, 2))
    assert second.model_config["layer_norm_epsilon"] == base.config.layer_norm_epsilon
    assert first.model_config["layer_norm_epsilon"] == base.config.layer_norm_epsilon - 1
    assert second.generation_config["eos_token_id"] == base.generation_config.eos_token_id
    assert second.model_config["architectures"] == ["GPT2LMHeadModel"]
    assert not list(tmp_path.rglob("config.json"))


@needs("transformers", "5")
def test_infinity_is_recorded_as_transformers_reads_it(tmp_path):
    model = lora()
    model.config.limits = [0.0, math.inf]
    restpoint.save(tmp_path / "c", {"model": model})
    (tmp_path / "config.json").write_text(json.dumps(recorded(tmp_path / "c").model_config, allow_nan=False))
    assert transformers.AutoConfig.from_pretrained(tmp_path).limits == [0.0, math.inf]


def test_a_diffusers_model_has_a_config_and_a_plain_one_has_none(tmp_path):
    restpoint.save(tmp_path / "unet", {"model": restpoint.trainable(unet(), "conv_out")})
    restpoint.save(tmp_path / "plain", {"model": restpoint.trainable(Classifier())})
    assert recorded(tmp_path / "unet").model_config["cross_attention_dim"] == 8
    assert recorded(tmp_path / "unet").generation_config is None
    assert recorded(tmp_path / "plain").model_config is None


def test_a_config_that_is_not_json_costs_no_checkpoint(tmp_path, said):
    model = lora()
    model.config.callback = object()
    restpoint.save(tmp_path, {"model": model})
    assert recorded(tmp_path).model_config is None
    assert "cannot be recorded" in said()


def test_an_export_keeps_the_config_but_not_where_the_base_was_loaded_from(tmp_path):
    unet().save_pretrained(tmp_path / "base")
    model = type(unet()).from_pretrained(tmp_path / "base")
    model.add_adapter(lora_config(target_modules=["to_q"]))
    restpoint.save(tmp_path / "c", {"model": model}).export(tmp_path / "out")
    assert str(tmp_path) in json.dumps(recorded(tmp_path / "c").model_config)
    assert recorded(tmp_path / "out").model_config["cross_attention_dim"] == 8
    assert str(tmp_path) not in (tmp_path / "out/restpoint.json").read_text()
