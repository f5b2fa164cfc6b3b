"""The checkpoint that is exported: its chosen set of weights, and the configs and folders that belong to it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from restpoint._export.folder import CONFIG, ModelFolder, folder_of
from restpoint._export.options import ExportOptions
from restpoint._export.schedule_free import evaluation_weights, optimizer_states
from restpoint._export.select import WeightChoice, choices_in, choose, other_models
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import StoredTensor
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
    home: str | None
    """The key of the folder in which the checkpoint has the chosen set's config."""
    choices: Mapping[str, WeightChoice]
    """All the sets that could have been chosen."""
    optimized_entries: Collection[str] = ()
    """The names of the entries whose tensors an optimizer has trained, as far as the checkpoint says."""
    evaluation: bool | None = None
    """Under a schedule-free optimizer in training mode, whether the entry has been moved to its evaluation weights."""
    encoder_modules: Mapping[str, Mapping[str, StoredTensor]] = {}
    """For a sentence encoder, the tensors of the modules that follow its Transformers model, by their folder."""

    @property
    def entry(self) -> StoredEntry:
        return self.choice.entry

    @property
    def folder(self) -> ModelFolder | None:
        """The folder that `home` names."""
        return None if self.home is None else folder_of(self.reader, self.home)

    @property
    def config(self) -> Config | None:
        """The checkpoint's own config for the chosen set."""
        return self._config_in(self.home, self.entry)

    @property
    def unknown_config(self) -> Config | None:
        """The config.json beside the chosen set, even if no library that restpoint knows has written it."""
        return self._config_in(self.home, self.entry, known_only=False)

    def is_adapter_alone(self, options: ExportOptions) -> bool:
        """Tell whether the export is an adapter, or another part of a model, without its base."""
        return traits_of(self.entry.layout).needs_base and not options["merge"]

    def stored_name(self, name: str) -> str:
        """Name the checkpoint's entry in which one of the `choices` is stored."""
        path = self.choices[name].path if name in self.choices else ""
        return next((entry for entry in self.reader.entries if f"{path}.".startswith(f"{entry}.")), name)

    def config_of(self, entry: StoredEntry) -> Config | None:
        """Read the checkpoint's own config for one of its other models."""
        return self._config_in(_home_of(self.reader, self.top, WeightChoice(entry)), entry)

    def processor_folders(self) -> list[ModelFolder]:
        """List the folders in which the checkpoint may have a tokenizer or processor, the nearest first."""
        saved = [folder_of(self.reader, e.folder) for e in self.reader.entries.values() if e.role == "files"]
        return [folder for folder in (self.folder, self.top, *saved) if folder is not None]

    def _config_in(self, home: str | None, entry: StoredEntry, *, known_only: bool = True) -> Config | None:
        config = None if home is None else folder_of(self.reader, home).config()
        # Another tool's config.json may be the settings of its training, and a second model's folder the first one's.
        is_timm = "pretrained_cfg" in (config or {})
        is_model = self.reader.traits.declares_entries or library_of(config) != Layout.MODULE or is_timm
        is_second = entry.name.rpartition("_")[2].isdecimal() and not entry.folder
        return config if (is_model or not known_only) and not is_second else None


def select_source(reader: Reader, options: ExportOptions) -> ExportSource:
    """Choose the set of weights to export. For a checkpoint that is a pipeline, the default is its largest model."""
    top = folder_of(reader) if reader.location == reader.store.location else None
    name = options["weights"] or reader.default_set
    choices = choices_in(reader, name)
    if top and top.is_pipeline and not (name or options["component"]):
        sets = reader.weight_sets().values()
        name = max(sets, key=lambda entry: sum(tensor.nbytes for tensor in entry.tensors.values())).name
    choice = choose(choices, name, options["component"], reader.location)
    optimizers = optimizer_states(reader)
    others = [evaluation_weights(reader, optimizers, other)[0] for other in other_models(choices, choice)]
    entry, evaluation = evaluation_weights(reader, optimizers, choice)
    optimized = {name.partition(".")[0] for optimizer in optimizers for name in optimizer.parameters}
    home = _home_of(reader, top, choice)
    return ExportSource(reader, choice._replace(entry=entry), others, top, home, choices, optimized, evaluation)


def _home_of(reader: Reader, top: ModelFolder | None, choice: WeightChoice) -> str | None:
    """Find the folder with a set's config. What lies beside a lone file of bare weights is not its own."""
    # An average's own config may hold its decay and its count of steps, so its model's comes first.
    homes = [e.folder for e in (choice.original, choice.entry) if e and (top or e.layout != Layout.MODULE)]
    return next((home for home in homes if CONFIG in folder_of(reader, home).files), homes[0] if homes else None)
