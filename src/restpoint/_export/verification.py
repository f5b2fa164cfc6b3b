"""Verifies an export before it appears: it must run, and give the outputs of its source as the libraries load that.

The source's side is built from the checkpoint and the base alone. It takes nothing from what the export made of them.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from restpoint._adapters.details import details_of
from restpoint._adapters.files import adapter_files
from restpoint._adapters.names import LIVE
from restpoint._adapters.parts import Adapter
from restpoint._errors import CheckpointError
from restpoint._export.average.planning import PlannedMember, newest_of
from restpoint._export.bases import enclosing_pipeline, find_base
from restpoint._export.components import adapted_components
from restpoint._export.configs import edited
from restpoint._export.folder import ModelFolder
from restpoint._export.library.recipe import GENERATION_CONFIG, AdapterRecipe, CannotLoadError, Recipe, Scratch
from restpoint._export.merging import main_adapters, renamed_adapter
from restpoint._export.options import ExportOptions, cast_dtype
from restpoint._export.package import is_weight_file
from restpoint._export.plan import ExportPlan
from restpoint._export.select import renamed
from restpoint._export.smoke_child.findings import ModelPair
from restpoint._export.smoke_test import SmokeTest, run_folder
from restpoint._export.source import ExportSource
from restpoint._export.trained_config import config_for_loading, warn_of_other_settings
from restpoint._format.blobs import Blob, blob_at
from restpoint._format.computed import is_castable
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._hf.config import library_of
from restpoint._hf.sentence_encoders import MODULES
from restpoint._hf.skeleton import Config
from restpoint._log import log, option
from restpoint._stores import LocalStore, Store

_COARSEST_FIRST = ("bfloat16", "float16")


def verify_export(store: Store, members: Sequence[PlannedMember]) -> SmokeTest:
    """Smoke-test the folder that was written, and compare each trained model in it with its source, or their mean."""
    source, plan, options, _ = members[0]
    log.info("Loading and running the export and its source in a fresh, offline process.")
    is_alone = source.is_adapter_alone(options)
    base = plan.base or (find_base(source.entry, options, needed=False) if is_alone else None)
    if base is not None and plan.base is None:  # Otherwise the plan has done so.
        warn_of_other_settings(source.entry, base)
    if base is not None and is_alone and (source.entry.layout == Layout.DIFFUSERS_LORA or plan.origins.components):
        base = enclosing_pipeline(base)
    with tempfile.TemporaryDirectory(prefix="restpoint-verify-") as path:
        scratch = Scratch(path)
        folder = ModelFolder(LocalStore(scratch.copy_of(store)))
        pairs = []
        for member in members:
            # A bare file of weights is loaded with the config that ships.
            is_bare = member is not members[0] and member.source.config is None and not (options["merge"] or is_alone)
            own = member.plan._replace(base=base, given=plan.given or (source.config if is_bare else None))
            pairs.append(list(_Comparer(scratch, folder, member.source, own, member.options, is_alone).comparisons()))
        return run_folder(
            folder.store,
            base=base.store if base and is_alone else None,
            device=options["device"],
            trust_remote_code=options["trust_remote_code"],
            details={model.folder: model.details for model in plan.package.models},
            comparisons=[_with_mean_source(pair, pairs, members) for pair in pairs[0]] if members[1:] else pairs[0],
            scratch=scratch,
        )


def _with_mean_source(pair: ModelPair, pairs: list[list[ModelPair]], members: Sequence[PlannedMember]) -> ModelPair:
    """Make a comparison's source the mean of that component in all members, whose comparisons are `pairs`."""
    total = sum(member.weight for member in members)
    newest = [member is newest_of(members) for member in reversed(members)].index(True)
    terms = []
    for own, member in zip(reversed(pairs), reversed(members), strict=True):
        found = next((each for each in own if each.component == pair.component), None)
        if found is None or found.source is None:
            cause = found.obstacle if found else "it has no weights of its own for this part"
            return ModelPair(pair.component, obstacle=f"of {member.location}, {cause}")
        terms.append((found.source, member.weight / total))
    return msgspec.structs.replace(pair, source=Recipe(terms[-1][0].folder, average=terms, newest=newest))


