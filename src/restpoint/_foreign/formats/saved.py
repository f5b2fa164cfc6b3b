"""One torch.save file, with whatever its author put in it."""

from collections.abc import Iterable, Mapping
from typing import Any

from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.contents import as_state, entries_of, step_of, values_of
from restpoint._foreign.values import number_in, plain
from restpoint._format.reader import StoredEntry


class SavedReader(ForeignReader):
    kind = "torch"
    whole_folder = False

    def __init__(self, folder: Folder, key: str) -> None:
        super().__init__(folder)
        self.location = self.store.locate(key)
        self.tree = as_state(folder.torch_file(key).value)
        self.step = step_of(self.tree)

    def read_entries(self) -> Iterable[StoredEntry]:
        return entries_of(self.tree)

    @property
    def metrics(self) -> Mapping[str, float]:
        """Floats at the top. Integers there count something."""
        numbers = {name: number_in(value) for name, value in values_of(self.entries).items()}
        return {name: number for name, number in numbers.items() if isinstance(number, float)}

    @property
    def details(self) -> Mapping[str, Any]:
        return dict(plain(values_of(self.entries)))
