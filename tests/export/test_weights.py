"""The exported weights: averages, types, shards and damage."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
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
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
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