class _Comparer:
    """Writes the two recipes for each trained model of an export."""

    def __init__(
        self,
        scratch: Scratch,
        folder: ModelFolder,
        source: ExportSource,
        plan: ExportPlan,
        options: ExportOptions,
        is_alone: bool,
    ) -> None:
        """`is_alone` says that the export is an adapter without its base."""
        self._scratch, self._folder, self._source, self._plan = scratch, folder, source, plan
        self._options, self._is_alone = options, is_alone

    def comparisons(self) -> Iterator[ModelPair]:
        """Yield one comparison for each trained model, or the reason why it cannot be made."""
        for number, (component, entry) in enumerate(self._trained().items()):
            try:
                yield self._comparison(component, entry, is_main=not number)
            except (CannotLoadError, CheckpointError, OSError) as error:
                yield ModelPair(component, obstacle=str(error))

    def _trained(self) -> dict[str, StoredEntry]:
        entry, base = self._source.entry, self._plan.base
        entries = {each.name: each for each in (*self._source.other_models, entry)}
        if components := self._plan.origins.components:
            return {component: entries[name] for component, name in components.items()}
        if self._is_alone and base is not None and base.is_pipeline:
            found = (adapted_components(entry, adapter, base) for adapter in main_adapters(entry))
            return {names[0]: entry for names in found if len(names) == 1} or {"": entry}
        return {"": entry}

    def _comparison(self, component: str, entry: StoredEntry, *, is_main: bool) -> ModelPair:
        base = self._plan.base
        if base is not None and base.is_pipeline:
            base = base.child(component)
        elif not is_main:  # The base that was found is that of the main adapter's model only.
            base = find_base(entry, self._options | {"base": None, "revision": None}, needed=False)
        is_merged = self._options["merge"] and (is_main or traits_of(entry.layout).needs_base)
        if self._is_alone or is_merged:
            if base is None or not base.has_weights:
                raise CannotLoadError("its base is not at hand")
            source = self._adapted(component, entry, base, is_main)
        else:
            source = self._whole(entry, base, is_main)
        if self._is_alone and base is not None:
            cast = cast_dtype(self._options)
            export, dtypes, tensors = (
                self._shipped_adapter(component, entry, source),
                {cast and cast.name},
                base.tensors,
            )
        else:
            shipped = self._folder.child(component)
            export, tensors = Recipe(str(shipped)), shipped.tensors
            dtypes = {tensor.dtype.name for tensor in tensors.values() if is_castable(tensor.dtype)}
        return ModelPair(
            component,
            source,
            export,
            dtype=next((name for name in _COARSEST_FIRST if name in dtypes), "float32"),
            parameters=sum(tensor.count for tensor in tensors.values()),
        )

    def _whole(self, entry: StoredEntry, base: ModelFolder | None, is_main: bool) -> Recipe:
        own = self._source.folder if is_main else None
        config = self._edited(self._source.config if is_main else self._source.config_of(entry), base, is_main)
        tensors = renamed(entry.tensors, self._options["rename"] if is_main else {}, entry.details.get("prefix", ""))
        more: dict[str, Blob | Config] = self._sentence_modules(config, own, self._source.top, base)
        more |= self._trained_modules() if is_main else {}
        if own is not None and GENERATION_CONFIG in own.files:
            more[GENERATION_CONFIG] = own.files[GENERATION_CONFIG]
        return Recipe(self._scratch.model_folder(tensors, own, config, {**(base.code() if base else {}), **more}))

    def _adapted(self, component: str, entry: StoredEntry, base: ModelFolder, is_main: bool) -> Recipe:
        adapters = main_adapters(entry)
        adapter = next((each for each in adapters if each.component == component), adapters[0])
        if not adapter.tensors:
            adapter = renamed_adapter(adapter, self._options["rename"])
        config = self._edited(config_for_loading(entry, adapter, base), None, is_main and not self._is_alone)
        more: dict[str, Blob | Config] = self._sentence_modules(config, self._source.folder, self._source.top, base)
        more |= self._trained_modules() if is_main else {}
        if generation := details_of(entry).generation_config:
            more[GENERATION_CONFIG] = generation
        folder = self._scratch.model_folder(base.tensors, base, config, {} if self._is_alone else more)
        return Recipe(folder, self._scratch.trained_file(entry, adapter), self._adapter(component, entry, adapter))

    def _adapter(self, component: str, entry: StoredEntry, adapter: Adapter) -> AdapterRecipe | None:
        """Lay the source's adapter out for the library that it was trained with."""
        if not adapter.tensors:
            return None
        details = details_of(entry)
        if entry.layout == Layout.PEFT or (adapter.is_peft and details.base is not None):
            return self._scratch.peft_adapter(adapter)
        if entry.layout == Layout.DIFFUSERS_LORA and any(key.endswith(".dora_scale") for key in adapter.tensors):
            raise CannotLoadError("Diffusers drops the magnitudes of this DoRA as it loads it")
        files = adapter_files(entry.layout, (name for name in entry.tensors if not name.startswith(LIVE)), details)
        key, (names, metadata) = next((key, file) for key, file in files.weights.items() if "/" not in key)
        path = self._scratch.tensor_file(key, {inner: entry.tensors[name] for inner, name in names.items()}, metadata)
        return self._file_recipe(entry.layout, path, component, adapter)

    def _shipped_adapter(self, component: str, entry: StoredEntry, source: Recipe) -> Recipe:
        """Say how a user loads the adapter that was exported alone, on the same model as the source."""
        models = self._plan.package.models
        model = next((each for each in models[1:] if each.folder == component), models[0])
        path = self._folder.store.locate(model.weights[0].key)
        if source.adapter is None:
            return Recipe(source.folder, path)
        if model.layout == Layout.PEFT:
            shipped = AdapterRecipe("peft", os.path.dirname(path), source.adapter.replaces)
        else:
            adapters = main_adapters(entry)
            adapter = next((each for each in adapters if each.component == component), adapters[0])
            shipped = self._file_recipe(model.layout, path, component, adapter, by_pipeline=not model.folder)
        return Recipe(source.folder, source.trained, shipped)

    def _file_recipe(
        self, layout: str, path: str, component: str, adapter: Adapter, *, by_pipeline: bool = True
    ) -> AdapterRecipe:
        library: Literal["lycoris", "diffusers"] = "lycoris" if layout == Layout.LYCORIS else "diffusers"
        recipe = AdapterRecipe(library, path, modules=len(adapter.updates), component=adapter.component)
        recipe.multiplier = float((adapter.config or {}).get("multiplier", 1.0))
        base = self._plan.base
        names_component = adapter.component or not adapter.is_peft or self._plan.origins.components
        if library == "diffusers" and by_pipeline and names_component and base is not None and base.is_pipeline:
            recipe.pipeline, recipe.component = self._scratch.pipeline_folder(base), component
        elif library == "diffusers" and component.startswith("text_encoder"):
            raise CannotLoadError(f"only a pipeline loads its LoRA, so give one as {option('base')}")
        elif by_pipeline:
            recipe.component = component or adapter.component
        return recipe

    def _edited(self, own: Config | None, base: ModelFolder | None, is_main: bool) -> Config:
        """Return a source's config with the changes that the user asked for, since those are meant to show."""
        config = (self._plan.given if is_main else None) or own or (base.config() if base else None)
        if config is None or library_of(config) == Layout.MODULE:
            raise CannotLoadError("it has no config from which Transformers or Diffusers builds it")
        return edited(config, self._options["set"], quietly=True) if is_main else config

    def _trained_modules(self) -> dict[str, Blob | Config]:
        """Write the weights of a sentence encoder's further modules, which a state dict holds among the others."""
        name, modules = "model.safetensors", self._source.encoder_modules
        files = {path: self._scratch.tensor_file(name, tensors) for path, tensors in modules.items()}
        return {f"{path}/{name}": blob_at(*LocalStore(file).split()) for path, file in files.items()}

    def _sentence_modules(self, config: Config, *folders: ModelFolder | None) -> dict[str, Blob | Config]:
        """List the files that make a sentence encoder of this model, from the first folder that has them."""
        folder = next((each for each in folders if each is not None and MODULES in each.files), None)
        if folder is None or any("For" in str(name) for name in config.get("architectures") or ()):
            return {}
        modules = folder.blob(MODULES).json()
        paths = tuple(f"{module['path']}/" for module in modules if module.get("path"))
        return {
            key: blob
            for key, blob in folder.tree().items()
            if key.startswith(paths) or ("/" not in key and not is_weight_file(key))
            if not key.startswith("adapter_")
        }
