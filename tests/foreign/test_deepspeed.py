"""DeepSpeed's checkpoints, against its live values and against its own zero_to_fp32."""

import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import restpoint
from restpoint import CheckpointError, DamagedError
from restpoint._foreign.locate import find, open_reader
from support.checks import assert_every_file_opens_it, complaint, opened, outcomes, roles, verify
from support.cli import cli
from support.comparing import assert_holds, assert_same_weights
from support.frozen_shards import expected
from support.scripts.deepspeed_files import MOMENTS, SAVED_AT, VARIANTS, steps_on_starting

TAG = f"global_step{SAVED_AT}"
SHARD = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
INSIDE_OTHERS = {
    "trainer-zero2": ("trainer", 2, "masters"),
    "trainer-zero3": ("trainer", 2, "model"),
    "accelerate-zero3": ("accelerate", SAVED_AT, "model"),
}


@pytest.fixture(scope="module", params=["frozen", pytest.param("fresh", marks=pytest.mark.slow)])
def files(request, tmp_path_factory):
    """The frozen files, and the same as the installed DeepSpeed writes them."""
    if request.param == "frozen":
        return request.getfixturevalue("frozen")
    pytest.importorskip("deepspeed")
    from support.scripts import deepspeed_files

    deepspeed_files.write(folder := tmp_path_factory.mktemp("fresh"))
    return folder


def assert_matches(reader, live, weights="model"):
    assert_holds(reader.weight_set(weights), live["weights"])
    for name, tensor in live.get("zero_to_fp32", {}).items():
        stored = reader.weight_set(weights).tensors[name].read().astype("float64")
        assert torch.equal(torch.from_numpy(stored), tensor.double()), name
    assert_moments(reader, live)


def assert_moments(reader, live):
    state = reader.entries["optimizer"].value()["state"]
    if all(isinstance(key, int) for key in state):  # Stage 0 in float32 has torch's own state dict.
        state = dict(zip(sorted(live["moments"], key=lambda name: "norms" in name), state.values(), strict=True))
    assert state.keys() == live["moments"].keys()
    for name, fields in state.items():
        for key in MOMENTS:
            assert torch.equal(torch.from_numpy(fields[key].read()), live["moments"][name][key]), (name, key)
        assert fields["step"].read() == reader.step + steps_on_starting(reader.location)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_stage_gives_the_masters_and_moments_by_name(files, name):
    reader = opened(files / name, "deepspeed", SAVED_AT)
    assert_matches(reader, expected(files, name))
    tensors = reader.weight_set().tensors
    assert tensors["out.weight"] is tensors["embed.weight"]
    assert tensors["again.weight"] is tensors["mix.weight"]
    assert set(outcomes(verify(reader)).values()) == {"passed"}
    assert (reader.details["zero_stage"], reader.details["ranks"]) == (VARIANTS[name]["stage"], 3)
    assert (reader.details["epoch"], reader.config) == (1, {"lr": 0.01})
    assert_every_file_opens_it(reader, files / name / TAG)
    assert open_reader(files / name / "latest").location == reader.location


@pytest.mark.parametrize("name", INSIDE_OTHERS)
def test_inside_the_checkpoint_of_another_tool(files, name):
    kind, step, masters = INSIDE_OTHERS[name]
    reader = opened(files / name, kind, step)
    assert_matches(reader, expected(files, name), masters)
    assert list(roles(reader).values()).count("scheduler") == 1
    assert outcomes(verify(reader))["finite values"] == "passed"
    assert "other files" not in outcomes(verify(reader))


def test_a_consolidated_model_stays_the_default(files):
    folder = files / "trainer-zero2" / "checkpoint-2"
    assert_same_weights(dict(restpoint.open(folder).weights()), load_file(folder / "model.safetensors"))
    assert_holds(open_reader(folder / "global_step2").weight_set(), expected(files, "trainer-zero2")["weights"])


