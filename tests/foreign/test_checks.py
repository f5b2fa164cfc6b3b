"""verify and diff, on our checkpoints and on others'."""

import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import restpoint
from restpoint import DamagedError, NotFoundError, StorageError
from restpoint._foreign.locate import find, name_of, open_reader
from restpoint._ops import diff as diffs
from restpoint._ops.diff import bytes_to_diff, diff
from restpoint._ops.verify import bytes_to_verify, is_whole, verify, verify_run
from restpoint._stores import LocalStore
from support import reader_fixtures as made
from support.reader_fixtures import Net, assert_holds, failures, outcomes

WRITERS = {
    "ours": lambda path, model: restpoint.save(path, {"model": model}),
    "safetensors": lambda path, model: save_file({k: t.clone() for k, t in model.state_dict().items()}, path),
    "zip": lambda path, model: torch.save({"state_dict": model.state_dict()}, path),
    "legacy": lambda path, model: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "dcp": lambda path, model: made.save_dcp(path, {"model": model.state_dict()}),
}


def written(path, model, kind="zip"):
    WRITERS[kind](path, model)
    return open_reader(path)


def of_tensors(path, **tensors):
    torch.save({"model": tensors}, path)
    return open_reader(path)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_flipped_bit_fails_or_is_said_to_be_beyond_the_format(tmp_path, kind):
    model = Net()
    file = next(iter(written(tmp_path / "a", model, kind).weight_set().tensors.values())).chunks[0].blob
    made.flip_in(type(tmp_path)(str(file)), model.body[0].weight)
    checks = verify(open_reader(tmp_path / "a"))
    if kind in ("safetensors", "legacy"):
        assert outcomes(checks)["checksums"] == "not checked"
    else:
        assert file.key in failures(checks)


def test_crcs_cover_members_of_many_blocks(tmp_path):
    big = torch.arange(3_000_001, dtype=torch.int32)
    assert outcomes(verify(of_tensors(tmp_path / "a", w=big[:5])))["zip CRCs"] == "passed"
    made.flip(tmp_path / "a", 9_000_000)
    assert "fails the zip CRC of a/data/0" in failures(verify(open_reader(tmp_path / "a")))


