"""Averages, compared with the mean that torch computes in float64."""

import shutil
import threading

import peft
import pytest
import torch
from safetensors.torch import save_file

import restpoint
from restpoint._errors import UsageError
from support import models, processes
from support.cli import cli
from support.exports import export, provenance, save_sharded
from support.files import flip_bit, read_files, tensors_in
from support.merging import adapted, lora
from support.models import loaded, saved
from support.runs import write_scored_run


def mean(states, weights=None):
    weights = weights or [1] * len(states)
    terms = list(zip(states, weights, strict=True))
    return {name: sum(state[name].double() * weight for state, weight in terms) / sum(weights) for name in states[0]}


def assert_is(found, wanted, atol=0.0):
    assert found.keys() == wanted.keys()
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, wanted[name].to(tensor.dtype), atol=atol, rtol=0)


def files(folder, *states):
    return [saved(state, folder / f"{number}.pt") for number, state in enumerate(states)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Steps 10 to 50, with the losses 1.5, 0.5, 1.5, 2.5 and 3.5."""
    location = write_scored_run(tmp_path_factory.mktemp("run") / "run", 50)
    restpoint.open(location, step=40).pin("good")
    return location


@pytest.mark.parametrize(
    ("step", "steps"),
    [(None, [50, 40, 30]), ("lowest:loss", [20, 10, 30]), (30, [30, 20, 10]), ("pinned:good", [40, 30, 20])],
)
def test_it_averages_the_checkpoints_that_the_step_ranks_first(run, step, steps, out, tmp_path):
    done = cli("export", run, out, "--average", 3, *(["--step", step] if step else []))
    assert f"at steps {', '.join(map(str, steps[:2]))}" in done.out
    assert_is(tensors_in(out), mean([restpoint.open(run, step=each).weights() for each in steps]))
    assert [(each["step"], each["share"]) for each in provenance(out)["average"]] == [(each, 1 / 3) for each in steps]
    assert str(run) not in (out / "restpoint.json").read_text()
    assert cli("verify", out).code == 0
    assert restpoint.diff(out, restpoint.open(run, step=step).export(tmp_path / "again", average=3)).equal


def test_a_checkpoint_finds_its_run_and_may_be_in_its_own_list(run, out, tmp_path):
    checkpoints = restpoint.checkpoints(run)
    checkpoints[2].export(out, average=2, average_weights=[3, 1])
    assert_is(tensors_in(out), mean([checkpoints[2].weights(), checkpoints[1].weights()], [3, 1]), 1e-7)
    listed = checkpoints[2].export(tmp_path / "listed", average=checkpoints[1:3], average_weights=[1, 3])
    assert restpoint.diff(out, listed).equal


def test_another_tools_run_is_averaged(tmp_path, out):
    for step in (1, 2, 10):
        (folder := tmp_path / "run" / f"checkpoint-{step}").mkdir(parents=True)
        save_file({"w": torch.full((2,), float(step))}, folder / "model.safetensors")
    assert cli("export", tmp_path / "run", out, "--average", 2).code == 0
    assert tensors_in(out)["w"].tolist() == [6, 6]


@pytest.mark.parametrize("first", range(3))
def test_formats_mix_whichever_names_of_a_tie_they_store(first, tmp_path, out):
    three = [models.gpt2(seed) for seed in range(3)]
    three[0].save_pretrained(tmp_path / "hf", max_shard_size="8KB")
    sources = [
        tmp_path / "hf",
        saved(three[1], tmp_path / "last.pt"),
        restpoint.save(tmp_path / "c", {"net": three[2]}),
    ]
    restpoint.open(sources[first]).export(out, average=sources, average_weights=[1, 2, 5], no_processor=True)
    found = tensors_in(out) if first == 1 else loaded(out).state_dict()
    assert_is(found, mean([model.state_dict() for model in three], [1, 2, 5]), 2e-7)


@pytest.mark.slow
def test_shards_of_two_ranks_are_averaged_with_a_whole_model(base, tmp_path, out):
    ranks = [processes.start(save_sharded, rank, 2, tmp_path) for rank in range(2)]
    assert [processes.finish(process) for process in ranks] == [0, 0]
    export(tmp_path / "run", out, base=base, average=[base])
    assert_is(loaded(out).state_dict(), mean([models.gpt2(seed).state_dict() for seed in (1, 0)]))


def test_many_batches_and_files_end_with_no_thread_left(tmp_path, out, monkeypatch):
    monkeypatch.setattr("restpoint._export.stream._TILE_SIZE", 256)
    monkeypatch.setattr("restpoint._export.stream.PART_SIZE", 512)
    states = [{f"w{n}": torch.randn(40, 7 + n) for n in range(6)} for _ in range(3)]
    first, *others = files(tmp_path, *states)
    threads = set(threading.enumerate())
    export(first, out, average=others, max_shard_size="4KB")
    assert set(threading.enumerate()) <= threads
    assert_is(dict(restpoint.open(out).weights()), mean(states))


def test_large_strided_scalar_empty_and_complex_tensors(tmp_path, out):
    def state():
        large = {"large": torch.randn(3000, 1000), "strided": torch.randn(70, 50).t()[::2]}
        return large | {"scalar": torch.randn(()), "half": torch.randn(()).bfloat16(), "empty": torch.zeros(0, 3)}

    states = [state() | {"wave": torch.tensor([value])} for value in (1 + 2j, 3 + 8j)]
    first, second = files(tmp_path, *states)
    export(first, out, average=[second])
    found = tensors_in(out)
    assert found.pop("wave").item() == 2 + 5j
    assert_is(found, mean([{name: each[name] for name in found} for each in states]))


@pytest.mark.parametrize(
    ("dtype", "values", "cast", "wanted"),
    [
        (torch.bfloat16, [256, 1, 1, 2], None, 65),  # A sum in bfloat16 would lose the ones.
        (torch.float16, [60_000, 60_000], None, 60_000),
        (torch.bfloat16, [1, 1 + 2**-7], "float32", 1 + 2**-8),
        (torch.float32, [1 + 2**-8] * 3 + [1 + 2**-8 + 2**-23], "bfloat16", 1 + 2**-7),  # In float32 it is a tie.
        (torch.float32, [0.1] * 7, None, 0.1),
    ],
)
def test_the_mean_is_rounded_once(dtype, values, cast, wanted, tmp_path, out):
    first, *others = files(tmp_path, *({"w": torch.tensor([value, -value], dtype=dtype)} for value in values))
    export(first, out, average=others, dtype=cast)
    wanted = torch.tensor([wanted, -wanted], dtype=getattr(torch, cast) if cast else dtype)
    torch.testing.assert_close(tensors_in(out)["w"], wanted, atol=0, rtol=0)


def test_integer_buffers_come_from_the_newest_and_not_the_best(tmp_path, out):
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    with restpoint.Run(tmp_path / "run", {"model": model}, every=1, progress=False) as run:
        for step in run.steps(4):
            model(torch.randn(4, 2))
            run.log(loss=[2, 1, 3, 4][step - 1])
    restpoint.open(tmp_path / "run", step="lowest:loss").export(out, average=3)
    assert tensors_in(out)["num_batches_tracked"].item() == 3
    assert tensors_in(out)["mask"].tolist() == [0, -torch.inf]
    assert cli("verify", out).code == 0


def two_loras(base, folder):
    configs = [lora(), lora(r=4, target_modules=["c_fc"], use_dora=True)]
    for number, config in enumerate(configs):
        adapted(base, config).save_pretrained(folder / str(number))
    return folder / "0", folder / "1"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_are_averaged_by_their_effect(base, tmp_path, out, verified):
    first, second = two_loras(base, tmp_path)
    with pytest.raises(UsageError, match=r"not the factors of the mean. With merge=True"):
        export(first, out, average=[second])
    check = verified(first, out, average=[second], average_weights=[1, 3], merge=True)
    assert check.outcome == "passed", check.detail
    merged = [peft.PeftModel.from_pretrained(loaded(base), each).merge_and_unload() for each in (first, second)]
    assert_is(loaded(out).state_dict(), mean([model.state_dict() for model in merged], [1, 3]), 1e-5)


def test_trained_parts_are_averaged_alone_if_they_have_one_base(tmp_path, out):
    for name, seed, value in (("a", 0, 1), ("b", 0, 3), ("other", 1, 3)):
        model = models.gpt2(seed).requires_grad_(False)
        model.transformer.ln_f.bias.requires_grad_().data.fill_(value)
        restpoint.save(tmp_path / name, {"model": restpoint.trainable(model)})
    with pytest.raises(restpoint.MismatchError, match="different bases"):
        export(tmp_path / "a", out, average=[tmp_path / "other"])
    export(tmp_path / "a", out, average=[tmp_path / "b"])
    assert restpoint.open(out).weights()["transformer.ln_f.bias"].unique().tolist() == [2]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_verify_compares_with_the_mean(dtype, base, weights_file, out, verified):
    check = verified(base, out, average=[weights_file], dtype=dtype)
    assert check.outcome == "passed", check.detail


def test_verify_fails_an_export_that_is_not_the_mean(base, weights_file, out, verified, monkeypatch):
    monkeypatch.setattr("restpoint._export.job.combine", lambda members: None)
    with pytest.raises(restpoint.CheckpointError, match="same outputs"):
        verified(base, out, average=[weights_file])
    assert not out.exists()


@pytest.mark.slow
def test_every_component_of_two_pipelines_is_averaged(tmp_path, out):
    pipelines = [models.pipeline(), models.pipeline()]
    for parameter in pipelines[1].vae.parameters():
        parameter.data += 1
    first, second = (models.publish(each, tmp_path / str(number), None) for number, each in enumerate(pipelines))
    export(first, out, average=[second], weights="unet")
    assert_is(tensors_in(out / "vae"), mean([each.vae.state_dict() for each in pipelines]))
    assert cli("verify", out).code == 0


ONES = {"a.weight": torch.ones(2, 2), "b.weight": torch.ones(3)}


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"a.weight": torch.ones(2, 2)}, "it lacks b.weight"),
        (ONES | {"c.weight": torch.ones(3)}, "it alone has c.weight"),
        (ONES | {"b.weight": torch.ones(1)}, "b.weight is float32 [1], and not float32 [3]"),
        (ONES | {"b.weight": torch.ones(3, dtype=torch.int8)}, "b.weight is int8 [3]"),
    ],
)
def test_sources_that_do_not_match_are_refused(other, cause, tmp_path, out):
    first, second = files(tmp_path, ONES, other)
    done = cli("export", first, out, "--average-with", second)
    assert done.code == 1
    assert f"{second} cannot be averaged with {first}: {cause}" in done.err
    assert not out.exists()


def test_the_same_shapes_under_another_config_are_refused(base, tmp_path, out):
    with pytest.raises(restpoint.MismatchError, match="configs differ in n_head"):
        export(base, out, average=[models.publish(models.gpt2(n_head=4), tmp_path / "other")])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_that_differ_are_refused(dtype, tmp_path, out):
    for value in (1, 2):
        save_file({"a.weight": torch.full((2, 2), value).to(dtype)}, tmp_path / f"{value}.safetensors")
    with pytest.raises(restpoint.CheckpointError, match="before they are quantised"):
        export(tmp_path / "1.safetensors", out, average=[tmp_path / "2.safetensors"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--average", 6], "--average 6 needs 6 checkpoints, and {run} has only 5"),
        (["--average", 3, "--step", 20], "has only 2 up to checkpoint-20"),
        (["--average", 6, "--step", "lowest:loss"], "only 5 with a value for 'loss'"),
        (["--average", 0], "at least 1"),
        (["--average", 2, "--average-with", "{run}"], "Give one"),
        (["--average", 2, "--average-weights", "1,2,3"], "one number for each of the 2 checkpoints, and has 3"),
        (["--average", 2, "--average-weights", "1,-1"], "not negative"),
        (["--average", 2, "--average-weights", "nan,1"], "finite"),
        (["--average", 2, "--average-weights", "0,0"], "not all zero"),
        (["--average", 2, "--average-weights", "one,two"], "takes numbers"),
        (["--average-weights", "1,2"], "needs checkpoints to average"),
        (["--average-with", "{run}/checkpoint-10"] * 2, "listed twice"),
    ],
)
def test_bad_input_names_its_cause(run, flags, cause, out):
    done = cli("export", run, out, *(str(flag).format(run=run) for flag in flags))
    assert (done.code, out.exists()) == (2, False)
    assert cause.format(run=run) in done.err


def test_a_number_needs_a_run_and_a_source_needs_a_list(weights_file, out):
    with pytest.raises(UsageError, match="not in the sequence of a run's checkpoints"):
        export(weights_file, out, average=2)
    with pytest.raises(TypeError, match="a list of other sources"):
        export(weights_file, out, average=str(weights_file))


def test_damage_in_any_member_stops_the_export(run, tmp_path, out):
    copy = shutil.copytree(run, tmp_path / "run")
    flip_bit(next((copy / "checkpoint-30").glob("*.safetensors")))
    with pytest.raises(restpoint.DamagedError, match="checkpoint-30"):
        export(copy, out, average=3)
    assert not out.exists()


def test_no_member_is_overwritten(run, tmp_path, out):
    export(run, out)
    before = read_files(out)
    with pytest.raises(restpoint.CheckpointError):
        export(run / "checkpoint-10", out, average=[out], overwrite=True)
    assert read_files(out) == before
