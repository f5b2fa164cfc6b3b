"""Pipeline stages, ZeroRedundancyOptimizer and FSDP1, and checkpoints that move between them."""

import json
import shutil
from functools import cache

import pytest
import safetensors.torch

import restpoint
from restpoint import CheckpointError, MismatchError
from support.files import flip_bit
from support.scripts import engines
from support.scripts.ranks import launch
from support.versions import FSDP2_ON_CPUS, require

DDP, FSDP1, ZERO = "DistributedDataParallel", "FullyShardedDataParallel", "ZeroRedundancyOptimizer"
SHARED_NAMES, ONE_GROUP = ("rename", True), ("one_group", True)


def succeed(results):
    assert not [result for result in results if isinstance(result, BaseException | int)]
    return results


def joined(results, when):
    """Join what all ranks held. Where several have one name, they must agree."""
    whole = {}
    for name, value in (item for result in results for item in result[when].items()):
        assert whole.setdefault(name, value) == value, name
    return whole


def require_engine(engine, size):
    """Skip what an old torch cannot train on a CPU, with or without restpoint."""
    if engine in ("fsdp2", "fsdp1 bf16") or ("|" in engine and size > len(engine.split("|"))):
        require(*FSDP2_ON_CPUS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Call it for the folder of an engine's run, and each rank's results without and with a resume."""

    @cache
    def run(engine, size, *options):
        require_engine(engine, size)
        folder = tmp_path_factory.mktemp("engine")
        results = succeed(launch(folder, size, engines.train_and_resume, folder, engine, **dict(options)))
        return folder / "unbroken", *zip(*results, strict=True)

    return run


@pytest.mark.parametrize(
    ("engine", "in_use", "options"),
    [
        ("01|23", ("FSDPStack", "AdamW", 2, 2, 4), ()),
        ("01|23", ("Stack", "AdamW", 1, 2, 2), ()),
        ("zero", (DDP, ZERO, 1, 4, 2), ()),
        ("zero buckets", (DDP, ZERO, 1, 4, 2), ()),
        ("fsdp1", (FSDP1, "AdamW", 1, 4, 3), [ONE_GROUP]),
        ("fsdp1 orig", (FSDP1, "AdamW", 1, 4, 3), ()),
        ("fsdp1 grad_op", (FSDP1, "AdamW", 1, 4, 2), ()),
        ("fsdp1 no_shard", (FSDP1, "AdamW", 1, 4, 2), [ONE_GROUP]),
        ("fsdp1 hybrid", (FSDP1, "AdamW", 1, 4, 4), ()),
        ("fsdp1 bf16", (FSDP1, "AdamW", 1, 4, 2), [ONE_GROUP]),
    ],
)
def test_a_resume_is_exact_and_the_checkpoint_is_the_whole_model(trained, tmp_path, engine, in_use, options):
    folder, unbroken, resumed = trained(engine, in_use[-1], *options)
    assert {result["engine"] for result in (*unbroken, *resumed)} == {in_use}
    assert [(result["start"], result["end"]) for result in resumed] == [(2, result["end"]) for result in unbroken]
    checkpoint, end = restpoint.open(folder), joined(unbroken, "end")
    checkpoint.verify()
    checkpoint.export(tmp_path / "export")
    exported = safetensors.torch.load_file(tmp_path / "export/model.safetensors")
    names = [name for name in engines.Stack(True).state_dict() if "_extra_state" not in name]
    assert {name: tensor.float().tolist() for name, tensor in exported.items()} == {name: end[name] for name in names}


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (("01|23", 4), ("0|12|3", 3), ()),
        (("01|23", 4), ("plain", 1), ()),
        (("01|23", 2), ("0|123", 2), ()),
        (("01|23", 2), ("zero", 2), ()),
        (("zero", 2), ("zero", 3), ()),
        (("zero", 2), ("fsdp2", 2), ()),
        (("fsdp2", 2), ("012|3", 4), ()),
        (("fsdp2", 2), ("fsdp1 orig", 3), ()),
        (("fsdp1 orig", 3), ("fsdp1 orig", 2), ()),
        (("fsdp1 orig", 3), ("plain", 1), ()),
        (("fsdp1", 3), ("fsdp1 orig", 2), [ONE_GROUP]),
        (("fsdp1", 3), ("fsdp1", 2), [ONE_GROUP]),
        (("fsdp1", 3), ("fsdp2", 2), [ONE_GROUP]),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_weights_and_moments_move_exactly_to_another_layout(trained, tmp_path, before, after, options):
    require_engine(*after)
    folder, unbroken, _ = trained(*before, *options)
    options = {"seed": 7, "resume_from": folder, **dict(options)}
    moved = succeed(launch(tmp_path, after[1], engines.train, tmp_path / "run", after[0], 5, **options))
    assert joined(moved, "entered") == joined(unbroken, "end")
    steps = {value for name, value in joined(moved, "end").items() if name.endswith(" step")}
    assert steps == {5}


@pytest.mark.parametrize(("engine", "size"), [("01|23", 4), ("0|123", 2)])
def test_stages_that_share_names_resume_as_they_were_and_are_no_model(trained, tmp_path, engine, size):
    folder, unbroken, resumed = trained(engine, size, SHARED_NAMES)
    assert [result["end"] for result in resumed] == [result["end"] for result in unbroken]
    assert unbroken[0]["end"]["layers.0.up.bias"] != unbroken[-1]["end"]["layers.0.up.bias"]
    checkpoint = restpoint.open(folder)
    checkpoint.verify()
    assert json.loads((folder / "checkpoint-4/restpoint.json").read_text())["version"] == 2
    for use in (checkpoint.weights, lambda: checkpoint.export(tmp_path / "export")):
        with pytest.raises(CheckpointError, match="no one rank's are the whole model"):
            use()
    for other, ranks in (("plain", 1), ("01|23", 2), ("01|23|01|23", 4)):
        for error in launch(
            tmp_path, ranks, engines.train, tmp_path / other, other, 5, rename=True, resume_from=folder
        ):
            assert isinstance(error, MismatchError)
            assert "split as it was" in str(error) or "laid out in another way" in str(error)


def test_a_layer_that_no_stage_takes_is_a_mismatch_unless_it_is_skipped(trained, tmp_path):
    folder, unbroken, _ = trained("01|23", 2)
    for error in launch(tmp_path, 2, engines.train, tmp_path / "a", "01|3", 5, resume_from=folder):
        assert isinstance(error, MismatchError)
        assert "only in the checkpoint: layers.2." in str(error)
    options = {"seed": 7, "resume_from": folder, "skip": ["model.layers.2.*", "model.layers.3.up.bias"]}
    entered = joined(succeed(launch(tmp_path, 2, engines.train, tmp_path / "b", "01|3", 5, **options)), "entered")
    assert [name for name, value in entered.items() if value != joined(unbroken, "end")[name]] == ["layers.3.up.bias"]


@pytest.mark.parametrize(("engine", "size"), [("01|23", 2), ("zero", 2), ("fsdp1 orig", 3)])
def test_a_restore_outside_a_run_gives_each_rank_its_part(trained, tmp_path, engine, size):
    folder, unbroken, _ = trained(engine, size)
    assert launch(tmp_path, size, engines.restore_alone, folder, engine) == [result["end"] for result in unbroken]


@pytest.mark.parametrize(
    ("engine", "size", "file"),
    [
        ("01|23", 4, "model.rank-00003.safetensors"),
        ("zero", 2, "state/rank-00001.json"),
        ("fsdp1 orig", 3, "state/rank-00002.safetensors"),
    ],
)
def test_damage_in_one_ranks_part_fails_verify_and_sends_all_back(trained, tmp_path, engine, size, file):
    folder, unbroken, _ = trained(engine, size)
    run = shutil.copytree(folder, tmp_path / "run")
    flip_bit(run / "checkpoint-4" / file)
    with pytest.raises(restpoint.DamagedError):
        restpoint.open(run / "checkpoint-4").verify()
    again = succeed(launch(tmp_path, size, engines.train, run, engine, 4, seed=7))
    assert [(result["start"], result["end"]) for result in again] == [(2, result["end"]) for result in unbroken]


@pytest.mark.parametrize(
    ("engine", "size", "what", "cause"),
    [
        ("01|23", 2, "dies in save", "Rank 1 gave no sign of life"),
        ("zero", 2, "disk fills", "the disk is full"),
        ("fsdp1 orig", 3, "disk fills", "the disk is full"),
    ],
)
def test_nothing_is_committed_without_one_ranks_part(trained, tmp_path, engine, size, what, cause):
    options = {"event": (1, 4, what), "timeout": "3s" if what == "dies in save" else "1m"}
    assert cause in str(launch(tmp_path, size, engines.train, tmp_path / "run", engine, 4, **options)[0])
    again = succeed(launch(tmp_path, size, engines.train, tmp_path / "run", engine, 4, seed=7))
    unbroken = trained(engine, size)[1]
    assert [(result["start"], result["end"]) for result in again] == [(2, result["end"]) for result in unbroken]


@pytest.mark.parametrize("rename", [False, True])
def test_a_weights_only_checkpoint_keeps_every_stage(tmp_path, rename):
    options = {"keep": restpoint.Keep(2, full=1), "rename": rename}
    first = succeed(launch(tmp_path, 2, engines.train, tmp_path / "run", "01|23", 2, **options))
    succeed(launch(tmp_path, 2, engines.train, tmp_path / "run", "01|23", 4, **options))
    stripped = tmp_path / "run/checkpoint-2"
    assert not (stripped / "state").exists()
    options = {"seed": 7, "rename": rename, "init": stripped}
    for saved, now in zip(
        first, succeed(launch(tmp_path, 2, engines.train, tmp_path / "b", "01|23", 0, **options)), strict=True
    ):
        weights = {name: value for name, value in saved["end"].items() if " " not in name}
        assert now["entered"] == weights | {"rate": 0.01}


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp1 grad_op"])
def test_fsdp1_does_not_keep_the_weights_that_it_had_gathered_before_a_restore(trained, tmp_path, engine):
    for fresh, used in succeed(launch(tmp_path, 2, engines.evaluate_then_restore, trained("zero", 2)[0], engine)):
        assert fresh == used