def test_a_zip_without_crcs_is_not_called_damaged_or_checked(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        reader = written(tmp_path / "a", Net())
    finally:
        torch.serialization.set_crc32_options(True)
    assert outcomes(verify(reader)) == {"files": "passed", "checksums": "not checked", "finite values": "passed"}


@pytest.mark.parametrize("kind", WRITERS)
def test_nan_and_inf_are_named_and_masks_and_counters_pass(tmp_path, kind):
    model = Net()
    model.register_buffer("causal", torch.full((3, 3), -math.inf).triu(1))
    model.register_buffer("best", torch.tensor(math.inf))
    assert is_whole(verify(written(tmp_path / "good", model, kind)))
    model.body[0].weight.data[1, 1] = math.nan
    model.body[1].bias.data[2] = -math.inf
    found = failures(verify(written(tmp_path / "bad", model, kind)))
    assert found == "NaN in body.0.weight; Inf in body.1.bias"


def test_nan_in_the_optimizer(tmp_path):
    state = made.training_state()
    state["optimizer"].state[state["model"].embed.weight]["exp_avg"][0, 0] = math.nan
    torch.save(
        {name: part.state_dict() for name, part in state.items()} | {"best": torch.tensor(math.inf)}, tmp_path / "a"
    )
    assert failures(verify(open_reader(tmp_path / "a"))) == "NaN in optimizer: state.0.exp_avg"


def test_tensors_that_cannot_be_read_are_neither_passed_nor_equal(tmp_path):
    reader = of_tensors(tmp_path / "a", dense=torch.ones(2), sparse=torch.eye(2).to_sparse())
    assert outcomes(verify(reader))["other tensors"] == "not checked"
    result = diff(reader, reader)
    assert (result.equal, result.uncompared) == (False, ["sparse"])


class Counting(LocalStore):
    def read_into(self, key, start, buffer):
        self.counts.append(len(buffer))
        return super().read_into(key, start, buffer)


@pytest.mark.parametrize("kind", WRITERS)
def test_verify_reads_each_byte_once_and_reports_its_progress(tmp_path, kind):
    written(tmp_path / "a", nn.Sequential(nn.Linear(1500, 1500), nn.Linear(999, 999)), kind)
    store = Counting(str(tmp_path / "a"))
    store.counts, advanced = [], []
    reader = open_reader(store)
    store.counts.clear()
    assert is_whole(verify(reader, advance=advanced.append))
    assert 13e6 * 0.99 < sum(store.counts) < 13e6 * 1.02
    assert sum(advanced) == bytes_to_verify(reader)


def test_an_outage_is_not_damage(tmp_path, monkeypatch):
    reader = written(tmp_path / "a", Net())

    def refuse(*arguments):
        raise StorageError("timed out")

    monkeypatch.setattr(LocalStore, "read_into", refuse)
    with pytest.raises(StorageError):
        verify(reader)


@pytest.fixture
def our_run(tmp_path):
    state = made.training_state() | {"ema": Net(1)}
    with restpoint.Run(tmp_path, state, every=1, progress=False) as run:
        for step in run.steps(3):
            made.train(state["model"], state["optimizer"])
            run.log(loss=[0.5, 0.4, math.nan][step - 1])
    return state


def test_every_file_of_ours_is_checked(tmp_path, our_run):
    for key in open_reader(tmp_path).files:
        made.flip(tmp_path / "checkpoint-3" / key, -1)
        verdict = verify_run(find(tmp_path))
        assert key in failures(verdict.results[-1][1])
        assert (name_of(verdict.newest_whole), verdict.whole) == ("checkpoint-2", False)
        made.flip(tmp_path / "checkpoint-3" / key, -1)
    assert verify_run(find(tmp_path)).whole


def test_paths_into_a_run_of_ours(tmp_path, our_run):
    assert [open_reader(tmp_path, step=step).step for step in (None, "latest", 1, "lowest:loss")] == [3, 3, 1, 2]
    assert open_reader(tmp_path / "metrics.jsonl").step == 3
    for file in (tmp_path / "checkpoint-2").rglob("*"):
        assert open_reader(file).location == str(tmp_path / "checkpoint-2")
    for path in ("ema", "ema/model.safetensors"):
        assert_holds(open_reader(tmp_path / "checkpoint-3" / path).weight_set(), our_run["ema"].state_dict())
    with pytest.raises(ValueError, match="lowest:METRIC"):
        open_reader(tmp_path, step="best")


@pytest.mark.parametrize("path", ["", "model.safetensors", "ema", "ema/model.safetensors"])
def test_ours_is_never_opened_as_a_plain_folder_of_weights(tmp_path, our_run, path):
    folder = tmp_path / "checkpoint-3"
    made.flip(folder / "restpoint.json", 200)
    with pytest.raises(DamagedError, match=r"restpoint\.json"):
        open_reader(folder / path)
    (folder / "restpoint.json").rename(folder / "restpoint.unfinished.json")
    with pytest.raises(NotFoundError, match="did not finish"):
        open_reader(folder / path)


def test_a_folder_that_lost_its_manifest_is_not_the_runs_checkpoint(tmp_path, our_run):
    for manifest in tmp_path.glob("*/restpoint.json"):
        manifest.unlink()
    assert restpoint.checkpoints(tmp_path) == []
    with pytest.raises(NotFoundError, match="no finished checkpoint"):
        open_reader(tmp_path)


@pytest.mark.parametrize("kind", WRITERS)
def test_equal_weights_are_equal_across_formats(tmp_path, kind):
    result = diff(written(tmp_path / "a", Net(), "ours"), written(tmp_path / "b", Net(), kind))
    assert result.equal
    assert len(result.unchanged) == len(Net().state_dict())


def test_diff_shows_what_stayed_frozen_and_what_moved_most(tmp_path):
    model = Net()
    old = written(tmp_path / "a", model, "dcp")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.body[0].weight.data *= 1.01
    model.body[3].weight.data[0, 0] += 2
    result = diff(old, written(tmp_path / "b", model))
    assert [(change.name, change.differing) for change in result.changed] == [
        ("body.3.weight", 1),
        ("body.0.weight", 36),
    ]
    assert result.changed[0].largest == pytest.approx(2)
    assert result.changed[1].relative == pytest.approx(0.01, rel=1e-4)
    first, second, *rest = result.modules()
    assert (first.name, first.tensors, first.changed, second.name) == ("body.3", 2, 1, "body.0")
    assert first.relative == pytest.approx(2 / math.hypot(before["body.3.weight"].norm(), before["body.3.bias"].norm()))
    assert {module.name for module in rest if not module.changed} == {"embed", "out", "body.1"}
    assert result.modules(1)[0].name == "body"


def test_added_removed_reshaped_and_retyped(tmp_path):
    old = of_tensors(tmp_path / "a", gone=torch.ones(1), grown=torch.ones(2), cast=torch.ones(3))
    new = of_tensors(tmp_path / "b", fresh=torch.ones(1), grown=torch.ones(4), cast=torch.ones(3).bfloat16())
    result = diff(old, new)
    assert (result.added, result.removed, result.reshaped) == (["fresh"], ["gone"], {"grown": ((2,), (4,))})
    assert (result.retyped, result.changed, result.equal) == ({"cast": ("float32", "bfloat16")}, [], False)


@pytest.mark.parametrize(
    ("old", "new", "largest"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.5], 0.5),
        ([1.0], [math.nan], math.inf),
        ([0.0, 3e38], [0.0, -3e38], pytest.approx(6e38)),
        ([2**60], [2**60 + 1], 0.0),
        ([True], [False], 1.0),
        ([1j], [4 + 4j], 5.0),
    ],
)
def test_the_least_change_is_a_difference(tmp_path, old, new, largest):
    result = diff(of_tensors(tmp_path / "a", w=torch.tensor(old)), of_tensors(tmp_path / "b", w=torch.tensor(new)))
    assert [(change.differing, change.largest) for change in result.changed] == [(1, largest)]


