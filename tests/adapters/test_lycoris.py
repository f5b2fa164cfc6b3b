import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import restpoint
from restpoint import MismatchError
from support.adapters import (
    Convolutional,
    adam,
    after_steps,
    behaviour,
    finetune,
    lora,
    lycoris,
    same,
    tensors_of,
)
from support.versions import needs


def finetune_lycoris(location, steps, *args, unfreeze=lambda base: None, **settings):
    base = Convolutional()
    network = lycoris(base, *args, **settings)
    unfreeze(base)
    optimizer = adam(torch.nn.ModuleList([network, base]))
    return finetune(location, base, steps, optimizer=optimizer, entry=network), network


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("lokr", {"factor": 4}),
        ("lokr", {"use_scalar": True, "dora_wd": True, "train_norm": True}),
        ("loha", {"use_tucker": True}),
        ("locon", {}),
        ("glora", {}),
        pytest.param("ia3", {}, marks=needs("lycoris-lora", "4")),
        ("diag-oft", {}),
        pytest.param("full", {}, marks=needs("lycoris-lora", "4")),
        ("boft", {"linear_dim": 4}),
    ],
    ids=str,
)
def test_it_resumes_exactly_and_lycoris_loads_it(tmp_path, algo, settings):
    base, unbroken = finetune_lycoris(tmp_path / "a", 4, algo, **settings)
    finetune_lycoris(tmp_path / "b", 2, algo, **settings)
    _, resumed = finetune_lycoris(tmp_path / "b", 4, algo, **settings)
    assert same(tensors_of(resumed), tensors_of(unbroken))
    file = tmp_path / f"b/checkpoint-4/{algo}_weights.safetensors"
    assert load_file(file).keys() == unbroken.state_dict().keys()
    fresh = Convolutional()
    assert lycoris(fresh, algo, **settings).load_weights(str(file)) == {}
    torch.testing.assert_close(behaviour(fresh), behaviour(base))
    assert not torch.equal(behaviour(fresh), behaviour(Convolutional()))


def test_the_metadata_rebuilds_the_network(tmp_path):
    from lycoris import create_lycoris_from_weights

    base, _ = finetune_lycoris(tmp_path, 2, factor=2, linear_alpha=3)
    file = tmp_path / "checkpoint-2/lokr_weights.safetensors"
    assert not (file.parent / "beside_adapter").exists()
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    config = json.loads(metadata["lokr_config"])
    assert (metadata["format"], metadata["algo"]) == ("lycoris", "lokr")
    assert (config["linear_dim"], config["linear_alpha"], config["factor"]) == (2, 3, 2)
    assert config["target_modules"] == ["0", "2", "conv"]
    by_config, by_weights = Convolutional(), Convolutional()
    lycoris(by_config, **config).load_weights(str(file))
    create_lycoris_from_weights(1.0, str(file), by_weights)[0].apply_to()
    for other in (by_config, by_weights):
        assert torch.equal(behaviour(other), behaviour(base))


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("lokr", {"unbalanced_factorization": True, "factor": 4}),
        ("lokr", {"unbalanced_factorization": True, "decompose_both": True, "factor": 3}),
        ("lokr", {"bypass_mode": True, "train_norm": True, "preset": "attn-mlp"}),
        ("lokr", {"dora_wd": True, "wd_on_output": False, "factor": 16, "multiplier": 0.5}),
        ("loha", {"use_tucker": True, "conv_dim": 3, "conv_alpha": 5, "use_scalar": True}),
        ("diag-oft", {"constraint": 1e-4, "rescaled": True}),
    ],
    ids=str,
)
def test_the_recorded_settings_alone_build_the_same_network(tmp_path, algo, settings):
    base, network = finetune_lycoris(tmp_path, 2, algo, linear_alpha=3, **settings)
    file = tmp_path / f"checkpoint-2/{algo}_weights.safetensors"
    with safe_open(file, "pt") as opened:
        config = json.loads(opened.metadata()[f"{algo}_config"])
    fresh = Convolutional()
    rebuilt = lycoris(fresh, **config)
    assert rebuilt.load_weights(str(file)) == {}
    assert [module.bypass_mode for module in rebuilt.loras] == [module.bypass_mode for module in network.loras]
    torch.testing.assert_close(behaviour(fresh), behaviour(base))


