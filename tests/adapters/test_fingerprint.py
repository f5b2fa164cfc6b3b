import json

import pytest
import torch
from safetensors.torch import save_file

from restpoint._adapters.fingerprints.base import Base, check_base, check_stored_base, recorded_base
from restpoint._adapters.fingerprints.live import take_fingerprints
from restpoint._adapters.fingerprints.record import stored_fingerprint
from restpoint._errors import DamagedError
from restpoint._format.blobs import blob_at
from restpoint._format.reader import StoredEntry
from restpoint._format.tensorfile import read_tensor_file
from restpoint._stores import store_at
from support import processes
from support.scripts.adapters import sharded_fingerprints

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


def weights(*route):
    torch.manual_seed(0)
    tensors = {
        "embedding.weight": torch.randn(700, 512) * 0.02,
        "conv.weight": torch.randn(8, 4, 3, 3),
        "linear.weight": torch.randn(64, 64) * 0.02,
        "norm.weight": torch.ones(64),
        "wide.weight": torch.randn(2, 3, 20000),
        "temperature": torch.tensor(0.07),
    }
    for dtype in route:
        tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    return tensors


def base_of(tensors, name="org/base", **more):
    record = Base(
        name, fingerprints=take_fingerprints({k: torch.nn.Parameter(t, False) for k, t in tensors.items()}), **more
    )
    return recorded_base(StoredEntry("model", "weights", details=json.loads(json.dumps({"base": record.to_json()}))))


def on_disk(folder, tensors):
    save_file(tensors, folder / "base.safetensors")
    return read_tensor_file(blob_at(store_at(folder), "base.safetensors")).tensors


def outcomes(folder, recorded, given):
    expected = base_of(recorded)
    return {check_base(expected, base_of(given)).outcome, check_stored_base(expected, on_disk(folder, given)).outcome}


ROUTES = [(), (F64,), (BF16,), (F16,), (BF16, F32), (F16, F32)]


@pytest.mark.parametrize("given", ROUTES, ids=str)
@pytest.mark.parametrize("recorded", ROUTES, ids=str)
def test_the_right_base_is_accepted_in_any_precision(tmp_path, recorded, given):
    assert outcomes(tmp_path, weights(*recorded), weights(*given)) == {"passed"}


@pytest.mark.parametrize("route", [(F16, BF16), (BF16, F16)], ids=str)
def test_a_base_that_was_rounded_twice_is_accepted(tmp_path, route):
    assert outcomes(tmp_path, weights(), weights(*route)) == {"passed"}
    assert outcomes(tmp_path, weights(*route), weights()) == {"passed"}


@pytest.mark.parametrize("given", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("recorded", [F32, BF16, F16], ids=str)
def test_a_light_fine_tune_of_one_tensor_is_refused(tmp_path, recorded, given):
    tuned = weights()
    tuned["linear.weight"] += 1e-4 * torch.randn(64, 64)
    assert outcomes(tmp_path, weights(recorded), {name: t.to(given) for name, t in tuned.items()}) == {"failed"}


@pytest.mark.parametrize(("recorded", "given"), [(F32, F32), (F32, BF16), (BF16, F32), (F16, F32), (BF16, BF16)])
@pytest.mark.parametrize("change", ["one value", "swapped rows"])
def test_a_change_that_no_sample_sees_is_refused(tmp_path, recorded, given, change):
    tuned = weights()
    if change == "one value":
        tuned["embedding.weight"][601, 3] *= 1.02
    else:
        tuned["embedding.weight"][[601, 602]] = tuned["embedding.weight"][[602, 601]]
    assert (
        take_fingerprints(tuned)["embedding.weight"].samples == take_fingerprints(weights())["embedding.weight"].samples
    )
    assert outcomes(tmp_path, weights(recorded), {name: t.to(given) for name, t in tuned.items()}) == {"failed"}


@pytest.mark.parametrize("route", [(), (BF16, F32)], ids=str)
def test_in_float32_a_change_below_bfloat16_rounding_is_refused(tmp_path, route):
    tuned = weights(*route)
    tuned["norm.weight"] += 1e-5
    assert outcomes(tmp_path, weights(*route), tuned) == {"failed"}


@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool])
def test_files_and_live_tensors_give_the_same_fingerprints(tmp_path, dtype):
    tensors = {name: (t * 9).abs().to(dtype) for name, t in weights().items()} | {"empty": torch.empty(0, 3)}
    live = take_fingerprints(tensors)
    for name, stored in on_disk(tmp_path, tensors).items():
        assert stored_fingerprint(stored).to_row()[:4] == live[name].to_row()[:4]


def test_fingerprints_are_part_of_the_format():
    tensor = torch.arange(6000, dtype=F32).reshape(30, 200) / 7
    assert take_fingerprints({"w": tensor})["w"].to_row()[3] == "27b4a745 7a9767ce c1d56f55"
    assert take_fingerprints({"w": tensor.T.contiguous().T}) == take_fingerprints({"w": tensor})


def test_files_may_name_tensors_otherwise(tmp_path):
    live = {f"model.{name}": tensor for name, tensor in weights().items()}
    files = weights() | {"surplus.mask": torch.ones(3, 3)}
    files["old_name.kernel"] = files.pop("linear.weight")
    assert check_stored_base(base_of(live), on_disk(tmp_path, files)).outcome == "passed"
    files["old_name.kernel"] += 0.01
    assert check_stored_base(base_of(live), on_disk(tmp_path, files)).outcome == "failed"
    files["old_name.kernel"] = files["old_name.kernel"].reshape(2, 32, 64)
    check = check_stored_base(base_of(live), on_disk(tmp_path, files))
    assert check.outcome == "not checked"
    assert "model.linear.weight" in check.detail


def test_a_quantised_base_is_not_checked_but_its_floats_still_are():
    packed = weights() | {"linear.weight": torch.zeros(2048, 1, dtype=torch.uint8)}
    check = check_base(base_of(weights()), base_of(packed, quantised=True))
    assert check.outcome == "not checked"
    assert "quantised" in check.detail
    packed["norm.weight"] += 0.1
    assert check_base(base_of(weights()), base_of(packed, quantised=True)).outcome == "failed"


def test_the_name_decides_where_no_content_can():
    floats, packed = {"a.weight": torch.randn(4, 4)}, {"a.weight": torch.zeros(8, 1, dtype=torch.uint8)}
    expected = base_of(floats, revision="aaa")
    assert check_base(expected, base_of(packed, quantised=True)).outcome == "not checked"
    assert check_base(expected, base_of(packed, "org/other", quantised=True)).outcome == "failed"
    assert check_base(expected, base_of(packed, revision="bbb", quantised=True)).outcome == "failed"
    assert check_base(expected, base_of(floats, "a/local/copy")).outcome == "passed"


@pytest.mark.parametrize("row", [["F32", [2], "", "0 0 0", 0], ["X", [], "", "", 0], ["F32"], 3])
def test_a_malformed_record_is_damage(row):
    with pytest.raises(DamagedError, match="record of the base"):
        recorded_base(StoredEntry("model", "weights", details={"base": {"tensors": {"w": row}}}))


def test_fingerprints_do_not_depend_on_sharding(tmp_path):
    ranks = [processes.start(sharded_fingerprints, rank, 3, tmp_path) for rank in range(3)]
    assert [processes.finish(rank) for rank in ranks] == [0, 0, 0]
