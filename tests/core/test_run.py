import json
import math
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from itertools import islice

import pytest
import torch
from tqdm import tqdm

import restpoint
from restpoint import CheckpointError, MismatchError, Run
from restpoint._native import metrics
from restpoint._stores import LocalStore
from support import processes
from support.core import contents, copy_of, hold_run, names, same, script, steps, tiny_state, train, train_step, tree_of


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    location = tmp_path_factory.mktemp("unbroken")
    assert processes.run(script, location, 10) == 0
    return location


def trained(location):
    """All but the loader's own record, which also counts the batches that workers fetched ahead."""
    return {key: value for key, value in contents(location).items() if key[1] != "data"}


def rows(location):
    return [json.loads(line) for line in (location / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("at", "workers", "overlap"), [(2, 0, False), (5, 0, True), (7, 2, False), (10, 2, True)])
def test_a_killed_run_ends_where_an_unbroken_one_does(tmp_path, unbroken, at, workers, overlap):
    options = {"workers": workers, "overlap": overlap}
    assert processes.run(script, tmp_path, 10, send=[signal.SIGKILL], at=at, group=True, **options) == -signal.SIGKILL
    assert processes.run(script, tmp_path, 10, **options) == 0
    assert trained(tmp_path) == trained(unbroken)
    assert rows(tmp_path) == rows(unbroken) and [row["step"] for row in rows(tmp_path)] == list(range(1, 11))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_the_whole_group_finishes_the_step_and_saves(tmp_path, unbroken, number):
    assert processes.run(script, tmp_path, 10, workers=2, send=[number], at=4, group=True) == 128 + number
    assert steps(tmp_path) == [3, 4]
    assert processes.run(script, tmp_path, 10) == 0
    assert trained(tmp_path) == trained(unbroken)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        script(tmp_path, 10, send=[signal.SIGINT] * 2, at=2)
    assert names(tmp_path) == []


def test_a_signal_after_the_last_step_is_raised_on_leaving_and_handlers_are_put_back(tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
    reached = False
    with pytest.raises(restpoint.Preempted) as caught, Run(tmp_path, {}) as run:
        list(run.steps(2))
        signal.raise_signal(signal.SIGTERM)
        reached = True
    assert reached and (caught.value.code, caught.value.step, steps(tmp_path)) == (143, 2, [2])
    with Run(tmp_path, {}, signals=False):
        assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)] == before


def test_off_the_main_thread_it_says_that_it_catches_no_signal(tmp_path, said):
    thread = threading.Thread(target=train, args=(tmp_path, 1))
    thread.start()
    thread.join()
    assert steps(tmp_path) == [1] and "main thread" in said()


def test_one_writer_and_the_lock_does_not_outlive_it(tmp_path):
    ready = processes.context.Queue()
    owner = processes.start(hold_run, tmp_path, ready, 2)
    workers = ready.get(timeout=processes.TIMEOUT)
    try:
        with pytest.raises(restpoint.BusyError, match=f"PID {owner.pid} on host {os.uname().nodename}"):
            train(tmp_path, 1)
        owner.kill()
        while owner.exitcode is None:  # join() would wait for the workers, which hold its sentinel.
            time.sleep(0.01)
        train(tmp_path, 1)
    finally:
        owner.kill()
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
    assert steps(tmp_path) == [1]


def test_a_second_run_in_one_process_is_refused_too(tmp_path):
    with Run(tmp_path, {}), pytest.raises(restpoint.BusyError):
        Run(tmp_path, {}).__enter__()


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
    assert steps(tmp_path) == [2] and run.step == 3 and "Step 4 was left" in said()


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


def test_a_total_that_is_reached_trains_and_rewrites_nothing(tmp_path, said):
    train(tmp_path, 3)
    before = tree_of(tmp_path)
    run, _ = train(tmp_path, 2)
    after = tree_of(tmp_path)
    assert run.step == 3 and "already reached" in said()
    assert after.pop(".restpoint/start-000002.json") and after == before


def test_init_gives_weights_while_the_run_is_empty(tmp_path, said):
    _, source = train(tmp_path / "source", 3)
    state = tiny_state(seed=1)
    state["model"].double()
    with Run(tmp_path / "run", state, init=tmp_path / "source") as run:
        assert (run.step, run.resumed_from, len(state["optimizer"].state)) == (0, None, 0)
        assert same(state["model"][0].weight.float(), source["model"][0].weight.float() + 0)
        run.advance()
    with Run(tmp_path / "run", state, init=tmp_path / "gone") as run:
        assert run.step == 1
    assert "cast from float32 to float64" in said()


