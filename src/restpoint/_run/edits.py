"""Finds the settings that the user has edited since the start that wrote a checkpoint, and applies or reports them.

A checkpoint alone cannot tell: its learning rate differs from the script's whether the user edited the script or a
scheduler decayed the rate. So each start records what the script came with, and a resume compares those records.
"""

from collections.abc import Collection, Mapping

from restpoint._dist.group import ProcessGroup
from restpoint._format.blobs import checksum
from restpoint._log import log
from restpoint._native.attempts import Digests
from restpoint._run.applying import EditedOptimizer
from restpoint._secrets import HIDDEN, is_secret, without_secrets
from restpoint._state.entry import Entry
from restpoint._state.optimizers import OptimizerEntry
from restpoint._state.terms import CallerTerms

_MOST_SHOWN = 20


class ScriptSettings:
    """The plain settings and values of a state, as the script built it. Make one before the restore, on every rank."""

    def __init__(
        self, entries: Mapping[str, Entry], group: ProcessGroup, *, apply_edits: bool, terms: CallerTerms
    ) -> None:
        self._how_to_apply = terms.setting.format(name="apply_edits", value=True)
        self._entries, self._group, self._apply_edits = entries, group, apply_edits
        self._script = _settings_of(entries)
        optimizers = [entry for entry in entries.values() if isinstance(entry, OptimizerEntry)]
        self._optimizers = [EditedOptimizer(entry, entries) for entry in optimizers] if apply_edits else []
        self._appliable = tuple(f"{name}." for name, e in entries.items() if e.role in ("optimizer", "scheduler"))
        self.digests: Digests = {path: _digest(value) for path, value in self._script.items()}
        """What this start records. For an edit that the checkpoint overrode, it is the value before that edit."""

    def after_restore(self, earlier: Digests | None) -> None:
        """Apply the edits if that was asked for, and warn of the rest. Every rank calls this.

        `earlier` is the record of the checkpoint's own start, if there is one. Only rank 0's counts.
        """
        restored = _settings_of(self._entries)
        edited = [] if earlier is None else self._edited(earlier, restored)
        applied = self._apply(edited, restored, has_record=earlier is not None) if self._apply_edits else set()
        overridden = [path for path in edited if path not in applied and self._differs(path, restored)]
        for path in overridden:  # The run still descends from the earlier value, so the next resume must warn again.
            self.digests.pop(path, None)
            if earlier is not None and path in earlier:
                self.digests[path] = earlier[path]
        if overridden and self._group.is_rank0:
            could_apply = not self._apply_edits and any(path.startswith(self._appliable) for path in overridden)
            log.warning(
                "The checkpoint overrode settings that were edited since it was saved: %s.%s",
                _joined([_describe(path, restored, self._script) for path in _public(overridden)]),
                f" To go on with the script's optimizer and scheduler settings, set {self._how_to_apply}."
                * could_apply,
            )

    def _edited(self, earlier: Digests, restored: Mapping[str, object]) -> list[str]:
        paths = sorted(self._script.keys() | earlier.keys())
        # A value that the checkpoint has and its script did not is one that training added.
        known = (path for path in paths if path in earlier or path not in restored)
        return [path for path in known if self.digests.get(path) != earlier.get(path)]

    def _differs(self, path: str, restored: Mapping[str, object]) -> bool:
        return (path in self._script, self._script.get(path)) != (path in restored, restored.get(path))

    def _apply(self, edited: list[str], restored: Mapping[str, object], *, has_record: bool) -> set[str]:
        def decide() -> list[str]:
            if has_record:
                return edited
            log.warning(
                "The checkpoint has no record of the settings that its script began with, so apply_edits takes the "
                "script's rate, weight decay and schedule wherever they differ."
            )
            differing = [path for path in self._script if self._differs(path, restored)]
            return [path for optimizer in self._optimizers for path in optimizer.guess(differing)]

        agreed = self._group.channel().on_rank0(decide)
        for optimizer in self._optimizers:
            optimizer.apply(agreed)
        applied = {path for optimizer in self._optimizers for path in optimizer.applied}
        if self._group.is_rank0:
            shown = [path for path in _public(sorted(applied)) if path in self._script] if has_record else []
            if shown:
                edits = [f"{path} = {_shown(path, self._script[path])}" for path in shown]
                log.info("These edits take effect: %s.", _joined(edits))
            for note in (note for optimizer in self._optimizers for note in optimizer.notes):
                log.info("%s", note)
        return applied


def _settings_of(entries: Mapping[str, Entry]) -> dict[str, object]:
    return {path: value for entry in entries.values() for path, value in entry.settings().items()}


def _digest(value: object) -> str:
    """Hash a value, so that a token among the arguments is not written to a file that outlives the checkpoints."""
    return checksum(ascii(int(value) if isinstance(value, float) and value.is_integer() else value).encode())


def _public(paths: Collection[str]) -> list[str]:
    """Leave out private fields, such as a scheduler's _last_lr, which only echo an edit that is named anyway."""
    return [path for path in paths if not path.rpartition(".")[2].startswith("_")] or list(paths)


def _joined(phrases: list[str]) -> str:
    more = f"; and {len(phrases) - _MOST_SHOWN:,} more" if len(phrases) > _MOST_SHOWN else ""
    return "; ".join(phrases[:_MOST_SHOWN]) + more


def _shown(path: str, value: object) -> str:
    return HIDDEN if is_secret(path, value) else f"{without_secrets(repr(value)):.200}"


def _describe(path: str, restored: Mapping[str, object], script: Mapping[str, object]) -> str:
    if path not in restored:
        return f"{path} is gone, though the script set it to {_shown(path, script[path])}"
    if path not in script:
        return f"{path} is {_shown(path, restored[path])}, though the script no longer sets it"
    return f"{path} is {_shown(path, restored[path])}, not {_shown(path, script[path])}"
