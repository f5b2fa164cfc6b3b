"""Decides which checkpoints a run keeps, and why. It is pure: it reads and deletes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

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

_Reasons = dict[str, list[RetentionReason]]
_DAMAGED = RetentionReason(ReasonKind.DAMAGED, "damaged: kept for you to look at, and not counted")


def kept_because(name: str, kind: ReasonKind, text: str) -> RetentionDecision:
    """Make the decision to keep a checkpoint for one reason."""
    return RetentionDecision(name, RetentionAction.KEEP, (RetentionReason(kind, text),))


def best_first(candidates: Sequence[Candidate], metric: str, direction: MetricDirection) -> list[Candidate]:
    """Rank the candidates, given oldest first, by a metric. Of equal scores, the older is the better.

    It leaves out those that have no score, that are damaged, or whose step was saved again.
    """
    scored = [each for each in _current(candidates) if not math.isnan(each.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda each: each.metrics[metric], reverse=direction == "highest")


def judge(keep: Keep | Policy | None, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
    """Decide what happens to each candidate. They are given, and returned, oldest first."""
    if callable(keep):
        return _overrule(keep(candidates), candidates)
    good = [candidate for candidate in candidates if not candidate.damaged]
    current = _current(good)
    reasons = _reasons_to_keep(keep, current) if keep else defaultdict(list)
    protected = _safety_net(good)
    for name, reason in protected.items():
        if not reasons[name] or name != good[-1].name:
            reasons[name].append(reason)
    full = [candidate.name for candidate in good if candidate.full and reasons[candidate.name]]
    to_strip = set(full[: -keep.full]) - set(protected) if keep and keep.full else set()
    current_names = {candidate.name for candidate in current}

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
    return [candidate for candidate in candidates if newest_at.get(candidate.step) is candidate]


def _reasons_to_keep(keep: Keep, current: Sequence[Candidate]) -> _Reasons:
    reasons: _Reasons = defaultdict(list)
    recent = RetentionReason(ReasonKind.RECENT, "the newest" if keep.last == 1 else f"one of the last {keep.last}")
    for candidate in current[-keep.last :]:
        reasons[candidate.name].append(recent)
    if keep.every:
        _add_milestones(keep.every, current, reasons)
    for direction, metric, count in metric_rules(keep):
        _add_best(direction, metric, count, current, reasons)
    return reasons


def _add_milestones(every: int, current: Sequence[Candidate], reasons: _Reasons) -> None:
    reached = 0
    for candidate in sorted(current, key=lambda candidate: candidate.step):
        if (multiple := candidate.step - candidate.step % every) > reached:
            text = f"the first at or past step {multiple}"
            reasons[candidate.name].append(RetentionReason(ReasonKind.MILESTONE, text))
            reached = multiple


def _add_best(
    direction: MetricDirection, metric: str, count: int, current: Sequence[Candidate], reasons: _Reasons
) -> None:
    ranked = best_first(current, metric, direction)
    for place, candidate in enumerate(ranked[:count], 1):
        text = f"{direction} {metric}" + (f", place {place}" if place > 1 else "")
        reasons[candidate.name].append(RetentionReason(ReasonKind.BEST, text))
    scored = {candidate.name for candidate in ranked}
    for candidate in reversed(current):
        if candidate.name in scored:
            break
        if metric not in candidate.metrics:
            reasons[candidate.name].append(RetentionReason(ReasonKind.UNSCORED, f"no {metric} yet"))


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
    full = [candidate for candidate in good if candidate.full]
    finite = [candidate for candidate in full if candidate.finite]
    tiers = (
        ([each for each in finite if each.finite_optimizer], "the newest with finite weights and optimizer state"),
        (finite, "the newest with finite weights"),
        (full, "the newest that can resume"),
        (good, "the newest"),
    )
    return {tier[-1].name: RetentionReason(ReasonKind.SAFETY_NET, text) for tier, text in tiers if tier}
