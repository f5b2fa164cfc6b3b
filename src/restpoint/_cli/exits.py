"""Defines the exit codes, and turns a command's errors into a message and a code."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, ParamSpec

import typer

from restpoint._errors import CheckpointError, NotFoundError, UsageError
from restpoint._log import options_as_flags, printable, say

SUCCESS = 0
FAILED = 1
"""A checkpoint is damaged, two differ, the operation was refused, or a check failed."""
USAGE = 2
"""The usage was wrong, or nothing was found."""
NOT_CHECKED = 3
"""A check that was asked for could not be made."""
BY_OUTCOME = {"passed": SUCCESS, "failed": FAILED, "not checked": NOT_CHECKED}

_P = ParamSpec("_P")


def fail(message: str, code: int = FAILED) -> NoReturn:
    """Print an error message to stderr, and exit."""
    say(f"restpoint: {printable(message, lines=True)}")
    raise typer.Exit(code)


def reporting_errors(command: Callable[_P, None]) -> Callable[_P, None]:
    """Wrap a command, so that its messages name flags and its errors end in a message instead of a traceback."""

    @functools.wraps(command)
    def reported(*args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            with options_as_flags():
                command(*args, **kwargs)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("RESTPOINT_TRACEBACK"):
                raise
            fail(*_explain(error))

    return reported


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that a command ends its child processes and cleans up."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, NotFoundError | UsageError):
        return str(error), USAGE
    if isinstance(error, CheckpointError | OSError | ImportError):
        return str(error), FAILED
    return f"unexpected {type(error).__name__}: {error}\nTo see where, run again with RESTPOINT_TRACEBACK=1.", FAILED
