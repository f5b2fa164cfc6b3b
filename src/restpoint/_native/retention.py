"""Which checkpoints to keep, and why. Pure: it reads and deletes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

_DAMAGED = "damaged: kept for you to look at, and not counted"


@dataclass(frozen=True)
class Keep:
    """The checkpoints that a run keeps: the union of these rules.

    last: the newest of each of the last so many distinct steps.
    every: the first checkpoint at or past each multiple of this step.
    lowest, highest: for each metric, how many of the best. An unscored one stays until a later one is scored.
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
        raise ValueError(f"Keep's {name} must be at least 1; got {value}.{hint}")


def as_keep(keep: "Keep | Policy | int | None") -> "Keep | Policy | None":
    return keep if keep is None or isinstance(keep, Keep) or callable(keep) else Keep(last=keep)


def metrics_needed(keep: Keep) -> list[str]:
    return [*(keep.lowest or ()), *(keep.highest or ())]


class Candidate(msgspec.Struct, frozen=True):
    name: str
    step: int
    metrics: Mapping[str, float] = msgspec.field(default_factory=dict)
    full: bool = True
    finite: bool = True
    damaged: bool = False


class RetentionDecision(msgspec.Struct, frozen=True):
    name: str
    action: Literal["keep", "thin", "delete"]
    reasons: tuple[str, ...]


Policy = Callable[[Sequence[Candidate]], Sequence[RetentionDecision]]
"""A framework's own rules, in place of a Keep."""


def judge(keep: Keep | Policy | None, candidates: Sequence[Candidate]) -> list[RetentionDecision]:
    """A verdict for each candidate. They are given, and returned, oldest first."""
    if callable(keep):
        return _overrule(keep(candidates), candidates)
    good = [candidate for candidate in candidates if not candidate.damaged]
    # A later save at the same step stands in for an earlier one.
    newest_at = {candidate.step: candidate for candidate in good}
    current = [candidate for candidate in good if newest_at[candidate.step] is candidate]
    reasons: dict[str, list[str]] = defaultdict(list)
    untouchable = _safety_net(good)
    if keep is not None:
        for candidate in current[-keep.last :]:
            reasons[candidate.name].append("the newest" if keep.last == 1 else f"one of the last {keep.last}")
        if keep.every:
            _milestones(keep.every, current, reasons)
        for word, sign, counts in (("lowest", 1, keep.lowest), ("highest", -1, keep.highest)):
            for metric, count in (counts or {}).items():
                _best(f"{word} {metric}", metric, sign, count, current, reasons)
    for name, reason in untouchable.items():
        if not reasons[name] or name != good[-1].name:
            reasons[name].append(reason)

    whole = [candidate.name for candidate in good if candidate.full and reasons[candidate.name]]
    stripped = set(whole[: -keep.full]) - set(untouchable) if keep and keep.full else set()
    verdicts = []
    for candidate in candidates:
        name = candidate.name
        if candidate.damaged:
            verdicts.append(RetentionDecision(name, "keep", (_DAMAGED,)))
        elif keep is None:
            verdicts.append(RetentionDecision(name, "keep", ("no rule deletes anything",)))
        elif reasons[name]:
            verdicts.append(RetentionDecision(name, "thin" if name in stripped else "keep", tuple(reasons[name])))
        else:
            replaced = newest_at[candidate.step] is not candidate
            reason = f"step {candidate.step} was saved again" if replaced else "no rule keeps it"
            verdicts.append(RetentionDecision(name, "delete", (reason,)))
    return verdicts


def _overrule(verdicts: Sequence[RetentionDecision], candidates: Sequence[Candidate]) -> list[RetentionDecision]:
    safe = _safety_net([candidate for candidate in candidates if not candidate.damaged])
    safe |= {candidate.name: _DAMAGED for candidate in candidates if candidate.damaged}
    return [
        RetentionDecision(v.name, "keep", (safe[v.name],)) if v.name in safe and v.action != "keep" else v
        for v in verdicts
    ]


def _safety_net(good: Sequence[Candidate]) -> dict[str, str]:
    """What no rule may take or thin: a run that diverges must not rotate away its way back."""
    full = [candidate for candidate in good if candidate.full]
    finite = [candidate for candidate in full if candidate.finite]
    tiers = ((finite, "the newest with finite weights"), (full, "the newest that can resume"), (good, "the newest"))
    return {tier[-1].name: reason for tier, reason in tiers if tier}


def _milestones(every: int, current: Sequence[Candidate], reasons: dict[str, list[str]]) -> None:
    reached = 0
    for candidate in sorted(current, key=lambda candidate: candidate.step):
        if (multiple := candidate.step - candidate.step % every) > reached:
            reasons[candidate.name].append(f"the first at or past step {multiple}")
            reached = multiple


def _best(
    label: str, metric: str, sign: int, count: int, current: Sequence[Candidate], reasons: dict[str, list[str]]
) -> None:
    scored = [candidate for candidate in current if not math.isnan(candidate.metrics.get(metric, math.nan))]
    for place, candidate in enumerate(sorted(scored, key=lambda c: sign * c.metrics[metric])[:count], 1):
        reasons[candidate.name].append(label if place == 1 else f"{label}, place {place}")
    for candidate in reversed(current):
        if scored and candidate is scored[-1]:
            break
        if metric not in candidate.metrics:
            reasons[candidate.name].append(f"no {metric} yet")