@pytest.mark.parametrize("full_matrix", [False, True])
def test_rs_lora_counts_only_where_it_took_effect(tmp_path, full_matrix):
    from lycoris import LycorisNetwork

    base, settings = Convolutional(), {"linear_dim": 2, "rs_lora": True, "full_matrix": full_matrix}
    file = tmp_path / "lokr_weights.safetensors"
    network = lycoris(base, **settings)  # `create_lycoris` does not pass rs_lora on.
    network.save_weights(str(file), None, {"lokr_config": json.dumps(settings)})
    restpoint.open(file).restore({"model": network})
    stabilised = LycorisNetwork(base, 1.0, 2, 2, network_module="lokr", rs_lora=True, full_matrix=full_matrix)
    restpoint.save(tmp_path / "c", {"model": stabilised})
    with pytest.raises(MismatchError, match="rs_lora is True in the checkpoint"):
        restpoint.open(tmp_path / "c").restore({"model": network})


@pytest.mark.parametrize(
    ("settings", "match"),
    [({"algo": "loha"}, "algo is 'lokr'"), ({"linear_alpha": 2}, "linear_alpha is 1"), ({"factor": 2}, "factor is -1")],
)
def test_other_settings_are_refused_by_name(tmp_path, settings, match):
    finetune_lycoris(tmp_path, 1)
    with pytest.raises(MismatchError, match=match):
        finetune_lycoris(tmp_path, 2, **settings)


def test_one_kind_is_never_restored_as_another(tmp_path):
    base, network = finetune_lycoris(tmp_path / "lokr", 1)
    restpoint.save(tmp_path / "lora", {"model": after_steps(lora())})
    for source, value in (("lokr", lora()), ("lora", network), ("lokr", restpoint.trainable(base)), ("lokr", base)):
        with pytest.raises(MismatchError, match=r"model is .* here, but"):
            restpoint.open(tmp_path / source).restore({"model": value})


def test_the_whole_base_is_bound_and_what_trains_in_it_is_saved(tmp_path):
    base, _ = finetune_lycoris(tmp_path / "a", 2, unfreeze=lambda base: base.block[1].bias.requires_grad_(True))
    fresh = Convolutional()
    network = lycoris(fresh)
    restpoint.open(tmp_path / "a").restore({"model": network})
    assert torch.equal(behaviour(fresh), behaviour(base))
    fresh.block[1].weight.data += 0.01
    with pytest.raises(MismatchError, match=r"another base.*block\.1\.weight"):
        restpoint.open(tmp_path / "a").restore({"model": network})


def test_a_base_that_nobody_froze_or_that_holds_the_network_is_not_saved(tmp_path):
    base = Convolutional().requires_grad_(True)
    base.network = network = lycoris(base)
    after_steps(base, network)
    restpoint.save(tmp_path / "c", {"model": network})
    assert set(restpoint.open(tmp_path / "c").weights()) == set(network.state_dict())


def test_a_base_that_is_in_the_state_too_comes_from_there(tmp_path):
    base, other = Convolutional(), Convolutional(seed=1)
    network = lycoris(base)
    restpoint.save(tmp_path / "c", {"network": network, "model": after_steps(base, network)})
    restpoint.open(tmp_path / "c").restore({"network": lycoris(other), "model": other})
    assert torch.equal(behaviour(other), behaviour(base))


def test_a_network_whose_model_cannot_be_found_is_bound_to_its_layers(tmp_path, said):
    def orphan(seed):
        return lycoris(Convolutional(seed))

    restpoint.save(tmp_path / "c", {"model": orphan(0)})
    assert "only those layers are bound" in said()
    restpoint.open(tmp_path / "c").restore({"model": orphan(0)})
    with pytest.raises(MismatchError, match="another base"):
        restpoint.open(tmp_path / "c").restore({"model": orphan(1)})


@pytest.mark.parametrize("scalar", [False, True])
def test_lycoris_own_file_restores(tmp_path, scalar):
    base, fresh = Convolutional(), Convolutional()
    network = lycoris(base, use_scalar=scalar)
    after_steps(base, network)
    file = tmp_path / "lokr_weights.safetensors"
    network.save_weights(str(file), None, {})
    restpoint.open(file).restore({"model": lycoris(fresh, use_scalar=scalar)})
    torch.testing.assert_close(behaviour(fresh), behaviour(base))
    other = Convolutional()
    with pytest.raises(MismatchError, match="alpha differs"):
        restpoint.open(file).restore({"model": lycoris(other, use_scalar=scalar, linear_alpha=5)})
