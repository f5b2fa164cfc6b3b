"""Finds the settings that the user has edited since the start that wrote a checkpoint.

A checkpoint alone cannot tell: its learning rate differs from the script's whether the user edited the script or a
scheduler decayed the rate. So each start records what the script came with, and a resume compares those records.
"""

import re
from collections.abc import Mapping

from restpoint._format.blobs import checksum
from restpoint._log import log
from restpoint._native.attempts import Digests
from restpoint._state.entry import Entry

_MOST_SHOWN = 20
_SECRET = re.compile(r"token(?!s|iz)|passw|secret|credential|(api|access|private)[_-]?key", re.IGNORECASE)


class ScriptSettings:
    """The plain settings and values of a state, as the script built it. Make one before the restore, on every rank."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._script = _settings_of(entries)
        self.digests: Digests = {path: _digest(value) for path, value in self._script.items()}
        """What this start records. For an edit that the checkpoint overrode, it is the value before that edit."""

    def after_restore(self, earlier: Digests | None) -> list[str]:
        """Describe each edit that the restore overrode. `earlier` is the record of the checkpoint's own start."""
        restored = _settings_of(self._entries)
        if earlier is None:
            return []
        overridden: list[str] = []
        for path in sorted(self._script.keys() | earlier.keys()):
            edited = self.digests.get(path) != earlier.get(path)
            kept = (path in self._script, self._script.get(path)) == (path in restored, restored.get(path))
            # A value that the checkpoint has and its script did not is one that training added.
            from_training = path not in earlier and path in restored
            if edited and not kept and not from_training:
                overridden.append(path)
                # The run still descends from the earlier value, so the next resume must warn again.
                self.digests.pop(path, None)
                if path in earlier:
                    self.digests[path] = earlier[path]
        # A private field, such as a scheduler's _last_lr, only echoes an edit that is named anyway.
        public = [path for path in overridden if not path.rpartition(".")[2].startswith("_")]
        return [_describe(path, restored, self._script) for path in public or overridden]


def warn_of_overrides(overridden: list[str]) -> None:
    """Warn of the edits that a resume has overridden, if there are any."""
    if overridden:
        more = f"; and {len(overridden) - _MOST_SHOWN:,} more" if len(overridden) > _MOST_SHOWN else ""
        log.warning(
            "The checkpoint overrode settings that were edited since it was saved: %s%s.",
            "; ".join(overridden[:_MOST_SHOWN]),
            more,
        )


def _settings_of(entries: Mapping[str, Entry]) -> dict[str, object]:
    return {path: value for entry in entries.values() for path, value in entry.settings().items()}


def _digest(value: object) -> str:
    """Hash a value, so that a token among the arguments is not written to a file that outlives the checkpoints."""
    return checksum(ascii(int(value) if isinstance(value, float) and value.is_integer() else value).encode())


def _describe(path: str, restored: Mapping[str, object], script: Mapping[str, object]) -> str:
    def shown(value: object) -> str:
        return "a hidden value" if isinstance(value, str) and _SECRET.search(path) else f"{value!r:.200}"

    if path not in restored:
        return f"{path} is gone, though the script set it to {shown(script[path])}"
    if path not in script:
        return f"{path} is {shown(restored[path])}, though the script no longer sets it"
    return f"{path} is {shown(restored[path])}, not {shown(script[path])}"
