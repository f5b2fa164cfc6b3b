"""An evaluator in another process sees every checkpoint, scores it, and never blocks training."""

import errno
import math
import os
import shutil
import threading
import time

import numpy as np
import pytest
import torch

import restpoint
from restpoint import Keep, NotFoundError
from support import processes
from support.cli import cli
from support.files import read_run_files
from support.mirrors import logged
from support.runs import names, steps, write_scored_run
from support.scripts.evaluators import hold_the_first, score_each
from support.servers import wait_until
from support.training import quiet_run, tiny_state, train, train_step


def holds(location):
    return [*location.glob(".restpoint/protection/hold-*")]


def test_evaluators_that_start_before_the_run_score_each_checkpoint_and_the_best_are_kept(tmp_path):
    location, state = tmp_path / "run", tiny_state()
    queues = [processes.context.Queue() for _ in range(2)]
    followers = [
        processes.start(score_each, location, metric, best, queue)
        for (metric, best), queue in zip({"a": 2, "b": 5}.items(), queues, strict=True)
    ]
    wait_until(lambda: len(holds(location)) == 2, "both hold")
    with quiet_run(location, state, every=1, keep=Keep(lowest={"a": 1, "b": 1}, full=1)) as run:
        for _ in run.steps(8):
            train_step(state)
        assert [processes.finish(follower) for follower in followers] == [0, 0]
    assert [[queue.get() for _ in range(8)] for queue in queues] == [[*range(1, 9)]] * 2
    assert steps(location) == [2, 5, 8]
    assert restpoint.open(location, step="lowest:b").step == 5
    assert logged(location) == [{"step": step, "a": abs(step - 2), "b": abs(step - 5)} for step in range(1, 9)]
    assert not holds(location)


@pytest.mark.parametrize("kind", ["folder", pytest.param("bucket", marks=pytest.mark.parts)])
def test_each_is_held_until_the_next_is_asked_for_and_a_slow_follower_is_warned_of(request, tmp_path, said, kind):
    location = request.getfixturevalue("minio").url() if kind == "bucket" else tmp_path
    with quiet_run(location, tiny_state(), every=1, keep=1) as run:
        run.advance(), run.wait()
        follower = restpoint.follow(location)
        assert next(follower).step == 1
        for _ in range(4):
            run.advance()
        run.wait()
        assert steps(location) == [1, 2, 3, 4, 5]
        assert "4 checkpoints are kept only because they wait to be evaluated" in said()
        assert f"held by a follower, PID {os.getpid()}" in said()
        assert [next(follower).step for _ in range(2)] == [2, 3]
        run.advance(), run.wait()
        assert steps(location) == [3, 4, 5, 6]
        follower.close()
        run.advance()
    assert steps(location) == [7]


def test_the_hold_of_a_dead_follower_lapses_and_that_of_a_live_one_does_not(tmp_path, said):
    ready = processes.context.Queue()
    with quiet_run(tmp_path, tiny_state(), every=1, keep=1) as run:
        run.advance()
        follower = processes.start(hold_the_first, tmp_path, ready, "0.5")
        assert ready.get(timeout=processes.TIMEOUT) == 1
        run.advance(), run.wait()
        time.sleep(1.6)
        run.advance(), run.wait()
        assert steps(tmp_path) == [1, 2, 3]
        follower.kill()
        processes.finish(follower)
        run.advance(), run.wait()
        time.sleep(1.6)
        run.advance()
    assert (steps(tmp_path), holds(tmp_path)) == ([5], [])
    assert f"PID {follower.pid} on host" in said()
    assert "held no more" in said()


def test_it_ends_after_the_last_finished_checkpoint_or_after_its_timeout(tmp_path, said):
    assert [*restpoint.follow(tmp_path, timeout=0.1)] == []
    for total in (2, 4):
        train(tmp_path, total, every=1)
    assert [checkpoint.step for checkpoint in restpoint.follow(tmp_path)] == [1, 2, 3, 4]
    with quiet_run(tmp_path, tiny_state(), every=1) as run:
        run.advance()
    assert [checkpoint.step for checkpoint in restpoint.follow(tmp_path, timeout="100ms")] == [1, 2, 3, 4, 5]
    assert said().count("so the follower stops") == 2


