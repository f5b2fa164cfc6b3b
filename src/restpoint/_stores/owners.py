"""The record of its owner that every lock and lease holds, and the messages about it."""

import functools
import os
import secrets
import socket
import time

import msgspec

from restpoint._errors import BusyError, UsageError
from restpoint._log import log


class Owner(msgspec.Struct):
    """The process that holds a lock or lease."""

    host: str
    pid: int
    token: str = ""
    """Tells one lock from another, where host and PID repeat, as they do in containers."""
    period: float = 0
    """Of a lease: how many seconds without a renewal end it. 0 once it is released."""
    renewals: int = 0

    def __str__(self) -> str:
        return f"PID {self.pid} on host {self.host}"


def this_process(period: float = 0) -> Owner:
    return Owner(socket.gethostname(), os.getpid(), secrets.token_hex(8), period)


def parse_owner(data: bytes) -> Owner | None:
    try:
        return msgspec.json.decode(data, type=Owner)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def busy(subject: str, owner: Owner | None) -> BusyError:
    return BusyError(
        f"{subject} is being written by {owner or 'another process'}. Stop that process, or use another location."
    )


def taken_over(subject: str, owner: Owner | None) -> BusyError:
    return BusyError(
        f"{subject} was taken over by {owner or 'another process'}, so this process writes no more there. "
        "What it had committed is safe."
    )


def removed(subject: str) -> BusyError:
    return BusyError(
        f"{subject} was taken over or removed while this process held it, so this process writes no more "
        "there. Its folder was deleted or moved, or its link now leads elsewhere, and another job may be using it."
    )


@functools.cache
def warn_of_rivals(subject: str, cause: str) -> None:
    log.warning("One writer cannot be guaranteed for %s: %s. Do not start two jobs on it.", subject, cause)


def seconds_setting(name: str, default: float) -> float:
    text = os.environ.get(name, "")
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 86_400:
        raise UsageError(f"{name} is {text!r}; give a number of seconds above 0 and up to a day.")
    return seconds


def lease_period() -> float:
    return seconds_setting("RESTPOINT_LEASE_SECONDS", 20)


class Stopwatch:
    """Measures time on two clocks, since the monotonic one stops during a suspend, and the other can be set back."""

    def __init__(self) -> None:
        self._started = time.monotonic(), time.time()

    @property
    def seconds(self) -> float:
        return max(time.monotonic() - self._started[0], time.time() - self._started[1])
