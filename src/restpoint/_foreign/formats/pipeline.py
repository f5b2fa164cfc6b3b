"""A Diffusers pipeline: model_index.json, and a folder for each component."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from restpoint._foreign.base import ForeignEntry, ForeignReader
from restpoint._foreign.folder import Folder
from restpoint._foreign.values import plain
from restpoint._foreign.weights import main_files, sets_in
from restpoint._format.blobs import is_safe_key
from restpoint._format.reader import Traits

PIPELINE_INDEX = "model_index.json"


def components(folder: Folder) -> dict[str, str]:
    """Read the class of each component from a pipeline's index. One that was left out is [null, null] there."""
    classes = {
        name: value[1]
        for name, value in folder.json(PIPELINE_INDEX).items()
        if isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)
    }
    for name in classes:
        if not is_safe_key(name):
            raise folder.damaged(PIPELINE_INDEX, f"names the component {name[:200]!r}, which leads out of the folder")
    return classes


class PipelineReader(ForeignReader):
    """Reads a pipeline's folder. Each component with weights is a set of its own."""

    kind = "pipeline"
    traits = Traits(may_head_a_run=True)

    @classmethod
    def recognises_folder(cls, folder: Folder) -> bool:
        return folder.has(PIPELINE_INDEX)

    @cached_property
    def _components(self) -> dict[str, str]:
        classes = components(self.folder)
        for name in classes:
            if name not in self.folder.list().folders:
                raise self.folder.damaged(f"{name[:200]}/", f"is missing, though {PIPELINE_INDEX} lists it")
        return classes

    def read_entries(self) -> Iterable[ForeignEntry]:
        for name, kind in self._components.items():
            is_model = self.folder.has(f"{name}/config.json") and not kind.endswith(("Tokenizer", "Fast", "Processor"))
            if is_model and not main_files(self.folder, name):
                raise self.folder.damaged(f"{name}/", "has a config.json, but its file of weights is missing")
            yield from sets_in(self.folder, name, name)

    def other_folders(self) -> Iterable[str]:
        return self._components

    @property
    def details(self) -> Mapping[str, Any]:
        return {
            "class": plain(self.folder.json(PIPELINE_INDEX).get("_class_name")),
            "components": plain(self._components),
        }
