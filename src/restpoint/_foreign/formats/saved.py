"""Reads one torch.save file, with whatever its author put in it."""

from collections.abc import Iterable, Mapping
from typing import Any

from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.configs import config_among
from restpoint._foreign.containers import Container, TorchSaveFile
from restpoint._foreign.contents import as_state, entries_of, step_of, values_of
from restpoint._foreign.folder import TENSOR_FILE, Folder
from restpoint._foreign.pickle.torchfile import is_torch_file
from restpoint._foreign.values import number_in, plain


class SavedReader(ForeignReader):
    """Reads any torch.save file, and guesses its entries from their keys and shapes."""

    kind = "torch"

    def __init__(self, folder: Folder, key: str) -> None:
        super().__init__(folder, key)
        self._file = TorchSaveFile(key, folder)
        self.tree = as_state(folder.torch_file(key).value)
        self.step = step_of(self.tree)

    @classmethod
    def recognises_file(cls, folder: Folder, key: str) -> bool:
        # A file that is only named like one is taken too, so that the error says what is wrong with it.
        return is_torch_file(folder.head(key)) or bool(TENSOR_FILE.fullmatch(key))

    def other_containers(self) -> Iterable[Container]:
        return [self._file]

    def read_entries(self) -> Iterable[ForeignEntry]:
        return entries_of(self.tree)

    @property
    def metrics(self) -> Mapping[str, float]:
        """The floats at the top of the saved dict. An integer there counts something, and is no metric."""
        numbers = {name: number_in(value) for name, value in values_of(self.entries).items()}
        return {name: number for name, number in numbers.items() if isinstance(number, float)}

    @property
    def config(self) -> dict[str, Any] | None:
        return config_among(self.entries)

    @property
    def details(self) -> Mapping[str, Any]:
        return dict(plain(values_of(self.entries)))
