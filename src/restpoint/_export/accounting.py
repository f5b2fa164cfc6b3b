"""Accounts for all that a plan has not used: each entry, file and folder of the checkpoint and the base.

What restpoint does not know ships, since a loader may need it. The rest is recorded as left out, with the reason.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from restpoint._errors import MismatchError, UsageError
from restpoint._export.carrying import Carrier, Item, items_in
from restpoint._export.file_kinds import is_adapter_file, is_model_card
from restpoint._export.folder import CONFIG, ModelFolder
from restpoint._export.left_out import Reason, Supplier
from restpoint._export.options import ExportOptions
from restpoint._export.package import Package, is_weight_file
from restpoint._export.source import ExportSource
from restpoint._foreign.base import ForeignEntry
from restpoint._foreign.formats.pipeline import PIPELINE_INDEX, components
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import MASTERS_OF, StoredEntry
from restpoint._hf.sentence_encoders import MODULES, is_encoder_file
from restpoint._log import option
from restpoint._stores import join


def account_for_the_rest(
    package: Package, source: ExportSource, base: ModelFolder | None, trained: Mapping[str, str], options: ExportOptions
) -> None:
    """Add to a planned package what else ships, and record what does not.

    `trained` gives, for each trained component of a pipeline, the entry that it is made from.
    """
    used = [*trained.values()]
    if base is not None and base is source.top:  # A pipeline that is its own base ships all its components.
        used += [name for name in source.choices if package.has(f"{name}/")]
    checkpoint = _CheckpointAccount(package, source, used, options)
    if source.top is not None:
        checkpoint.settle_files(source.top, is_own_base=base is source.top)
    elif source.folder is not None and source.config is not None:
        checkpoint.name_neighbours(source.folder)
    if base is not None and base is not source.top:
        _settle_base(package, source, base, trained, options)
    checkpoint.settle_entries()
    if needed := [name for name in options["without"] if "/" in name and package.has(name)]:
        raise UsageError(f"{option('without', needed[:1])} cannot leave out what the model needs to load.")
    if lost := source.encoder_modules.keys() - {model.folder for model in package.models} - {*options["without"]}:
        raise MismatchError(f"{MODULES} lists the folder {min(lost)}, whose files are missing. Nothing was written.")


class _CheckpointAccount:
    def __init__(self, package: Package, source: ExportSource, used: Collection[str], options: ExportOptions) -> None:
        self._package = package
        self._source = source
        self._options = options
        self._carrier = Carrier(package, Supplier.SOURCE, source, options)
        self._named = {source.entry.name, *used}
        self._sets = source.reader.weight_sets()
        self._keys = {name: _keys_of(entry) for name, entry in self._sets.items()}

    @property
    def _used(self) -> set[str]:
        """The sets that ship, with the entries that they are stored in."""
        names = self._named | self._package.further_entries
        return names | {self._source.stored_name(name) for name in names}

    def settle_entries(self) -> None:
        source, used = self._source, self._used
        for name, choice in source.choices.items():
            if name in used:
                extra = (key for key in choice.entry.value() or () if key != "n_averaged")
                self._package.leave_out(Supplier.SOURCE, Reason.NOT_A_TENSOR, extra)
                if self._options["merge"]:
                    self._package.leave_out(
                        Supplier.SOURCE, Reason.NOT_MERGED, choice.entry.details.get("adapters") or ()
                    )
            elif not self._is_part(choice.entry):
                self._carrier.leave(self._why_not_set(name), name)
        sets = {source.stored_name(name) for name in source.choices}
        for name, entry in source.reader.entries.items():
            if entry.role not in ("weights", "files") and name not in sets:
                is_trained = name in source.optimized_entries
                self._carrier.leave(Reason.TRAINED_APART if is_trained else Reason.TRAINING_STATE, name)

    def settle_files(self, top: ModelFolder, *, is_own_base: bool) -> None:
        """Go through the exported set's own folder, whose files go to the top of the export, and then the rest."""
        entry = self._source.entry
        home = "" if top.is_pipeline else self._source.home or ""
        read = {key for name in self._used & self._keys.keys() for key in self._keys[name]} | self._package.moved
        parts = {f"{other.folder}/" for other in self._sets.values() if self._is_part(other)}
        has_main = any(not other.folder and other.layout != Layout.MODULE for other in self._sets.values())
        for at in dict.fromkeys([home, ""]):
            for item in items_in(top.child(at), {} if traits_of(entry.layout).needs_base else entry.tensors):
                key = join(at, item.name)
                if is_own_base and item.bare_name in components(top):
                    _settle_component(self._package, Supplier.SOURCE, item, replaced=False, options=self._options)
                elif key in parts:
                    self._carrier.offer(item._replace(model={}), None)
                elif not _holds(key, [*read, f"{home}/"]):
                    reason = self._why_not_item(item, key)
                    if reason is None and at != home and has_main:
                        reason = Reason.OTHER_MODEL
                    elif reason is None and at != home and self._package.has(item.name):
                        reason = Reason.REPLACED
                    self._carrier.offer(item, reason, key)

    def name_neighbours(self, folder: ModelFolder) -> None:
        """Name what lies beside a lone file and its config. It may belong to the model, or to anything else."""
        for item in items_in(folder, {}):
            if not (self._package.has(item.name) or is_weight_file(item.name) or item.name.startswith(".")):
                self._carrier.leave(Reason.BESIDE, item.name)

    def _is_part(self, entry: StoredEntry) -> bool:
        """Tell whether a set in a sub-folder belongs to the exported model: as a bundle, or an encoder's module."""
        top, summary = self._source.top, self._source.reader.summary
        if not entry.folder or top is None or self._source.home or top.is_pipeline:
            return False
        return MODULES in top.files or (summary is not None and summary.kind == "export")

    def _why_not_set(self, name: str) -> Reason:
        choices = self._source.choices
        if name in self._options["without"]:
            return Reason.ASKED
        if any(choices[name].model == choices[used].model for used in self._used & choices.keys()):
            return Reason.OTHER_VERSION
        is_state = choices[name].is_plain_data and name not in self._source.optimized_entries
        return Reason.TRAINING_STATE if is_state else Reason.OTHER_WEIGHTS

    def _why_not_item(self, item: Item, key: str) -> Reason | None:
        reader, options = self._source.reader, self._options
        is_adapter = self._source.is_adapter_alone(options)
        if other := next((name for name, keys in self._keys.items() if _holds(key, keys)), None):
            return self._why_not_set(other)
        # A file of tensors that another tool's format reads, and finds no weights in.
        is_read = not reader.traits.declares_entries and is_weight_file(key) and key in reader.files
        if is_read or _holds(key, reader.state_files):
            return Reason.TRAINING_STATE
        is_component = self._package.has(PIPELINE_INDEX) and not item.folder.is_pipeline
        if is_model_card(item.name) and (options["merge"] or is_component):
            return Reason.MODEL_CARD
        if is_adapter_file(item.name) and not is_adapter:
            return Reason.ADAPTER_FILES
        if item.name == CONFIG and not self._package.has(CONFIG):
            return Reason.ADAPTER_ALONE if is_adapter else Reason.REPLACED
        return None


