"""A Diffusers pipeline: model_index.json, and a folder for each component."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from restpoint._foreign.base import Folder, ForeignReader
from restpoint._foreign.values import plain
from restpoint._foreign.weights import main_files, sets_in
from restpoint._format.blobs import is_safe_key
from restpoint._format.reader import StoredEntry, Traits

_INDEX = "model_index.json"


class PipelineReader(ForeignReader):
    kind = "pipeline"
    traits = Traits(may_head_a_run=True)
    may_head_a_run = True

    @staticmethod
    def recognises(folder: Folder) -> bool:
        return folder.has(_INDEX)

    @cached_property
    def _index(self) -> dict[str, Any]:
        return self.folder.json(_INDEX)

    @cached_property
    def _components(self) -> dict[str, str]:
        """Each one's class. A component that was left out is [null, null]."""
        classes = {
            name: value[1]
            for name, value in self._index.items()
            if isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)
        }
        for name in classes:
            if not is_safe_key(name):
                raise self.folder.damaged(_INDEX, f"names the component {name[:200]!r}, which leads out of the folder")
            if name not in self.folder.list().folders:
                raise self.folder.damaged(f"{name[:200]}/", f"is missing, though {_INDEX} lists it")
        return classes

    def read_entries(self) -> Iterable[StoredEntry]:
        for name, kind in self._components.items():
            is_model = self.folder.has(f"{name}/config.json") and not kind.endswith(("Tokenizer", "Fast", "Processor"))
            if is_model and not main_files(self.folder, name):
                raise self.folder.damaged(f"{name}/", "has a config.json, but its file of weights is missing")
            yield from sets_in(self.folder, name, name)

    def folders(self) -> list[str]:
        return [*super().folders(), *self._components]

    @property
    def details(self) -> Mapping[str, Any]:
        return {"class": plain(self._index.get("_class_name")), "components": plain(self._components)}
