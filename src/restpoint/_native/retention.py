"""Decides which checkpoints a run keeps, and why. It is pure: it reads and deletes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

import msgspec
from typing_extensions import Self

from restpoint._enums import StrEnum
from restpoint._errors import UsageError

MetricDirection = Literal["lowest", "highest"]


@dataclass(frozen=True)
class Keep:
    """Says which checkpoints a run keeps. A checkpoint stays if any of these rules keeps it.

    last: the newest of each of the last so many distinct steps.
    every: the first checkpoint at or past each multiple of this step.
    lowest, highest: for each metric, how many of the best. An unscored one stays until a later one is scored.
        Of equal scores, the older checkpoint is the better.
    full: how many of the newest keep their training state. The other kept ones keep every module's weights.
    """

    __module__ = "restpoint"

    last: int = 1
    every: int | None = None
    lowest: Mapping[str, int] | None = None
    highest: Mapping[str, int] | None = None
    full: int | None = None

    def __post_init__(self) -> None:
        _require_count("last", self.last, " To delete nothing, pass keep=None.")
        for name in ("every", "full"):
            if getattr(self, name) is not None:
                _require_count(name, getattr(self, name))
        for name in ("lowest", "highest"):
            counts = getattr(self, name)
            if counts is not None and not isinstance(counts, Mapping):
                raise TypeError(f"Keep's {name} maps a metric to a count, such as {{'val_loss': 2}}; got {counts!r}.")
            for metric, count in (counts or {}).items():
                _require_count(f"{name}[{metric!r}]", count)


def _require_count(name: str, value: object, hint: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"Keep's {name} must be a whole number; got {value!r}.{hint}")
    if value < 1:
        raise UsageError(f"Keep's {name} must be at least 1; got {value}.{hint}")


def as_keep(keep: Keep | int | None) -> Keep | None:
    """Turn a `keep` argument into its rules: a number N means the last N."""
    return keep if keep is None or isinstance(keep, Keep) else Keep(last=keep)


def metric_rules(keep: Keep) -> list[tuple[MetricDirection, str, int]]:
    """List the rules that rank by a metric, as direction, metric and how many to keep."""
    rules: dict[MetricDirection, Mapping[str, int]] = {"lowest": keep.lowest or {}, "highest": keep.highest or {}}
    return [(direction, metric, count) for direction, counts in rules.items() for metric, count in counts.items()]


def metrics_needed(keep: Keep) -> list[str]:
    """List the metrics by which these rules rank checkpoints."""
    return [metric for _, metric, _ in metric_rules(keep)]


class Candidate(msgspec.Struct, frozen=True):
    """What the rules need to know of one checkpoint."""

    name: str
    step: int
    metrics: Mapping[str, float] = msgspec.field(default_factory=dict)
    full: bool = True
    """Whether it still has its training state."""
    finite: bool = True
    damaged: bool = False
    finite_optimizer: bool = True


class RetentionAction(StrEnum):
    """What happens to a checkpoint. The values are those of `prune --json`."""

    KEEP = "keep"
    STRIP = "thin"
    DELETE = "delete"


class ReasonKind(Enum):
    """The kinds of reason for keeping or deleting a checkpoint."""

    RECENT = auto()
    MILESTONE = auto()
    BEST = auto()
    UNSCORED = auto()
    SAFETY_NET = auto()
    DAMAGED = auto()
    NO_RULES = auto()
    SAVED_AGAIN = auto()
    UNWANTED = auto()
    POLICY = auto()
    """A framework's own rule."""
    PINNED = auto()
    HELD = auto()
    """A follower has yet to finish with it."""
    LINKED = auto()
    UNREADABLE = auto()
    USER_OWNED = auto()
    UNKNOWN_FOLDER = auto()


class RetentionReason(str):
    """A reason in words, as it is printed and written to JSON, with a `kind` for code to branch on."""

    kind: ReasonKind

    def __new__(cls, kind: ReasonKind, text: str) -> Self:
        reason = super().__new__(cls, text)
        reason.kind = kind
        return reason

    def __reduce__(self) -> tuple[type[Self], tuple[ReasonKind, str]]:
        return type(self), (self.kind, str(self))