@pytest.mark.parametrize(("name", "weights"), [("trainer-lora", "masters"), ("lora", "model")])
def test_an_adapter_has_the_names_of_pefts_file(files, name, weights):
    reader, live = open_reader(files / name), expected(files, name)
    entry = reader.weight_set(weights)
    assert entry.layout == "peft"
    trained = {n.replace(".default", "").replace(".modules_to_save", ""): live["weights"][n] for n in live["moments"]}
    # When DeepSpeed leaves frozen parameters out, it misses the second name of a module.
    others = {n: t for n, t in live["weights"].items() if n.endswith((".shift", ".calls")) or ".again." in n}
    assert_holds(entry, trained | others)
    assert_moments(reader, live)


@pytest.mark.parametrize(("name", "options"), [("trainer-zero3", []), ("trainer-zero2", ["--weights", "masters"])])
def test_export_gives_a_model_that_transformers_loads(files, tmp_path, name, options):
    from transformers import AutoModelForCausalLM

    done = cli("export", files / name, tmp_path / "out", "--no-processor", *options)
    assert done.code == 0, done.err
    shipped = {path.name for path in (tmp_path / "out").iterdir() if not path.name.startswith("restpoint")}
    assert shipped <= {"model.safetensors", "config.json", "generation_config.json"}
    assert_same_weights(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="auto"), expected(files, name)["weights"]
    )


def test_commands(frozen, tmp_path):
    torch.save(expected(frozen, "zero3")["zero_to_fp32"], tmp_path / "converted.pt")
    assert [row["step"] for row in cli("ls", frozen / "zero3", "--json").json["checkpoints"]] == [2, 3]
    assert cli("verify", frozen / "zero3").code == cli("show", frozen / "zero3").code == 0
    assert cli("diff", frozen / "zero3", frozen / "zero3" / "global_step2").code == 1
    assert cli("export", frozen / "zero3", tmp_path / "out").code == 0
    assert cli("diff", frozen / "zero3", tmp_path / "out").code == 0
    result = restpoint.diff(tmp_path / "converted.pt", frozen / "zero3")
    assert (result.changed, result.removed, result.retyped) == ([], [], {})
    assert result.added in ([], ["again.weight", "again.bias"])  # zero_to_fp32 misses a module's second name.


