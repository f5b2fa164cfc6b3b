"""Frozen parts that ship with the weights: in a folder of their own, or among the weights under a prefix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from restpoint._errors import MismatchError, NotFoundError
from restpoint._export.configs import Config, cleaned, cleaned_file
from restpoint._export.fit import same_values
from restpoint._export.folder import CONFIG, ModelFolder, open_folder
from restpoint._export.package import Model, Package, Tensor, Weights, is_weight_file
from restpoint._log import listed, log
from restpoint._stores import Location, join


class Bundle(NamedTuple):
    name: str
    folder: ModelFolder
    root: ModelFolder
    """The model that it is a part of."""


def open_bundle(name: str, source: Location, *, whole: bool) -> Bundle:
    """The source may be the part's folder, or the root above a folder of the bundle's name."""
    found = open_folder(source)
    if name in found.folders and not (whole and found.has_weights):
        return Bundle(name, found.child(name), found)
    return Bundle(name, found, ModelFolder(found.store.split()[0]))


def inline_bundle(bundle: Bundle, old: str, new: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The bundle's tensors under their new prefix, but for those that the checkpoint has itself."""
    stock = {new + name[len(old) :]: t for name, t in bundle.folder.tensors.items() if name.startswith(old)}
    if not stock:
        starts = dict.fromkeys(".".join(name.split(".")[:2]) for name in bundle.folder.tensors)
        raise MismatchError(
            f"No tensor of {bundle.folder} starts with {old!r}. It has {listed(starts) or 'none'}. Nothing was written."
        )
    if own := stock.keys() & tensors.keys():
        log.info(f"The checkpoint has {len(own):,} of the {len(stock):,} tensors of {bundle.name}; its own ones ship.")
    return {name: tensor for name, tensor in stock.items() if name not in own}


def add_bundle(package: Package, bundle: Bundle, keys: Sequence[str], sets: Sequence[Mapping[str, Tensor]]) -> bool:
    """Put the part in its folder. Returns whether it came from one of the checkpoint's `sets`, which had trained it."""
    name, folder = bundle.name, bundle.folder
    files = folder.tree()
    if not files:
        raise NotFoundError(f"The bundle {name} must be a folder with files in it, and {folder} is not.")
    # Of its copies in several formats, only the one that would be loaded.
    files = {key: blob for key, blob in files.items() if "/" in key or not (folder.has_weights and is_weight_file(key))}
    if trained := _trained(folder, sets):
        log.info(f"The checkpoint has trained {name}, so its own tensors ship in place of the stock ones.")
        key = next(iter(folder.weight_files)).partition(".")[0].partition("-")[0].replace("pytorch_model", "model", 1)
        key = "diffusion_pytorch_model" if key.startswith("diffusion") else key
        dtypes = {name: tensor.dtype for name, tensor in folder.tensors.items()}
        package.models.append(Model(name, name, "module", [Weights(f"{name}/{key}.safetensors", trained, dtypes)]))
    elif folder.has_weights:
        files |= folder.weight_files
        copied = [join(name, key) for key in folder.weight_files if key.endswith(".safetensors")]
        package.models += [Model(name, name, "module", copied=copied)] if copied else []
    if keys:
        files.pop(CONFIG, None)
        package.add(join(name, CONFIG), cleaned(_completed(bundle, keys), join(name, CONFIG)))
    for key, blob in files.items():
        package.add(join(name, key), cleaned_file(blob, join(name, key)))
    return bool(trained)


def _completed(bundle: Bundle, keys: Sequence[str]) -> Config:
    own, root = bundle.folder.config() or {}, bundle.root.config() or {}
    values = {key: root.get(key) if own.get(key) is None else own[key] for key in keys}
    if absent := [key for key, value in values.items() if value is None]:
        raise MismatchError(
            f"The config of {bundle.name} would not stand alone: neither {bundle.folder.store.locate(CONFIG)} nor "
            f"{bundle.root.store.locate(CONFIG)} has {listed(absent)}. Nothing was written."
        )
    return own | values


def _trained(folder: ModelFolder, sets: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor] | None:
    """The checkpoint's own copy of the part, under whatever prefix, if that is not the stock one."""
    stock = folder.tensors
    if not stock:
        return None
    common = ""
    while "." in (rest := next(iter(stock))[len(common) :]):
        longer = f"{common}{rest.partition('.')[0]}."
        if not all(name.startswith(longer) for name in stock):
            break
        common = longer
    inner = {name[len(common) :]: name for name in stock}
    probe = max(inner, key=len)
    copies = []
    for tensors in sets:
        for prefix in (name.removesuffix(probe) for name in tensors if f".{name}".endswith(f".{probe}")):
            own = {name: tensors[prefix + tail] for tail, name in inner.items() if prefix + tail in tensors}
            is_all = len(own) == len(stock) == sum(name.startswith(prefix) for name in tensors)
            if is_all and all(own[name].shape == stock[name].shape for name in own):
                copies.append(own)
    changed = (own for own in copies if not all(same_values(own[name], stock[name]) for name in own))
    return next(changed, None)
