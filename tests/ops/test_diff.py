"""`diff` within one format and across formats."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import restpoint
from restpoint._foreign.locate import open_reader
from restpoint._ops import diff as diffs
from restpoint._ops.diff import diff
from support import foreign as made
from support.checks import WRITERS, of_tensors, written
from support.foreign import Net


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
    monkeypatch.setattr(diffs, "_TILE", 4096)
    monkeypatch.setattr(diffs, "_BATCH", 10_000)
    a, b = torch.randn(70, 90).bfloat16(), torch.randn(90, 70).bfloat16().t()
    old, new, advanced = of_tensors(tmp_path / "a", w=a), of_tensors(tmp_path / "b", w=b), []
    totals = []

    def progress(label, total):
        totals.append(total)
        return nullcontext(advanced.append)

    (change,) = diff(old, new, progress=progress).changed
    moved = b.double() - a.double()
    assert [change.largest, change.relative] == pytest.approx(
        [moved.abs().max().item(), (moved.norm() / a.double().norm()).item()], 1e-5
    )
    assert [sum(advanced)] == totals == [4 * a.numel()]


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
