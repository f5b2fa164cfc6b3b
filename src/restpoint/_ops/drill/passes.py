"""Runs a script unbroken and again with kills, and judges what the difference between the two proves."""

import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from restpoint._format.reader import Reader
from restpoint._log import listed, log, option
from restpoint._ops.drill.differences import ComparedItem, differences
from restpoint._ops.drill.sandbox import PLACEHOLDER, CheckpointKey, Sandbox, checkpoints_in, written_at

DrillVerdict = Literal["exact", "missing state", "no resume", "not deterministic", "not interrupted", "script failed"]
_Checkpoints = Mapping[CheckpointKey, Reader]
_Gaps = dict[int, list[ComparedItem]]
"""What differs at each step that two passes both saved, in order of step."""


@dataclass
class DrillFinding:
    """The verdict of a drill, with its evidence and what to do about it."""

    verdict: DrillVerdict
    message: str
    advice: list[str] = field(default_factory=list)
    step: int | None = None
    """The first step at which the checkpoints differ."""
    items: list[ComparedItem] = field(default_factory=list)
    """What differs at that step."""
    output: str = ""
    """The last lines that the command printed, if it failed."""

    @property
    def outcome(self) -> Literal["passed", "failed", "not checked"]:
        if self.verdict == "exact":
            return "passed"
        return "failed" if self.verdict in ("missing state", "no resume") else "not checked"

    @property
    def keys_by_entry(self) -> dict[str, list[str]]:
        """The keys that differ in each entry. An entry that differs as a whole has none."""
        entries: dict[str, list[str]] = {}
        for item in self.items:
            entries.setdefault(item.entry, []).extend(["/".join(item.path)] if item.path else [])
        return entries


class Drill:
    """Makes the passes of one drill in a sandbox, and remembers what it did."""

    def __init__(self, sandbox: Sandbox, *, kills: int, ignore: Sequence[str]) -> None:
        self._sandbox = sandbox
        self._kills = kills
        self._ignore = ignore
        self.killed_at: list[int] = []
        self.compared: list[int] = []
        self.unseeded: set[ComparedItem] = set()

    def run(self) -> DrillFinding:
        """Run the command unbroken, run it with kills, and compare the two."""
        unbroken = self._unbroken("unbroken", "Running it unbroken.")
        if isinstance(unbroken, DrillFinding):
            return unbroken
        *inner, last = sorted({key.step for key in unbroken}) or [0]
        if not (points := _spread([step for step in inner if step > 0], self._kills)):
            return _nowhere_to_kill(last, saved=bool(unbroken))
        failure = self._kill_and_restart(points, last)
        killed = self._sandbox.set_aside("killed")
        if failure:
            return failure
        if not self.killed_at:
            advice = "It does not wait for the drill as a restpoint Run does. Give it more steps after its first save."
            return DrillFinding(
                "not interrupted", "It reached its last checkpoint before it could be killed.", [advice]
            )
        return self._judge(unbroken, killed)

    def _unbroken(self, name: str, announcement: str) -> _Checkpoints | DrillFinding:
        log.info(announcement)
        status = self._sandbox.start(name)
        checkpoints = self._sandbox.set_aside(name)
        return self._crash("script failed", "even unbroken", status) if status else checkpoints

    def _kill_and_restart(self, points: Sequence[int], last: int) -> DrillFinding | None:
        """Kill the command at each of the steps `points`, and let it finish. Returns what went wrong, if anything."""
        sandbox = self._sandbox
        before: dict[CheckpointKey, tuple[str, int]] = {}
        for point in (*points, None):
            saved = max((key.step for key in before), default=0)
            if point is not None and point <= saved:
                continue
            goal = "to finish" if point is None else f"to be killed once step {point} is saved"
            log.info("%s, %s.", "Restarting it" if before else "Starting it afresh", goal)
            status = sandbox.start("killed", kill_at=point)
            if status and before:
                return self._crash("no resume", f"when restarted with step {saved} saved", status)
            if status:
                return self._crash("script failed", "before it was killed", status)
            after = {key: written_at(reader) for key, reader in checkpoints_in(sandbox.live).items()}
            fresh = [key for key in after if before and after[key] != before.get(key)]
            if redone := [k.step for k in fresh if k.step < saved or (k.step == saved and not sandbox.resumed_at(k))]:
                message = f"It did not resume: restarted with step {saved} saved, it saved step {min(redone)} again."
                return DrillFinding("no resume", message, ["The same command must both start the run and continue it."])
            if status is not None:
                break
            before = after
            if 0 < (saved := max((key.step for key in after), default=0)) < last:
                log.info("Killed it with SIGKILL; step %d is the newest that was saved.", saved)
                self.killed_at.append(saved)
        return None

    def _judge(self, unbroken: _Checkpoints, killed: _Checkpoints) -> DrillFinding:
        log.info("Comparing the checkpoints.")
        gaps = self._gaps(unbroken, killed)
        self.compared = sorted({key.step for key in unbroken.keys() & killed.keys()})
        if early := self._first_noise({step: items for step, items in gaps.items() if step <= self.killed_at[0]}):
            return _not_deterministic(*early)
        if self._first(gaps):
            again = self._unbroken("unbroken-2", "They differ. Running it unbroken once more, to learn why.")
            if isinstance(again, DrillFinding):
                return again
            if noise := self._first_noise(self._gaps(unbroken, again)):
                return _not_deterministic(*noise)
        if first := self._first(gaps):
            step, items = first
            message = (
                "Something is missing from your state. Two unbroken runs agree, but after a kill with step "
                f"{max(kill for kill in self.killed_at if kill < step)} saved, the run first differs at step {step}."
            )
            return DrillFinding("missing state", message, _suspects(unbroken.values()), step, items)
        message = (
            f"It resumes exactly. Killed with step{'s' * (len(self.killed_at) > 1)} {listed(self.killed_at)} saved, it "
            f"ends at step {self.compared[-1]} bit for bit where the unbroken run does."
        )
        return DrillFinding("exact", message)

    def _gaps(self, first: _Checkpoints, second: _Checkpoints) -> _Gaps:
        gaps: _Gaps = {}
        for key in sorted(first.keys() & second.keys()):
            items = differences(first[key], second[key])
            gaps.setdefault(key.step, []).extend(item for item in items if not any(map(item.matches, self._ignore)))
        ends = [max(side) for side in (first, second) if side]
        if lone := [end.step for end in ends if end not in first or end not in second]:
            gaps.setdefault(max(lone), []).append(ComparedItem("(only one of the runs ends with this checkpoint)"))
        return gaps

    def _first_noise(self, gaps: _Gaps) -> tuple[int, list[ComparedItem]] | None:
        """Find the first difference between two passes that no kill can explain, and note the unseeded RNGs."""
        self.unseeded |= {_rng_of(item) for items in gaps.values() for item in items if item.role == "rng"}
        return self._first(gaps)

    def _first(self, gaps: _Gaps) -> tuple[int, list[ComparedItem]] | None:
        """Find the first step at which anything but an unseeded RNG differs."""
        real = ((step, [item for item in items if _rng_of(item) not in self.unseeded]) for step, items in gaps.items())
        return next(((step, items) for step, items in real if items), None)

    def _crash(self, verdict: DrillVerdict, when: str, status: int) -> DrillFinding:
        how = f"exited with status {status}" if status > 0 else f"was ended by a signal ({signal.strsignal(-status)})"
        return DrillFinding(verdict, f"The command {how} {when}.", output=self._sandbox.output_tail())