def test_reading_imports_neither_deepspeed_nor_torch(frozen, tmp_path):
    script = """
import sys
from restpoint._cli import main
for command in (["verify", sys.argv[1]], ["export", sys.argv[1], sys.argv[2]]):
    try:
        main(command)
    except SystemExit as stop:
        assert not stop.code
assert not {"torch", "deepspeed"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, frozen / "zero3-bf16", tmp_path / "out"], check=True)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        *((name, harm) for name in ("zero1", "zero3-bf16") for harm in ("deleted", "cut", "flipped")),
        ("trainer-zero2", "deleted"),
        ("trainer-zero2", "flipped"),
        ("trainer-zero3", "cut"),
        ("accelerate-zero3", "deleted"),
    ],
)
def test_harm_to_any_file_of_a_tag_fails_verify(copy_of, name, harm):
    run = copy_of(name)
    shards = sorted(run.rglob("*_states.pt"))
    assert len(shards) >= 4
    for shard in shards:
        data = shard.read_bytes()
        if harm == "deleted":
            shard.unlink()
        elif harm == "cut":
            shard.write_bytes(data[: len(data) // 2])
        else:
            at = start_of_largest_tensor(shard)
            shard.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        done = cli("verify", run)
        assert done.code == 1, shard
        assert shard.name in "".join((done.out + done.err).split()), shard
        shard.write_bytes(data)
    assert cli("verify", run).code == 0


def start_of_largest_tensor(file):
    """A model file of ZeRO-3 may have only empty tensors, and then its pickle serves."""
    with zipfile.ZipFile(file) as archive:
        member = max(archive.infolist(), key=lambda m: ("/data/" in m.filename and m.file_size > 0, m.file_size))
    lengths = file.read_bytes()[member.header_offset + 26 : member.header_offset + 30]
    return member.header_offset + 30 + sum(struct.unpack("<HH", lengths))


@pytest.mark.parametrize(
    ("name", "file", "source", "cause"),
    [
        ("zero2", SHARD.format(1), "zero2/global_step2", "another step"),
        ("zero3", SHARD.format(2), "zero3/global_step2", "another step"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_model_states.pt", "zero3/global_step2", "another step"),
        ("zero2", SHARD.format(1), f"lora/{TAG}", "other parameters"),
        ("zero2", SHARD.format(0), f"zero3/{TAG}", "another ZeRO stage"),
        ("zero3", "mp_rank_00_model_states.pt", f"zero2/{TAG}", "another save"),
        ("zero2", f"bf16_{SHARD.format(0)}", f"zero2-bf16/{TAG}", "another precision"),
    ],
)
def test_a_file_of_another_save_is_found(frozen, copy_of, name, file, source, cause):
    tag = copy_of(name) / TAG
    shutil.copy(frozen / source / file, tag)
    with pytest.raises(DamagedError, match=cause):
        restpoint.open(tag)


def test_a_shard_never_passes_for_a_checkpoint(copy_of):
    tag = copy_of("zero3") / TAG
    (tag / SHARD.format(2)).unlink()
    for file in tag.iterdir():
        assert SHARD.format(2) in complaint(file)


def test_a_run_falls_back_from_a_broken_tag(copy_of, said):
    run = copy_of("zero3")
    (run / TAG / SHARD.format(1)).unlink()
    assert restpoint.open(run).step == 2
    assert SHARD.format(1) in said()


def test_latest_chooses_as_it_does_for_deepspeed(copy_of, said):
    run = copy_of("zero2")
    (run / "latest").write_text("global_step2")
    assert restpoint.open(run).step == 2
    assert f"passing over {TAG}" in said()
    assert restpoint.open(run, step=SAVED_AT).step == SAVED_AT
    assert cli("verify", run).code == 0
    (run / TAG).rename(run / "best")
    (run / "latest").write_text("best")
    assert restpoint.open(run).step == SAVED_AT
    shutil.rmtree(run / "best")
    assert "names 'best', which is missing" in str(find(run).unreadable["best"])


def test_another_tools_file_called_latest_is_left_alone(tmp_path):
    for name in ("step_1.pt", "latest"):
        torch.save({"model": {"weight": torch.ones(2, 2)}, "step": 1}, tmp_path / name)
    assert not find(tmp_path).unreadable
    assert open_reader(tmp_path / "latest").location == str(tmp_path / "latest")


def test_a_folder_for_each_save_is_one_checkpoint(frozen, tmp_path):
    for step in (2, 3):
        shutil.copytree(frozen / "zero3" / f"global_step{step}", tmp_path / f"epoch={step}.ckpt" / "checkpoint")
        (tmp_path / f"epoch={step}.ckpt" / "latest").write_text("checkpoint")
    assert [reader.step for reader in find(tmp_path).checkpoints] == [2, 3]
    assert_matches(opened(tmp_path, "deepspeed", SAVED_AT), expected(frozen, "zero3"))


def test_without_any_shard_the_working_copy_is_read_with_a_warning(frozen, copy_of, said):
    tag = copy_of("zero2-bf16") / TAG
    for shard in tag.glob("*optim_states.pt"):
        shard.unlink()
    rounded = expected(frozen, "zero2-bf16")["weights"]["embed.weight"].bfloat16()
    assert torch.equal(restpoint.open(tag).weights()["embed.weight"], rounded)
    assert "working copy" in said()
    assert cli("verify", tag).code == 1
    assert opened(tag / "mp_rank_00_model_states.pt", "torch", SAVED_AT)


def test_broken_shards_do_not_hide_a_consolidated_model(copy_of, tmp_path):
    folder = copy_of("trainer-zero2") / "checkpoint-2"
    for number, harm in enumerate((lambda tag: next(tag.glob("*rank_2_*")).write_text(""), shutil.rmtree)):
        harm(folder / "global_step2")
        assert cli("export", folder, tmp_path / f"out{number}", "--no-processor").code == 0
        result = restpoint.diff(folder / "model.safetensors", tmp_path / f"out{number}")
        assert (result.changed, result.added, result.removed) == ([], [], ["lm_head.weight"])  # It is tied.
        assert cli("verify", folder).code == 1


def test_a_model_that_was_shared_with_latest_and_no_training_state_is_whole(copy_of):
    folder = copy_of("trainer-zero2") / "checkpoint-2"
    shutil.rmtree(folder / "global_step2")
    for file in (*folder.glob("rng_state*"), folder / "scheduler.pt"):
        file.unlink()
    assert list(opened(folder, "trainer", 2).entries) == ["model"]


def test_shards_from_which_a_script_removed_the_moments(frozen, copy_of):
    tag = copy_of("zero1-bf16-wide-gradients") / TAG
    for shard in tag.glob("*optim_states.pt"):
        state = open_reader(tag).folder.torch_file(shard.name).value["optimizer_state_dict"]
        masters = [torch.from_numpy(flat.read()) for flat in state["single_partition_of_fp32_groups"]]
        kept = {"single_partition_of_fp32_groups": masters, "partition_count": [3, 3]}
        torch.save({"optimizer_state_dict": kept}, tag.parent / shard.name)
    for shard in tag.parent.glob("*.pt"):
        shard.replace(tag / shard.name)
    reader = opened(tag, "deepspeed", SAVED_AT)
    assert_holds(reader.weight_set(), expected(frozen, "zero1-bf16-wide-gradients")["weights"])
    assert "optimizer" not in reader.entries


def test_frozen_parameters_that_were_left_out_are_absent(files):
    live = expected(files, "zero3")["weights"]
    assert_holds(
        opened(files / "without-frozen", "deepspeed", SAVED_AT).weight_set(), live, ["frozen.weight", "frozen.bias"]
    )


def test_parameters_that_deepspeed_lost_are_named(files, tmp_path):
    checks = {check.name: check for check in verify(open_reader(files / "unoptimized"))}
    assert checks["other tensors"].outcome == "not checked"
    assert "gain (DeepSpeed did not save its values)" in checks["other tensors"].detail
    with pytest.raises(CheckpointError, match="did not save its values"):
        restpoint.open(files / "unoptimized").export(tmp_path / "out")


def test_masters_of_stage_0_that_could_be_swapped_are_not_guessed(tmp_path, said):
    masters = [torch.full((2, 2), 1.001), torch.full((2, 2), 1.002)]
    module = {name: master.bfloat16() for name, master in zip(("a.weight", "b.weight"), masters, strict=True)}
    inner = {"state": {}, "param_groups": [{"params": [0]}, {"params": [1]}]}
    optimizer = {"fp32_groups": [masters[:1], masters[1:]], "optimizer_state_dict": inner}
    torch.save({"module": module, "optimizer": optimizer}, tmp_path / "mp_rank_00_model_states.pt")
    reader = open_reader(tmp_path)
    assert_holds(reader.weight_set(), module)
    assert "do not tell which is which" in said()
    assert outcomes(verify(reader))["other tensors"] == "not checked"


@pytest.mark.parametrize(
    ("name", "words"), [("moe", "mixture of experts"), ("pipeline", "pipeline parallel"), ("tensor", "tensor or")]
)
def test_an_unknown_variant_is_refused_by_name(files, tmp_path, name, words):
    for path in (files / name, *(files / name).rglob("*")):
        if path.suffix != ".py":
            with pytest.raises(CheckpointError, match=words) as refusal:
                restpoint.open(path)
            assert not isinstance(refusal.value, DamagedError)
    with pytest.raises(CheckpointError, match=words):
        restpoint.Run(shutil.copytree(files / name, tmp_path / name), {"model": torch.nn.Linear(2, 2)}).__enter__()


@pytest.mark.parametrize(("folder", "words"), [("offloaded_tensors", "NVMe"), ("zero", "universal")])
def test_a_variant_with_a_folder_of_its_own_is_refused_by_name(copy_of, folder, words):
    tag = copy_of("zero3") / TAG
    (tag / folder).mkdir()
    with pytest.raises(CheckpointError, match=words):
        restpoint.open(tag)


def test_an_unknown_variant_beside_a_consolidated_model_is_not_checked(frozen, copy_of):
    folder = copy_of("trainer-zero2") / "checkpoint-2"
    shutil.rmtree(folder / "global_step2")
    shutil.copytree(frozen / "moe" / "global_step0", folder / "global_step2")
    reader = opened(folder, "trainer", 2)
    assert list(reader.weight_sets()) == ["model"]
    assert outcomes(verify(reader))["other files"] == "not checked"
    with pytest.raises(CheckpointError, match="mixture of experts"):
        reader.entries["optimizer"].value()
