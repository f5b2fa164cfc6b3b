"""Runs on several real gloo ranks."""

import json
import signal

import pytest
import safetensors.torch

import restpoint
from restpoint import CheckpointError
from support.comparing import same, stored_state
from support.files import flip_bit
from support.runs import names, steps
from support.scripts.ranks import (
    at_own_location,
    language_model,
    launch,
    save_and_restore_unlike_models,
    save_language_model,
    save_odd,
    train_rank,
    two_loops,
)


def succeed(results):
    assert not [result for result in results if isinstance(result, BaseException | int) and result is not True]
    return results


@pytest.mark.parametrize(("kind", "size"), [("ddp", 2), ("fsdp", 3), ("tp", 2), ("2d", 4), ("hsdp", 4)])
def test_resume_is_exact_and_readers_see_whole_tensors(tmp_path, kind, size):
    unbroken = succeed(launch(tmp_path, size, train_rank, tmp_path / "unbroken", kind, 7))
    options = {"overlap": True, "keep": restpoint.Keep(2, full=1)}
    resumed = succeed(
        launch(
            tmp_path,
            size,
            train_rank,
            tmp_path / "broken",
            kind,
            7,
            resume_from=tmp_path / "unbroken/checkpoint-2",
            **options,
        )
    )
    assert resumed[0]["start"] == 2
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert same(ours["end"], theirs["end"])
        assert ours["seen"] == theirs["seen"][4:]
    ends = [
        {key: value for key, value in stored_state(tmp_path / run).items() if key[1] != "seen"}
        for run in ("broken", "unbroken")
    ]
    assert ends[0] == ends[1]
    for checkpoint in restpoint.checkpoints(tmp_path / "broken"):
        checkpoint.verify()
    weights = checkpoint.weights()
    assert all(same(weights[name], tensors[0]) for name, tensors in unbroken[0]["end"].items())
    assert len((tmp_path / "unbroken/metrics.jsonl").read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("before", "after"),
    [(("fsdp", 2), ("plain", 1)), (("fsdp", 2), ("fsdp", 3)), (("plain", 1), ("fsdp", 2)), (("ddp", 2), ("ddp", 3))],
)
def test_another_number_of_ranks_takes_over_exactly_and_finishes_the_epoch(tmp_path, before, after):
    first = succeed(launch(tmp_path, before[1], train_rank, tmp_path / "a", before[0], 6 // before[1]))
    total = first[0]["step"] + 12 // after[1]
    second = succeed(
        launch(tmp_path, after[1], train_rank, tmp_path / "b", after[0], total, resume_from=tmp_path / "a")
    )
    assert all(same(result["resumed"], first[0]["end"]) for result in second)
    assert sorted(sample for result in (*first, *second) for sample in result["seen"]) == list(range(36))


def test_replicas_are_written_once_by_both_ranks_and_sharded_weights_export(tmp_path):
    import transformers

    succeed(launch(tmp_path, 2, save_language_model, tmp_path))
    expected = dict(language_model().state_dict())
    shards = json.loads((tmp_path / "ddp/model.safetensors.index.json").read_text())["weight_map"]
    written = [name for file in (tmp_path / "ddp").glob("*.safetensors") for name in safetensors.torch.load_file(file)]
    assert sorted(written) == sorted(shards) == sorted(set(expected) - {"lm_head.weight"})
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fsdp")
    restpoint.open(tmp_path / "fsdp").export(tmp_path / "exported", no_processor=True)
    for folder in ("ddp", "exported"):
        assert same(dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder).state_dict()), expected)


@pytest.mark.parametrize(
    ("event", "saved"),
    [
        ((1, 2, "save"), [3, 6]),
        (("all", 2, "save"), [2, 6]),
        ((0, 6, "save"), [6]),
        ((1, 2, "stop"), [3]),
        (("all", 2, "stop"), [2]),
        ((0, 2, "hour passes"), [3, 6]),
    ],
)
def test_ranks_agree_on_what_one_of_them_wants(tmp_path, event, saved):
    results = succeed(launch(tmp_path, 2, train_rank, tmp_path / "run", "ddp", 6, every="1h", event=event))
    assert steps(tmp_path / "run") == saved
    assert [result["step"] for result in results] == [saved[-1]] * 2