class RetentionDecision(msgspec.Struct, frozen=True):
    """What happens to one checkpoint, and every reason for it."""

    name: str
    action: RetentionAction
    reasons: tuple[RetentionReason, ...]


Policy = Callable[[Sequence[Candidate]], Sequence[RetentionDecision]]
"""A framework's own rules, in place of a Keep."""


class _Rule(NamedTuple):
    """The checkpoints that one rule keeps, and the words for the one at each index."""

    kind: ReasonKind
    kept: Sequence[Candidate]
    text: Callable[[int], str]


_DAMAGED = RetentionReason(ReasonKind.DAMAGED, "damaged: kept for you to look at, and not counted")


def kept_because(name: str, kind: ReasonKind, text: str) -> RetentionDecision:
    """Make the decision to keep a checkpoint for one reason."""
    return RetentionDecision(name, RetentionAction.KEEP, (RetentionReason(kind, text),))


def best_first(candidates: Sequence[Candidate], metric: str, direction: MetricDirection) -> list[Candidate]:
    """Rank the candidates, given oldest first, by a metric. Of equal scores, the older is the better.

    It leaves out those that have no score, that are damaged, or whose step was saved again.
    """
    return _ranked(_current(candidates), metric, direction)


def judge(
    keep: Keep | Policy | None, candidates: Sequence[Candidate], *, brief: bool = False
) -> list[RetentionDecision]:
    """Decide what happens to each candidate. They are given, and returned, oldest first.

    With `brief`, it may leave out those that a rule keeps as they are, whose reasons take most of its time to word.
    """
    if callable(keep):
        return _overrule(keep(candidates), candidates)
    good = [candidate for candidate in candidates if not candidate.damaged]
    current = _current(good)
    rules = list(_rules(keep, current)) if keep else []
    protected = _safety_net(good)
    wanted = {each.name for rule in rules if rule.kind is not ReasonKind.UNSCORED for each in rule.kept}
    kept = wanted.union(
        protected, (each.name for rule in rules if rule.kind is ReasonKind.UNSCORED for each in rule.kept)
    )
    to_strip: set[str] = set()
    if keep and keep.full:
        to_strip = set([each.name for each in good if each.full and each.name in kept][: -keep.full]) - set(protected)
    if brief:
        wanted -= to_strip
        candidates = [candidate for candidate in candidates if candidate.name not in wanted]
    reasons = _reasons(rules, kept.intersection(candidate.name for candidate in candidates))
    for name, reason in protected.items():
        if not reasons[name] or name != good[-1].name:
            reasons[name].append(reason)
    current_names = {candidate.name for candidate in current} if candidates else set()

    def decide(candidate: Candidate) -> RetentionDecision:
        name = candidate.name
        if candidate.damaged:
            return RetentionDecision(name, RetentionAction.KEEP, (_DAMAGED,))
        if keep is None:
            return kept_because(name, ReasonKind.NO_RULES, "no rule deletes anything")
        if reasons[name]:
            action = RetentionAction.STRIP if name in to_strip else RetentionAction.KEEP
            return RetentionDecision(name, action, tuple(reasons[name]))
        if name in current_names:
            reason = RetentionReason(ReasonKind.UNWANTED, "no rule keeps it")
        else:
            reason = RetentionReason(ReasonKind.SAVED_AGAIN, f"step {candidate.step} was saved again")
        return RetentionDecision(name, RetentionAction.DELETE, (reason,))

    return [decide(candidate) for candidate in candidates]


