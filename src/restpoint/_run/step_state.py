"""Where a Run stands in its training step, as one state with a table of transitions.

The table holds one rule: the state is saved only where a step is known to be complete.
"""

from enum import Enum, auto


class StepState(Enum):
    NEW = auto()
    """The Run has not been entered."""
    BETWEEN = auto()
    """No step is in progress, and the state is that of the last complete one."""
    RUNNING = auto()
    """The body of `steps()` is running."""
    RUNNING_TO_SAVE = auto()
    """The body is running, and has called `save()`."""
    SUSPENDED = auto()
    """The loop was left after the step had trained. The step is complete if the same loop is taken up again."""
    ABANDONED = auto()
    """The loop was left before the step's end, so the state may be half updated."""
    CLOSED = auto()


class StepEvent(Enum):
    ENTER = auto()
    BEGIN = auto()
    """A loop hands out the number of a step."""
    END = auto()
    """The loop that began the step asks for the next one."""
    PAUSE = auto()
    """The loop was left without an exception, after the step had trained."""
    BREAK = auto()
    """The loop was left without an exception, and nothing shows that the step had trained."""
    FAIL = auto()
    """The loop was left by an exception, or in a way that cannot be told from one."""
    CONTINUE = auto()
    """The loop that was left is iterated again."""
    SAVE = auto()
    ADVANCE = auto()
    EXIT = auto()


class StepAction(Enum):
    NOTHING = auto()
    COMPLETE = auto()
    """Count the step, and save or stop if that is due."""
    COMPLETE_REQUESTED = auto()
    """The same for a step that asked for a save."""
    COMPLETE_AND_SAVE = auto()
    """Count the step and save it at once, since no loop is left to ask the other ranks."""
    DISCARD = auto()
    """Warn that the step is neither counted nor saved."""
    SAVE = auto()
    REFUSE_SAVE = auto()
    REFUSE_ADVANCE = auto()


class StepRequest(Enum):
    """What the script has asked for. Under several ranks it is granted a step later, and stands until then."""

    SAVE = auto()
    STOP = auto()


_S, _E, _A = StepState, StepEvent, StepAction

TRANSITIONS: dict[StepState, dict[StepEvent, tuple[StepState, StepAction]]] = {
    _S.NEW: {_E.ENTER: (_S.BETWEEN, _A.NOTHING)},
    _S.BETWEEN: {
        _E.BEGIN: (_S.RUNNING, _A.NOTHING),
        _E.SAVE: (_S.BETWEEN, _A.SAVE),
        _E.ADVANCE: (_S.BETWEEN, _A.COMPLETE),
        _E.EXIT: (_S.CLOSED, _A.SAVE),
    },
    _S.RUNNING: {
        _E.END: (_S.BETWEEN, _A.COMPLETE),
        _E.PAUSE: (_S.SUSPENDED, _A.NOTHING),
        _E.BREAK: (_S.ABANDONED, _A.DISCARD),
        _E.FAIL: (_S.ABANDONED, _A.DISCARD),
        _E.SAVE: (_S.RUNNING_TO_SAVE, _A.NOTHING),
        _E.ADVANCE: (_S.RUNNING, _A.REFUSE_ADVANCE),
        _E.EXIT: (_S.CLOSED, _A.DISCARD),
    },
    _S.RUNNING_TO_SAVE: {
        _E.END: (_S.BETWEEN, _A.COMPLETE_REQUESTED),
        _E.PAUSE: (_S.BETWEEN, _A.COMPLETE_AND_SAVE),
        _E.BREAK: (_S.BETWEEN, _A.COMPLETE_AND_SAVE),
        _E.FAIL: (_S.ABANDONED, _A.DISCARD),
        _E.SAVE: (_S.RUNNING_TO_SAVE, _A.NOTHING),
        _E.ADVANCE: (_S.RUNNING_TO_SAVE, _A.REFUSE_ADVANCE),
        _E.EXIT: (_S.CLOSED, _A.DISCARD),
    },
    _S.SUSPENDED: {
        _E.CONTINUE: (_S.BETWEEN, _A.COMPLETE),
        _E.FAIL: (_S.ABANDONED, _A.DISCARD),
        _E.SAVE: (_S.SUSPENDED, _A.REFUSE_SAVE),
        _E.ADVANCE: (_S.BETWEEN, _A.COMPLETE),
        _E.EXIT: (_S.CLOSED, _A.DISCARD),
    },
    _S.ABANDONED: {
        _E.BEGIN: (_S.RUNNING, _A.NOTHING),
        _E.SAVE: (_S.ABANDONED, _A.REFUSE_SAVE),
        _E.ADVANCE: (_S.BETWEEN, _A.COMPLETE),
        _E.EXIT: (_S.CLOSED, _A.NOTHING),
    },
    _S.CLOSED: {},
}
"""For each state and event, the next state and what Run does. An event that a state does not list changes nothing."""

IN_STEP = (StepState.RUNNING, StepState.RUNNING_TO_SAVE)


def transition(state: StepState, event: StepEvent) -> tuple[StepState, StepAction]:
    """Look up the next state, and what to do on the way there."""
    return TRANSITIONS[state].get(event, (state, StepAction.NOTHING))
