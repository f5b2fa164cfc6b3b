"""`hub_names` ships what `save_pretrained` writes, and the default warns where it does not."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import restpoint
from restpoint._format.tensors import StoredTensor
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import tensors_in
from support.models import loaded, saved
from support.versions import needs

WARNING = "differ from those that save_pretrained writes"


def nomic(seed=0):
    """A model whose three attention matrices are stored as one."""
    torch.manual_seed(seed)
    sizes = {key: value for key, value in models.text_sizes().items() if key != "num_key_value_heads"}
    return transformers.NomicBertModel(transformers.NomicBertConfig(**sizes))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(models.mixtral, marks=needs("transformers", "5")),
        models.llava,
        pytest.param(nomic, marks=needs("transformers", "5.27")),
    ],
)
def test_names_shapes_and_values_are_those_of_save_pretrained(make, tmp_path, out, said):
    model = make(seed=1)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    wanted = tensors_in(models.publish(make(seed=1).to(torch.bfloat16), tmp_path / "stock"))
    assert cli("export", tmp_path / "checkpoint", out, "--hub-names", "--no-processor", "--dtype", "bf16").code == 0
    assert_same_weights(tensors_in(out), wanted)
    assert provenance(out)["options"]["hub_names"] is True
    for hub_names in (True, False):
        export(tmp_path / "stock", out, hub_names=hub_names, no_processor=True, overwrite=True)
        assert_same_weights(tensors_in(out), wanted)
    assert WARNING not in said()
    export(tmp_path / "checkpoint", out, no_processor=True, overwrite=True)
    assert tensors_in(out).keys() == model.state_dict().keys()
    assert WARNING in said()


@needs("transformers", "5")
def test_experts_are_read_one_at_a_time(tmp_path, out, monkeypatch):
    restpoint.save(tmp_path / "checkpoint", {"model": models.mixtral()})
    read, shapes = StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda *given: shapes.append((found := read(*given)).shape) or found)
    export(tmp_path / "checkpoint", out, hub_names=True, no_processor=True)
    assert len(shapes) == 9
    assert {shape[0] for shape in shapes} == {1}


@needs("transformers", "5.27")
def test_a_prefix_that_the_base_has_is_put_back(tmp_path, out, said):
    stock = models.publish(models.text_encoder(), tmp_path / "base")
    save_file({f"text_model.{n}": t for n, t in tensors_in(stock).items()}, stock / "model.safetensors")
    model = loaded(stock)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    export(tmp_path / "checkpoint", out, hub_names=True)
    assert_same_weights(tensors_in(out), tensors_in(models.publish(model, tmp_path / "stock")))
    assert tensors_in(out).keys() == tensors_in(stock).keys()
    assert WARNING not in said()
    export(tmp_path / "checkpoint", out, overwrite=True)
    assert WARNING in said()


@needs("transformers", "5.27")  # 5.3 gives every LayerNorm its legacy names, whatever the base had.
def test_legacy_names_that_the_base_has_are_put_back_as_save_pretrained_does(tmp_path, out):
    sizes = {key: value for key, value in models.text_sizes().items() if key != "num_key_value_heads"}
    stock = models.publish(transformers.BertModel(transformers.BertConfig(**sizes)), tmp_path / "base")
    legacy = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): t for name, t in tensors_in(stock).items()}
    save_file(legacy, stock / "model.safetensors", {"format": "pt"})
    model = loaded(stock)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    export(tmp_path / "checkpoint", out, hub_names=True, no_processor=True)
    assert_same_weights(tensors_in(out), tensors_in(models.publish(model, tmp_path / "stock")))


def test_names_that_need_no_change_stay_without_a_word(weights_file, base, tmp_path, out, said):
    for hub_names in (False, True):
        export(weights_file, out, base=base, hub_names=hub_names, overwrite=True)
        assert tensors_in(out).keys() == tensors_in(base).keys()
    assert "save_pretrained" not in said()
    export(saved({"w": torch.ones(2, 2)}, tmp_path / "bare.pt"), out, hub_names=True, overwrite=True)
    assert tensors_in(out).keys() == {"w"}
