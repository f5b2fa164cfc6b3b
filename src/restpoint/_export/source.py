"""The checkpoint that is exported: its chosen set of weights, and the configs and folders that belong to it."""

from typing import NamedTuple

from restpoint._export.folder import CONFIG, ModelFolder, folder_of
from restpoint._export.options import ExportOptions
from restpoint._export.select import WeightChoice, choices_in, choose, other_models
from restpoint._format.layouts import Layout
from restpoint._format.reader import Reader, StoredEntry
from restpoint._hf.config import library_of
from restpoint._hf.skeleton import Config


class ExportSource(NamedTuple):
    """A checkpoint, with the set of weights that was chosen for the export."""

    reader: Reader
    choice: WeightChoice
    other_models: list[StoredEntry]
    """The checkpoint's other models, which may replace further components of a pipeline."""
    top: ModelFolder | None
    """The checkpoint's own folder. It is None for a lone file."""
    folder: ModelFolder | None
    """The folder in which the checkpoint has the chosen set's config."""

    @property
    def entry(self) -> StoredEntry:
        return self.choice.entry

    @property
    def config(self) -> Config | None:
        """The checkpoint's own config for the chosen set."""
        return self._config_in(self.folder, self.entry)

    def config_of(self, entry: StoredEntry) -> Config | None:
        """Read the checkpoint's own config for one of its other models."""
        return self._config_in(_config_folder(self.reader, self.top, WeightChoice(entry)), entry)

    def processor_folders(self) -> list[ModelFolder]:
        """List the folders in which the checkpoint may have a tokenizer or processor, the nearest first."""
        saved = [folder_of(self.reader, e.folder) for e in self.reader.entries.values() if e.role == "files"]
        return [folder for folder in (self.folder, self.top, *saved) if folder is not None]

    def _config_in(self, folder: ModelFolder | None, entry: StoredEntry) -> Config | None:
        config = folder.config() if folder else None
        # Another tool's config.json may be the settings of its training, and a second model's folder the first one's.
        is_model = self.reader.traits.declares_entries or library_of(config) != Layout.MODULE
        is_second = entry.name.rpartition("_")[2].isdecimal() and not entry.folder
        return config if is_model and not is_second else None


def select_source(reader: Reader, options: ExportOptions) -> ExportSource:
    """Choose the set of weights to export. For a checkpoint that is a pipeline, the default is its largest model."""
    top = folder_of(reader) if reader.location == reader.store.location else None
    choices = choices_in(reader)
    name = options["weights"] or reader.default_set
    if top and top.is_pipeline and not (name or options["component"]):
        sets = reader.weight_sets().values()
        name = max(sets, key=lambda entry: sum(tensor.nbytes for tensor in entry.tensors.values())).name
    choice = choose(choices, name, options["component"], reader.location)
    return ExportSource(reader, choice, other_models(choices, choice), top, _config_folder(reader, top, choice))


def _config_folder(reader: Reader, top: ModelFolder | None, choice: WeightChoice) -> ModelFolder | None:
    """Find the folder with a set's config. What lies beside a lone file of bare weights is not its own."""
    # An average's own config may hold its decay and its count of steps, so its model's comes first.
    entries = [e for e in (choice.original, choice.entry) if e and (top or e.layout != Layout.MODULE)]
    folders = [folder_of(reader, entry.folder) for entry in entries]
    return next((folder for folder in folders if CONFIG in folder.files), folders[0] if folders else None)
