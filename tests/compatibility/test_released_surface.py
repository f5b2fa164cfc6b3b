"""Programs that were written for release 0.1.0 keep working: the surface may grow, but never shrink or change."""

import json
from pathlib import Path

import pytest

import restpoint
from compatibility import scenarios, surface

EXPORT_DEFAULTS = {
    **dict.fromkeys(("base", "revision", "weights", "component", "dtype", "processor", "config", "device")),
    **dict.fromkeys(("merge", "no_processor", "config_only", "overwrite", "verify", "trust_remote_code"), False),
    **{name: {} for name in ("rename", "bundle", "bundle_keys", "bundle_into", "set")},
    "without": (),
    "max_shard_size": 5 * 10**9,
}


@pytest.mark.parametrize("part", surface.PARTS)
def test_every_released_fact_still_holds(released, part):
    pinned = (released / f"surface-{part}.txt").read_text().splitlines()
    current = set(surface.PARTS[part]())
    lost = [fact for fact in pinned if fact not in current]
    assert pinned
    assert not lost, "These no longer hold:\n" + "\n".join(lost)


def test_export_takes_the_released_options_with_the_released_defaults(released):
    def exported(destination, **options):
        restpoint.open("trainable/checkpoint-6").export(destination, **options)
        shown = json.loads(surface.run_command(f"show {destination} --json")[1])
        files = {file.name: file.read_bytes() for file in Path(destination).iterdir() if file.name != "restpoint.json"}
        return shown["details"]["provenance"], files

    implied = exported("implied")
    assert implied == exported("spelled-out", **EXPORT_DEFAULTS)
    assert implied != exported("cast", dtype="bfloat16")
    with pytest.raises(restpoint.CheckpointError, match="overwrite"):
        exported("implied")
    with pytest.raises(TypeError, match="unknown"):
        exported("refused", unknown=True)


def test_a_check_has_a_name_an_outcome_and_a_detail_in_python_and_in_json(released):
    checks = [(check.name, check.outcome, check.detail) for check in restpoint.open("lora").verify()]
    expected = {(name, "passed") for name in ("files", "checksums", "finite values", "effect of model")}
    assert expected <= {(name, outcome) for name, outcome, _ in checks}
    assert all(isinstance(field, str) for check in checks for field in check)

    printed = json.loads(surface.run_command("verify lora --json")[1])["checkpoints"][0]["checks"]
    assert [(check["name"], check["outcome"], check["detail"]) for check in printed] == checks


def test_the_public_objects_keep_their_attributes():
    keep = restpoint.Keep(2, 10, full=1)
    assert (keep.last, keep.every, keep.lowest, keep.highest, keep.full) == (2, 10, None, None, 1)
    ending = restpoint.Preempted(15, 7)
    assert (ending.signal, ending.step, ending.code) == (15, 7, 143)
    reduction = restpoint.memory.reduce(scenarios.base())
    assert reduction.done == ()
    assert reduction.not_done.keys() >= {"gradient checkpointing", "input gradients", "no KV cache"}
    data = scenarios.loader("map", 0, scenarios.FIRST_SEED)
    assert (len(data), len(data.dataset), len(data.sampler), len(data.batch_sampler)) == (4, 7, 7, 4)
    assert (data.batch_size, data.drop_last, data.num_workers, data.pin_memory) == (2, False, 0, False)
    assert data.collate_fn(["a", "b"]) == "a b"
