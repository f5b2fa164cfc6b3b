"""A DeepSpeed engine in a Run: exact resumes, and checkpoints that move between stages, sizes and engines."""

from importlib.util import find_spec

import pytest
import torch

import restpoint
from restpoint._format.tensors import StoredTensor
from restpoint._torch.tensors import read_tensor
from support import zero
from support.scripts import with_deepspeed as jobs
from support.scripts.with_deepspeed import assert_same, result, stored

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")

ROUND_ROBIN = "stage 2, round robin"  # DeepSpeed's own getters return other parameters' values under it.
MOVES = [
    ("stage 2, bf16", "stage 3, bf16", 3),
    ("stage 3, sub-groups", "stage 2, bf16", 3),
    ("stage 3", "stage 1", 3),
    ("stage 0", "stage 3", 3),
    ("stage 0, bf16", "stage 1, bf16 with fp32 gradients", 3),
    ("stage 3, offload", "stage 0, bf16", 3),
    ("stage 2, fp16", "stage 3, fp16", 3),
    ("stage 2", "stage 0", 3),
    ("stage 3, bf16", "fsdp", 3),
    ("fsdp", "stage 2, offload", 3),
    ("fsdp", "stage 3", 3),
    ("stage 2, aligned", "plain", 1),
    ("stage 1", "stage 3", 1),
    ("stage 3", "stage 2", 1),
    ("plain", "stage 3, bf16", 1),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module")
def resumed(home):
    work = {setup: (jobs.unbroken_and_resumed, (home / setup, setup), {}) for setup in jobs.SETUPS}
    work |= {setup: (jobs.train, (home / setup / "run", setup, 6), {}) for setup in ("fsdp", "plain")}
    return zero.succeeded(zero.launch(home, 2, jobs.in_turn, work))


@pytest.fixture(scope="module")
def moved(home, resumed):
    def work(size):
        return {
            (old, new): (jobs.train, (home / f"{old} to {new}", new, 8, 2), {"resume_from": home / old / "run"})
            for old, new, ranks in MOVES
            if ranks == size
        }

    return {size: zero.succeeded(zero.launch(home, size, jobs.in_turn, work(size))) for size in (1, 3)}


@pytest.mark.parametrize("setup", jobs.SETUPS)
def test_a_resume_is_bit_for_bit(resumed, setup):
    for unbroken, first, second in result(resumed, setup):
        assert first["losses"] | second["losses"] == unbroken["losses"]
        assert list(second["losses"]) == [4, 5, 6]
        assert_same(second["start"], first["end"])
        assert_same(second["end"], unbroken["end"])
        assert second["counters"] == unbroken["counters"]
        assert first["said"] + second["said"] == ""
        if "fp16" in setup:
            assert (second["counters"]["skipped_steps"], second["counters"]["scale"]) == (3, 2**6)


@pytest.mark.parametrize("setup", jobs.SETUPS)
def test_a_checkpoint_holds_whole_masters_and_moments_by_name(home, resumed, setup):
    (unbroken, _, _), _ = result(resumed, "stage 2" if setup == ROUND_ROBIN else setup)
    if setup == ROUND_ROBIN:  # Only the order in DeepSpeed's buffers differs, and with that some rounding.
        torch.testing.assert_close(stored(home / setup / "run"), unbroken["end"], rtol=1e-4, atol=1e-6)
    else:
        assert_same(stored(home / setup / "run"), unbroken["end"])
    checkpoint = restpoint.open(home / setup / "run")
    checkpoint.verify()
    assert checkpoint.weights()["conv.weight"].dtype == torch.float32
    assert checkpoint._reader.entries.keys() >= {"model", "optimizer", "scheduler"}
    steps = [fields["step"] for fields in checkpoint._reader.entries["optimizer"].value()["state"].values()]
    assert len({id(step) for step in steps if isinstance(step, StoredTensor)}) == len(steps) == 7


@pytest.mark.parametrize(("old", "new", "size"), MOVES)
def test_a_checkpoint_moves_to_another_stage_size_or_engine(home, moved, old, new, size):
    wanted, ranks = stored(home / old / "run"), result(moved[size], (old, new))
    assert len(ranks) == size
    for found in ranks:
        # A frozen layer has no master weights, so it takes the dtype of the model that it goes into.
        frozen = {name: wanted[name].to(found["start"][name].dtype) for name in wanted if name.startswith("frozen")}
        assert_same(found["start"], wanted | frozen)
        assert list(found["losses"]) == [7, 8]
        assert found["counters"] is None or found["counters"]["global_steps"] == 8
    after = restpoint.open(home / f"{old} to {new}")._reader.entries["optimizer"].value()
    if "fp16" not in old:
        # Without ZeRO, DeepSpeed counts an empty step when it starts in 16 bits.
        assert {int(read_tensor(one["step"])) for one in after["state"].values()} == {8 + (old == "stage 0, bf16")}
        assert after["param_groups"][1]["lr"] == pytest.approx(0.05 * 0.9**8)
