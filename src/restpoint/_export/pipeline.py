"""Plans the export of a Diffusers pipeline: the components that were trained, and the base's for the rest."""

from collections.abc import Mapping, Sequence

from restpoint._errors import MismatchError, UsageError
from restpoint._export.bases import check_fingerprint, origin_of_base
from restpoint._export.bundles import Bundle, inlined_tensors
from restpoint._export.components import (
    adapted_components,
    in_component_names,
    likely_components,
    model_components,
    one_component,
)
from restpoint._export.configs import cleaned, cleaned_file, with_dtype
from restpoint._export.folder import CONFIG, ModelFolder, folder_of
from restpoint._export.merging import adapters_to_merge, main_adapters, merged_spec
from restpoint._export.model import add_model
from restpoint._export.options import ExportOptions, cast_dtype, shard_limit
from restpoint._export.package import Package, PackagedModel, PackagedWeights, is_weight_file
from restpoint._export.processors import ChosenProcessor, ProcessorSource, processor_files
from restpoint._export.provenance import Origins
from restpoint._export.source import ExportSource
from restpoint._export.spec import ModelSpec, apply_edits, whole_spec
from restpoint._foreign.formats.pipeline import PIPELINE_INDEX, components
from restpoint._format.blobs import Blob
from restpoint._format.computed import AnyTensor, is_castable
from restpoint._format.layouts import Layout, traits_of
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import Shape
from restpoint._hf.config import library_of
from restpoint._hf.skeleton import Config
from restpoint._log import log, option
from restpoint._stores import join


def plan_pipeline(
    source: ExportSource, base: ModelFolder, given: Config | None, bundles: Sequence[Bundle], options: ExportOptions
) -> tuple[Package, Origins]:
    """Plan a whole pipeline. The `given` config and the user's edits apply to the first trained component."""
    if options["processor"] is not None:
        raise UsageError(
            f"A pipeline's tokenizers come from the checkpoint or its base, so omit {option('processor')}."
        )
    entry, fingerprint = source.entry, None
    if options["merge"]:
        specs, fingerprint = _merged_specs(entry, base, given, options)
    else:
        named = entry.name if entry.name in model_components(base) else None
        chosen = options["component"] or named
        name = one_component(
            base, entry.name, [] if chosen else likely_components(base, entry.name, _shapes(entry)), chosen
        )
        specs = {name: whole_spec(entry, source.config, given, base.child(name), options["rename"], must_fit_base=True)}
    main = next(iter(specs))
    if main in options["without"]:
        raise UsageError(f"{option('without', [main])} would leave out the very component that is exported.")
    log.info(f"{entry.name} is the pipeline's {main}.")
    inlined = inlined_tensors(bundles, options, specs[main].tensors)
    specs[main] = apply_edits(specs[main], inlined, options, {*options["bundle"], *components(base)})
    package = Package()
    for name, spec in specs.items():
        add_model(package, spec, name, options)
    trained = dict.fromkeys(specs, entry.name)
    is_own = base is source.top  # The checkpoint is a pipeline, and its other components are copied below.
    if not is_own:
        trained |= _add_other_models(package, source, base, options)
    own = {} if is_own else _trained_processors(source, base)
    _add_stock_components(package, base, own, options)
    processor = ChosenProcessor(ProcessorSource.BASE, base)
    if own and source.top is not None:
        processor = ChosenProcessor(ProcessorSource.CHECKPOINT, source.top)
    return package, Origins(
        base=None if is_own else origin_of_base(base, bundled=True, fingerprint=fingerprint),
        processor=None if options["no_processor"] else processor.origin,
        components=trained,
    )


def _merged_specs(
    entry: StoredEntry, base: ModelFolder, given: Config | None, options: ExportOptions
) -> tuple[dict[str, ModelSpec], str | None]:
    """Merge an adapter into each component that it adapts. Also returns the outcome of the check of the base."""
    specs: dict[str, ModelSpec] = {}
    fingerprint = None
    adapters = adapters_to_merge(entry)
    for adapter in adapters:
        chosen = options["component"] if len(adapters) == 1 or not adapter.component else None
        name = one_component(base, entry.name, adapted_components(entry, adapter, base, specs), chosen)
        if not specs:
            fingerprint = check_fingerprint(entry, base.child(name))
        adapter = in_component_names(entry, adapter, base, name)
        specs[name] = merged_spec(entry, adapter, None if specs else given, base.child(name), options["rename"])
    return specs, fingerprint


