"""Durations and sizes, as users write them."""

import math
import re
from datetime import timedelta

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|min|s|m|h|d) ?")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", re.IGNORECASE)


def seconds_in(name: str, value: object) -> float:
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        text = value.strip().lower()
        if _DURATION.sub("", text) or not text:
            raise ValueError(f"{name}={value!r} is not a duration. Write it as '90s', '15m' or '1h30m'.")
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text))
    else:
        raise TypeError(f"{name} must be a timedelta or a text such as '15m'; got {value!r}.")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be longer than nothing; got {value!r}.")
    return seconds


def bytes_in(name: str, value: int | str) -> int:
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        value = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2].lower() or " "))
    if isinstance(value, bool) or not isinstance(value, int) or value <= 0:
        raise ValueError(f"{name} must be a number of bytes, or a text such as '4GB'; got {value!r}.")
    return value
