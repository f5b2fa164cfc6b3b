"""Run a script unbroken, run it again with kills, and say what the difference between the two proves."""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from restpoint._format.reader import Reader
from restpoint._log import listed, log
from restpoint._ops.drill.differences import ComparedItem, differences
from restpoint._ops.drill.sandbox import PLACEHOLDER, CheckpointKey, Sandbox, checkpoints_in, written_at

DrillVerdict = Literal["exact", "missing state", "no resume", "not deterministic", "not interrupted", "script failed"]
_OUTCOMES = {"exact": "passed", "missing state": "failed", "no resume": "failed"}
_Checkpoints = Mapping[CheckpointKey, Reader]
_Gaps = dict[int, list[ComparedItem]]
"""What differs at each step that two passes both saved, in order of step."""


@dataclass
class Finding:
    verdict: DrillVerdict
    message: str
    advice: list[str] = field(default_factory=list)
    step: int | None = None
    """The first at which checkpoints differ."""
    items: list[ComparedItem] = field(default_factory=list)
    output: str = ""
    """The last words of a start that failed."""

    @property
    def outcome(self) -> str:
        return _OUTCOMES.get(self.verdict, "not checked")


class Drill:
    def __init__(self, stage: Sandbox, *, kills: int, ignore: Sequence[str]) -> None:
        self._stage = stage
        self._kills = kills
        self._ignore = ignore
        self.killed_at: list[int] = []
        """For each kill, the newest step that had been saved."""
        self.compared: list[int] = []
        self.unseeded: set[ComparedItem] = set()
        """Global generators that differ with no kill to blame. If training drew from one, other entries show it."""

    def run(self) -> Finding:
        unbroken = self._unbroken("unbroken", "Running it unbroken.")
        if isinstance(unbroken, Finding):
            return unbroken
        *inner, last = sorted({place.step for place in unbroken}) or [0]
        if not (points := _spread([step for step in inner if step > 0], self._kills)):
            return _nowhere_to_kill(last, saved=bool(unbroken))
        failure = self._kill_and_restart(points, last)
        killed = self._stage.set_aside("killed")
        if failure:
            return failure
        if not self.killed_at:
            advice = "It does not wait for the drill as a restpoint Run does. Give it more steps after its first save."
            return Finding("not interrupted", "It reached its last checkpoint before it could be killed.", [advice])
        return self._judge(unbroken, killed)

    def _unbroken(self, name: str, announcement: str) -> _Checkpoints | Finding:
        log.info(announcement)
        status = self._stage.start(name)
        checkpoints = self._stage.set_aside(name)
        return self._crash("script failed", "even unbroken", status) if status else checkpoints

    def _kill_and_restart(self, points: Sequence[int], last: int) -> Finding | None:
        stage = self._stage
        before: dict[CheckpointKey, tuple[str, int]] = {}
        for point in (*points, None):
            saved = max((place.step for place in before), default=0)
            if point is not None and point <= saved:
                continue
            goal = "to finish" if point is None else f"to be killed once step {point} is saved"
            log.info("%s, %s.", "Restarting it" if before else "Starting it afresh", goal)
            status = stage.start("killed", kill_at=point)
            if status and before:
                return self._crash("no resume", f"when restarted with step {saved} saved", status)
            if status:
                return self._crash("script failed", "before it was killed", status)
            after = {place: written_at(reader) for place, reader in checkpoints_in(stage.live).items()}
            fresh = [place for place in after if before and after[place] != before.get(place)]
            if redone := [p.step for p in fresh if p.step < saved or (p.step == saved and not stage.resumed_at(p))]:
                message = f"It did not resume: restarted with step {saved} saved, it saved step {min(redone)} again."
                return Finding("no resume", message, ["The same command must both start the run and continue it."])
            if status is not None:
                break
            before = after
            if 0 < (saved := max((place.step for place in after), default=0)) < last:
                log.info("Killed it with SIGKILL; step %d is the newest that was saved.", saved)
                self.killed_at.append(saved)
        return None

    def _judge(self, unbroken: _Checkpoints, killed: _Checkpoints) -> Finding:
        log.info("Comparing the checkpoints.")
        gaps = self._gaps(unbroken, killed)
        self.compared = sorted({place.step for place in unbroken.keys() & killed.keys()})
        if early := self._first_noise({step: items for step, items in gaps.items() if step <= self.killed_at[0]}):
            return _not_deterministic(*early)
        if self._first(gaps):
            again = self._unbroken("unbroken-2", "They differ. Running it unbroken once more, to learn why.")
            if isinstance(again, Finding):
                return again
            if noise := self._first_noise(self._gaps(unbroken, again)):
                return _not_deterministic(*noise)
        if first := self._first(gaps):
            step, items = first
            message = (
                "Something is missing from your state. Two unbroken runs agree, but after a kill with step "
                f"{max(kill for kill in self.killed_at if kill < step)} saved, the run first differs at step {step}."
            )
            return Finding("missing state", message, _suspects(unbroken.values()), step, items)
        message = (
            f"It resumes exactly. Killed with step{'s' * (len(self.killed_at) > 1)} {listed(self.killed_at)} saved, it "
            f"ends at step {self.compared[-1]} bit for bit where the unbroken run does."
        )
        return Finding("exact", message)

    def _gaps(self, first: _Checkpoints, second: _Checkpoints) -> _Gaps:
        gaps: _Gaps = {}
        for place in sorted(first.keys() & second.keys()):
            items = differences(first[place], second[place])
            gaps.setdefault(place.step, []).extend(item for item in items if not any(map(item.matches, self._ignore)))
        ends = [max(side) for side in (first, second) if side]
        if lone := [end.step for end in ends if end not in first or end not in second]:
            gaps.setdefault(max(lone), []).append(ComparedItem("(only one of the runs ends with this checkpoint)"))
        return gaps

    def _first_noise(self, gaps: _Gaps) -> tuple[int, list[ComparedItem]] | None:
        self.unseeded |= {_stream(item) for items in gaps.values() for item in items if item.role == "rng"}
        return self._first(gaps)

    def _first(self, gaps: _Gaps) -> tuple[int, list[ComparedItem]] | None:
        real = ((step, [item for item in items if _stream(item) not in self.unseeded]) for step, items in gaps.items())
        return next(((step, items) for step, items in real if items), None)

    def _crash(self, verdict: DrillVerdict, when: str, status: int) -> Finding:
        how = f"exited with status {status}" if status > 0 else f"was ended by a signal ({signal.strsignal(-status)})"
        return Finding(verdict, f"The command {how} {when}.", output=self._stage.last_words())