def test_it_goes_on_past_a_finished_checkpoint_while_a_later_start_trains(tmp_path):
    train(tmp_path, 1)
    seen = []
    with quiet_run(tmp_path, tiny_state()) as run:
        follower = threading.Thread(target=lambda: seen.extend(each.step for each in restpoint.follow(tmp_path)))
        follower.start()
        wait_until(lambda: seen, "it has the first")
        time.sleep(0.3)
        for _ in run.steps(2):
            pass
    follower.join()
    assert seen == [1, 2]


def test_a_step_that_is_redone_after_a_fallback_is_yielded_again(tmp_path):
    train(tmp_path, 2, every=1)
    follower = restpoint.follow(tmp_path)
    old = [next(follower) for _ in range(2)][-1]
    shutil.rmtree(old.location)
    train(tmp_path, 3, every=1)
    assert [checkpoint.step for checkpoint in follower] == [2, 3]


def test_a_follower_that_may_not_write_says_that_it_cannot_hold(run, said, monkeypatch):
    def read_only(*args, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", read_only)
    assert [checkpoint.step for checkpoint in restpoint.follow(run)] == [10, 20, 30, 40]
    assert said().count("Read-only file system. So this follower cannot hold") == 1


@pytest.mark.parts
def test_it_asks_a_bucket_at_a_calm_pace(minio, proxy, said):
    location = minio.url()
    with quiet_run(location, tiny_state(), every=1) as run:  # So its checkpoint is not a finished one.
        run.advance()
    follower = restpoint.follow(location, timeout=3)
    next(follower)
    proxy.requests.clear()
    assert [*follower] == []
    assert "so the follower stops" in said()
    assert len([request for request in proxy.requests if "list-type" in request.path]) <= 6


def test_scores_from_outside_count_for_the_report_and_for_the_next_start(run, tmp_path):
    checkpoint = restpoint.open(run, step=10)
    checkpoint.log({"bleu": torch.tensor([31.5])}, wer=np.float32(0.25), odd=math.nan)
    checkpoint.log(bleu=32)
    assert (checkpoint.metrics["bleu"], restpoint.open(run, step="highest:bleu").metrics["wer"]) == (32, 0.25)
    assert cli("report", run, "--output", tmp_path / "page.html", "--quick").code == 0
    assert "bleu" in (tmp_path / "page.html").read_text()
    restpoint.open(run).log(bleu=3)
    write_scored_run(run, 50, keep=Keep(highest={"bleu": 1}))
    assert steps(run) == [10, 50]
    assert logged(run)[9] == {"step": 10, "loss": 1.5, "bleu": 32, "wer": 0.25, "odd": "NaN"}


def test_writers_of_scores_do_not_overwrite_each_other(run):
    threads = [threading.Thread(target=restpoint.open(run).log, args=({f"m{n}": n},)) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert restpoint.open(run).metrics == {"loss": 2.5} | {f"m{n}": n for n in range(8)}


def test_bad_scores_and_a_pruned_checkpoint_change_nothing(run):
    checkpoint = restpoint.open(run, step=10)
    before = read_run_files(run)
    for metrics, error in (({"a": "high"}, TypeError), ({"a": torch.ones(2)}, ValueError), ({"step": 1}, ValueError)):
        with pytest.raises(error):
            checkpoint.log({"fine": 1} | metrics)
    assert read_run_files(run) == before
    cli("prune", run, "--keep", 1)
    with pytest.raises(NotFoundError, match="pruned"):
        checkpoint.log(a=1)
    assert names(run) == ["checkpoint-40"]
    with pytest.raises(ValueError, match="is one checkpoint"):
        next(restpoint.follow(run / "checkpoint-40"))
