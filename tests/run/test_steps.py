"""When a run saves, and which steps count as complete."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from itertools import islice

import pytest
from tqdm import tqdm

import restpoint
from restpoint import CheckpointError, Run
from support.runs import names, steps
from support.training import train


def test_save_in_a_step_takes_effect_at_its_end_and_once(tmp_path):
    state = {"done": 0}
    with Run(tmp_path, state, every=2) as run:
        for step in run.steps(9):
            run.save()
            run.save()
            with pytest.raises(CheckpointError, match="when that step ends"):
                run.wait()
            state["done"] = step
            if step == 3:
                break
        assert run.step == 3
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    for checkpoint in restpoint.checkpoints(tmp_path):
        checkpoint.restore(state)
        assert state["done"] == checkpoint.step


def test_a_step_left_by_break_is_not_saved(tmp_path, said):
    with Run(tmp_path, {}, every=2) as run:
        for step in run.steps(9):
            if step == 4:
                break
        run.save()
    assert steps(tmp_path) == [2]
    assert run.step == 3
    assert "Step 4 was left" in said()


def test_stop_ends_after_the_current_step(tmp_path):
    with Run(tmp_path, {}) as run:
        assert [run.stop() if step == 2 else step for step in run.steps(9)] == [1, None]
        assert list(run.steps(4)) == [3, 4]
    assert steps(tmp_path) == [2, 4]


def test_an_exception_lets_the_pending_save_finish_and_starts_no_other(tmp_path):
    with pytest.raises(ZeroDivisionError), Run(tmp_path, {}, every=2) as run:
        try:
            for step in run.steps(9):
                run.save() if step == 3 else None
                run.log(loss=1 / (3 - step))
        finally:
            run.log(crashed=1)
    assert names(tmp_path) == ["checkpoint-2"]


def test_a_clean_exit_saves_the_steps_of_a_loop_of_your_own(tmp_path):
    committed = []
    with Run(tmp_path, {}, every=2, keep=1, on_commit=lambda c: committed.append((c.step, bool(c.verify())))) as run:
        for _ in range(5):
            run.advance()
    assert committed == [(2, True), (4, True), (5, True)]
    with pytest.raises(CheckpointError, match="not open"):
        run.advance()


def test_an_error_in_on_commit_is_raised_and_the_checkpoint_stands(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 1, on_commit=lambda checkpoint: 1 / 0)
    assert steps(tmp_path) == [1]


@pytest.mark.parametrize("every", ["15m", "0.25h", "14m 60s", timedelta(minutes=15)])
def test_saves_by_duration(tmp_path, monkeypatch, every):
    clock, real = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + clock[0])
    with Run(tmp_path, {}, every=every) as run:
        for _ in run.steps(7):
            clock[0] += 6 * 60
    assert steps(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize("every", [0, -5, "15", "soon", "0s", 1.5, True])
def test_a_wrong_interval_is_refused(tmp_path, every):
    with pytest.raises((ValueError, TypeError), match="every"):
        Run(tmp_path, {}, every=every)


@pytest.mark.parametrize("wrap", [lambda steps: steps, tqdm, enumerate], ids=["bare", "tqdm", "enumerate"])
@pytest.mark.parametrize(("leave", "saved"), [("break", [2, 3]), ("raise", [2])])
def test_save_then_break_saves_at_once_and_save_then_an_error_never(tmp_path, wrap, leave, saved):
    state = {"done": 0}
    with pytest.raises(SystemExit), Run(tmp_path, state, every=2) as run:
        with suppress(MemoryError):
            for _ in wrap(run.steps(9)):
                state["done"] += 1
                if state["done"] == 3:
                    run.save()
                    if leave == "raise":
                        raise MemoryError
                    break
        state["done"] = "changed after the loop"
        run.wait()
        sys.exit(0)
    restpoint.open(tmp_path).restore(state)
    assert steps(tmp_path) == saved
    assert state["done"] == saved[-1]


def test_a_break_is_seen_while_a_progress_bar_holds_the_steps(tmp_path):
    with Run(tmp_path, {}) as run:
        bar = tqdm(run.steps(9))
        for step in bar:
            if step == 4:
                break
        run.save()
        assert bar.total == 9
        assert next(run.steps(9)) == 4
    assert steps(tmp_path) == []


def test_steps_can_be_taken_in_slices(tmp_path):
    with Run(tmp_path, {}, every=2) as run:
        numbers = run.steps(5)
        assert [(part, step) for part in "abc" for step in islice(numbers, 2)] == list(
            zip("aabbc", range(1, 6), strict=True)
        )
    assert steps(tmp_path) == [2, 4, 5]