def _settle_base(
    package: Package, source: ExportSource, base: ModelFolder, trained: Collection[str], options: ExportOptions
) -> None:
    carrier = Carrier(package, Supplier.BASE, source, options)
    if source.is_adapter_alone(options):
        for item in items_in(base, {}):
            carrier.leave(Reason.ADAPTER_ALONE, item.name)
        return
    parts, weights = (components(base), {}) if base.is_pipeline else ({}, base.weight_files)
    main = base.child(next(iter(trained))) if base.is_pipeline else base
    why_not_modules = _why_not_modules(package, base)
    for item in items_in(base, main.tensors or source.entry.tensors):
        if item.bare_name in parts:
            replaced = item.bare_name in trained and not options["merge"]
            _settle_component(package, Supplier.BASE, item, replaced=replaced, options=options)
        elif item.name in weights:
            if not options["merge"]:  # A merge accounts for their tensors one by one.
                carrier.leave(Reason.REPLACED, item.name)
        elif is_encoder_file(item.name) and why_not_modules:
            carrier.offer(item, why_not_modules)
        else:
            carrier.offer(item, _why_not_from_base(item))


def _why_not_from_base(item: Item) -> Reason | None:
    if is_model_card(item.name):
        return Reason.MODEL_CARD
    if is_adapter_file(item.name):
        return Reason.ADAPTER_FILES
    return Reason.TRAINING_STATE if item.name == "state/" and item.folder.is_checksummed else None


def _why_not_modules(package: Package, base: ModelFolder) -> Reason | None:
    """Say why the modules of a base that is a sentence encoder do not ship, as they do not with a classifier of it."""
    if MODULES not in base.files:
        return None
    if package.has(MODULES):
        return Reason.REPLACED
    own = (package.config_at("") or {}).get("architectures")
    return Reason.NO_PLACE if own != (base.config() or {}).get("architectures") and "For" in str(own) else None


def _settle_component(package: Package, place: Supplier, item: Item, *, replaced: bool, options: ExportOptions) -> None:
    """Name what the plan of a pipeline has passed over in one of its components."""
    part = item.folder.child(item.bare_name)
    if item.bare_name in options["bundle"] and item.bare_name not in options["bundle_into"]:
        package.leave_out(place, Reason.REPLACED, [item.name])
    elif not package.has(item.name):
        package.leave_out(place, Reason.ASKED, [item.name])
    else:
        weights = part.weight_files
        others = (key for key in part.tree() if key not in weights and not package.has(item.name + key))
        package.leave_out(place, Reason.OTHER_FORMAT, (item.name + key for key in others))
        package.leave_out(place, Reason.REPLACED, (item.name + key for key in weights if replaced))


def _holds(key: str, keys: Iterable[str]) -> bool:
    """Tell whether a file is one of these, or a folder has one of them in it."""
    return any(other.startswith(key) if key.endswith("/") else other == key for other in keys)


def _keys_of(entry: StoredEntry) -> set[str]:
    """List the files that a set of weights is read from, with their index."""
    if isinstance(entry, ForeignEntry) and MASTERS_OF in entry.details:  # Broken shards must not stop an export.
        return {key for key in entry.file_keys if key.rpartition("/")[2] != CONFIG}
    keys = {chunk.blob.key for tensor in entry.tensors.values() for chunk in tensor.chunks}
    if isinstance(entry, ForeignEntry):
        return keys | {key for key in entry.file_keys if key.rpartition("/")[2] != CONFIG}
    return keys | {re.sub(r"-\d{5}-of-\d{5}\.safetensors$", ".safetensors.index.json", key) for key in keys}
