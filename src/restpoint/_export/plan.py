"""Works out all that an export will hold. Every refusal that needs no values is raised here, before any write."""

from typing import NamedTuple

from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.accounting import account_for_the_rest
from restpoint._export.adapter import plan_adapter
from restpoint._export.adapter_parts import trained_parts
from restpoint._export.bases import enclosing_pipeline, find_base
from restpoint._export.bundles import add_bundles, open_bundles
from restpoint._export.configs import read_config
from restpoint._export.folder import CONFIG, ModelFolder
from restpoint._export.left_out import NAMES_SHOWN
from restpoint._export.model import plan_model
from restpoint._export.options import ExportOptions
from restpoint._export.package import Package
from restpoint._export.pipeline import plan_pipeline
from restpoint._export.precision import spare_float32
from restpoint._export.processors import ProcessorSource
from restpoint._export.provenance import Origins
from restpoint._export.select import modules_called
from restpoint._export.source import ExportSource
from restpoint._foreign.formats.pipeline import components
from restpoint._format.blobs import blob_at, is_safe_key
from restpoint._format.tensors import StoredTensor
from restpoint._hf.skeleton import Config
from restpoint._log import listed, log, option
from restpoint._stores import Store, source_at


class ExportPlan(NamedTuple):
    """What an export will write, and what it reads to do so."""

    package: Package
    origins: Origins
    tensors: list[StoredTensor]
    """The checkpoint's tensors that are read."""
    inputs: list[Store]
    """The folders and files, other than the checkpoint, that are read."""
    base: ModelFolder | None = None
    given: Config | None = None
    """The config that the user gave in place of the checkpoint's."""


def plan_export(source: ExportSource, options: ExportOptions) -> ExportPlan:
    """Plan an adapter alone, a pipeline or a single model, whichever the checkpoint and its base call for."""
    bundles = open_bundles(options)
    inputs = [bundle.folder.store for bundle in bundles]
    if source.is_adapter_alone(options):
        is_named = options["base"] is not None or options["revision"]
        base, given = find_base(source.entry, options, needed=True) if is_named else None, None
        package, origins = plan_adapter(source, base, _for_models(options, source, base))
    else:
        base, given = _base_of_model(source, options), None
        if options["config"] is not None:
            inputs.append(store := source_at(options["config"]))
            given = _config_at(store)
        if base is not None and base.is_pipeline:
            package, origins = plan_pipeline(source, base, given, bundles, _for_models(options, source, base))
        elif options["component"]:
            raise MismatchError(
                f"{option('component')} names a part of a Diffusers pipeline. Give one as {option('base')}."
            )
        else:
            package, origins = plan_model(source, base, given, bundles, _for_models(options, source, base))
    origins = origins._replace(bundles=add_bundles(package, bundles, source, options))
    account_for_the_rest(package, source, base, origins.components, options)
    if not options["config_only"]:
        spare_float32(package)
    package.left_out.report()
    for place, names in package.carried.items():
        if names:
            shown = listed(names, NAMES_SHOWN)
            log.info(f"Also exported from {place.value}: {shown}. {option('without')} leaves any of them out.")
    if base is not None and base is not source.top:
        inputs.append(base.store)
    if options["processor"] is not None and origins.processor and origins.processor["from"] == ProcessorSource.OPTION:
        inputs.append(source_at(options["processor"]))
    if options["config_only"]:
        package.drop_weights()
        return ExportPlan(package, origins, [], inputs)
    used = {*origins.components.values(), *package.further_entries}
    entries = [source.entry, *(entry for entry in source.other_models if entry.name in used)]
    for entry in entries:
        source.reader.require_whole_weights(source.stored_name(entry.name))
    sets = [*(entry.tensors for entry in entries), *source.encoder_modules.values()]
    return ExportPlan(
        package, origins, [tensor for tensors in sets for tensor in tensors.values()], inputs, base, given
    )


def _for_models(options: ExportOptions, source: ExportSource, base: ModelFolder | None) -> ExportOptions:
    """Take out of `without` the plain files and folders, which are no business of the code that plans the models."""
    folders = [folder for folder in (source.top, source.folder if source.top else None, base) if folder]
    plain = {name for name in options["without"] if is_safe_key(name) and any(_holds(f, name) for f in folders)}
    plain |= {*source.choices}
    parts = {*options["bundle"], *modules_called(source.entry.tensors, options["without"]), source.entry.name}
    if base is not None:
        parts |= {*(components(base) if base.is_pipeline else base.folders)}
    if (base is not None and base.is_pipeline) or source.is_adapter_alone(options):  # These ship several sets.
        parts |= {*source.choices}
    return options | {"without": [name for name in options["without"] if name in parts or name not in plain]}


def _holds(folder: ModelFolder, key: str) -> bool:
    at, _, name = key.rpartition("/")
    return folder.has(key) or name in folder.list(at).folders


def _base_of_model(source: ExportSource, options: ExportOptions) -> ModelFolder | None:
    """Find the base of a whole or merged model. A checkpoint that is a pipeline is its own base."""
    if source.top and source.top.is_pipeline and options["base"] is None:
        return source.top
    has_config = options["config"] is not None or source.config is not None
    needed = options["merge"] or not has_config or options["component"] is not None
    base = find_base(source.entry, options, needed=needed)
    if base is None and options["merge"]:
        raise CheckpointError(
            f"{option('merge', True)} needs a base, and {source.reader.location} records none. Give {option('base')}."
        )
    is_part = base is not None and options["merge"] and options["base"] is None and trained_parts(source, None)
    return enclosing_pipeline(base) if base is not None and is_part else base


def _config_at(store: Store) -> Config:
    """Read a config from a JSON file, or from the folder that holds it."""
    return read_config(blob_at(store, CONFIG) if store.size(CONFIG) is not None else blob_at(*store.split()))
