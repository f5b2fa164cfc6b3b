"""`restpoint prune`: its rules, its dry run, and what it never deletes."""

import pytest

import restpoint
from support.cli import cli
from support.files import flip_bit, read_files
from support.runs import small_model


def names(run):
    return sorted(path.name for path in run.glob("checkpoint-*"))


def actions(done):
    return {row["name"]: row["action"] for row in done.json["checkpoints"]}


@pytest.mark.parametrize(
    "flags",
    [[], ["--full", 1], ["--keep", 0], ["--keep", -1], ["--lowest", "loss=0"], ["--highest", "=2"], ["--dry-run"]],
)
def test_it_refuses_to_run_without_a_sound_rule(run, flags):
    before = read_files(run)
    assert cli("prune", run, *flags).code == 2
    assert read_files(run) == before


def test_a_dry_run_gives_reasons_and_foretells_the_real_one(run):
    before, rules = read_files(run), ["--keep", 1, "--lowest", "loss", "--every", 30, "--full", 2]
    assert [line.split(maxsplit=2) for line in cli("prune", run, *rules, "--dry-run").out.splitlines()[1:5]] == [
        ["checkpoint-10", "delete", "no rule keeps it"],
        ["checkpoint-20", "strip", "lowest loss"],
        ["checkpoint-30", "keep", "the first at or past step 30"],
        ["checkpoint-40", "keep", "the newest"],
    ]
    foretold = cli("prune", run, *rules, "--dry-run", "--json").json
    assert read_files(run) == before
    assert cli("prune", run, *rules, "--json").json == foretold | {"dry_run": False}
    gone = [path for path in before.keys() - read_files(run).keys() if not path.endswith("/restpoint.json")]
    assert foretold["freed_bytes"] == sum(len(before[path]) for path in gone)
    assert names(run) == ["checkpoint-20", "checkpoint-30", "checkpoint-40"]
    assert "weights only" in cli("ls", run).out
    assert cli("verify", run).code == 0


def test_a_count_follows_the_metric(run):
    cli("prune", run, "--highest", "loss=2")
    assert names(run) == ["checkpoint-10", "checkpoint-40"]


def test_a_mistyped_metric_loses_nothing(run, said):
    cli("prune", run, "--lowest", "los")
    assert len(names(run)) == 4
    assert "They have: loss" in said()


def test_it_does_not_prune_down_to_a_damaged_checkpoint(run):
    flip_bit(run / "checkpoint-40/model.safetensors")
    cli("prune", run, "--last", 1)
    assert names(run) == ["checkpoint-30", "checkpoint-40"]
    assert "damaged" in cli("ls", run).out


def test_what_is_not_the_runs_own_is_kept_and_listed(run):
    (run / "checkpoint-10").rename(run / "checkpoint-best")
    (run / "checkpoint-20/restpoint.json").write_text("{")
    done = cli("prune", run, "--keep", 1, "--json")
    assert [name for name, action in actions(done).items() if action != "keep"] == ["checkpoint-30"]
    assert (
        names(run)
        == ["checkpoint-20", "checkpoint-40", "checkpoint-best"]
        == sorted(set(actions(done)) - {"checkpoint-30"})
    )


def test_a_live_run_allows_only_a_dry_run(run):
    with restpoint.Run(run, {"model": small_model(), "moments": {}}, progress=False, signals=False):
        assert cli("prune", run, "--keep", 1, "--dry-run").code == 0
        done = cli("prune", run, "--keep", 1)
    assert (done.code, "PID" in done.err) == (1, True)
    assert len(names(run)) == 4


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_linked_checkpoint_is_kept_for_that_reason(run, tmp_path, flags):
    (run / "checkpoint-10").rename(tmp_path / "archived")
    (run / "checkpoint-10").symlink_to(tmp_path / "archived")
    before = read_files(tmp_path / "archived")
    linked, *_ = cli("prune", run, "--keep", 1, "--json", *flags).json["checkpoints"]
    assert (linked["name"], linked["action"]) == ("checkpoint-10", "keep")
    assert "link" in linked["reasons"][0]
    assert "damaged" not in linked["reasons"][0]
    assert read_files(tmp_path / "archived") == before
