"""Reduces a metric's values to what a chart has room for, and chooses the scales of its axes."""

import math
from dataclasses import dataclass

import numpy as np

from restpoint._format.dtypes import Array

BUCKETS = 400
_HUGE = 1e300  # Past this, sums and ranges overflow.


@dataclass(frozen=True)
class Curve:
    """A metric in buckets of neighbouring steps. Each keeps its extremes, so that a one-step spike still shows."""

    firsts: Array
    lasts: Array
    means: Array
    lows: Array
    highs: Array
    not_finite: Array
    """For each bucket that has a NaN or Inf, the first such step."""


def reduce_curve(steps: Array, values: Array) -> Curve:
    """Reduce a metric to at most BUCKETS buckets. The steps must be in ascending order."""
    finite = np.isfinite(values)
    broken = steps[~finite]
    steps, values = steps[finite], values[finite].clip(-_HUGE, _HUGE)
    starts = _bucket_starts(steps)
    stops = np.append(starts[1:], len(steps))[: len(starts)]
    return Curve(
        firsts=steps[starts],
        lasts=steps[stops - 1],
        means=np.add.reduceat(values, starts) / (stops - starts),
        lows=np.minimum.reduceat(values, starts),
        highs=np.maximum.reduceat(values, starts),
        not_finite=broken[_bucket_starts(broken)],
    )


def _bucket_starts(steps: Array) -> Array:
    if len(steps) <= BUCKETS:
        return np.arange(len(steps))
    # The last step stands alone, so that the curve ends at the value that was logged last.
    edges = np.linspace(steps[0], steps[-1], BUCKETS)
    return np.unique(np.searchsorted(steps, edges).clip(max=len(steps) - 1))


@dataclass(frozen=True)
class Scale:
    """The range of an axis, which is linear or logarithmic."""

    low: float
    high: float
    log: bool = False

    @classmethod
    def of_values(cls, curve: Curve) -> "Scale":
        """Fit a scale to a curve: a logarithmic one if a linear one would press most of it against the floor."""
        if not len(curve.means):
            return cls(0, 1)
        low, high = float(curve.lows.min()), float(curve.highs.max())
        if high - low <= max(1e-12 * abs(high), 1 / _HUGE):
            margin = abs(high) / 10 if abs(high) > 1 / _HUGE else 1
            return cls(low - margin, high + margin)
        if low > 1 / _HUGE and high > 20 * float(np.median(curve.means)):
            return cls(low / 1.2, high * 1.2, log=True)
        margin = (high - low) * 0.06
        return cls(low - margin, high + margin)

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        value = min(max(value, self.low), self.high)
        if self.log:
            return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return (value - self.low) / (self.high - self.low)

    def ticks(self, *, whole: bool = False) -> list[float]:
        """Choose a few round values within the range; only whole numbers if `whole`."""
        if self.log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            if last - first >= 2:
                return [10.0**power for power in range(first, last + 1, math.ceil((last - first + 1) / 6))]
            rounded = (factor * 10.0**power for power in range(first - 1, last + 1) for factor in (1, 3))
            return [value for value in rounded if self.low <= value <= self.high]
        rough = max((self.high - self.low) / 7.5, 1 if whole else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return [count * gap for count in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def tick_labels(ticks: list[float]) -> list[str]:
    """Find the shortest labels that tell the ticks apart."""
    for digits in range(3, 15):
        labels = [_short(tick, digits) for tick in ticks]
        if len(set(labels)) == len(labels):
            break
    return labels


def _short(value: float, digits: int) -> str:
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(value) < 1e12:
            return f"{value / scale:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3:
        return np.format_float_scientific(value, digits - 1, trim="-", exp_digits=1).replace(".e", "e")
    return f"{value:.{digits}g}".replace("e+", "e")
