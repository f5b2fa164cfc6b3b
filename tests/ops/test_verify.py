"""`verify` on our checkpoints and on other tools'."""

import math

import pytest
import torch
from torch import nn

import restpoint
from restpoint import CheckpointError, DamagedError, StorageError
from restpoint._foreign.locate import open_reader
from restpoint._ops.diff import diff
from restpoint._ops.verify import verify as verify_location
from restpoint._ops.verify.checks import bytes_to_verify
from restpoint._stores import LocalStore
from support import foreign as made
from support.checks import WRITERS, failures, is_whole, of_tensors, outcomes, verify, written
from support.files import flip_bit, flip_tensor_bit
from support.foreign import Net
from support.runs import small_model


@pytest.mark.parametrize("kind", WRITERS)
def test_a_flipped_bit_fails_or_is_said_to_be_beyond_the_format(tmp_path, kind):
    model = Net()
    file = next(iter(written(tmp_path / "a", model, kind).weight_set().tensors.values())).chunks[0].blob
    flip_tensor_bit(type(tmp_path)(str(file)), model.body[0].weight)
    checks = verify(open_reader(tmp_path / "a"))
    if kind in ("safetensors", "legacy"):
        assert outcomes(checks)["checksums"] == "not checked"
    else:
        assert file.key in failures(checks)


def test_crcs_cover_members_of_many_blocks(tmp_path):
    big = torch.arange(3_000_001, dtype=torch.int32)
    assert outcomes(verify(of_tensors(tmp_path / "a", w=big[:5])))["zip CRCs"] == "passed"
    flip_bit(tmp_path / "a", 9_000_000)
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
    assert is_whole(verify(reader, on_progress=advanced.append))
    assert 13e6 * 0.99 < sum(store.counts) < 13e6 * 1.02
    assert sum(advanced) == bytes_to_verify(reader)


def test_an_outage_is_not_damage(tmp_path, monkeypatch):
    reader = written(tmp_path / "a", Net())

    def refuse(*arguments):
        raise StorageError("timed out")

    monkeypatch.setattr(LocalStore, "read_into", refuse)
    with pytest.raises(StorageError):
        verify(reader)


def test_every_file_of_ours_is_checked(tmp_path, our_run):
    for key in open_reader(tmp_path).files:
        flip_bit(tmp_path / "checkpoint-3" / key, -1)
        verdict = verify_location(tmp_path)
        assert key in failures(verdict.checkpoints[-1].checks)
        assert (verdict.chosen.reader.name, verdict.outcome) == ("checkpoint-2", "failed")
        flip_bit(tmp_path / "checkpoint-3" / key, -1)
    assert verify_location(tmp_path).outcome == "passed"


@pytest.fixture
def untrained_lora():
    import peft

    return peft.get_peft_model(small_model(), peft.LoraConfig(r=2, target_modules=["fast"]))


def test_an_untrained_adapter_fails_without_being_called_damaged(tmp_path, untrained_lora):
    with pytest.raises(CheckpointError, match="no effect") as caught:
        restpoint.save(tmp_path / "a", {"model": untrained_lora}).verify()
    assert not isinstance(caught.value, DamagedError)


def test_an_untrained_adapter_with_a_flipped_bit_is_damaged(tmp_path, untrained_lora):
    checkpoint = restpoint.save(tmp_path / "a", {"model": untrained_lora})
    flip_bit(tmp_path / "a/adapter_model.safetensors", -1)
    with pytest.raises(DamagedError, match="checksum"):
        checkpoint.verify()


def test_an_adapter_without_its_config_is_damaged(tmp_path, untrained_lora):
    untrained_lora.save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(DamagedError, match="config is missing"):
        restpoint.open(tmp_path).verify()


def test_nan_in_an_adapter_is_damage_and_its_module_is_named(tmp_path, untrained_lora):
    nn.init.constant_(untrained_lora.base_model.model.fast.lora_B["default"].weight, math.nan)
    with pytest.raises(DamagedError, match=r"(?s)finite values: NaN in .*effect of model: NaN or Inf in fast"):
        restpoint.save(tmp_path / "a", {"model": untrained_lora}).verify()


def test_nan_in_a_whole_model_is_damage(tmp_path):
    model = small_model()
    model.fast.bias[0] = math.nan
    with pytest.raises(DamagedError, match=r"NaN in fast\.bias"):
        restpoint.save(tmp_path / "a", {"model": model}).verify()
