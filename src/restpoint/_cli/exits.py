"""Defines the exit codes, and turns a command's errors into a message and a code."""

import functools
import os
from collections.abc import Callable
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


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, NotFoundError | UsageError):
        return str(error), USAGE
    if isinstance(error, CheckpointError | OSError | ImportError):
        return str(error), FAILED
    return f"unexpected {type(error).__name__}: {error}\nTo see where, run again with RESTPOINT_TRACEBACK=1.", FAILED
