"""Generated training scripts, run with real `for` statements and compared with a model of what the manual promises."""

import signal
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tqdm import tqdm

import restpoint
from restpoint._run.step_state import TRANSITIONS, StepAction, StepEvent, StepState


@dataclass(frozen=True)
class Body:
    """What one step does: calls that come before its training, and how it ends."""

    calls: tuple = ()
    ending: str = "end"


@dataclass(frozen=True)
class Loop:
    """One `for` statement. Without `more`, it iterates the previous loop's `steps` object again."""

    more: int | None
    wrapper: str = "bare"
    bodies: tuple = ()
    length: int = 2
    """For islice and zip."""


CALLS = st.sampled_from(["save", "save", "stop", "signal"])
ENDINGS = ["end", "end", "end", "break before training", "break after training", "save and break", "raise"]
BODIES = st.builds(Body, st.lists(CALLS, max_size=1).map(tuple), st.sampled_from(ENDINGS))
LOOPS = st.builds(
    Loop,
    st.none() | st.integers(0, 5),
    st.sampled_from(["bare", "tqdm", "enumerate", "held", "islice", "zip"]),
    st.lists(BODIES, max_size=3).map(tuple),
    st.integers(1, 3),
)
SCRIPTS = st.lists(LOOPS | LOOPS | st.sampled_from(["save", "stop", "signal", "advance"]), max_size=6)


def run_script(location, script, every):
    """Return the step numbers that the bodies got, what was saved, and the step of a preemption."""
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    state, numbers, held, preempted = {"phase": "whole", "number": 0}, [], [], None

    def train(number):
        (-weight).backward()
        optimizer.step()
        state.update(phase="whole", number=number)

    def call(name):
        signal.raise_signal(signal.SIGUSR1) if name == "signal" else getattr(run, name)()

    def iterate(loop, steps):
        bodies = iter(loop.bodies)
        wrappers = {
            "bare": lambda: steps,
            "tqdm": lambda: tqdm(steps, disable=True),
            "enumerate": lambda: enumerate(steps),
            "held": lambda: held.append(enumerate(steps)) or held[-1],
            "islice": lambda: islice(steps, loop.length),
            "zip": lambda: zip(steps, range(loop.length), strict=False),
        }
        for item in wrappers[loop.wrapper]():
            number = item[0 if loop.wrapper == "zip" else 1] if isinstance(item, tuple) else item
            numbers.append(number)
            body = next(bodies, Body())
            for name in body.calls:
                call(name)
            if body.ending == "break before training":
                break
            state["phase"] = "half updated"
            if body.ending == "raise":
                raise MemoryError
            train(number)
            if body.ending == "break after training":
                break
            if body.ending == "save and break":
                run.save()
                break

    try:
        with restpoint.Run(location, state, every=every, progress=False) as run:
            steps = None
            train(0)  # From here the run knows that this script steps an optimizer.
            for statement in script:
                if isinstance(statement, Loop):
                    if statement.more is not None or steps is None:
                        steps = run.steps(run.step + (statement.more or 0))
                    with suppress(MemoryError):
                        iterate(statement, steps)
                elif statement == "advance":
                    before = dict(state)
                    train(run.step + 1)
                    try:
                        run.advance()
                    except restpoint.CheckpointError:  # It is refused while a held loop's step is open.
                        state.update(before)
                else:
                    call(statement)
    except restpoint.Preempted as stop:
        preempted = stop.step
    saved = []
    for checkpoint in restpoint.checkpoints(location):
        checkpoint.restore(state)
        saved.append((checkpoint.step, state["phase"], state["number"]))
    return numbers, saved, preempted


class Stopped(Exception):
    pass


