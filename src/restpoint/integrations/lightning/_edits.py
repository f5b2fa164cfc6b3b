"""Finds the optimizer and scheduler settings that were edited since a fit's checkpoint, as a `Run` does."""

from collections.abc import Sequence
from typing import Any

from restpoint._dist.group import ProcessGroup
from restpoint._errors import CheckpointError
from restpoint._native.attempts import Digests
from restpoint._run.edits import ScriptSettings
from restpoint._state.app_state import AppState
from restpoint._state.objects import ObjectEntry
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.terms import CallerTerms

_TERMS = CallerTerms(setting="ExactResume({name}={value!r})")


class FitEdits:
    """The settings that the script gives one fit, and those of the start that wrote its checkpoint.

    Lightning has no record of each start, so the digests travel in the checkpoint. Every rank reads the same ones.
    """

    def __init__(self, *, apply: bool) -> None:
        self.earlier: Digests | None = None
        """The checkpoint's record, if it has one."""
        self._apply = apply
        self._script: ScriptSettings | None = None
        self._settled = False

    @property
    def digests(self) -> Digests | None:
        """What this fit's checkpoints record."""
        return None if self._script is None else self._script.digests

    def note_script(self, trainer: Any) -> None:
        """Record the settings as `configure_optimizers` has made them, before a callback or a restore changes any."""
        if self._script is None:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            state = _named("optimizer", trainer.optimizers) | _named("scheduler", schedulers)
            entries = AppState(state, [OptimizerEntry.bind, ObjectEntry.bind], []).entries()
            self._script = ScriptSettings(entries, ProcessGroup(), apply_edits=self._apply, terms=_TERMS)
        else:  # A tuner has built them again, with a rate of its own choice.
            self._settled = True

    def after_restore(self, trainer: Any) -> None:
        """Apply the edits if that was asked for, and warn of the rest."""
        if self._settled or trainer.ckpt_path is None:
            return
        self._settled = True
        if self._script is not None:
            self._script.after_restore(self.earlier)
        elif self._apply:
            raise CheckpointError(
                f"apply_edits cannot reach the optimizers of {type(trainer.strategy).__name__}. Nothing was changed."
            )


def _named(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind}_{number}" if number else kind: value for number, value in enumerate(values)}
