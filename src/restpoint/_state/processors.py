"""The entry of a tokenizer or processor. It is written beside the weights, and never restored."""

import tempfile
from pathlib import Path
from typing import Any

from typing_extensions import Self

from restpoint._errors import StorageError
from restpoint._format.reader import StoredEntry
from restpoint._hf.models import is_pipeline
from restpoint._hf.processors import settings_of
from restpoint._state.entry import Entry, EntryState
from restpoint._state.plan import RestorePlan


class ProcessorEntry(Entry):
    """A tokenizer, a processor or anything else with `save_pretrained` that is not a module."""

    role = "files"

    @classmethod
    def bind(cls, name: str, value: object, app_state: object) -> Self | None:
        return cls(name, value) if callable(getattr(value, "save_pretrained", None)) else None

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name)
        if is_pipeline(value):
            raise TypeError(f"state[{name!r}] is a whole pipeline. Put the parts that you train in the state instead.")
        self._value = value
        self._rendered: tuple[object, dict[str, bytes]] | None = None

    def capture(self) -> EntryState:
        # Writing takes longer than looking for edits, and needs a temporary folder, so it is done only after one.
        if self._rendered is None or self._rendered[0] != settings_of(self._value):
            files = self._render()
            self._rendered = settings_of(self._value), files  # Taken afterwards, since saving may set attributes.
        return EntryState(self.name, self.role, files=self._rendered[1])

    def plan_restore(self, saved: StoredEntry, plan: RestorePlan) -> None:
        """Plan nothing: the script loads its tokenizer itself, as it did the first time."""

    def _render(self) -> dict[str, bytes]:
        failures: list[Exception] = []
        for place in (None, "/dev/shm", "."):  # The temporary folder may be tiny or full.
            try:
                with tempfile.TemporaryDirectory(prefix=".restpoint-", dir=place) as folder:
                    self._value.save_pretrained(folder)
                    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
                    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
            except Exception as error:
                # The tokenizers library reports a full disk as a bare Exception.
                if not isinstance(error, OSError) and "os error" not in str(error):
                    raise TypeError(f"state[{self.name!r}] cannot be saved: save_pretrained failed: {error}") from error
                failures.append(error)
        raise StorageError(f"state[{self.name!r}] could not be written to a temporary folder: {failures[0]}")
