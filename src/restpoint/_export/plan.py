"""Works out all that an export will hold. Every refusal that needs no values comes from here, before any write."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from restpoint._adapters.merge import refuse_unmergeable
from restpoint._adapters.parts import LAYOUTS, Adapter, read_adapters
from restpoint._errors import CheckpointError, MismatchError
from restpoint._export import bundles, pipeline
from restpoint._export.adapter import add_adapter
from restpoint._export.bases import check_fingerprint, find_base
from restpoint._export.configs import Config, cleaned_file, read_config
from restpoint._export.folder import CONFIG, ModelFolder, folder_of, open_folder
from restpoint._export.model import ModelSpec, add_model, apply_edits, draft_merged, draft_whole
from restpoint._export.options import Options
from restpoint._export.package import Package, Tensor
from restpoint._export.processors import Needs, choose_processor, has_media_processor, processor_files
from restpoint._export.provenance import origin
from restpoint._export.select import Choice, choices_in, choose, companions, readable_tensors
from restpoint._format.blobs import blob_at
from restpoint._format.reader import Reader, StoredEntry
from restpoint._format.tensors import Shape, StoredTensor
from restpoint._log import listed, log
from restpoint._stores import Store, source_at


class Plan:
    def __init__(self, reader: Reader, options: Options) -> None:
        self.reader = reader
        self.options = options
        self.package = Package()
        self.inputs: list[Store] = []
        """The folders and files, other than the checkpoint, that it reads from."""
        self.origins: dict[str, Any] = {"base": None, "processor": None, "bundles": {}, "components": {}}
        self._top = folder_of(reader) if reader.location == reader.store.location else None
        choices = choices_in(reader)
        self.choice = choose(choices, self._wanted_set(), options.component, reader.location)
        self._others = companions(choices, self.choice)
        self._own = self._own_folder(self.choice)
        self._bundles = [
            bundles.open_bundle(name, source, whole=name in options.bundle_into)
            for name, source in options.bundle.items()
            if name not in options.without
        ]
        entry = self.choice.entry
        if entry.layout in LAYOUTS and not options.merge:
            self._plan_adapter()
        else:
            base = self._find_base()
            if base is not None and base.is_pipeline:
                self._plan_pipeline(base)
            elif options.component:
                raise MismatchError("--component names a part of a Diffusers pipeline. Give one as --base.")
            else:
                self._plan_model(base)
        self._add_bundles()
        if options.config_only:
            self.package.drop_weights()

    def stored_tensors(self) -> list[StoredTensor]:
        """Those of the checkpoint that the export is made from."""
        entries = [self.choice.entry, *(e for e in self._others if e.name in self.origins["components"].values())]
        return [tensor for entry in entries for tensor in entry.tensors.values()]

    def base_of_adapter(self) -> Store | None:
        """What an adapter that is exported alone can be tried on."""
        if self.package.models[0].layout != "peft":
            return None
        base = find_base(self.choice.entry, self.options, needed=False)
        return None if base is None else base.store

    def _wanted_set(self) -> str | None:
        name = self.options.weights or self.reader.default_set
        if self._top and self._top.is_pipeline and not (name or self.options.component):
            sets = self.reader.weight_sets().values()
            return max(sets, key=lambda entry: sum(tensor.nbytes for tensor in entry.tensors.values())).name
        return name

    def _own_folder(self, choice: Choice) -> ModelFolder | None:
        """Where the checkpoint has this set's config. What lies beside a lone file of bare weights is not its own."""
        # An average's own config may hold its decay and its count of steps, so its model's comes first.
        entries = [e for e in (choice.twin, choice.entry) if e and (self._top or e.layout != "module")]
        folders = [folder_of(self.reader, entry.folder) for entry in entries]
        return next((folder for folder in folders if CONFIG in folder.files), folders[0] if folders else None)

    def _own_config(self, entry: StoredEntry, folder: ModelFolder | None) -> Config | None:
        config = folder.config() if folder else None
        # Another tool's config.json may be the settings of its training, and a second model's folder the first one's.
        is_model = bool(config and config.keys() & {"model_type", "architectures", "_class_name"})
        is_second = entry.name.rpartition("_")[2].isdecimal() and not entry.folder
        return config if (is_model or self.reader.native) and not is_second else None

    def _given_config(self) -> Config | None:
        if self.options.config is None:
            return None
        store = source_at(self.options.config)
        self.inputs.append(store)
        return read_config(blob_at(store, CONFIG) if store.size(CONFIG) is not None else blob_at(*store.split()))

    def _find_base(self) -> ModelFolder | None:
        entry, options = self.choice.entry, self.options
        if self._top and self._top.is_pipeline and options.base is None:
            return self._top
        has_config = options.config is not None or self._own_config(entry, self._own) is not None
        base = find_base(entry, options, needed=options.merge or not has_config or options.component is not None)
        if base is None and options.merge:
            raise CheckpointError(f"--merge needs a base, and {self.reader.location} records none. Give --base.")
        if base is not None:
            self.inputs.append(base.store)
            self.origins["base"] = origin(base.store, bundled=options.merge or base.is_pipeline)
        return base

    def _adapters(self) -> list[Adapter]:
        """What --merge merges: the main adapter, which has a piece for each component that it adapts."""
        entry = self.choice.entry
        if entry.layout not in LAYOUTS:
            return [Adapter(entry.name, "trainable", None, replacements=readable_tensors(entry))]
        adapters = read_adapters(entry)
        if others := {adapter.name for adapter in adapters} - {adapters[0].name}:
            log.warning(f"Only the adapter {adapters[0].name} is merged, and not {listed(sorted(others))}.")
        adapters = [adapter for adapter in adapters if adapter.name == adapters[0].name]
        for adapter in adapters:
            refuse_unmergeable(adapter)
            if not adapter.updates and not adapter.replacements:
                raise CheckpointError(f"{entry.name} has no tensors, so there is nothing to merge.")
        return adapters

    def _check_base(self, base: ModelFolder) -> None:
        self.origins["base"]["fingerprint"] = check_fingerprint(self.choice.entry, base)

    def _plan_adapter(self) -> None:
        entry, options = self.choice.entry, self.options
        base = None
        if options.base is not None or options.revision:
            base = find_base(entry, options, needed=True)
        if base is not None:
            self.inputs.append(base.store)
            self.origins["base"] = origin(base.store, bundled=False)
            if base.has_weights:
                self._check_base(base)
            log.info("The adapter is exported alone. --merge puts it into the base.")
        add_adapter(self.package, entry, base, options)
        if base is None and (recorded := self.package.models[0].details.get("base")):
            self.origins["base"] = {
                "repository": recorded.get("name"),
                "commit": recorded.get("revision"),
                "bundled": False,
            }
        self._add_processor(None, None)

    def _plan_model(self, base: ModelFolder | None) -> None:
        entry, options = self.choice.entry, self.options
        given = self._given_config()
        if options.merge and base is not None:
            adapters = self._adapters()
            if len(adapters) > 1:
                parts = listed(adapter.component for adapter in adapters)
                raise MismatchError(f"{entry.name} adapts {parts}, so its base must be a pipeline, and {base} is not.")
            self._check_base(base)
            draft = draft_merged(entry, adapters[0], given, base, options)
        else:
            own = self._own_config(entry, self._own)
            draft = draft_whole(entry, own, given, base, options, app_state=options.base is not None)
        beside = {*options.bundle, *(base.folders if base else ())}
        draft, left_out = apply_edits(draft, self._grafts(draft.tensors), options, beside)
        model = add_model(self.package, draft, "", options, left_out)
        processor = self._add_processor(base, self._needs(draft, base) if model.layout == "transformers" else None)
        side = (processor.code() if processor else {}) | (base.side_files() if base else {})
        if self._own is not None:  # Its other configs are those of its training.
            side |= self._own.code() | {k: blob for k, blob in self._own.files.items() if k == "generation_config.json"}
        if afar := [name for name in (draft.config or {}).get("auto_map", {}).values() if "--" in str(name)]:
            log.warning(f"The export will not load offline: its config takes code from elsewhere, {listed(afar)}.")
        for key, blob in side.items():
            self.package.add(key, cleaned_file(blob, key))

    def _needs(self, draft: ModelSpec, base: ModelFolder | None) -> Needs:
        config = draft.config or {}
        names = [*(draft.tensors if "vision_config" in config else ()), *(bundle.name for bundle in self._bundles)]
        like_base = base is not None and not self.options.without and has_media_processor(base.files)
        has_tower = any("vision" in name or "visual" in name for name in names)
        return Needs(text=bool(config.keys() & {"vocab_size", "text_config"}), media=like_base or has_tower)

    def _plan_pipeline(self, base: ModelFolder) -> None:
        entry, options = self.choice.entry, self.options
        if options.processor is not None:
            raise ValueError(
                "A pipeline's tokenizers and processors are parts of its base, so it takes no --processor."
            )
        given = self._given_config()
        if options.merge:
            drafts: dict[str, ModelSpec] = {}
            for adapter in self._adapters():
                shapes: dict[str, Shape | None] = {f"{update.module}.weight": None for update in adapter.updates}
                shapes |= {name: tensor.shape for name, tensor in adapter.replacements.items()}
                name = pipeline.find_part(base, entry.name, shapes, adapter.component or options.component)
                if not drafts:
                    self._check_base(base.child(name))
                drafts[name] = draft_merged(entry, adapter, None if drafts else given, base.child(name), options)
        else:
            named = entry.name if entry.name in pipeline.model_parts(base) else None
            name = pipeline.find_part(base, entry.name, _shapes(entry), options.component or named)
            own = self._own_config(entry, self._own)
            drafts = {name: draft_whole(entry, own, given, base.child(name), options, app_state=True)}
        (name, draft), *others = drafts.items()
        if name in options.without:
            raise ValueError(f"--without {name} would leave out the very part that is exported.")
        log.info(f"{entry.name} is the pipeline's {name}.")
        draft, left_out = apply_edits(
            draft, self._grafts(draft.tensors), options, {*options.bundle, *base.components()}
        )
        add_model(self.package, draft, name, options, left_out)
        self.origins["components"] = dict.fromkeys(drafts, entry.name)
        for name, draft in others:
            add_model(self.package, draft, name, options, [])
        if base is not self._top:
            self._add_other_parts(base)
        pipeline.add_rest(self.package, base, options)
        if not options.no_processor:
            self.origins["processor"] = {"from": "the base"} | origin(base.store, bundled=True)

    def _add_other_parts(self, base: ModelFolder) -> None:
        """What else the run trained ships too: a text encoder beside its UNet."""
        plain = dataclasses.replace(self.options, rename={})
        parts = pipeline.model_parts(base)
        for other in self._others:
            likely = [other.name] if other.name in parts else pipeline.likely_parts(base, other.name, _shapes(other))
            free = [name for name in likely if name not in self.origins["components"]]
            if len(free) == 1 and free[0] in plain.without:
                continue
            try:
                if len(free) != 1 or other.layout in LAYOUTS:
                    raise MismatchError("it is not the weights of one further part")
                own = self._own_config(other, self._own_folder(Choice(other)))
                add_model(
                    self.package,
                    draft_whole(other, own, None, parts[free[0]], plain, app_state=True),
                    free[0],
                    plain,
                    [],
                )
            except MismatchError as error:
                if other.name in parts:
                    raise
                log.warning(f"The checkpoint's {other.name} is not in the export: {str(error).partition('. ')[0]}.")
            else:
                log.info(f"The checkpoint also holds the pipeline's {free[0]}, as {other.name}, and that ships.")
                self.origins["components"][free[0]] = other.name

    def _grafts(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        grafts: dict[str, Tensor] = {}
        for bundle in self._bundles:
            if bundle.name in self.options.bundle_into:
                grafts |= bundles.inline_bundle(bundle, *self.options.bundle_into[bundle.name], tensors)
        return grafts

    def _add_bundles(self) -> None:
        options = self.options
        for name, source in options.bundle.items():
            if name in options.without:
                self.origins["bundles"][name] = origin(source, bundled=False)
        sets = [entry.tensors for entry in (self.choice.entry, *self._others)] if self._bundles else []
        for bundle in self._bundles:
            self.inputs.append(bundle.folder.store)
            record = self.origins["bundles"][bundle.name] = origin(bundle.folder.store, bundled=True)
            if bundle.name not in options.bundle_into:
                record["trained"] = bundles.add_bundle(
                    self.package, bundle, options.bundle_keys.get(bundle.name, ()), sets
                )

    def _add_processor(self, base: ModelFolder | None, needs: Needs | None) -> ModelFolder | None:
        options = self.options
        if options.no_processor:
            return None
        sources = [
            ("the checkpoint", self._own_processor),
            ("--processor", lambda: None if options.processor is None else open_folder(options.processor)),
            ("the base", lambda: base),
        ]
        chosen = choose_processor(sources, needs)
        if chosen is None:
            return None
        name, folder = chosen
        if name == "the checkpoint" and options.processor is not None:
            log.warning("--processor is not used: the checkpoint has the processor that it was trained with.")
        if name == "--processor":
            self.inputs.append(folder.store)
        self.origins["processor"] = {"from": name} | origin(folder.store, bundled=True)
        for key, blob in processor_files(folder).items():
            self.package.add(key, cleaned_file(blob, key))
        return folder

    def _own_processor(self) -> ModelFolder | None:
        saved = [folder_of(self.reader, e.folder) for e in self.reader.entries.values() if e.role == "files"]
        places = [folder for folder in (self._own, self._top, *saved) if folder is not None]
        return next((folder for folder in places if processor_files(folder)), places[0] if places else None)


def _shapes(entry: StoredEntry) -> dict[str, Shape | None]:
    return {name: tensor.shape for name, tensor in entry.tensors.items()}
