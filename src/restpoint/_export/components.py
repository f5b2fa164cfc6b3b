"""Finds the component of a Diffusers pipeline that a set of weights replaces, or that an adapter changes."""

from collections.abc import Collection, Mapping

from restpoint._adapters.details import details_of
from restpoint._adapters.kohya import with_unet_names
from restpoint._adapters.merge import find_target
from restpoint._adapters.parts import Adapter, is_denoiser
from restpoint._errors import MismatchError
from restpoint._export.folder import ModelFolder
from restpoint._foreign.formats.pipeline import PIPELINE_INDEX, components
from restpoint._format.layouts import Layout
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import Shape
from restpoint._log import listed, option


def adapted_components(
    entry: StoredEntry, adapter: Adapter, base: ModelFolder, taken: Collection[str] = ()
) -> list[str]:
    """List the components that an adapter may have been trained on, other than those that are `taken`."""
    free = [name for name in model_components(base) if name not in taken]
    # Diffusers' files call any denoiser a unet or a transformer, so the name that the script gave it comes first.
    if entry.name in free and (details_of(entry).model_class or not adapter.component):
        return [entry.name]
    if adapter.component in free:
        return [adapter.component]
    denoisers = [name for name in free if is_denoiser(name)]
    if entry.layout == Layout.DIFFUSERS_LORA and not adapter.component and not adapter.is_peft and len(denoisers) == 1:
        return denoisers
    index = base.config(PIPELINE_INDEX) or {}
    of_class = [name for name in free if index[name][1] == details_of(entry).model_class]
    if len(of_class) == 1:
        return of_class
    return [name for name in likely_components(base, entry.name, adapted_shapes(adapter)) if name in free]


def adapted_shapes(adapter: Adapter) -> dict[str, Shape | None]:
    """Return the shape of each tensor that an adapter changes, where its factors show it."""
    shapes: dict[str, Shape | None] = {name: tensor.shape for name, tensor in adapter.replacements.items()}
    for update in adapter.updates:
        up, down = (update.factors[name].shape if name in update.factors else () for name in ("up", "down"))
        shapes[f"{update.module}.weight"] = (up[0], *down[1:]) if up and down else None
    return shapes


def in_component_names(entry: StoredEntry, adapter: Adapter, base: ModelFolder, name: str) -> Adapter:
    """Translate another trainer's names for the modules of a pipeline's denoiser, such as kohya's."""
    part, config = base.child(name), base.child(name).config() or {}
    if adapter.underscored and isinstance(layers := config.get("layers_per_block"), int):
        return with_unet_names(adapter, layers)
    is_foreign = entry.layout == Layout.DIFFUSERS_LORA and not adapter.is_peft and is_denoiser(name)
    if not is_foreign or not find_target(adapter, part.tensors, config).absent:
        return adapter
    from restpoint._export.library.convert import in_diffusers_names

    return in_diffusers_names(adapter, str((base.config(PIPELINE_INDEX) or {}).get("_class_name")))


def one_component(base: ModelFolder, name: str, likely: list[str], chosen: str | None) -> str:
    """Return the `chosen` component, or else the only `likely` one, for the weights called `name`."""
    parts = model_components(base)
    likely = [chosen] if chosen else likely
    if len(likely) == 1 and likely[0] in parts:
        return likely[0]
    if chosen:
        problem = f"{base} has no model called {chosen}"
    else:
        problem = f"The tensors of {name} fit {'more than one' if likely else 'no'} part of {base}"
    raise MismatchError(f"{problem}. Nothing was written. Choose one with {option('component')}: {listed(parts, 20)}.")


def model_components(base: ModelFolder) -> dict[str, ModelFolder]:
    """Return the components of a pipeline that have weights."""
    return {name: part for name in components(base) if (part := base.child(name)).has_weights}


def likely_components(base: ModelFolder, name: str, shapes: Mapping[str, Shape | None]) -> list[str]:
    """List the components that these tensors are most like, whatever their prefix. The name breaks a draw."""

    def ends(tensors: Mapping[str, Shape | None]) -> dict[str, Shape | None]:
        return {"_".join(key.replace(".", "_").split("_")[-5:]): shape for key, shape in tensors.items()}

    mine = ends(shapes)
    scores = {}
    for part, folder in model_components(base).items():
        theirs = ends({key: tensor.shape for key, tensor in folder.tensors.items()})
        shared = [key for key in mine if key in theirs or any(key.endswith(f"_{end}") for end in theirs)]
        if 2 * len(shared) > len(mine):
            scores[part] = len(shared), sum(mine[key] == theirs.get(key) for key in shared)
    best = [part for part, score in scores.items() if score == max(scores.values())]
    return [part for part in best if part == name.removesuffix("_ema").removeprefix("ema_")] or best
