"""Parses durations and sizes as users write them."""

import math
import re
from datetime import timedelta

from restpoint._errors import UsageError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|min|s|m|h|d) ?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", re.IGNORECASE)


def seconds_in(name: str, value: object) -> float:
    """Parse a duration: a timedelta, or a text such as "90s" or "1h30m". `name` is the option's, for the error."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        text = value.strip().lower()
        if _DURATION.sub("", text) or not text:
            raise UsageError(f"{name}={value!r} is not a duration. Write it as '90s', '15m' or '1h30m'.")
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))
    else:
        raise TypeError(f"{name} must be a timedelta or a text such as '15m'; got {value!r}.")
    if not 0 < seconds < math.inf:
        raise UsageError(f"{name} must be longer than zero; got {value!r}.")
    return seconds


def bytes_in(name: str, value: object) -> int:
    """Parse a size: a number of bytes, or a text such as "500MB" or "2GiB". `name` is the option's, for the error."""
    if match := _SIZE.fullmatch(str(value).strip()):
        base, power = 1024 if match[3] else 1000, " kmgt".index(match[2].lower() or " ")
        if size := int(float(match[1]) * base**power):
            return size
    raise UsageError(f"{name} must be a number of bytes, or a size such as '500MB' or '2GiB'; got {value!r}.")
