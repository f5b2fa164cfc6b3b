"""Adds frozen parts to an export: each in a folder of its own, or among the weights under a prefix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from restpoint._errors import MismatchError, NotFoundError
from restpoint._export.configs import cleaned, cleaned_file
from restpoint._export.folder import CONFIG, ModelFolder, open_folder
from restpoint._export.options import ExportOptions
from restpoint._export.package import Package, PackagedModel, PackagedWeights, is_weight_file
from restpoint._export.provenance import Origin, origin_of
from restpoint._export.source import ExportSource
from restpoint._format.computed import AnyTensor, same_values
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._hf.skeleton import Config
from restpoint._log import listed, log
from restpoint._stores import Location, join


class Bundle(NamedTuple):
    """A frozen part of the model, such as a vision tower, that the user asked to ship with it."""

    name: str
    folder: ModelFolder
    root: ModelFolder
    """The model that it is a part of."""


def open_bundles(options: ExportOptions) -> list[Bundle]:
    """Open each bundle that is not left out."""
    return [
        _open_bundle(name, source, inline=name in options["bundle_into"])
        for name, source in options["bundle"].items()
        if name not in options["without"]
    ]


def inlined_tensors(
    bundles: Sequence[Bundle], options: ExportOptions, tensors: Mapping[str, AnyTensor]
) -> dict[str, AnyTensor]:
    """Return the tensors that bundles add to a model's own `tensors`."""
    added: dict[str, AnyTensor] = {}
    for bundle in bundles:
        if bundle.name in options["bundle_into"]:
            added |= _inline_bundle(bundle, *options["bundle_into"][bundle.name], tensors)
    return added


def add_bundles(
    package: Package, bundles: Sequence[Bundle], source: ExportSource, options: ExportOptions
) -> dict[str, Origin]:
    """Add the bundles that get a folder of their own. Returns the origin of every bundle, also of one left out."""
    origins = {
        name: origin_of(place, bundled=False) for name, place in options["bundle"].items() if name in options["without"]
    }
    for bundle in bundles:
        origin = origins[bundle.name] = origin_of(bundle.folder.store, bundled=True)
        if bundle.name not in options["bundle_into"]:
            origin["trained"] = _add_bundle(package, bundle, options["bundle_keys"].get(bundle.name, ()), source)
    return origins


def _open_bundle(name: str, source: Location, *, inline: bool) -> Bundle:
    """Open a bundle from its own folder, or from a model that has a subfolder of the bundle's name."""
    found = open_folder(source)
    if name in found.folders and not (inline and found.has_weights):
        return Bundle(name, found.child(name), found)
    return Bundle(name, found, ModelFolder(found.store.split()[0]))