def spare(
    decisions: Sequence[RetentionDecision], protected: Mapping[str, Sequence[RetentionReason]]
) -> list[RetentionDecision]:
    """Overrule the rules for each checkpoint that is pinned or held: it stays as it is."""

    def spared(decision: RetentionDecision) -> RetentionDecision:
        earlier = () if decision.action is RetentionAction.DELETE else decision.reasons
        return RetentionDecision(decision.name, RetentionAction.KEEP, (*earlier, *protected[decision.name]))

    return [spared(decision) if protected.get(decision.name) else decision for decision in decisions]


def _current(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Select the undamaged candidates, of which a later save at a step stands in for an earlier one."""
    newest_at = {candidate.step: candidate for candidate in candidates if not candidate.damaged}
    if len(newest_at) == len(candidates):
        return list(candidates)
    return [candidate for candidate in candidates if newest_at.get(candidate.step) is candidate]


def _rules(keep: Keep, current: Sequence[Candidate]) -> Iterator[_Rule]:
    recent = "the newest" if keep.last == 1 else f"one of the last {keep.last}"
    yield _Rule(ReasonKind.RECENT, current[-keep.last :], lambda _: recent)
    if keep.every:
        yield _milestones(keep.every, current)
    for direction, metric, count in metric_rules(keep):
        yield from _best(direction, metric, count, current)


def _milestones(every: int, current: Sequence[Candidate]) -> _Rule:
    kept, due = [], every
    for candidate in sorted(current, key=attrgetter("step")):
        if (step := candidate.step) >= due:
            kept.append(candidate)
            due = step - step % every + every
    return _Rule(ReasonKind.MILESTONE, kept, lambda at: f"the first at or past step {kept[at].step // every * every}")


def _best(direction: MetricDirection, metric: str, count: int, current: Sequence[Candidate]) -> Iterator[_Rule]:
    best = _ranked(current, metric, direction)[:count]
    yield _Rule(ReasonKind.BEST, best, lambda at: f"{direction} {metric}" + (f", place {at + 1}" if at else ""))
    since = takewhile(lambda each: math.isnan(each.metrics.get(metric, math.nan)), reversed(current))
    yield _Rule(
        ReasonKind.UNSCORED, [each for each in since if metric not in each.metrics], lambda _: f"no {metric} yet"
    )


def _ranked(current: Sequence[Candidate], metric: str, direction: MetricDirection) -> list[Candidate]:
    scored = [each for each in current if not math.isnan(each.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda each: each.metrics[metric], reverse=direction == "highest")


def _reasons(rules: Sequence[_Rule], names: Collection[str]) -> dict[str, list[RetentionReason]]:
    """Word every reason why the rules keep the checkpoints of these names."""
    reasons = defaultdict(list)
    for kind, kept, text in rules if names else ():
        for at, candidate in enumerate(kept):
            if candidate.name in names:
                reasons[candidate.name].append(RetentionReason(kind, text(at)))
    return reasons


def _overrule(decisions: Sequence[RetentionDecision], candidates: Sequence[Candidate]) -> list[RetentionDecision]:
    """Apply the safety net to a framework's decisions."""
    safe = _safety_net([candidate for candidate in candidates if not candidate.damaged])
    safe |= {candidate.name: _DAMAGED for candidate in candidates if candidate.damaged}
    return [
        RetentionDecision(decision.name, RetentionAction.KEEP, (safe[decision.name],))
        if decision.name in safe and decision.action != RetentionAction.KEEP
        else decision
        for decision in decisions
    ]


def _safety_net(good: Sequence[Candidate]) -> dict[str, RetentionReason]:
    """Name what no rule may delete or strip: a run that diverges must not rotate away its way back."""
    tiers: dict[str, Callable[[Candidate], bool]] = {
        "the newest with finite weights and optimizer state": lambda it: it.full and it.finite and it.finite_optimizer,
        "the newest with finite weights": lambda it: it.full and it.finite,
        "the newest that can resume": lambda it: it.full,
        "the newest": lambda it: True,
    }
    newest = {text: next(filter(fits, reversed(good)), None) for text, fits in tiers.items()}
    return {found.name: RetentionReason(ReasonKind.SAFETY_NET, text) for text, found in newest.items() if found}
