"""The checkpoints that lie at a location, and the choice of one by its step or by a metric."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from restpoint._errors import CheckpointError, DamagedError, NotFoundError, UsageError
from restpoint._foreign.base import ForeignReader
from restpoint._format.reader import Depth, Reader
from restpoint._log import listed, log
from restpoint._native.mirror_status import MirrorStatus, read_mirror_status
from restpoint._native.pins import no_such_pin
from restpoint._native.protection import Pin, read_pins
from restpoint._native.retention import MetricDirection
from restpoint._native.scan import RunIndex, rank_checkpoints, warn_of_later_steps

Step = int | str | None
"""A step's number, "latest", "lowest:METRIC", "highest:METRIC" or "pinned:NAME". None means the latest."""


def metric_rule(step: Step) -> tuple[str, MetricDirection] | None:
    """Give the metric and the direction of a step such as "lowest:loss", or None for any other step."""
    rule = re.fullmatch(r"(lowest|highest):(.+)", step) if isinstance(step, str) else None
    return (rule[2], "lowest" if rule[1] == "lowest" else "highest") if rule else None


@dataclass
class Found:
    """What lies at a location: a run, or one checkpoint."""

    location: str
    is_run: bool
    checkpoints: list[Reader]
    """The run's sequence, oldest first, or the one checkpoint."""
    others: list[Reader] = field(default_factory=list)
    """Those outside the sequence: renamed, copied in, a final model, or left by the tool that the run came from."""
    unreadable: dict[str, CheckpointError] = field(default_factory=dict)
    """What is named like a checkpoint and cannot be opened, with the error."""
    unfinished: list[str] = field(default_factory=list)
    """The folders of our saves and deletes that did not finish."""
    run_index: RunIndex | None = None
    """The index, if a run of ours has started here."""
    ordered: bool = True
    """Whether anything says which checkpoint is the newest."""

    @classmethod
    def single(cls, reader: Reader) -> "Found":
        """Describe a location that is one checkpoint."""
        return cls(reader.location, False, [reader])

    def pick(self, step: Step = None) -> Reader:
        """Choose the checkpoint that `step` means."""
        if step is None or step == "latest":
            return self._newest()
        if isinstance(step, int) and not isinstance(step, bool):
            return self._at(step)
        if rule := metric_rule(step):
            return self._best(*rule)
        if isinstance(step, str) and step.startswith("pinned:"):
            return self._pinned(step.removeprefix("pinned:"))
        raise UsageError(
            f'step is a number, "latest", "lowest:METRIC" or "highest:METRIC", or "pinned:NAME", not {step!r}.'
        )

    def pins(self) -> list[Pin]:
        """Read the run's pins, the oldest first."""
        return [*read_pins(self.run_index.store).values()] if self.run_index and self.run_index.run else []

    def mirror_status(self) -> MirrorStatus | None:
        """Read what the run's writer has noted of its mirror, if it has had one."""
        return read_mirror_status(self.run_index.store) if self.run_index and self.run_index.run else None

    def _newest(self) -> Reader:
        if not self.is_run:
            return self.checkpoints[0]
        if self.run_index and self.run_index.has_checkpoints:
            newest = self.run_index.newest()
            warn_of_later_steps(newest, [*self.checkpoints, *self.others])
            return newest
        if not self.ordered:
            names = listed((reader.name for reader in self.checkpoints), 20)
            raise NotFoundError(f"Nothing says which checkpoint in {self.location} is the newest. Name one: {names}.")
        return self._newest_intact()

    def _newest_intact(self) -> Reader:
        """Other tools record no commit, so their newest checkpoint is the newest whose files are all there."""
        errors = list(self.unreadable.values())
        for reader in reversed(self.checkpoints):
            try:
                reader.integrity(Depth.FILES)
            except DamagedError as error:
                errors.append(error)
                continue
            for passed_over in errors:
                log.warning("%s Opening %s.", passed_over, reader.name)
            warn_of_passed_over(reader, self.others)
            if aside := [other.location for other in self.others if other.step is None]:
                log.info("Opening %s, the newest with a step, and not the weights in %s.", reader.name, listed(aside))
            return reader
        if errors:
            raise errors[-1]
        advice = f" Name one of: {listed(other.location for other in self.others)}." if self.others else ""
        raise NotFoundError(f"{self.location} holds no finished checkpoint.{advice}")

    def _at(self, step: int) -> Reader:
        for readers in (self.checkpoints, self.others):
            if matches := [reader for reader in readers if reader.step == step]:
                return ([reader for reader in matches if reader.damage is None] or matches)[-1]
        for name, error in self.unreadable.items():
            if re.search(rf"(^|/)(checkpoint-|iter_0*){step}(-\d+)?$", name):
                raise error
        steps = sorted({reader.step for reader in self.checkpoints if reader.step is not None})
        there = f"It has step{'s' * (len(steps) > 1)} {listed(steps, 20)}." if steps else "It records no step."
        raise NotFoundError(f"{self.location} has no checkpoint of step {step}. {there}")

    def _pinned(self, name: str) -> Reader:
        pins = self.pins()
        named = [pin for pin in pins if pin.name == name]
        if not named:
            raise no_such_pin(self.location, name, [pin.name for pin in pins])
        readers = (*self.others, *self.checkpoints)
        if matches := [each for each in readers if each.summary and each.summary.identity == named[-1].checkpoint]:
            return ([reader for reader in matches if reader.damage is None] or matches)[-1]
        if (error := self.unreadable.get(named[-1].folder)) is not None:
            raise error
        mirror = self.mirror_status()
        there = mirror is not None and named[-1].checkpoint in mirror.checkpoints.values()
        advice = f" Open it in the mirror, {mirror.location}." if mirror and there else ""
        raise NotFoundError(f"The pin {name!r} is on {named[-1].folder}, which is not in {self.location}.{advice}")

    def _best(self, metric: str, direction: MetricDirection) -> Reader:
        if (mirror := self.mirror_status()) and (absent := mirror.beyond(self.checkpoints)):
            log.warning(
                "%s has checkpoints that are only in its mirror, %s, and are not ranked here: %s. Open the mirror to "
                "choose among all of them.",
                self.location,
                mirror.location,
                listed(absent),
            )
        if ranked := rank_checkpoints(self.checkpoints, metric, direction):
            return ranked[0]
        names = {name for reader in self.checkpoints if reader.damage is None for name in reader.metrics}
        seen = listed(sorted(names), 20) or "none"
        raise NotFoundError(f"No checkpoint in {self.location} has a value for {metric!r}. Metrics seen: {seen}.")


def warn_of_passed_over(newest: Reader, others: Iterable[Reader]) -> None:
    """Warn of the checkpoints that are further on than the one that their tool's file names as the latest."""
    warn_of_later_steps(newest, [other for other in others if isinstance(other, ForeignReader) and other.latest_file])
