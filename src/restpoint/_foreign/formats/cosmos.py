"""Cosmos's iter_N: a DCP each for the model, the optimizer, the scheduler and the trainer."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial

from restpoint._errors import DamagedError
from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.contents import entries_of, role_of, state_entry, weight_sets
from restpoint._foreign.formats.dcp import Dcp, is_dcp
from restpoint._foreign.values import count_in
from restpoint._format.reader import Role, StoredEntry, Traits
from restpoint._stores import join

LATEST = "latest_checkpoint.txt"
_PARTS: dict[str, tuple[str, Role]] = {
    "optim": ("optimizer", "optimizer"),
    "scheduler": ("scheduler", "scheduler"),
    "trainer": ("trainer", "object"),
}


class CosmosReader(ForeignReader):
    kind = "cosmos"
    traits = Traits(writes_weights_first=True, nests_formats=True)

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self._parts: dict[str, Dcp] = {}
        with suppress(DamagedError):  # check_finished reports it; the weights can be read without.
            if "trainer" in self._present and isinstance(trainer := self._part("trainer").tree, dict):
                self.step = count_in(trainer.get("iteration"))

    @staticmethod
    def recognises(folder: Folder) -> bool:
        names = folder.list().folders
        named = folder.store.split()[1].startswith("iter_")
        parts = [name for name in ("model", *_PARTS) if name in names and is_dcp(folder, name)]
        return ("model" in parts and (named or len(parts) > 1)) or (named and bool(parts))

    @cached_property
    def _present(self) -> list[str]:
        return [name for name in _PARTS if name in self.folder.list().folders]

    def _part(self, name: str) -> Dcp:
        if name not in self._parts:
            self._parts[name] = Dcp(self.folder, name)
        return self._parts[name]

    def _check_finished(self) -> None:
        """A model that was published alone has no other part; a training checkpoint has all."""
        for name in ("model", *(_PARTS if self._present else ())):
            if not self.folder.matching(r"(__\d+)?\.metadata", name):
                raise self.folder.damaged(join(name, ".metadata"), "is missing, so the save did not finish")
        if self._present and self.step is None:
            self._part("trainer")

    def read_entries(self) -> Iterable[StoredEntry]:
        tree = self._part("model").tree
        flat = isinstance(tree, dict) and role_of(tree, "model") == "weights"
        yield from weight_sets("model", tree, split=True) if flat else entries_of(tree)
        for part in self._present:
            yield state_entry(*_PARTS[part], partial(self._tree, part))

    def _tree(self, part: str) -> object:
        return self._part(part).tree

    def folders(self) -> list[str]:
        return [*super().folders(), *self._present]


def announced(folder: Folder) -> str | None:
    """The checkpoint that a run's latest_checkpoint.txt names. Cosmos writes that after each save."""
    if not folder.has(LATEST):
        return None
    blob = folder.blob(LATEST)
    return blob.read(0, min(blob.size, 256)).decode("utf-8-sig", "replace").strip()