def test_init_refuses_a_cast_that_overflows(tmp_path):
    state = tiny_state()
    state["model"][0].weight.data.fill_(70_000)
    with pytest.raises(MismatchError, match=r"0\.weight holds values that overflow float16"):
        Run(
            tmp_path / "run", {"model": tiny_state()["model"].half()}, init=restpoint.save(tmp_path / "c", state)
        ).__enter__()


def test_resume_from_branches_bit_for_bit(tmp_path, unbroken):
    before = tree_of(unbroken)
    script(tmp_path, 10, resume_from=restpoint.open(unbroken, step=6), keep=1)
    assert steps(tmp_path) == [10] and contents(tmp_path) == contents(unbroken) and tree_of(unbroken) == before


def test_resume_from_needs_a_step(tmp_path):
    with pytest.raises(CheckpointError, match="init"):
        train(tmp_path / "run", 1, resume_from=restpoint.save(tmp_path / "c", tiny_state()))


def new_head():
    model = tiny_state(seed=1)["model"]
    model[3] = torch.nn.Linear(8, 2)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "added": [0]}


def test_skip_starts_fresh_once_and_not_after_every_kill(tmp_path):
    _, first = train(tmp_path, 2)
    state = new_head()
    head = copy_of(state["model"][3])
    with Run(tmp_path, state, skip=["model.3", "added"]) as run:
        assert same(copy_of(state["model"][3]), head) and same(copy_of(state["model"][0]), copy_of(first["model"][0]))
        assert [p in state["optimizer"].state for p in state["model"].parameters()] == [True] * 4 + [False] * 2
        for _ in run.steps(3):
            state["added"][0] += train_step(state).item()
    with Run(tmp_path, again := new_head(), skip=["model.3", "added"]):
        assert same(again["model"].state_dict(), state["model"].state_dict()) and again["added"] == state["added"]


def test_a_skip_that_names_nothing_is_refused(tmp_path):
    train(tmp_path, 1)
    with pytest.raises(MismatchError, match="optimiser"):
        train(tmp_path, 2, skip="optimiser")


def test_a_checkpoint_copied_into_an_empty_run_is_resumed_and_never_deleted(tmp_path, unbroken):
    shutil.copytree(unbroken / "checkpoint-6", tmp_path / "checkpoint-6")
    script(tmp_path, 10, keep=1)
    assert names(tmp_path) == ["checkpoint-10", "checkpoint-6"] and contents(tmp_path) == contents(unbroken)


def test_a_run_whose_only_checkpoint_was_renamed_does_not_start_from_zero(tmp_path):
    train(tmp_path, 1)
    (tmp_path / "checkpoint-1").rename(tmp_path / "best")
    with pytest.raises(CheckpointError, match=r"best.*resume_from"):
        train(tmp_path, 2)
    assert train(tmp_path, 2, resume_from=tmp_path / "best")[0].resumed_from.step == 1


def test_save_refuses_a_folder_that_is_in_use(tmp_path):
    restpoint.save(tmp_path / "c", {"a": 1})
    before = tree_of(tmp_path)
    for location in (tmp_path / "c", tmp_path):
        with pytest.raises(CheckpointError, match="already"):
            restpoint.save(location, {"a": 2})
    assert tree_of(tmp_path) == before


def test_a_log_file_gets_plain_lines_at_a_calm_pace(tmp_path, capsys):
    state = tiny_state()
    state["optimizer"].param_groups[0]["lr"] = 3e-5
    with Run(tmp_path, state) as run:
        for _ in run.steps(300):
            run.log({"tiny": 2e-7}, loss=torch.tensor(0.12341))
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Step")]
    assert lines[-1] == "Step 300 | loss: 0.1234 | tiny: 2.00e-07 | lr: 3.00e-05" and len(lines) < 20


def test_a_terminal_gets_a_bar_from_the_resumed_step(tmp_path, capsys, monkeypatch):
    train(tmp_path, 4)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Run(tmp_path, tiny_state()) as run:
        for _ in run.steps(6):
            run.log(loss=0.5)
    shown = capsys.readouterr().err
    assert "4/6" in shown and "0/6" not in shown and "6/6" in shown and "loss=0.5000, lr=1.00e-02" in shown


