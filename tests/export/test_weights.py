"""The exported weights: averages, types, shards and damage."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import restpoint
from support import models
from support.cli import cli
from support.comparing import assert_same_weights
from support.exports import export, provenance
from support.files import flip_bit, read_files, read_json, tensors_in
from support.models import loaded, saved


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_ema_is_the_default_and_only_a_leading_prefix_changes(tmp_path, out):
    state = {
        f"{top}.{name}": torch.full((2, 2), value)
        for top, value in (("net", 1.0), ("net_ema", 2.0))
        for name in ("controlnet.w", "net_ema.w")
    }
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    done = cli("export", tmp_path / "dcp", out, "--rename", "net_ema.=model.net.")
    assert done.code == 0
    assert "EMA" in done.out
    assert provenance(out)["source"]["ema"] is True
    assert_same_weights(
        tensors_in(out), {f"model.net.{n}": torch.full((2, 2), 2.0) for n in ("controlnet.w", "net_ema.w")}
    )
    export(tmp_path / "dcp", tmp_path / "raw", weights="net")
    assert tensors_in(tmp_path / "raw")["controlnet.w"][0, 0] == 1
    assert cli("export", tmp_path / "dcp", tmp_path / "x", "--weights", "nope").code == 2
    assert (
        "no tensor's name starts with 'w.'" in cli("export", tmp_path / "dcp", tmp_path / "x", "--rename", "w.=v.").err
    )


@pytest.mark.parametrize("kind", ["AveragedModel", "EMAModel", "parameters only"])
def test_each_kind_of_average_ships_under_the_models_names(kind, tmp_path, out):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    wanted = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if kind == "AveragedModel":
        ema = torch.optim.swa_utils.AveragedModel(model)
    elif kind == "EMAModel":
        ema = pytest.importorskip("diffusers").training_utils.EMAModel(model.parameters())
    else:
        ema = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    for parameter in model.parameters():
        parameter.data += 1
    if isinstance(ema, dict):
        saved({"model": model.state_dict(), "model_ema": ema}, tmp_path / "checkpoint")
    else:
        restpoint.save(tmp_path / "checkpoint", {"model": model, "ema": ema})
    export(tmp_path / "checkpoint", out)
    assert_same_weights(tensors_in(out), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_cast_rounds_as_torch_does_and_spares_integers(dtype, tmp_path, out):
    state = {"big": torch.randn(3_000, 3_001), "turned": torch.randn(5, 7).T, "half": torch.randn(9).bfloat16()}
    others = {"count": torch.tensor(70_000), "mask": torch.tensor([True]), "none": torch.ones(0, 3, dtype=dtype)}
    export(saved(state | others, tmp_path / "last.pt"), out, dtype=dtype)
    assert_same_weights(
        tensors_in(out), {name: tensor.to(dtype).contiguous() for name, tensor in state.items()} | others
    )
    assert cli("verify", out).code == 0


def test_the_config_states_the_type_that_shipped(weights_file, base, out):
    export(weights_file, out, base=base, dtype="bf16")
    assert loaded(out).dtype == torch.bfloat16


def test_overflow_is_refused_by_name(tmp_path, out):
    source = saved({"fine": torch.ones(2, 2), "layer.huge": torch.tensor([[1.0, -70_000.0]])}, tmp_path / "last.pt")
    done = cli("export", source, out, "--dtype", "float16")
    assert done.code == 1
    assert "layer.huge" in done.err
    assert "70,000" in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["last.pt"]


def test_weights_that_are_not_finite_are_named_and_recorded(tmp_path, out, said):
    export(saved({"bad": torch.tensor([[float("nan"), float("inf")]])}, tmp_path / "last.pt"), out, dtype="float16")
    assert "NaN or Inf, in bad" in said()
    assert not read_json(out / "restpoint.json")["summary"]["finite"]


def test_shards_load_and_equal_inputs_give_equal_files(weights_file, base, tmp_path, out):
    for folder in (out, tmp_path / "again"):
        assert cli("export", weights_file, folder, "--base", base, "--max-shard-size", "10kB").code == 0
    assert len(list(out.glob("model-*"))) > 2
    assert_same_weights(loaded(out), models.gpt2(seed=1))
    first, second = (read_files(folder) | {"restpoint.json": ""} for folder in (out, tmp_path / "again"))
    assert first == second


def test_a_sharded_source_is_put_together(tmp_path, out):
    from restpoint._export.package import PackagedWeights
    from restpoint._export.stream import tensor_parts
    from restpoint._format.blobs import blob_at
    from restpoint._format.dtypes import DTYPES
    from restpoint._format.tensors import Region, StoredChunk, StoredTensor
    from restpoint._native.stream import StreamWriter
    from restpoint._stores import LocalStore

    whole, store, pieces = torch.randn(2_100, 2_100), LocalStore(str(tmp_path)), []
    for rank, box in enumerate(
        [Region((0, 0), (2_100, 700)), Region((0, 700), (1, 1_400)), Region((1, 700), (2_099, 1_400))]
    ):
        (tmp_path / f"rank{rank}").write_bytes(whole[box.slices].contiguous().numpy().tobytes())
        pieces.append(StoredChunk(box, blob_at(store, f"rank{rank}"), 0))
    weights = PackagedWeights("model.safetensors", {"w": StoredTensor(DTYPES["F32"], (2_100, 2_100), pieces)})
    with StreamWriter(LocalStore(str(out)), lambda count: None) as writer:
        writer.write(weights.key, tensor_parts(weights, ["w"], set()))
    assert torch.equal(load_file(out / weights.key)["w"], whole)


@pytest.mark.parametrize("writer", ["restpoint", "torch"])
def test_a_flipped_bit_in_the_source_never_ships(writer, tmp_path, out):
    model = torch.nn.Linear(200, 200)
    if writer == "torch":
        source = file = saved(model, tmp_path / "last.pt")
    else:
        restpoint.save(source := tmp_path / "checkpoint", {"model": model})
        file = source / "model.safetensors"
    flip_bit(file, file.stat().st_size // 2)
    with pytest.raises(restpoint.DamagedError):
        export(source, out)
    assert not out.exists()


def glm():
    experts = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
    }
    config = transformers.Glm4MoeConfig(**models.text_sizes(), **experts, moe_intermediate_size=8)
    return transformers.Glm4MoeForCausalLM(config)


def t5():
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    )


def mamba():
    """Its config holds an infinity, and it makes some parameters in float32 whatever the dtype."""
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4}
    return transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**sizes, num_hidden_layers=1))


@pytest.mark.parametrize("make", [glm, t5, mamba])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_gives_what_transformers_loads_in_that_dtype(make, dtype, tmp_path, out):
    model = make()
    for tensor in model.state_dict().values():
        tensor += torch.rand_like(tensor)
    stock = models.publish(model, tmp_path / "stock")
    export(stock, out, dtype=dtype, set={"use_cache": True})
    wanted = type(model).from_pretrained(stock, dtype=dtype)
    assert_same_weights(loaded(out), wanted)
    assert {t.dtype for t in tensors_in(out).values()} == {t.dtype for t in wanted.state_dict().values()}


def test_the_dtypes_of_a_base_do_not_round_what_the_model_keeps_in_float32(tmp_path, out):
    stock, model = models.publish(glm().to(torch.bfloat16), tmp_path / "base"), glm()
    bias = model.model.layers[0].mlp.gate.e_score_correction_bias.copy_(torch.tensor([7.001, 7.004, 7.008, 7.012]))
    export(saved(model, tmp_path / "last.pt"), out, base=stock)
    assert torch.equal(loaded(out).model.layers[0].mlp.gate.e_score_correction_bias, bias)


def test_a_model_with_its_own_code_keeps_the_float32_that_it_was_stored_with(tmp_path, out):
    (tmp_path / "config.json").write_text('{"model_type": "mine", "architectures": ["Mine"]}')
    source = saved({"w": torch.ones(4, 4).bfloat16(), "router.bias": torch.ones(4)}, tmp_path / "last.pt")
    export(source, out, config=tmp_path / "config.json", dtype="float16", no_processor=True)
    assert {n: t.dtype for n, t in tensors_in(out).items()} == {"w": torch.float16, "router.bias": torch.float32}


def test_a_child_of_a_module_is_chosen_as_in_a_dcp(tmp_path, out, said):
    children = {name: torch.nn.Sequential(torch.nn.Linear(2, 2)) for name in ("net", "net_ema", "loss")}
    restpoint.save(source := tmp_path / "checkpoint", {"model": torch.nn.ModuleDict(children)})
    for name in ("net", "net_ema", "model.net_ema"):
        export(source, out, weights=name, overwrite=True)
        assert_same_weights(tensors_in(out), children[name.removeprefix("model.")])
        assert provenance(out)["source"]["ema"] is (name != "net")
    assert "(other weights, which need an export of their own): loss." in said()
    export(source, out, weights="net_ema", rename={"net_ema.": "model.net."}, overwrite=True)
    assert tensors_in(out).keys() == {"model.net.0.weight", "model.net.0.bias"}
    assert "model.net, model.net_ema" in cli("export", source, tmp_path / "x", "--weights", "nett").err
    export(source, out, overwrite=True)
    assert len(tensors_in(out)) == 6
    assert "For the average alone, give weights='net_ema'" in said()


def test_a_child_takes_its_config_from_the_base_and_not_from_its_parent(base, tmp_path, out):
    model = models.gpt2(seed=1)
    restpoint.save(tmp_path / "checkpoint", {"model": model})
    stock = models.publish(models.gpt2(head="GPT2Model"), tmp_path / "stock")
    export(tmp_path / "checkpoint", out, weights="transformer", base=stock)
    assert_same_weights(loaded(out), model.transformer)
    wrapper = torch.nn.ModuleDict({"model": model, "value_head": torch.nn.Linear(16, 1)})
    export(saved(wrapper, tmp_path / "last.pt"), out, weights="model.model", base=base, overwrite=True)
    assert_same_weights(loaded(out), model)


def test_a_state_dict_that_was_saved_as_plain_data_is_weights(base, tmp_path, out):
    model, average = loaded(base), models.gpt2(seed=1)
    restpoint.save(tmp_path / "alone", {"average": average.state_dict(), "steps": [1, 2]})
    assert_same_weights(dict(restpoint.open(tmp_path / "alone").weights()), average)
    export(tmp_path / "alone", out, base=base)
    assert_same_weights(loaded(out), average)
    restpoint.save(tmp_path / "beside", {"policy": model, "best": average.state_dict()})
    for name, wanted in ((None, model), ("best", average)):
        export(tmp_path / "beside", out, weights=name, overwrite=True)
        assert_same_weights(loaded(out), wanted)


def test_a_cast_spares_what_diffusers_keeps_in_float32(tmp_path, out):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    stock = models.publish(WanTransformer3DModel(**sizes, num_layers=1), tmp_path / "stock", None)
    export(stock, out, dtype="bfloat16")
    wanted = WanTransformer3DModel.from_pretrained(stock, torch_dtype=torch.bfloat16)
    assert_same_weights(tensors_in(out), wanted)
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {torch.bfloat16, torch.float32}
