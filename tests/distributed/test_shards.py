"""Sharded tensors that are not FSDP2's, and ranks that hold different values under the same names."""

import shutil
from contextlib import nullcontext

import pytest
import torch

import restpoint
from restpoint import CheckpointError, MismatchError
from restpoint._format.manifest import encode_manifest
from restpoint._format.tensors import Region
from restpoint._native import folders
from restpoint._torch.shards import GlobalTensor
from support.runs import steps
from support.scripts import shards
from support.scripts.ranks import launch


@pytest.mark.parametrize("layout", ["two", "shared centre"])
def test_an_engines_irregular_parts_are_restored_on_one_rank_and_on_three(tmp_path, layout):
    saved = tmp_path / "saved"
    assert launch(tmp_path, 2, shards.save_toy, saved, layout) == [None, None]
    checkpoint = restpoint.open(saved)
    checkpoint.verify()
    assert torch.equal(checkpoint.weights()["weight"], shards.WHOLE["weight"])
    for size, other in ((1, "one"), (3, "three")):
        expected = [
            [
                (name, region, whole[Region(*region).slices].tolist())
                for name, whole in shards.WHOLE.items()
                for region in held
            ]
            for held in shards.REGIONS[other]
        ]
        assert launch(tmp_path, size, shards.restore_toy, saved, other) == expected


@pytest.mark.parametrize(
    ("size", "layout", "cause"),
    [(2, "gap", "do not add up"), (1, "nothing", "do not add up"), (2, "shared centre", "their values differ")],
)
def test_parts_that_make_no_single_tensor_are_refused_on_every_rank(tmp_path, size, layout, cause):
    for error in launch(tmp_path, size, shards.save_toy, tmp_path / "saved", layout, diverge=True):
        assert isinstance(error, CheckpointError)
        assert cause in str(error)
    assert not (tmp_path / "saved/restpoint.json").exists()


@pytest.mark.parametrize(
    ("offsets", "part"),
    [((3,), torch.zeros(2)), ((0,), torch.zeros(3)), ((0,), torch.zeros(2).half()), ((0, 0), torch.zeros(2))],
    ids=["outside", "shape", "dtype", "axes"],
)
def test_a_part_that_does_not_fit_its_region_is_refused(offsets, part):
    with pytest.raises(ValueError, match="cannot be the part"):
        GlobalTensor((4,), torch.float32, [(Region(offsets, (2,)), part)])


def test_replicas_on_submeshes_resume(tmp_path):
    trained = launch(tmp_path, 4, shards.on_submesh, tmp_path / "run")
    resumed = launch(tmp_path, 4, shards.on_submesh, tmp_path / "run")
    assert steps(tmp_path / "run") == [1, 2, 3]
    assert [entering for entering, _ in resumed] == [end for _, end in trained]


@pytest.mark.parametrize(("outer", "differ_from", "whole"), [("x", 0, []), ("x", 3, [1, 2]), ("pp", None, [])])
def test_stages_with_the_same_names_are_no_model_as_soon_as_they_differ(tmp_path, outer, differ_from, whole):
    options = {"outer": outer, "differ_from": differ_from}
    trained = launch(tmp_path, 2, shards.on_submesh, tmp_path / "run", **options)
    resumed = launch(tmp_path, 2, shards.on_submesh, tmp_path / "run", **options)
    assert [entering for entering, _ in resumed] == [end for _, end in trained]
    for checkpoint in restpoint.checkpoints(tmp_path / "run"):
        refused = pytest.raises(CheckpointError, match="no one rank's are the whole model")
        with nullcontext() if checkpoint.step in whole else refused:
            checkpoint.weights()
    assert steps(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize("drift", [False, True])
def test_declared_replicas_that_drift_apart_are_reported_once(tmp_path, drift):
    first, second = launch(tmp_path, 2, shards.train_replicated, tmp_path / "run", drift)
    assert ["will not be bit for bit" in warning for warning in first] == [True] * drift
    assert second == []
    assert steps(tmp_path / "run") == [1, 2, 3]


@pytest.mark.parametrize("how", ["max_norm", "hook", "local steps", "averaged", "stages"])
def test_ddp_is_not_trusted_for_what_it_does_not_keep_equal(tmp_path, said, how):
    assert launch(tmp_path, 2, shards.resume_under_ddp, tmp_path / "saved", how) == [True, True]
    if how == "stages":
        with pytest.raises(CheckpointError, match="no one rank's are the whole model"):
            restpoint.open(tmp_path / "saved").weights()
    else:
        assert list(restpoint.open(tmp_path / "saved").weights()) == ["weight"]
        assert ("drifted apart" in said()) == (how != "averaged")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    assert launch(folder, 2, shards.train_experts, folder / "run") == [None, None]
    return folder / "run"


def test_stripping_keeps_each_ranks_own_parameters(tmp_path, experts):
    best = experts / "checkpoint-1"
    assert not (best / "state").exists()
    restpoint.open(best).verify()
    assert launch(tmp_path, 2, shards.restore_expert, best) == [(1, 1, []), (101, 101, [])]


def test_rank_0s_parameters_are_never_taken_for_the_model_silently(tmp_path, experts):
    best = experts / "checkpoint-1"
    [(value, _, warnings)] = launch(tmp_path, 1, shards.restore_expert, best)
    assert value == 1
    assert "not the whole model" in "".join(warnings)
    for use in (restpoint.open(best).weights, lambda: restpoint.open(best).export(tmp_path / "export")):
        with pytest.raises(CheckpointError, match="no one rank's are the whole model"):
            use()
    assert not (tmp_path / "export").exists()


def test_stripping_keeps_each_ranks_own_buffers_and_an_export_ships_rank_0s(tmp_path):
    assert launch(tmp_path, 2, shards.strip_and_restore_buffers, tmp_path / "run") == [1, 101]
    best = restpoint.open(tmp_path / "run", step=1)
    assert not (tmp_path / "run/checkpoint-1/state").exists()
    assert best.weights()["running_mean"].tolist() == [1, 1]
    best.export(tmp_path / "export")
    assert [path.name for path in (tmp_path / "export").rglob("*.safetensors")] == ["model.safetensors"]
    assert not (tmp_path / "export/rank_local").exists()


def test_a_rank_whose_parameters_an_earlier_release_stripped_is_refused(tmp_path, experts):
    copy = shutil.copytree(experts / "checkpoint-3", tmp_path / "checkpoint-3")
    reader = restpoint.open(copy)._reader
    manifest = reader.manifest
    for file in manifest.contents.files:
        file.state |= "rank-00001" in file.name  # As release 0.1.0 filed them.
    (copy / "restpoint.json").write_bytes(encode_manifest(manifest))
    for key in reader.state_files:
        (copy / key).unlink()
    shutil.copy(experts / "checkpoint-1" / folders.STRIPPED, copy)
    for error in launch(tmp_path, 2, shards.restore_expert, copy):
        assert isinstance(error, MismatchError)
        assert "only rank 0's were kept" in str(error)
