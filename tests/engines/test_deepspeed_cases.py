"""A Run's options, kills, faults and refusals under DeepSpeed."""

import os
import signal
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import restpoint
from restpoint import CheckpointError, MismatchError
from restpoint._engines.flat_ranges import FlatRange, Fragment
from support import zero
from support.runs import steps
from support.scripts import deepspeed_cases as cases
from support.scripts import with_deepspeed as jobs
from support.scripts.with_deepspeed import assert_same, result

pytestmark = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")

EXACT = {
    "overlap, stage 2": ("stage 2, bf16", {"overlap": True, "every": 2}),
    "overlap, stage 3": ("stage 3, bf16", {"overlap": True, "every": 2}),
    "SGD": ("stage 2", {"kind": partial(torch.optim.SGD, momentum=0.9)}),
    "NAdam": ("stage 3", {"kind": torch.optim.NAdam}),
    "blockwise": ("stage 2", {"kind": cases.Blockwise}),
    "FusedAdam": ("stage 0, bf16", {"kind": cases.fused_adam}),
}
OTHER_ADAMS = {
    "from FusedAdam": (["stage 0, bf16", "plain"], {"first_kind": cases.fused_adam}),
    "to FusedAdam": (["stage 3, bf16", "stage 2, bf16"], {"first_kind": torch.optim.AdamW, "kind": cases.fused_adam}),
}
WARNED = {
    "mid-accumulation": ("stage 2, accumulation", "in the middle of a gradient accumulation"),
    "loaded too late": ("stage 2, bf16", "model.conv.weight"),
    "module": ("stage 2", "only the working copy"),
}
REFUSED = {
    "module": ("stage 3", "without its engine"),
    "optimizer": ("stage 2", "add the engine to the state"),
    "nested": ("stage 2", "give the engine a name of its own"),
    "offloaded": ("stage 2", "reload_states"),
    "experts": ("stage 0", "DeepSpeed's mixture of experts"),
    "pipeline": ("stage 0", "DeepSpeed's pipeline parallelism"),
}
FROM_ITS_OWN = {
    "its own, stage 1": ["stage 1", "stage 1"],
    "its own, stage 2 to 3": ["stage 2, bf16", "stage 3, bf16"],
    "its own, stage 3 to 2, fp16": ["stage 3, fp16", "stage 2, fp16"],
    "its own, stage 0": ["stage 0", "stage 0"],
}
GONE = [("stage 2", "update_lp_params"), ("stage 2", "bit16_groups_flat"), ("stage 3", "sub_group_to_group_id")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture(scope="module")
def done(home):
    work = {name: (jobs.unbroken_and_resumed, [setup], options) for name, (setup, options) in EXACT.items()}
    work |= {
        "names": (cases.under_other_names, [], {}),
        "edit": (cases.with_an_edited_rate, [], {}),
        "init 2": (cases.from_weights_alone, ["stage 2, bf16"], {}),
        "init 3": (cases.from_weights_alone, ["stage 3, bf16"], {}),
        "skip": (cases.then, ["stage 2", "stage 3"], {"skip": ["model.conv.*"]}),
        "grow": (cases.then, ["stage 3", "stage 2"], {"model": partial(jobs.Net, 13), "grow": ["embed.*", "head.*"]}),
        "shape": (cases.then, ["stage 2", "stage 3"], {"model": partial(jobs.Net, 13)}),
        "blockwise, moved": (cases.then, ["stage 2", "stage 3"], {"kind": cases.Blockwise}),
        "blockwise, plain": (cases.then, ["stage 2", "plain"], {"kind": cases.Blockwise}),
        "offsets": (cases.with_wrong_offsets, [], {}),
        "moments": (cases.with_moments_lost_in_loading, [], {}),
        "bit": (cases.after_a_flipped_bit, ["stage 3, bf16"], {}),
    }
    work |= {name: (cases.then, *arguments) for name, arguments in OTHER_ADAMS.items()}
    work |= {name: (cases.from_deepspeeds_own, setups, {}) for name, setups in FROM_ITS_OWN.items()}
    work |= {attribute: (cases.with_an_attribute_gone, [setup, attribute], {}) for setup, attribute in GONE}
    work |= {f"warns {name}": (cases.saving, [setup, name], {}) for name, (setup, _) in WARNED.items()}
    work |= {f"refuses {name}": (cases.saving, [setup, name], {}) for name, (setup, _) in REFUSED.items()}
    work = {name: (job, [home / name, *args], options) for name, (job, args, options) in work.items()}
    return zero.succeeded(zero.launch(home, 2, jobs.in_turn, work))


def assert_refused(done, name, kind, cause):
    for by_name in done:
        assert isinstance(by_name[name], kind)
        assert cause in str(by_name[name])


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_range_of_a_flattened_tensor_is_described_by_its_regions(shape, data):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    start = data.draw(st.integers(0, whole.numel()))
    stop = data.draw(st.integers(start, whole.numel()))
    buffer = torch.cat([torch.tensor([-1, -1]), whole.view(-1)[start:stop], torch.tensor([-1])])
    described = FlatRange(Fragment(whole, tuple(shape), start, 2, stop - start), buffer, None, False)
    for region, values in zip(described.regions, described.values, strict=True):
        assert torch.equal(whole[region.slices], values)
    assert sum(values.numel() for values in described.values) == stop - start


@pytest.mark.parametrize("name", EXACT)
def test_other_optimizers_and_an_overlapped_save_resume_bit_for_bit(done, name):
    for unbroken, first, second in result(done, name):
        assert first["losses"] | second["losses"] == unbroken["losses"]
        assert_same(second["end"], unbroken["end"])
        assert first["said"] + second["said"] == ""


@pytest.mark.parametrize("name", OTHER_ADAMS)
def test_deepspeeds_adam_and_torchs_take_each_others_state(done, name):
    for first, second in result(done, name):
        assert_same(second["start"], {key: value.to(second["start"][key].dtype) for key, value in first["end"].items()})
        assert list(second["losses"]) == [4]


@pytest.mark.parametrize("name", FROM_ITS_OWN)
def test_an_engine_goes_on_from_deepspeeds_own_checkpoint(done, name):
    for saved, later, found in result(done, name):
        assert_same(found["start"], saved)
        assert list(found["losses"]) == [4, 5]
        assert (found["counters"], found["rates"]) == later


@pytest.mark.skipif(not os.environ.get("RESTPOINT_COMPILE"), reason="set RESTPOINT_COMPILE=1; it takes minutes")
def test_the_compiled_cpu_adam_resumes_bit_for_bit(tmp_path):
    work = {setup: (cases.with_cpu_adam, [tmp_path / setup, setup], {}) for setup in jobs.SETUPS if "offload" in setup}
    work["moved"] = (cases.then, [tmp_path / "moved", "stage 2, offload", "stage 3, bf16", cases.cpu_adam], {})
    results = zero.launch(tmp_path, 2, jobs.in_turn, work)
    for name in work:
        for first, second in result(results, name):
            assert_same(second["start" if name == "moved" else "end"], first["end"])


def test_the_script_may_name_the_optimizer_and_hold_a_second_engine(done):
    for (saved, restored), entries in result(done, "names"):
        assert_same(restored, saved)
        assert set(entries) == {"student", "teacher", "adam", "lr", "restpoint.rng"}


def test_an_edited_rate_takes_effect(done):
    assert result(done, "edit") == [pytest.approx([0.005 * 0.9**2] * 2)] * 2


@pytest.mark.parametrize("name", ["init 2", "init 3"])
def test_starting_weights_reach_the_forward_pass(done, name):
    for engines, own in result(done, name):
        assert engines.item() == own.item()


def test_a_skipped_layer_keeps_its_weights_and_starts_with_zero_moments(done):
    torch.manual_seed(1)
    (first, second), _ = result(done, "skip")
    fresh = {f"conv.{name}": tensor for name, tensor in jobs.Net().conv.state_dict().items()}
    fresh |= {f"{name}/{key}": torch.zeros_like(tensor) for name, tensor in fresh.items() for key in jobs.MOMENTS}
    assert_same(second["start"], first["end"] | fresh)
    assert "model.conv.weight with moments of zero, but not at step 0" in second["said"]


def test_an_embedding_grows(done):
    torch.manual_seed(1)
    (first, second), _ = result(done, "grow")
    wanted, script = dict(first["end"]), dict(jobs.Net(13).named_parameters())
    for name in (name for name in wanted if name.startswith(("embed", "head"))):
        rest = script[name.partition("/")[0]].detach()[11:]
        wanted[name] = torch.cat([wanted[name], torch.zeros_like(rest) if "/" in name else rest])
    assert_same(second["start"], wanted)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("shape", "has shape [11, 7] in the checkpoint, [13, 7] here"),
        ("blockwise, moved", "needs the ZeRO stage and the number of ranks that saved it"),
        ("blockwise, plain", "Blockwise on ZeRO's partitions"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_changes(done, name, cause):
    assert_refused(done, name, MismatchError, cause)
    assert_refused(done, name, MismatchError, "Nothing was changed")


def test_the_read_back_finds_wrong_offsets_and_lost_moments(done):
    assert_refused(done, "offsets", MismatchError, "did not take the values")
    assert_refused(done, "moments", MismatchError, "did not come back as saved")


@pytest.mark.parametrize("attribute", [attribute for _, attribute in GONE])
def test_a_private_attribute_that_is_gone_is_named_before_any_save(done, home, attribute):
    assert_refused(done, attribute, CheckpointError, attribute)
    assert_refused(done, attribute, CheckpointError, "restpoint is tested with DeepSpeed")
    assert not (home / attribute / "restpoint.json").exists()


@pytest.mark.parametrize("name", WARNED)
def test_a_save_that_cannot_hold_what_the_script_means_warns(done, name):
    assert WARNED[name][1] in result(done, f"warns {name}")[0]


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_saved_is_refused_by_name(done, name):
    assert_refused(done, f"refuses {name}", CheckpointError, REFUSED[name][1])


def test_a_flipped_bit_in_one_ranks_moments_makes_both_fall_back(done):
    for unbroken, second in result(done, "bit"):
        assert list(second["losses"]) == [3, 4]
        assert_same(second["end"], unbroken["end"])


@pytest.mark.parametrize(
    ("setup", "event", "left"),
    [
        pytest.param("stage 2, bf16", "killed", [2], marks=pytest.mark.slow),
        pytest.param("stage 3, bf16", "dies in save", [2], marks=pytest.mark.slow),
        pytest.param("stage 2, offload", "disk fills", [2], marks=pytest.mark.slow),
        pytest.param("stage 3", "sigterm", [2, 4], marks=pytest.mark.slow),
    ],
)
def test_a_job_that_loses_a_rank_resumes_bit_for_bit(tmp_path, setup, event, left):
    ends = zero.launch(tmp_path, 2, jobs.train, tmp_path / "run", setup, 6, every=2, event=(3, event), timeout="5s")
    if event in ("killed", "dies in save"):
        assert isinstance(ends[0], Exception)
        assert ends[1] == -signal.SIGKILL
    else:
        assert [type(end) for end in ends] == [
            restpoint.Preempted if event == "sigterm" else restpoint.StorageError
        ] * 2
    assert steps(tmp_path / "run") == left
    work = {name: (jobs.train, [tmp_path / name, setup, 6, seed], {}) for seed, name in enumerate(["unbroken", "run"])}
    results = zero.succeeded(zero.launch(tmp_path, 2, jobs.in_turn, work))
    for unbroken, resumed in zip(result(results, "unbroken"), result(results, "run"), strict=True):
        assert min(resumed["losses"]) == left[-1] + 1
        assert_same(resumed["end"], unbroken["end"])


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "rank"), [("stage 2, bf16", 0), ("stage 3, bf16", 1)])
def test_whichever_call_fails_on_a_rank_a_whole_checkpoint_is_left(tmp_path, setup, rank):
    stride = 1 if rank or os.environ.get("RESTPOINT_SWEEP") else 3
    for outcomes in zero.succeeded(zero.launch(tmp_path, 2, cases.fault_sweep, tmp_path, setup, rank, stride)):
        assert len(outcomes) > 8
        assert (True, 1, True, True) in outcomes
        assert set(outcomes) <= {(True, 1, True, True), (True, 2, True, True), (False, 2, True, True)}
