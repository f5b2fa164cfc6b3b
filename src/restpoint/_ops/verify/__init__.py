"""Verifies one checkpoint or a whole run, and gives the overall outcome."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from restpoint._errors import CheckpointError, DamagedError, GoneError, NotFoundError, UsageError
from restpoint._foreign.locate import Found, Step, find, moving_on
from restpoint._format.integrity import Check
from restpoint._format.manifest import MANIFEST
from restpoint._format.reader import Reader
from restpoint._log import log, option
from restpoint._ops.verify.checks import CheckpointVerdict, bytes_to_verify, verify_checkpoint
from restpoint._progress import ProgressFactory, no_bar
from restpoint._stores import Location

if TYPE_CHECKING:
    from restpoint._export.smoke_test import SmokeTest


@dataclass(frozen=True)
class Verification:
    """The verdicts on the checkpoints at a location."""

    location: str
    whole_run: bool
    """Whether every checkpoint of a run was checked, and not just one."""
    quick: bool
    smoke_test_wanted: bool
    checkpoints: list[CheckpointVerdict]
    chosen: CheckpointVerdict | None
    """The checkpoint that was asked for. In a whole run, the newest that passed the checks before the smoke test."""
    unreadable: dict[str, str]
    """For each checkpoint of the run that could not even be opened, the cause."""

    @property
    def outcome(self) -> Literal["passed", "failed", "not checked"]:
        """The overall result. A check that a format lacks does not lower it, but a smoke test that was wanted does."""
        if self.unreadable or any(verdict.failures for verdict in self.checkpoints):
            return "failed"
        smoke_checks = self.chosen.smoke_test.checks if self.chosen and self.chosen.smoke_test else []
        tested = bool(smoke_checks) and all(check.outcome == "passed" for check in smoke_checks)
        return "not checked" if self.smoke_test_wanted and not tested else "passed"


def verify(
    location: Location,
    *,
    step: Step = None,
    quick: bool = False,
    run: bool = False,
    base: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: ProgressFactory = no_bar,
) -> Verification:
    """Check a checkpoint or, given a run and no `step`, each of its checkpoints.

    `run` adds a smoke test of the chosen checkpoint, to which `base`, `device` and `trust_remote_code` apply.
    """
    if not run and (base or device or trust_remote_code):
        options = f"{option('base')}, {option('device')} and {option('trust_remote_code')}"
        raise UsageError(f"{options} only apply with {option('run', True)}.")

    def attempt() -> Verification:
        found = find(location)
        whole_run = found.is_run and step is None
        verdicts = _verdicts(
            found, [*found.checkpoints, *found.others] if whole_run else [found.pick(step)], quick, progress
        )
        in_sequence = [verdict for verdict in verdicts if found.ordered and verdict.reader in found.checkpoints]
        intact = (verdict for verdict in reversed(in_sequence) if not verdict.failures)
        chosen = next(intact, None) if whole_run else verdicts[0]
        if run and chosen:
            chosen.smoke_test = _smoke_test(chosen, base=base, device=device, trust_remote_code=trust_remote_code)
            if chosen.failures:  # The library may have found its files pruned.
                chosen.reader.require_present(MANIFEST)
        unreadable = {name: str(error) for name, error in sorted(found.unreadable.items()) if whole_run}
        return Verification(found.location, whole_run, quick, run, verdicts, chosen, unreadable)

    return moving_on(attempt, location, step=step)


def _verdicts(found: Found, readers: list[Reader], quick: bool, progress: ProgressFactory) -> list[CheckpointVerdict]:
    """Check each checkpoint, and leave out the older ones that a live run prunes meanwhile."""
    if not readers and not found.unreadable:
        raise NotFoundError(f"{found.location} holds no checkpoint.")
    newest = found.checkpoints[-1:] if len(readers) > 1 else readers
    verdicts: dict[Reader, CheckpointVerdict] = {}
    with progress("verify", None if quick else sum(map(bytes_to_verify, readers))) as on_progress:
        for reader in dict.fromkeys([*newest, *readers]):  # The newest first, since all begins again if that goes.
            try:
                verdicts[reader] = verify_checkpoint(reader, quick=quick, on_progress=on_progress)
            except GoneError as error:
                if reader in newest:
                    raise
                log.info("%s It is left out.", error)
    return [verdicts[reader] for reader in readers if reader in verdicts]


def verify_or_raise(reader: Reader) -> list[Check]:
    """Check one checkpoint in full, and return the checks if none fails.

    Raises DamagedError if data is missing, corrupt or not finite. Any other failure, such as that of an untrained
    adapter, is a plain CheckpointError: a program that discards what is damaged must not discard that checkpoint.
    """
    verdict = verify_checkpoint(reader)
    if not verdict.failures:
        return verdict.checks
    lines = "".join(f"\n  {check.name}: {check.detail}" for check in verdict.failures)
    if verdict.damaged:
        raise DamagedError(f"{reader.location} fails verification:{lines}")
    raise CheckpointError(f"{reader.location} fails verification, though no damage was found in it:{lines}")


def _smoke_test(
    verdict: CheckpointVerdict, *, base: str | None, device: str | None, trust_remote_code: bool
) -> "SmokeTest":
    """Load and run a checkpoint with its own library, or say why that cannot be done."""
    from restpoint._export.smoke_test import SmokeTest, run_folder

    def not_checked(reason: str) -> SmokeTest:
        return SmokeTest([Check("runs", "not checked", reason)])

    reader = verdict.reader
    if verdict.failures:
        return not_checked("it has already failed a check")
    if reader.location != reader.store.location:
        return not_checked("it is a single file: `restpoint export` makes a folder to run")
    model = reader.weight_sets().get("model")
    folder = reader.store.child(model.folder) if model and model.folder else reader.store
    return run_folder(folder, base=base, device=device, trust_remote_code=trust_remote_code)