def _rng_of(item: ComparedItem) -> ComparedItem:
    """Name the RNG, such as NumPy's, to whose state an item belongs."""
    return item._replace(path=item.path[:1])


def _spread(steps: Sequence[int], count: int) -> list[int]:
    """Choose up to `count` of the steps, evenly spread."""
    return sorted({steps[(2 * index + 1) * len(steps) // (2 * count)] for index in range(count)}) if steps else []


def _nowhere_to_kill(last: int, *, saved: bool) -> DrillFinding:
    if not saved:
        advice = f"Put {PLACEHOLDER} where the command takes the run's location."
        return DrillFinding(
            "not interrupted", f"It left no checkpoint that records its step under {PLACEHOLDER}.", [advice]
        )
    message = f"It left no checkpoint between its start and its last, at step {last}, so there is none to resume from."
    return DrillFinding(
        "not interrupted", message, ["Save more often, as with Run(..., every=10), and keep those saves."]
    )


def _not_deterministic(step: int, items: list[ComparedItem]) -> DrillFinding:
    message = (
        f"Your script is not deterministic even unbroken: with no kill, two runs first differ at step {step}. "
        "So the drill cannot tell whether it resumes exactly."
    )
    advice = (
        "Seed torch, NumPy and random before the model is built. On a GPU, also call "
        "torch.use_deterministic_algorithms(True)."
        if any(item.role in ("weights", "optimizer") for item in items)
        else "The weights agree there. If these entries differ by design, as a clock does, leave them out with "
        f"{option('ignore')}."
    )
    return DrillFinding("not deterministic", message, [advice], step, items)


def _suspects(readers: Collection[Reader]) -> list[str]:
    """Suggest what may be missing from the state, from the usual kinds of entry that the checkpoints lack."""
    if module := next((reader.traits.integration for reader in readers if reader.traits.integration), None):
        return [f"The framework's own checkpoints lack an exact data position: see restpoint.integrations.{module}."]
    roles = {entry.role for reader in readers for entry in reader.entries.values()}
    lacking = {
        "optimizer": "No optimizer is saved.",
        "data": "No data position is saved. Wrap the loader in restpoint.resumable, and put that in the state.",
        "scheduler": "No scheduler is saved; if there is one, it starts again.",
        "rng": "No random number generators are saved.",
    }
    rest = "Look for whatever else changes as it trains: a counter, a running average, a generator of your own."
    return [*(text for role, text in lacking.items() if role not in roles), rest]
