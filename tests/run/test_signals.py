"""A run's signal handlers."""

import signal
import threading

import pytest

import restpoint
from restpoint import Run
from support.runs import names, steps
from support.scripts.loops import script
from support.training import train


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
    assert reached
    assert (caught.value.code, caught.value.step, steps(tmp_path)) == (143, 2, [2])
    with Run(tmp_path, {}, signals=False):
        assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)] == before


def test_off_the_main_thread_it_says_that_it_catches_no_signal(tmp_path, said):
    thread = threading.Thread(target=train, args=(tmp_path, 1))
    thread.start()
    thread.join()
    assert steps(tmp_path) == [1]
    assert "main thread" in said()
