"""A pinned checkpoint is neither pruned nor stripped, whenever and from wherever it was pinned."""

import itertools
import shutil
import threading

import pytest

import restpoint
from restpoint import CheckpointError, Keep, NotFoundError
from restpoint._stores import LocalStore
from support import processes
from support.cli import cli
from support.comparing import stored_state
from support.files import read_run_files
from support.runs import steps
from support.servers import wait_until
from support.training import quiet_run, tiny_state, train


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.parts)])
def location(request, tmp_path):
    return request.getfixturevalue("minio").url() if request.param == "bucket" else tmp_path / "run"


@pytest.mark.parametrize("keep", [1, Keep(last=5, full=1)])
def test_a_pin_outlasts_training_and_pruning_until_it_is_removed(location, keep):
    train(location, 2, every=1)
    first = restpoint.open(location, step=1)
    whole = stored_state(first.location)
    first.pin("début 1.0")
    train(location, 4, every=1, keep=keep)
    assert cli("prune", location, "--keep", 1).code == 0
    assert steps(location) == [1, 4]
    assert stored_state(restpoint.open(location, step="pinned:début 1.0").location) == whole
    first.unpin("début 1.0")
    assert cli("prune", location, "--keep", 1).code == 0
    assert steps(location) == [4]


def test_another_process_pins_while_the_run_trains(tmp_path):
    with quiet_run(tmp_path, tiny_state(), every=1, keep=1) as run:
        run.advance(), run.wait()
        assert processes.restpoint_command("pin", tmp_path, "good").stdout == "Pinned checkpoint-1 as good.\n"
        run.advance(), run.advance(), run.wait()
        assert steps(tmp_path) == [1, 3]
        assert cli("unpin", tmp_path, "good", "--json").json == {"name": "good", "checkpoint": "checkpoint-1"}
        run.advance()
    assert steps(tmp_path) == [4]


@pytest.mark.parametrize("keep", [1, Keep(last=2, full=1)], ids=["delete", "strip"])
def test_at_whichever_point_of_pruning_a_pin_comes_it_holds_or_says_that_it_is_too_late(
    tmp_path, monkeypatch, said, keep
):
    outcomes = set()
    for point in itertools.count():
        location, calls, outcome = tmp_path / str(point), itertools.count(), []
        train(location, 1)
        first, warned = restpoint.open(location), said().count("keeps only weights")
        pinner = threading.Thread(target=pin_and_tell, args=(first, outcome))

        def pausing(real, point=point, calls=calls, pinner=pinner, location=location):
            def call(store, *args, **options):
                pruning = (
                    threading.current_thread() is not pinner and (location / "checkpoint-2/restpoint.json").exists()
                )
                if pruning and next(calls) == point:
                    pinner.start()
                    wait_until(
                        lambda: not pinner.is_alive() or [*location.glob(".restpoint/*/pin-*")], "it has written"
                    )
                return real(store, *args, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("list", "publish", "delete"):
                patch.setattr(LocalStore, name, pausing(getattr(LocalStore, name)))
            train(location, 2, keep=keep)
        if pinner.ident is None:
            break
        pinner.join()
        in_time = outcome == [True] and said().count("keeps only weights") == warned
        outcomes.add(in_time)
        assert (location / "checkpoint-1/state").exists() == in_time
        assert bool([*location.glob(".restpoint/*/pin-*")]) == outcome[0]
        assert cli("verify", location).code == 0
    assert outcomes == {True, False}


def pin_and_tell(checkpoint, outcome):
    try:
        checkpoint.pin("late")
        outcome.append(True)
    except NotFoundError:
        outcome.append(False)


def test_a_name_moves_and_a_checkpoint_may_have_several(run, said):
    for step, name in ((10, "best"), (20, "best"), (20, "paper"), (20, "paper")):
        assert cli("pin", run, name, "--step", step).code == 0
    assert "The pin best has moved from checkpoint-10 to checkpoint-20." in said()
    assert [row["pins"] for row in cli("ls", run, "--json").json["checkpoints"]] == [[], ["best", "paper"], [], []]
    assert "best, paper" in cli("ls", run).out
    assert "pinned as paper" in cli("prune", run, "--keep", 1, "--dry-run").out


def test_two_pins_of_one_name_at_once_do_not_remove_each_other(run, monkeypatch):
    both, real = threading.Barrier(2, timeout=processes.TIMEOUT), {"publish": LocalStore.publish}
    real["delete"] = LocalStore.delete

    def in_step(name):
        def call(*args, **options):
            both.wait()
            result = real[name](*args, **options)
            both.wait()
            return result

        return call

    threads = [threading.Thread(target=restpoint.open(run, step=step).pin, args=("best",)) for step in (10, 20)]
    with monkeypatch.context() as patch:
        for name in real:
            patch.setattr(LocalStore, name, in_step(name))
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert restpoint.open(run, step="pinned:best").step in (10, 20)
    restpoint.open(run, step=30).pin("best")
    assert [row["pins"] for row in cli("ls", run, "--json").json["checkpoints"]] == [[], [], ["best"], []]


def test_the_report_shows_pins_as_text_and_a_copy_keeps_them(run, tmp_path):
    restpoint.open(run, step=10).pin("<b>&")
    assert cli("report", run, "--output", tmp_path / "page.html", "--quick").code == 0
    assert "pinned as &lt;b&gt;&amp;" in (tmp_path / "page.html").read_text()
    assert cli("copy", run, tmp_path / "copy").code == 0
    assert restpoint.open(tmp_path / "copy", step="pinned:<b>&").step == 10


def test_a_pin_is_not_inherited_by_a_later_checkpoint_with_the_same_name(tmp_path):
    train(tmp_path, 2, every=1)
    restpoint.open(tmp_path).pin("gone")
    shutil.rmtree(tmp_path / "checkpoint-2")
    train(tmp_path, 2)
    with pytest.raises(NotFoundError, match="is on checkpoint-2, which is not in"):
        restpoint.open(tmp_path, step="pinned:gone")


def test_a_pin_that_cannot_be_read_still_keeps_its_checkpoint(run, said):
    restpoint.open(run, step=10).pin("good")
    next(run.glob(".restpoint/*/pin-*")).write_text("{")
    assert cli("prune", run, "--keep", 1).code == 0
    assert steps(run) == [10, 40]
    assert "Its checkpoint is kept until you delete it" in said()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["pin", "a/b"], "cannot have a slash"),
        (["pin", ""], "1 to 200 printable"),
        (["pin", "a\x1b[31m"], "1 to 200 printable"),
        (["pin", "x", "--step", 7], "no checkpoint of step 7"),
        (["unpin", "bset"], "no pin called 'bset'. Its pins are: best."),
        (["show", "--step", "pinned:bset"], "no pin called 'bset'. Its pins are: best."),
    ],
)
def test_bad_input_names_the_cause_and_changes_nothing(run, words, cause):
    restpoint.open(run).pin("best")
    before = read_run_files(run)
    done = cli(words[0], run, *words[1:])
    assert (done.code, cause in done.err, read_run_files(run)) == (2, True, before), done


def test_only_a_runs_checkpoint_can_be_pinned_and_only_its_own_pin_removed(run, tmp_path):
    with pytest.raises(CheckpointError, match="does not lie in a run"):
        restpoint.save(tmp_path / "alone", tiny_state()).pin("x")
    restpoint.open(run).pin("best")
    with pytest.raises(NotFoundError, match="is on checkpoint-40, not on"):
        restpoint.open(run, step=10).unpin("best")