@dataclass
class Model:
    every: int | None
    step: int = 0
    numbers: list = field(default_factory=list)
    saved: list = field(default_factory=list)
    phase: str = "whole"
    number: int = 0
    total: int | None = None
    loop_stopped: bool = False
    left: str | None = None
    """How the last step was left, if it was: "trained", "dropped", or "held" by an iterator that is still alive."""
    stop: bool = False
    signal: bool = False

    def predict(self, script):
        with suppress(Stopped):
            for statement in script:
                if isinstance(statement, Loop):
                    self.loop(statement)
                elif statement == "advance":
                    if self.left != "held":
                        self.phase, self.number = "whole", self.step + 1
                        self.complete(in_loop=False)
                elif statement == "save":
                    if self.left is None:
                        self.save()
                else:
                    setattr(self, statement, True)
            if self.left is None and self.step > self.last_saved():
                self.save()
        return self.numbers, self.saved, self.last_saved() if self.signal else None

    def last_saved(self):
        return self.saved[-1][0] if self.saved else 0

    def save(self):
        self.saved.append((self.step, self.phase, self.number))

    def complete(self, *, in_loop, asked=False):
        self.step, self.left = self.step + 1, None
        last = in_loop and self.step == self.total
        if last or asked or self.stop or self.signal or (self.every and self.step % self.every == 0):
            self.save()
        self.loop_stopped |= self.stop and in_loop
        self.stop = False
        if self.signal and not last:
            raise Stopped

    def loop(self, loop):
        if loop.more is not None or self.total is None:
            self.total, self.stop, self.loop_stopped = self.step + (loop.more or 0), False, False
        elif self.left == "trained":
            self.complete(in_loop=True)
        self.left = self.left and "dropped"
        bodies, count = iter(loop.bodies), 0
        while self.step < self.total and not self.loop_stopped:
            if loop.wrapper == "zip" and count == loop.length:
                self.left = "dropped"
                return
            body, count = next(bodies, Body()), count + 1
            self.numbers.append(self.step + 1)
            self.stop |= "stop" in body.calls
            self.signal |= "signal" in body.calls
            asked = "save" in body.calls or body.ending == "save and break"
            trained = body.ending not in ("break before training", "raise")
            if trained:
                self.phase, self.number = "whole", self.step + 1
            elif body.ending == "raise":
                self.phase = "half updated"
            if body.ending == "end" and not (loop.wrapper == "islice" and count == loop.length):
                self.complete(in_loop=True, asked=asked)
                continue
            if loop.wrapper == "held" and body.ending != "save and break":
                self.left = "held"
            elif asked and body.ending != "raise":
                self.step, self.left = self.step + 1, None
                self.save()
            else:
                self.left = "trained" if trained else "dropped"
            return


@settings(max_examples=120)
@given(script=SCRIPTS, every=st.sampled_from([None, 1, 2]))
@example(script=[Loop(5, bodies=(Body(), Body(ending="break before training"))), Loop(None)], every=1)
@example(script=[Loop(5, "zip"), Loop(None, "zip"), Loop(None, "zip")], every=1)
@example(script=[Loop(5, "islice"), Loop(None, "islice"), Loop(None, "islice")], every=2)
@example(script=[Loop(5, bodies=(Body(ending="break after training"),)), Loop(None)], every=1)
@example(script=[Loop(5, "held", (Body(("save",), "raise"),))], every=None)
@example(script=[Loop(5, "held", (Body(ending="raise"),)), "save"], every=None)
@example(script=[Loop(5, "held", (Body(), Body(ending="save and break")))], every=None)
def test_a_run_counts_and_saves_the_steps_that_the_model_does(script, every):
    with tempfile.TemporaryDirectory() as location:
        numbers, saved, preempted = run_script(location, script, every)
    assert (numbers, saved, preempted) == Model(every).predict(script)
    # A script that calls save() and breaks before it has trained has itself declared that step complete.
    bodies = [body for loop in script if isinstance(loop, Loop) for body in loop.bodies]
    if Body(("save",), "break before training") not in bodies:
        assert saved == [(step, "whole", step) for step, _, _ in saved]


def test_no_transition_saves_a_step_that_an_exception_has_left():
    for state, events in TRANSITIONS.items():
        if StepEvent.FAIL in events:
            assert events[StepEvent.FAIL] == (StepState.ABANDONED, StepAction.DISCARD), state
    saving = {state for state, events in TRANSITIONS.items() if any(a is StepAction.SAVE for _, a in events.values())}
    assert saving == {StepState.BETWEEN}
    assert set(TRANSITIONS) == set(StepState)


def test_without_an_optimizer_a_step_left_by_break_is_handed_out_again(tmp_path):
    trained = []
    with restpoint.Run(tmp_path, {}, every=1) as run:
        steps = run.steps(5)
        for _ in range(3):
            batches = iter("ab")
            for step in steps:
                if next(batches, None) is None:
                    break
                trained.append(step)
    assert trained == [1, 2, 3, 4, 5]


def test_a_break_out_of_an_inner_loop_does_not_end_the_step(tmp_path):
    with restpoint.Run(tmp_path, {}) as run, suppress(MemoryError):
        for _ in run.steps(5):
            for _ in range(3):
                run.save()
                break
            raise MemoryError
    assert restpoint.checkpoints(tmp_path) == []


def test_an_old_iterator_cannot_end_the_step_of_a_new_loop(tmp_path):
    with restpoint.Run(tmp_path, {}) as run:
        old = iter(run.steps(5))
        next(old)
        for _ in run.steps(2):
            old = None
    assert [checkpoint.step for checkpoint in restpoint.checkpoints(tmp_path)] == [2]


def test_an_iterator_that_outlives_its_run_says_so(tmp_path):
    with restpoint.Run(tmp_path, {}) as run:
        steps = iter(run.steps(5))
        next(steps)
    with pytest.raises(restpoint.CheckpointError, match="not open"):
        next(steps)