def test_diff_adds_up_a_tensor_that_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(diffs, "_SLAB", 4096)
    monkeypatch.setattr(diffs, "_BATCH", 10_000)
    a, b = torch.randn(70, 90).bfloat16(), torch.randn(90, 70).bfloat16().t()
    old, new, advanced = of_tensors(tmp_path / "a", w=a), of_tensors(tmp_path / "b", w=b), []
    (change,) = diff(old, new, advance=advanced.append).changed
    moved = b.double() - a.double()
    assert [change.largest, change.relative] == pytest.approx(
        [moved.abs().max().item(), (moved.norm() / a.double().norm()).item()], 1e-5
    )
    assert sum(advanced) == bytes_to_diff(old, new) == 4 * a.numel()


def test_diff_of_several_sets(tmp_path):
    for name, seed in (("a", 1), ("b", 2)):
        restpoint.save(tmp_path / name, {"model": Net(), "ema": Net(seed)})
    old, new = open_reader(tmp_path / "a"), open_reader(tmp_path / "b")
    assert {change.name.partition(".")[0] for change in diff(old, new).changed} == {"ema"}
    assert diff(old, new, weights="model").equal
    assert not diff(old, old, weights="model", new_weights="ema").equal
    assert diff(old, written(tmp_path / "c", Net(1)), weights="ema").equal
    assert "also has ema" in diff(old, written(tmp_path / "d", Net())).notes[0]


def test_a_tied_copy_that_one_tool_leaves_out_is_no_difference(tmp_path):
    model = made.tiny_gpt()
    model.save_pretrained(tmp_path / "hub")
    assert diff(written(tmp_path / "a", model), open_reader(tmp_path / "hub")).equal
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    assert diff(written(tmp_path / "b", model), open_reader(tmp_path / "hub")).removed == ["lm_head.weight"]


def test_the_commands_read_every_format_without_torch(tmp_path):
    for kind in WRITERS:
        written(tmp_path / kind, Net(), kind)
    script = """if True:
        import contextlib, sys
        from restpoint._cli import main
        for path in sys.argv[1:]:
            for command in (["ls", path], ["show", path], ["verify", path], ["diff", path, sys.argv[1]]):
                try:
                    main(command)
                except SystemExit as exit:
                    assert not exit.code, command
        assert "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script, *WRITERS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
