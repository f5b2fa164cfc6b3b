"""Which checkpoint a path leads to."""

import pytest
import torch

import restpoint
from restpoint import DamagedError, NotFoundError
from restpoint._foreign.locate import open_reader
from support import foreign as made
from support.checks import opened
from support.comparing import assert_holds
from support.files import flip_bit
from support.foreign import Net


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
    flip_bit(folder / "restpoint.json", 200)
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


def test_paths_with_spaces_accents_a_tilde_or_a_slash(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    made.save_accelerate(tmp_path / "modèle no 1" / "checkpoint-5", *made.training_state().values())
    for path in ("~/modèle no 1/", "~/modèle no 1/checkpoint-5/", "~/modèle no 1/checkpoint-5/optimizer.bin"):
        assert open_reader(path).step == 5


def test_files_are_ordered_by_number_and_never_by_a_guess(tmp_path):
    for name in ("epoch_9.pt", "epoch_10.pt"):
        torch.save(Net().state_dict(), tmp_path / name)
    reader = opened(tmp_path, "torch")
    assert reader.name == "epoch_10.pt"
    (tmp_path / "epoch_9.pt").rename(tmp_path / "generator.pt")
    (tmp_path / "epoch_10.pt").rename(tmp_path / "critic.pt")
    with pytest.raises(NotFoundError, match=r"Nothing says which.*critic.pt, generator.pt"):
        open_reader(tmp_path)
