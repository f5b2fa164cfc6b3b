"""Cosmos's iter_N: a DCP each for the model, the optimizer, the scheduler and the trainer."""

from collections.abc import Iterable
from contextlib import suppress

from restpoint._errors import DamagedError
from restpoint._foreign.base import ForeignEntry, ForeignReader, LatestFile
from restpoint._foreign.containers import Container
from restpoint._foreign.contents import entries_of, role_of, state_entry, weight_sets
from restpoint._foreign.folder import Folder
from restpoint._foreign.formats.dcp import METADATA, Dcp, is_dcp
from restpoint._foreign.values import count_in
from restpoint._format.reader import Role, Traits
from restpoint._stores import join

_PARTS: dict[str, tuple[str, Role]] = {
    "optim": ("optimizer", "optimizer"),
    "scheduler": ("scheduler", "scheduler"),
    "trainer": ("trainer", "object"),
}


class CosmosReader(ForeignReader):
    """Reads one of Cosmos's iter_N folders."""

    kind = "cosmos"
    traits = Traits(writes_weights_first=True, nests_formats=True)
    latest_file = LatestFile("latest_checkpoint.txt", "iter_")

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._model = Dcp(folder, "model")
        self._parts = {name: Dcp(folder, name) for name in _PARTS if name in folder.folders}
        with suppress(DamagedError):  # `integrity` reports it, and the weights can still be read.
            if "trainer" in self._parts and isinstance(trainer := self._parts["trainer"].tree(), dict):
                self.step = count_in(trainer.get("iteration"))

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        names = folder.list().folders
        named = folder.name.startswith("iter_")
        parts = [name for name in ("model", *_PARTS) if name in names and is_dcp(folder, name)]
        return ("model" in parts and (named or len(parts) > 1)) or (named and bool(parts))

    def _check_finished(self) -> None:
        # A model that was published alone has no other part, and a training checkpoint has all.
        for name in ("model", *(_PARTS if self._parts else ())):
            if not self.folder.matching(METADATA, name):
                raise self.folder.damaged(join(name, ".metadata"), "is missing, so the save did not finish")
        if self._parts and self.step is None:
            self._parts["trainer"].check_structure()

    def read_entries(self) -> Iterable[ForeignEntry]:
        tree = self._model.tree()
        flat = isinstance(tree, dict) and role_of(tree, "model") == "weights"
        yield from weight_sets("model", tree, split=True) if flat else entries_of(tree)
        for name, part in self._parts.items():
            yield state_entry(*_PARTS[name], part.tree)

    def other_containers(self) -> Iterable[Container]:
        return [self._model, *self._parts.values()]

    def other_folders(self) -> Iterable[str]:
        return self._parts
