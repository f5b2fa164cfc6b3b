"""What `Reader.integrity` checks at each depth, and that a reader's answers do not depend on earlier questions."""

import pytest
import torch

import restpoint
from restpoint import DamagedError
from restpoint._foreign.locate import find, open_reader
from restpoint._format.integrity import Depth
from restpoint._stores import LocalStore
from support import foreign as made
from support.checks import verify
from support.comparing import copy_of_state
from support.files import flip_tensor_bit

WRITERS = {
    "zip": lambda path, state: torch.save(state, path),
    "dcp": made.save_dcp,
}


def state_with_moments():
    generator = torch.Generator().manual_seed(0)
    weight, moment = (torch.randn(300, 300, generator=generator) for _ in range(2))
    return {
        "model": {"weight": weight},
        "optimizer": {"state": {"0": {"exp_avg": moment}}, "param_groups": [{"lr": 1}]},
    }


def data_file(path):
    return path if path.is_file() else next(path.glob("*.distcp"))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_selection_of_tensors_is_checked_apart_from_the_rest_of_its_file(tmp_path, kind):
    state, path = state_with_moments(), tmp_path / "saved"
    WRITERS[kind](path, state)
    flip_tensor_bit(data_file(path), state["optimizer"]["state"]["0"]["exp_avg"])
    reader = open_reader(path)
    weights, moments = (reader.entries[name].tensors.values() for name in ("model", "optimizer"))
    assert reader.integrity(Depth.FILES) == []
    assert [check.outcome for check in reader.integrity(Depth.CHECKSUMS, tensors=weights)] == ["passed"]
    for selection in (moments, None):
        with pytest.raises(DamagedError, match="fails the zip CRC"):
            reader.integrity(Depth.CHECKSUMS, tensors=selection)


def test_weights_pass_beside_an_optimizer_that_cannot_be_opened(tmp_path):
    state = made.training_state()
    made.save_cosmos(tmp_path, 5, state["model"], made.Net(1), state["optimizer"])
    (metadata,) = tmp_path.rglob("optim/.metadata")
    metadata.write_bytes(b"broken")
    reader = open_reader(metadata.parent.parent)
    checks = reader.integrity(Depth.CHECKSUMS, tensors=reader.weight_set("net").tensors.values())
    assert [check.outcome for check in checks] == ["passed"]
    with pytest.raises(DamagedError, match=r"optim/\.metadata"):
        reader.integrity(Depth.FILES)


def test_a_restore_of_weights_checks_the_tensors_in_their_extra_state(tmp_path):
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    model = Scaled(2, 2)
    model.scale = torch.rand(64)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    flip_tensor_bit(tmp_path / "model.pt", model.scale)
    with pytest.raises(DamagedError, match="fails the zip CRC"):
        restpoint.open(tmp_path / "model.pt").restore({"model": model})


@pytest.mark.parametrize("kind", WRITERS)
def test_verify_reads_the_values_once(tmp_path, kind, monkeypatch):
    WRITERS[kind](tmp_path / "saved", state_with_moments())
    reader, lengths, read_into = open_reader(tmp_path / "saved"), [], LocalStore.read_into

    def counted(store, key, start, buffer):
        lengths.append(len(buffer))
        return read_into(store, key, start, buffer)

    monkeypatch.setattr(LocalStore, "read_into", counted)
    monkeypatch.setattr(LocalStore, "lend", None, raising=False)
    assert {"zip CRCs", "finite values"} <= {check.name for check in verify(reader) if check.outcome == "passed"}
    size = sum(blob.size for blob in reader.files.values())
    assert size <= sum(lengths) < 1.2 * size


def test_the_files_of_a_checkpoint_do_not_depend_on_what_was_asked_before(tmp_path):
    state = made.training_state()
    made.save_accelerate(tmp_path, *state.values())
    torch.save(copy_of_state(state), tmp_path / "unrelated.pt")
    expected = sorted(path.name for path in tmp_path.iterdir() if path.name != "unrelated.pt")
    assert list(find(tmp_path).pick().files) == expected
    reader = find(tmp_path).pick()
    reader.folder.torch_file("unrelated.pt")
    reader.integrity(Depth.CONTENTS)
    assert list(reader.files) == expected
