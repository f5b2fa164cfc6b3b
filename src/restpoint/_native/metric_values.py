"""Checks a metric's name and value as a user gives them. It takes tensors without importing torch."""

import math
import numbers
from typing import Any


def check_metric(name: object, value: Any) -> None:
    """Raise unless the name is usable, and the value has at most one element."""
    if not isinstance(name, str) or name == "step":
        raise ValueError(f"A metric cannot be called {name!r}. To log for another step, pass step=.")
    if math.prod(shape := getattr(value, "shape", ())) != 1:
        raise ValueError(f"The metric {name!r} has shape {list(shape)}; log one number, such as its mean.")


def metric_value(name: str, value: Any) -> float:
    """Give a number, or the element of a tensor or array, as a plain number."""
    check_metric(name, value)
    number = value.item() if hasattr(value, "shape") else value
    if isinstance(number, numbers.Integral) and abs(int(number)) < 2**63:
        return int(number)
    if isinstance(number, numbers.Real):
        return float(number)
    raise TypeError(f"The metric {name!r} must be a number; got a {type(value).__name__}.")