def _stream(item: ComparedItem) -> ComparedItem:
    return item._replace(path=item.path[:1])


def _spread(steps: Sequence[int], count: int) -> list[int]:
    return sorted({steps[(2 * index + 1) * len(steps) // (2 * count)] for index in range(count)}) if steps else []


def _nowhere_to_kill(last: int, *, saved: bool) -> Finding:
    if not saved:
        advice = f"Put {PLACEHOLDER} where the command takes the run's location."
        return Finding("not interrupted", f"It left no checkpoint that records its step under {PLACEHOLDER}.", [advice])
    message = f"It left no checkpoint between its start and its last, at step {last}, so there is none to resume from."
    return Finding("not interrupted", message, ["Save more often, as with Run(..., every=10), and keep those saves."])


def _not_deterministic(step: int, items: list[ComparedItem]) -> Finding:
    message = (
        f"Your script is not deterministic even unbroken: with no kill, two runs first differ at step {step}. "
        "So the drill cannot tell whether it resumes exactly."
    )
    advice = (
        "Seed torch, NumPy and random before the model is built. On a GPU, also call "
        "torch.use_deterministic_algorithms(True)."
        if any(item.role in ("weights", "optimizer") for item in items)
        else "The weights agree there. If these differ by design, as a clock does, leave them out with --ignore."
    )
    return Finding("not deterministic", message, [advice], step, items)


def _suspects(readers: Collection[Reader]) -> list[str]:
    """The checkpoints cannot show what was never saved, but they can show which usual kinds of entry they lack."""
    for kind, module in (("trainer", "transformers"), ("lightning", "lightning")):
        if any(reader.kind == kind for reader in readers):
            return [
                f"The framework's own checkpoints lack an exact data position: see restpoint.integrations.{module}."
            ]
    roles = {entry.role for reader in readers for entry in reader.entries.values()}
    lacking = {
        "optimizer": "No optimizer is saved.",
        "data": "No data position is saved. Wrap the loader in restpoint.resumable, and put that in the state.",
        "scheduler": "No scheduler is saved; if there is one, it starts again.",
        "rng": "No random number generators are saved.",
    }
    rest = "Look for whatever else changes as it trains: a counter, a running average, a generator of your own."
    return [*(text for role, text in lacking.items() if role not in roles), rest]
