"""Plans the export of one whole model, with its config, its processor and its own code."""

from collections.abc import Sequence

from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.bases import check_fingerprint, origin_of_base
from restpoint._export.bundles import Bundle, inlined_tensors
from restpoint._export.configs import cleaned, cleaned_file, with_dtype
from restpoint._export.fit import fit
from restpoint._export.folder import CONFIG, ModelFolder
from restpoint._export.hub_names import use_hub_names, warn_of_live_names
from restpoint._export.left_out import Reason, Supplier
from restpoint._export.merging import adapters_to_merge, merged_spec
from restpoint._export.options import ExportOptions, cast_dtype
from restpoint._export.package import Package, PackagedModel, PackagedWeights
from restpoint._export.processors import ProcessorNeeds, add_processor, has_media_processor
from restpoint._export.provenance import Origins
from restpoint._export.select import modules_called, outside
from restpoint._export.source import ExportSource
from restpoint._export.spare import spare_tensors
from restpoint._export.spec import ModelSpec, apply_edits, whole_spec
from restpoint._format.computed import is_castable
from restpoint._format.layouts import Layout, traits_of
from restpoint._hf.config import library_of
from restpoint._hf.skeleton import Config
from restpoint._log import listed, log, option
from restpoint._stores import join


def plan_model(
    source: ExportSource,
    base: ModelFolder | None,
    given: Config | None,
    bundles: Sequence[Bundle],
    options: ExportOptions,
) -> tuple[Package, Origins]:
    """Plan a model that is not part of a pipeline: the checkpoint's own weights, or their merge into the base."""
    entry, fingerprint = source.entry, None
    if options["merge"] and base is not None:
        adapters = adapters_to_merge(entry)
        if len(adapters) > 1:
            parts = listed(adapter.component for adapter in adapters)
            raise MismatchError(f"{entry.name} adapts {parts}, so its base must be a pipeline, and {base} is not.")
        fingerprint = check_fingerprint(entry, base)
        spec = merged_spec(entry, adapters[0], given, base, options["rename"])
    else:
        was_given = options["base"] is not None
        own = source.config or (None if base and base.config() else source.unknown_config)
        spec = whole_spec(entry, own, given, base, options["rename"], must_fit_base=was_given)
    other_parts = {*options["bundle"], *(base.folders if base else ())}
    spec = apply_edits(spec, inlined_tensors(bundles, options, spec.tensors), options, other_parts)
    package = Package()
    _record_unused_configs(package, source, base, given, options)
    model = add_model(package, spec, "", options)
    needs = _processor_needs(spec, bundles, options) if model.layout == Layout.TRANSFORMERS else None
    processor = add_processor(package, source, base, needs, options)
    _add_side_files(package, spec, source.folder, processor.folder if processor else None)
    return package, Origins(
        base=origin_of_base(base, bundled=options["merge"], fingerprint=fingerprint) if base else None,
        processor=processor.origin if processor else None,
    )


