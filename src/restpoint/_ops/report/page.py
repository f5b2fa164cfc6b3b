"""Renders the facts of a run as one HTML page that fetches nothing."""

import base64
import hashlib
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from restpoint._format.manifest import now
from restpoint._format.run_config import changes_between
from restpoint._log import listed, number_text, size_text
from restpoint._native.retention import ReasonKind, RetentionAction
from restpoint._ops.diff import ModuleChange
from restpoint._ops.ls import Overview, Remark, metric_columns
from restpoint._ops.report.chart import DIAMOND, chart
from restpoint._ops.report.curves import Scale
from restpoint._ops.report.facts import Movement, RunFacts
from restpoint._ops.report.markup import Content, Markup, tag
from restpoint._ops.wording import counted, share_text, time_text
from restpoint._version import __version__

_MODULES = 12
_METRICS = 3
_UNFINISHED = "unfinished: being written, or left by a crash"


def render(facts: RunFacts) -> str:
    """Render the whole page, with its style sheet and script inside."""
    style, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # A second line of defence behind the escaping: only our own script runs, and nothing is fetched.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    name = facts.listing.location.rstrip("/").rpartition("/")[2]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: restpoint report"),
        tag("style", Markup(style)),
    )
    body = tag(
        "body",
        tag("header", tag("h1", name), tag("p", facts.listing.location), tag("dl.tiles", _tiles(facts))),
        _metrics(facts),
        _checkpoints(facts),
        _movement(facts.movement),
        _attempts(facts),
        tag("footer", f"Written by restpoint {__version__} at {time_text(now())}."),
        tag("script", Markup(script)),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def _section(title: str, aside: Content, *content: Content) -> Markup:
    return tag("section", tag("header", tag("h2", title), aside), content, id=title.lower().replace(" ", "-"))


def _table(texts: Sequence[str], numbers: Sequence[str], last: str, rows: Iterable[Iterable[Content]]) -> Markup:
    """Make a table with columns of text, then columns of numbers, then one that takes the remaining width."""
    kinds = [""] * len(texts) + [".number"] * len(numbers) + [""]

    def row(cell: str, contents: Iterable[Content]) -> Markup:
        return tag("tr", (tag(cell + kind, content) for kind, content in zip(kinds, contents, strict=True)))

    return tag("table", tag("thead", row("th", [*texts, *numbers, last])), tag("tbody", (row("td", r) for r in rows)))


def _tiles(facts: RunFacts) -> Iterator[Markup]:
    rows = facts.listing.checkpoints
    newest = next((row for row in reversed(rows) if row.counted and not row.damage), None)
    tiles = {}
    if newest and newest.step is not None:
        tiles["Finished at step" if newest.finished else "Saved up to step"] = f"{newest.step:,}"
    for best in facts.best[:2]:
        tiles[f"Kept with the {best.direction} {best.metric}"] = number_text(best.checkpoints[0].metrics[best.metric])
    tiles[counted(len(rows), "checkpoint")] = size_text(facts.listing.file_bytes)
    if stalls := [row.seconds["stall"] for row in rows if "stall" in row.seconds]:
        tiles["Median stall of a save"] = _duration(statistics.median(stalls))
    if facts.attempts:
        tiles["Resumes"] = f"{sum(bool(attempt.resumed_from) for attempt in facts.attempts):,}"
    return (tag("div.card", tag("dt", label), tag("dd", value)) for label, value in tiles.items())


def _metrics(facts: RunFacts) -> Markup:
    if not facts.series:
        return _section("Metrics", None, tag("p.card", "Nothing was logged."))
    steps = [int(step) for series in facts.series for step in series.steps[[0, -1]]]
    steps += [row.step for row in facts.listing.checkpoints if row.step is not None]
    span = Scale(min(0, *steps), max(1, *steps))
    keys = {
        "checkpoint": tag("circle.checkpoint", r=3.5),
        "best": tag("path.best", d=f"M0,0{DIAMOND}"),
        "resume": tag("line.resume", y1=-7, y2=7),
    }
    legend = tag(
        "div.legend", (tag("span", tag("svg", key, viewBox="-8 -8 16 16"), text) for text, key in keys.items())
    )
    ranked_by = {best.metric for best in facts.best}
    ordered = sorted(facts.series, key=lambda series: series.name not in ranked_by)
    return _section("Metrics", legend, tag("div.charts", (chart(series, span, facts) for series in ordered)))


def _checkpoints(facts: RunFacts) -> Markup:
    ranked_by = [best.metric for best in facts.best]
    metrics = list(dict.fromkeys([*ranked_by, *metric_columns(facts.listing.checkpoints, _METRICS)]))[:_METRICS]
    numbers = ["Step", *metrics, "Size", "Stall", "Write"]
    rows: list[list[Content]] = [
        [
            row.name,
            time_text(row.time),
            "" if row.step is None else f"{row.step:,}",
            *(number_text(row.metrics[name]) if name in row.metrics else "" for name in metrics),
            "" if row.file_bytes is None else size_text(row.file_bytes),
            *(_duration(row.seconds[name]) if name in row.seconds else "" for name in ("stall", "write")),
            tag("div.pills", _reasons(row, facts)),
        ]
        for row in reversed(facts.listing.checkpoints)
    ]
    odd = facts.listing.unreadable | dict.fromkeys(facts.listing.unfinished, _UNFINISHED)
    rows += [[name, *[""] * (1 + len(numbers)), tag("span.pill.bad", cause)] for name, cause in odd.items()]
    table = tag("div.card.scroll", _table(["Name", "Saved"], numbers, "Why it is kept", rows))
    aside = tag("p", "Training waits for the stall; the write goes on in the background.")
    return _section("Checkpoints", aside, table if rows else tag("p.card", "There is none yet."))


def _reasons(row: Overview, facts: RunFacts) -> Iterator[Markup]:
    if row.damage:
        yield tag("span.pill.bad", row.damage)
    elif decision := facts.decisions.get(row.location):
        for reason in decision.reasons:
            text = f"due to be deleted: {reason}" if decision.action is RetentionAction.DELETE else reason
            yield tag("span.pill.prize" if reason.kind in (ReasonKind.BEST, ReasonKind.PINNED) else "span.pill", text)
    else:
        yield tag("span.pill", "restpoint never deletes it")
    yield from (tag("span.pill.bad" if note is Remark.NOT_FINITE else "span.note", note) for note in row.remarks)


def _movement(movement: Movement | str) -> Markup:
    title = "How far each module moved"
    if isinstance(movement, str):
        return _section(title, None, tag("p.card", movement))
    modules = movement.diff.modules()
    longest = max((module.relative for module in modules if math.isfinite(module.relative)), default=0)

    def row(module: ModuleChange) -> list[Content]:
        figures = [f"{module.count:,}", number_text(module.largest), share_text(module.relative)]
        if not module.changed:
            return [module.name, figures[0], "", "", tag("span.note", "unchanged")]
        share = min(1.0, module.relative / longest) if longest else 1.0
        bar = tag("div.bar" if math.isfinite(module.largest) else "div.bar.bad", style=f"width:{share:.1%}")
        return [module.name, *figures, tag("div.track", bar)]

    def table(some: Sequence[ModuleChange]) -> Markup:
        return _table(["Module"], ["Values", "Largest change", "Relative change"], "", map(row, some))

    first, rest = modules[:_MODULES], modules[_MODULES:]
    more = tag("details", tag("summary", counted(len(rest), "more module")), table(rest)) if rest else None
    moved = sum(bool(module.changed) for module in modules)
    text = f"From {movement.old} to {movement.new}, {moved:,} of {counted(len(modules), 'module')} changed."
    changes = movement.diff
    if odd := [*changes.added, *changes.removed, *changes.reshaped, *changes.uncompared]:
        text += f" Not comparable: {listed(odd)}."
    return _section(title, tag("p", " ".join([text, *changes.notes])), tag("div.card.scroll", table(first), more))


def _attempts(facts: RunFacts) -> Markup | None:
    rows: list[list[Content]] = []
    for earlier, attempt in zip([None, *facts.attempts], facts.attempts, strict=False):
        comparable = earlier is not None and earlier.config is not None and attempt.config is not None
        changes = changes_between(earlier.config or {}, attempt.config or {}) if earlier and comparable else ()
        origin = [
            tag("span.note", attempt.resumed_from or "the beginning"),
            *(tag("span.pill", str(c)) for c in changes),
        ]
        rows.insert(0, [time_text(attempt.time), f"{attempt.step:,}", f"{attempt.ranks:,}", tag("div.pills", origin)])
    table = _table(["Time"], ["Step", "Ranks"], "From, and what changed in the config", rows)
    return _section("Starts", None, tag("div.card.scroll", table)) if rows else None


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"
