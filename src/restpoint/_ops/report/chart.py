"""Draws one metric as an SVG chart, so that the page is complete without scripts."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from restpoint._log import number_text
from restpoint._ops.report.curves import Curve, Scale, reduce_curve, tick_labels
from restpoint._ops.report.facts import RunFacts, Series
from restpoint._ops.report.markup import Markup, tag

DIAMOND = "m0,-7.5l7.5,7.5l-7.5,7.5l-7.5,-7.5z"
_WIDTH, _HEIGHT = 540, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 522, 12, 194


@dataclass(frozen=True)
class _Frame:
    """Maps steps and values to the chart's coordinates."""

    steps: Scale
    values: Scale

    def x(self, step: float) -> float:
        return round(_LEFT + self.steps.share(step) * (_RIGHT - _LEFT), 1)

    def y(self, value: float) -> float:
        return round(_BOTTOM - self.values.share(value) * (_BOTTOM - _TOP), 1)

    def points(self, steps: Iterable[float], values: Iterable[float]) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in zip(steps, values, strict=True))


def chart(series: Series, span: Scale, facts: RunFacts) -> Markup:
    """Draw a metric over the steps of `span`, with the run's checkpoints and resumes."""
    curve = reduce_curve(series.steps, series.values)
    resumes = [attempt.step for attempt in facts.attempts if attempt.resumed_from]
    frame = _Frame(span, Scale.of_values(curve))
    drawing = tag(
        "svg",
        _axes(frame),
        (_vertical_line("resume", frame.x(step), f"Resumed from step {step:,}") for step in resumes),
        (
            _vertical_line("not-finite", frame.x(step), f"NaN or Inf at step {step:,}")
            for step in curve.not_finite.tolist()
        ),
        _line(curve, frame),
        _checkpoint_marks(series.name, frame, facts),
        tag("line.cursor", y1=_TOP, y2=_BOTTOM),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{series.name} by step",
        data_readouts=json.dumps(_readouts(curve, frame), separators=(",", ":")),
    )
    broken = int((~np.isfinite(series.values)).sum())
    caption = tag(
        "figcaption",
        tag("h3", series.name),
        tag("span.note", "log scale") if frame.values.log else None,
        tag("span.note.bad", f"{broken:,} NaN or Inf") if broken else None,
        tag("output", f"{number_text(float(series.values[-1]))} at step {int(series.steps[-1]):,}"),
    )
    return tag("figure.card", caption, drawing)


def _axes(frame: _Frame) -> Iterator[Markup]:
    values, steps = frame.values.ticks(), frame.steps.ticks(whole=True)
    for value, label in zip(values, tick_labels(values), strict=True):
        y = frame.y(value)
        yield tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        yield tag("text", label, x=_LEFT - 8, y=y, dy=4, text_anchor="end")
    yield tag("line.axis", x1=_LEFT, x2=_RIGHT, y1=_BOTTOM, y2=_BOTTOM)
    for step, label in zip(steps, tick_labels(steps), strict=True):
        yield tag("text", label, x=frame.x(step), y=_BOTTOM + 19, text_anchor="middle")


def _vertical_line(kind: str, x: float, title: str) -> Markup:
    return tag(f"line.{kind}", tag("title", title), x1=x, x2=x, y1=_TOP, y2=_BOTTOM)


def _middles(curve: Curve) -> list[float]:
    return [(first + last) / 2 for first, last in zip(curve.firsts.tolist(), curve.lasts.tolist(), strict=True)]


def _line(curve: Curve, frame: _Frame) -> Iterator[Markup]:
    steps, lows, highs = _middles(curve), curve.lows.tolist(), curve.highs.tolist()
    if lows != highs:
        yield tag("polygon.range", points=frame.points(steps + steps[::-1], highs + lows[::-1]))
    if len(steps) == 1:
        yield tag("circle.point", cx=frame.x(steps[0]), cy=frame.y(lows[0]), r=2.5)
    yield tag("polyline.mean", points=frame.points(steps, curve.means.tolist()))


def _checkpoint_marks(metric: str, frame: _Frame, facts: RunFacts) -> Iterator[Markup]:
    """Mark each checkpoint at its value of the metric, or on the axis if it has none."""
    best = {row.location: best.direction for best in facts.best if best.metric == metric for row in best.checkpoints}
    for row in sorted(facts.listing.checkpoints, key=lambda row: row.location in best):  # The best are drawn on top.
        if row.step is None or row.damage:
            continue
        value = row.metrics.get(metric, math.nan)
        x, y = frame.x(row.step), frame.y(value) if math.isfinite(value) else _BOTTOM
        title = f"{row.name}: {number_text(value)}" if metric in row.metrics else row.name
        if row.location in best:
            yield tag("path.best", tag("title", f"{title} ({best[row.location]})"), d=f"M{x},{y}{DIAMOND}")
        else:
            yield tag("circle.checkpoint", tag("title", title), cx=x, cy=y, r=3.5)


def _readouts(curve: Curve, frame: _Frame) -> list[tuple[float, str]]:
    """List what the caption says while the pointer is near each x."""
    columns = (curve.firsts, curve.lasts, curve.means, curve.lows, curve.highs)
    readouts = []
    for first, last, mean, low, high in zip(*(column.tolist() for column in columns), strict=True):
        text = f"{number_text(mean)} at step {first:,}"
        if first != last:
            text = f"{number_text(mean)} ({number_text(low)} to {number_text(high)}) at steps {first:,} to {last:,}"
        readouts.append((frame.x((first + last) / 2), text))
    return readouts