def test_trackers_get_every_step_and_the_file_is_strict_json(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    class Recorder(list):
        def log(self, values, step):
            self.append((step, values))

    recorder = Recorder()
    with SummaryWriter(tmp_path / "tb") as writer, Run(tmp_path, {}, trackers=[writer, recorder]) as run:
        for step in run.steps(3):
            run.log(loss=torch.tensor(step / 2 if step < 3 else math.inf))
    assert recorder == [(1, {"loss": 0.5}), (2, {"loss": 1.0}), (3, {"loss": math.inf})]
    events = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 1.0), (3, math.inf)]
    assert rows(tmp_path)[2] == {"step": 3, "loss": "Infinity"} and restpoint.open(tmp_path).metrics["loss"] == math.inf


def test_a_logged_tensor_is_not_read_at_every_step_and_keeps_its_value(tmp_path, monkeypatch):
    reads = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__float__", "cpu", "numpy"):
                reads.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    monkeypatch.setattr("restpoint._run.metrics._PAUSE", 1e6)
    total = torch.zeros(1).as_subclass(Watched)
    with Run(tmp_path, {}) as run:
        for _ in run.steps(100):
            run.log(total=total.add_(1))
    assert len(reads) == 2 and [row["total"] for row in rows(tmp_path)] == list(range(1, 101))


@pytest.mark.parametrize("value", ["text", torch.ones(2), None])
def test_a_metric_must_be_one_number(tmp_path, value):
    with Run(tmp_path, {}) as run, pytest.raises((TypeError, ValueError), match="'loss'"):
        run.log(loss=value)


def test_metrics_need_no_append_and_a_torn_line_is_set_aside(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "appendable", False)
    monkeypatch.setattr(metrics, "_SMALL", 50)
    seen = []
    train(tmp_path, 20, every=1, on_commit=lambda c: seen.append(len(metrics.read_metrics(LocalStore(str(tmp_path))))))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step":21,"lo')
    train(tmp_path, 22)
    assert seen == list(range(1, 21)) and [row["step"] for row in rows(tmp_path)] == list(range(1, 23))
    assert not list(tmp_path.glob(".restpoint/metrics-*"))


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
    assert steps(tmp_path) == saved and state["done"] == saved[-1]


def test_a_break_is_seen_while_a_progress_bar_holds_the_steps(tmp_path):
    with Run(tmp_path, {}) as run:
        bar = tqdm(run.steps(9))
        for step in bar:
            if step == 4:
                break
        run.save()
        assert bar.total == 9 and next(run.steps(9)) == 4
    assert steps(tmp_path) == []


def test_on_commit_can_score_its_checkpoint(tmp_path):
    def score(checkpoint):
        run.log(error=abs(checkpoint.step - 2))

    with Run(tmp_path, {}, every=1, keep=restpoint.Keep(lowest={"error": 1}), on_commit=score) as run:
        list(run.steps(4))
        run.save()
    assert steps(tmp_path) == [2, 4] and restpoint.open(tmp_path)._reader.summary.finished


def test_init_does_not_restart_a_run_that_was_copied_without_its_hidden_folder(tmp_path):
    weights = restpoint.save(tmp_path / "weights", tiny_state())
    train(tmp_path / "run", 2, init=weights)
    shutil.rmtree(tmp_path / "run/.restpoint")
    assert train(tmp_path / "run", 3, init=weights)[0].resumed_from.step == 2


def test_skip_in_a_run_that_started_empty_resets_nothing_later(tmp_path):
    _, trained_state = train(tmp_path, 2, skip=["model.3"])
    _, resumed = train(tmp_path, 2, skip=["model.3"])
    assert same(resumed["model"].state_dict(), trained_state["model"].state_dict())


def test_skip_hits_only_what_it_names(tmp_path):
    def build(seed):
        model = tiny_state(seed)["model"]
        return {
            "model": model,
            "teacher": torch.nn.ModuleDict({"model": tiny_state(seed + 1)["model"]}),
            "best": model.state_dict(),
        }

    saved, fresh = build(0), build(5)
    before = copy_of(fresh["model"])
    restpoint.save(tmp_path / "c", saved).restore(fresh, skip=["model"])
    assert same(copy_of(fresh["model"]), before) and same(copy_of(fresh["teacher"]), copy_of(saved["teacher"]))


def test_steps_can_be_taken_in_slices(tmp_path):
    with Run(tmp_path, {}, every=2) as run:
        numbers = run.steps(5)
        assert [(part, step) for part in "abc" for step in islice(numbers, 2)] == list(
            zip("aabbc", range(1, 6), strict=True)
        )
    assert steps(tmp_path) == [2, 4, 5]