def _add_other_models(
    package: Package, source: ExportSource, base: ModelFolder, options: ExportOptions
) -> dict[str, str]:
    """Add what else the run trained, such as a text encoder beside its UNet. Returns each component's entry name."""
    models = model_components(base)
    added = {}
    for entry in source.other_models:
        named, taken = entry.name in models, {model.folder for model in package.models}
        is_adapter = traits_of(entry.layout).needs_base
        if named:
            likely = [entry.name]
        elif is_adapter:
            likely = adapted_components(entry, main_adapters(entry)[0], base, taken)
        else:
            likely = likely_components(base, entry.name, _shapes(entry))
        free = [name for name in likely if name not in taken]
        if len(free) == 1 and free[0] in options["without"]:
            continue
        reason, error = None, None
        if is_adapter and not options["merge"]:
            reason = f"it is an adapter or a part of a model, which only {option('merge', True)} puts into a pipeline"
        elif len(free) != 1:
            reason = f"it fits {'more than one' if free else 'none'} of the pipeline's other components"
        else:
            try:
                add_model(package, _other_spec(source, entry, models[free[0]]), free[0], options)
            except MismatchError as mismatch:
                reason, error = f"it does not fit {models[free[0]]}", mismatch
        if reason is None:
            log.info(f"The checkpoint also holds the pipeline's {free[0]}, as {entry.name}, and that is exported too.")
            added[free[0]] = entry.name
        elif named:
            raise error or MismatchError(
                f"The checkpoint's {entry.name} cannot replace the pipeline's: {reason}. Nothing was written."
            )
        else:
            log.warning(f"The checkpoint's {entry.name} is not in the export: {reason}.")
    return added


def _other_spec(source: ExportSource, entry: StoredEntry, stock: ModelFolder) -> ModelSpec:
    if not traits_of(entry.layout).needs_base:
        return whole_spec(entry, source.config_of(entry), None, stock, {}, must_fit_base=True)
    adapter = adapters_to_merge(entry)[0]
    check_fingerprint(entry, stock)
    return merged_spec(entry, adapter, None, stock, {})


def _shapes(entry: StoredEntry) -> dict[str, Shape | None]:
    return {name: tensor.shape for name, tensor in entry.tensors.items()}


def _trained_processors(source: ExportSource, base: ModelFolder) -> dict[str, dict[str, Blob]]:
    """List the files of each tokenizer that the checkpoint has under a component's name. It may have new tokens."""
    entries = (entry for name in components(base) if (entry := source.reader.entries.get(name)))
    found = {e.name: processor_files(folder_of(source.reader, e.folder)) for e in entries if e.role == "files"}
    return {name: files for name, files in found.items() if files}


def _add_stock_components(
    package: Package, base: ModelFolder, processors: Mapping[str, dict[str, Blob]], options: ExportOptions
) -> None:
    """Add the index, and each of the base's components that is neither in the package already nor left out.

    `processors` are the checkpoint's files for those of the base.
    """
    index = base.config(PIPELINE_INDEX) or {}
    done = {model.folder for model in package.models}
    for name in components(base):
        part = base.child(name)
        if name in options["without"] or (options["no_processor"] and _is_processor(index[name][1])):
            index[name] = [None, None]
            index |= {f"requires_{name}": False} if f"requires_{name}" in index else {}
            continue
        if name in options["bundle"] and name not in options["bundle_into"]:  # The bundle takes this part's place.
            continue
        files = processors.get(name) or {key: blob for key, blob in part.tree().items() if not is_weight_file(key)}
        package.moved.update(blob.key for blob in processors.get(name, {}).values())
        if not files or (
            CONFIG in files and not part.has_weights and not _is_processor(index[name][1]) and name not in done
        ):
            raise MismatchError(f"{base} is not a whole pipeline: it lacks the files of {name}. Nothing was written.")
        if name not in done and part.has_weights:
            _add_stock_model(package, name, part, options)
        for key, blob in files.items():
            if join(name, key) not in package.texts:
                package.add(join(name, key), cleaned_file(blob, join(name, key)))
    if not isinstance(index.get("_class_name"), str):  # The pipeline's code lies beside its index.
        for key, blob in base.files.items():
            if key.endswith(".py"):
                package.add(key, blob)
    package.add(PIPELINE_INDEX, cleaned(index, PIPELINE_INDEX))


def _is_processor(class_name: object) -> bool:
    return any(word in str(class_name) for word in ("Tokenizer", "Processor", "FeatureExtractor"))


def _add_stock_model(package: Package, name: str, part: ModelFolder, options: ExportOptions) -> None:
    """Add a component of the base: a copy of its files if they are what an export would write, or else its tensors."""
    config = part.config()
    layout = library_of(config)
    stem = "model" if layout == Layout.TRANSFORMERS else "diffusion_pytorch_model"
    cast = cast_dtype(options) if "quantization_config" not in (config or {}) else None
    dtypes = {key: cast for key, t in part.tensors.items() if cast and is_castable(t.dtype) and t.dtype != cast}
    files = part.weight_files
    is_plain = files.keys() & {f"{stem}.safetensors", f"{stem}.safetensors.index.json"}
    if is_plain and not dtypes and all(blob.size <= shard_limit(options) for blob in files.values()):
        for key, blob in files.items():
            package.add(join(name, key), blob)
        package.models.append(
            PackagedModel(name, name, layout, copied=[join(name, k) for k in files if k.endswith("tensors")])
        )
        return
    tensors: dict[str, AnyTensor] = dict(part.tensors)
    weights = PackagedWeights(f"{name}/{stem}.safetensors", tensors, dtypes)
    package.models.append(PackagedModel(name, name, layout, [weights]))
    if config and layout == Layout.TRANSFORMERS:
        package.add(join(name, CONFIG), cleaned(with_dtype(config, weights.main_dtype()), join(name, CONFIG)))