@pytest.mark.parametrize(
    ("stoppers", "at", "rest"), [([0, 1], 2, [3, 4, 5, 6]), ([1], 1, [3, 4, 5, 6]), ([1], 3, [4, 5, 6])]
)
def test_a_stop_ends_one_loop_only(tmp_path, stoppers, at, rest):
    assert launch(tmp_path, 2, two_loops, tmp_path / "run", stoppers, at) == [rest] * 2


def test_an_error_after_the_commit_is_raised_on_every_rank(tmp_path):
    results = launch(tmp_path, 2, train_rank, tmp_path / "run", "ddp", 6, every=1, on_commit=float)
    assert all(isinstance(error, TypeError) and "Checkpoint" in str(error) for error in results)


def test_sigterm_to_one_rank_stops_all_at_one_step(tmp_path):
    results = launch(tmp_path, 2, train_rank, tmp_path / "run", "fsdp", 9, every=None, event=(1, 2, "sigterm"))
    assert [(type(error), error.code, error.step) for error in results] == [(restpoint.Preempted, 143, 3)] * 2
    assert steps(tmp_path / "run") == [3]


def test_damage_in_one_ranks_file_sends_all_back(tmp_path):
    succeed(launch(tmp_path, 2, train_rank, tmp_path / "run", "fsdp", 4))
    flip_bit(tmp_path / "run/checkpoint-4/model.rank-00001.safetensors")
    assert [result["start"] for result in succeed(launch(tmp_path, 2, train_rank, tmp_path / "run", "fsdp", 4))] == [
        2,
        2,
    ]
    assert stored_state(tmp_path / "run")[0, "optimizer"] == stored_optimizer(tmp_path / "run/checkpoint-4")


def stored_optimizer(location):
    entry = restpoint.open(location)._reader.entries["optimizer"]
    return repr(entry.value()), {name: tensor.read_bits().tobytes() for name, tensor in entry.tensors.items()}


@pytest.mark.parametrize(
    ("rank", "what", "error", "cause"),
    [
        (1, "disk fills", restpoint.StorageError, "rank 1: Could not write: the disk is full"),
        (1, "dies in save", CheckpointError, "Rank 1 gave no sign of life for 2 s"),
        (0, "dies in save", CheckpointError, "Rank 0 gave no sign of life for 2 s"),
        (2, "hangs in save", CheckpointError, "Rank 2 gave no sign of life for 2 s"),
    ],
)
def test_a_rank_that_fails_in_mid_save_is_named_and_nothing_is_committed(tmp_path, rank, what, error, cause):
    run = tmp_path / "run"
    results = launch(tmp_path, 3, train_rank, run, "fsdp", 4, event=(rank, 4, what), timeout="2s")
    assert results.pop(rank) == -signal.SIGKILL or what != "dies in save"
    assert all(isinstance(result, error) and cause in str(result) for result in results), results
    assert steps(run) == [2]
    assert succeed(launch(tmp_path, 3, train_rank, run, "fsdp", 3))[0]["start"] == 2
    assert names(run) == ["checkpoint-2", "checkpoint-3"]


def test_a_location_that_is_not_shared_is_found_on_entering(tmp_path):
    results = launch(tmp_path, 2, at_own_location, tmp_path)
    assert all(
        isinstance(error, CheckpointError) and "rank 1" in str(error) and "share" in str(error) for error in results
    )


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("overlapped zero", "overlap_with_ddp"),
        ("one rank's value", "state['extra']"),
        ("one rank's entry", "only some have extra"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_name_on_every_rank(tmp_path, what, cause):
    assert all(cause in str(error) for error in launch(tmp_path, 2, save_odd, tmp_path / "run", what))


def test_models_that_differ_between_ranks_are_not_taken_for_replicas(tmp_path):
    assert launch(tmp_path, 2, save_and_restore_unlike_models, tmp_path / "c") == [True, True]