def _inline_bundle(bundle: Bundle, old: str, new: str, tensors: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
    """Return a bundle's tensors under their new prefix, except those that the checkpoint has itself."""
    stock = {new + name[len(old) :]: t for name, t in bundle.folder.tensors.items() if name.startswith(old)}
    if not stock:
        starts = dict.fromkeys(".".join(name.split(".")[:2]) for name in bundle.folder.tensors)
        raise MismatchError(
            f"No tensor of {bundle.folder} starts with {old!r}. It has {listed(starts) or 'none'}. Nothing was written."
        )
    if own := stock.keys() & tensors.keys():
        log.info(f"The checkpoint has {len(own):,} of the {len(stock):,} tensors of {bundle.name}; its own ones ship.")
    return {name: tensor for name, tensor in stock.items() if name not in own}


def _add_bundle(package: Package, bundle: Bundle, keys: Sequence[str], source: ExportSource) -> bool:
    """Put a bundle in its folder. Returns whether its weights come from the checkpoint, which trained it."""
    name, folder = bundle.name, bundle.folder
    files = folder.tree()
    if not files:
        raise NotFoundError(f"The bundle {name} must be a folder with files in it, and {folder} is not.")
    # Of its copies in several formats, only the one that would be loaded.
    files = {key: blob for key, blob in files.items() if "/" in key or not (folder.has_weights and is_weight_file(key))}
    if trained := trained_copy(name, folder, source):
        add_trained_weights(package, name, folder, trained.tensors)
        package.further_entries.add(trained.entry)
    elif folder.has_weights:
        files |= folder.weight_files
        copied = [join(name, key) for key in folder.weight_files if key.endswith(".safetensors")]
        package.models += [PackagedModel(name, name, Layout.MODULE, copied=copied)] if copied else []
    if keys:
        files.pop(CONFIG, None)
        package.add(join(name, CONFIG), cleaned(_completed(bundle, keys), join(name, CONFIG)))
    for key, blob in files.items():
        package.add(join(name, key), cleaned_file(blob, join(name, key)))
    return bool(trained)


def _completed(bundle: Bundle, keys: Sequence[str]) -> Config:
    """Return a bundle's config, with those of `keys` that it lacks taken from the model that it is a part of."""
    own, root = bundle.folder.config() or {}, bundle.root.config() or {}
    values = {key: root.get(key) if own.get(key) is None else own[key] for key in keys}
    if absent := [key for key, value in values.items() if value is None]:
        raise MismatchError(
            f"The config of {bundle.name} would not stand alone: neither {bundle.folder.store.locate(CONFIG)} nor "
            f"{bundle.root.store.locate(CONFIG)} has {listed(absent)}. Nothing was written."
        )
    return own | values


def add_trained_weights(package: Package, name: str, stock: ModelFolder, tensors: Mapping[str, AnyTensor]) -> None:
    """Write a part's trained tensors into the folder `name`, in the place and the dtypes of its `stock` weights."""
    log.info(f"The checkpoint has trained {name}, so its own tensors ship in place of the stock ones.")
    key = (
        next(iter(stock.weight_files), "model").partition(".")[0].partition("-")[0].replace("pytorch_model", "model", 1)
    )
    key = "diffusion_pytorch_model" if key.startswith("diffusion") else key
    dtypes = {inner: tensor.dtype for inner, tensor in stock.tensors.items() if inner in tensors}
    weights = PackagedWeights(f"{name}/{key}.safetensors", dict(tensors), dtypes)
    package.models.append(PackagedModel(name, name, Layout.MODULE, [weights]))


class PartCopy(NamedTuple):
    """Tensors of the checkpoint that have the names and shapes of a part's, but for a prefix."""

    entry: str
    prefix: str
    tensors: dict[str, AnyTensor]


def trained_copy(name: str, part: ModelFolder, source: ExportSource) -> PartCopy | None:
    """Find the checkpoint's own copy of the part `name`. Returns None unless there is one, and its values have changed.

    A copy that is called like the part is the part. Another may be a model of the same architecture, such as a
    teacher's student. So it counts only if the part is not of the exported model's kind, and no other could be meant.
    """
    stock = part.tensors
    copies = (
        [copy for entry in (source.entry, *source.other_models) for copy in _copies_in(entry, stock)] if stock else []
    )
    named = [copy for copy in copies if name in (copy.entry, *copy.prefix.split("."))]
    named = [copy for copy in named if not name == copy.entry == source.entry.name]
    # Any layer of the right size looks like a part that is a single layer, unless it has that layer's name too.
    if len({key.rpartition(".")[0] for key in stock}) == 1:
        layer = next(iter(stock)).rpartition(".")[0]
        copies = [copy for copy in copies if not copy.prefix or f".{copy.prefix}".endswith(f".{layer}.")]
    if not named and copies and _is_like_the_model(part, source, copies):
        return None
    copies = named or copies
    changed = [copy for copy in copies if not all(same_values(copy.tensors[key], stock[key]) for key in stock)]
    if len(changed) < len(copies):  # One of them is the frozen part itself.
        return None
    if len(changed) > 1:
        names = listed(f"{copy.entry}.{copy.prefix}".rstrip(".") for copy in changed)
        log.warning(f"{name} ships with its stock weights, since its trained ones could be any of: {names}.")
    return changed[0] if len(changed) == 1 else None


def _is_like_the_model(part: ModelFolder, source: ExportSource, copies: Sequence[PartCopy]) -> bool:
    """Tell whether a part has the exported model's type, or a place for each of its tensors."""
    own, theirs = (config.get("model_type") if config else None for config in (source.config, part.config()))
    if own and theirs:
        return bool(own == theirs)
    whole = source.entry.tensors.values()
    held = ({*copy.tensors.values()} for copy in copies if copy.entry == source.entry.name)
    # A tied tensor, which the part stores once, may be stored twice here.
    return any(all(t in inner or any(same_values(t, other) for other in inner) for t in whole) for inner in held)


def _copies_in(entry: StoredEntry, stock: Mapping[str, AnyTensor]) -> Iterator[PartCopy]:
    common = ""
    while "." in (rest := next(iter(stock))[len(common) :]):
        longer = f"{common}{rest.partition('.')[0]}."
        if not all(name.startswith(longer) for name in stock):
            break
        common = longer
    inner = {name[len(common) :]: name for name in stock}
    probe, tensors = max(inner, key=len), entry.tensors
    for prefix in (name.removesuffix(probe) for name in tensors if f".{name}".endswith(f".{probe}")):
        own: dict[str, AnyTensor] = {n: tensors[prefix + tail] for tail, n in inner.items() if prefix + tail in tensors}
        is_all = len(own) == len(stock) == sum(name.startswith(prefix) for name in tensors)
        if is_all and all(own[name].shape == stock[name].shape for name in own):
            yield PartCopy(entry.name, prefix, own)
