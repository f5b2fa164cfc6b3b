import pytest
import torch

import restpoint
from restpoint._adapters.details import details_of
from restpoint._adapters.effect import effects
from restpoint._adapters.entries.trainable import TrainableEntry
from restpoint._foreign.locate import open_reader
from restpoint._format.manifest import MANIFEST, encode_manifest
from support.adapters import after_steps, lora


def saved_with(location, edit):
    """Save a LoRA, and edit its record as another release might have written it."""
    restpoint.save(location, {"model": after_steps(lora())})
    manifest = open_reader(location).manifest
    edit(manifest.contents.entries[0])
    (location / MANIFEST).write_bytes(encode_manifest(manifest))


def test_a_layout_of_a_newer_release_opens_but_is_neither_judged_nor_restored(tmp_path):
    saved_with(tmp_path, lambda record: setattr(record, "layout", "newer"))
    checkpoint = restpoint.open(tmp_path)
    assert len(checkpoint.weights()) == 4
    assert {check.outcome for check in checkpoint.verify()} == {"passed"}
    assert effects(open_reader(tmp_path)) == []
    with pytest.raises(restpoint.MismatchError, match="newer"):
        checkpoint.restore({"model": lora()})


def test_details_of_a_newer_release_are_kept_and_passed_over(tmp_path):
    saved_with(tmp_path, lambda record: record.details.update(newer=[1]))
    entry = open_reader(tmp_path).weight_set()
    assert details_of(entry).to_json() | {"newer": [1]} == entry.details


def test_details_of_the_wrong_type_are_damage(tmp_path):
    saved_with(tmp_path, lambda record: record.details.update(adapters=[1]))
    with pytest.raises(restpoint.DamagedError, match=r"adapters"):
        restpoint.open(tmp_path).restore({"model": lora()})


@pytest.mark.parametrize(("first", "joined"), [("preview", None), ("capture", ["0.weight"])])
def test_only_a_save_counts_as_a_checkpoint_that_lacks_a_later_tensor(first, joined):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
    entry = TrainableEntry("model", restpoint.trainable(model))
    getattr(entry, first)()
    model[0].weight.requires_grad_()
    assert entry.capture().details.get("joined") == joined


def test_a_preview_adds_nothing_to_later_saves():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
    entry = TrainableEntry("model", restpoint.trainable(model))
    entry.capture()
    model[0].weight.requires_grad_()
    assert "0.weight" in entry.preview().tensors
    model[0].weight.requires_grad_(False)
    assert list(entry.capture().tensors) == ["1.weight", "1.bias"]