def add_model(package: Package, spec: ModelSpec, folder: str, options: ExportOptions) -> PackagedModel:
    """Check that a model's tensors fit, and add its weights and its config to `folder` of the package."""
    stock = spec.base.tensors if spec.base else {}
    stock = outside(stock, [*spec.left_out, *modules_called(stock, spec.left_out).values()])
    fitted = fit(
        spec.tensors,
        spec.reference_config,
        stock,
        must_fit_base=spec.must_fit_base,
        ask_library=spec.changed,
        droppable=stock.keys() if spec.merged else spec.unused,
        recorded=spec.conventions,
    )
    tensors, dtypes, mismatches = fitted.tensors, fitted.dtypes, fitted.mismatches
    if mismatches:
        has_own = spec.reference_config != spec.config and not folder
        advice = f"The checkpoint has a config of its own, which is used if {option('base')} is left out."
        target = str(spec.base) if spec.must_fit_base else "its config"
        raise mismatches.error(spec.subject, target, advice if has_own else "")
    if not tensors:
        raise CheckpointError(f"{spec.subject} has no tensors to export.")
    package.leave_out(Supplier.BASE if spec.merged else Supplier.SOURCE, Reason.TIED, fitted.tied)
    package.leave_out(
        Supplier.BASE if spec.merged else Supplier.SOURCE, Reason.ASKED, (f"{path}.*" for path in spec.left_out)
    )
    spare = spare_tensors(package, spec, fitted, stock)
    tensors |= spare
    config = spec.config
    if cast := cast_dtype(options):
        if "quantization_config" in (config or {}):
            raise CheckpointError(
                f"{spec.subject} is quantised, so {option('dtype')} cannot cast it. Nothing was written."
            )
        dtypes = dict.fromkeys(tensors, cast)
    dtypes = {name: dtype for name, dtype in dtypes.items() if is_castable(dtype) and is_castable(tensors[name].dtype)}
    layout = library_of(config)
    weights = PackagedWeights(join(folder, traits_of(layout).file), tensors, dtypes)
    model = PackagedModel(folder or "model", folder, layout, [weights])
    if unused := [*spare, *(name for name in spec.unused if name in tensors and name not in spare)]:
        model.details["unused"] = unused
    package.models.append(model)
    if config and layout == Layout.TRANSFORMERS:
        if options["hub_names"]:
            use_hub_names(package, weights, spec, config)
        elif not options["config_only"]:
            warn_of_live_names({n: t for n, t in tensors.items() if n not in spare}, spec, config)
    if config is None:
        log.warning(
            "Neither the checkpoint nor a base has a config, so the export is bare safetensors, "
            "which from_pretrained cannot load."
        )
    else:
        config = with_dtype(config, weights.main_dtype()) if layout == Layout.TRANSFORMERS else config
        package.add(join(folder, CONFIG), cleaned(config, join(folder, CONFIG)))
    return model


def _record_unused_configs(
    package: Package, source: ExportSource, base: ModelFolder | None, given: Config | None, options: ExportOptions
) -> None:
    of_base = base.config() if base else None
    if source.unknown_config and (given or options["merge"] or (of_base and not source.config)):
        package.leave_out(Supplier.SOURCE, Reason.REPLACED if given or options["merge"] else Reason.OVERRULED, [CONFIG])
    if of_base and (given or (source.config and not options["merge"])):
        package.leave_out(Supplier.BASE, Reason.REPLACED, [CONFIG])


def _processor_needs(spec: ModelSpec, bundles: Sequence[Bundle], options: ExportOptions) -> ProcessorNeeds:
    config = spec.config or {}
    names = [*(spec.tensors if "vision_config" in config else ()), *(bundle.name for bundle in bundles)]
    like_base = spec.base is not None and not options["without"] and has_media_processor(spec.base.files)
    has_tower = any("vision" in name or "visual" in name for name in names)
    return ProcessorNeeds(text=bool(config.keys() & {"vocab_size", "text_config"}), media=like_base or has_tower)


def _add_side_files(package: Package, spec: ModelSpec, own: ModelFolder | None, processor: ModelFolder | None) -> None:
    """Add the generation config and the code that a loader reads. Those in the checkpoint's `own` folder win."""
    files = processor.code() if processor else {}
    for folder in filter(None, (spec.base, own)):
        files |= folder.code() | {key: blob for key, blob in folder.files.items() if key == "generation_config.json"}
    if remote := [name for name in (spec.config or {}).get("auto_map", {}).values() if "--" in str(name)]:
        log.warning(f"The export will not load offline: its config takes code from elsewhere, {listed(remote)}.")
    if spec.generation_config is not None:
        files.pop("generation_config.json", None)
        package.add("generation_config.json", cleaned(spec.generation_config, "generation_config.json"))
    for key, blob in files.items():
        package.add(key, cleaned_file(blob, key))
