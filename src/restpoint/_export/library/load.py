"""Loads a model from its recipe, with the libraries' own loaders."""

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from restpoint._export.library.recipe import AdapterRecipe, CannotLoadError, Recipe
from restpoint._format.blobs import MemorySource
from restpoint._format.tensors import Region, StoredChunk, StoredTensor
from restpoint._log import listed, option
from restpoint._torch.tensors import FORMAT_DTYPES


@dataclass
class LoadedModel:
    """A model with its adapter, if it has one."""

    model: Any
    """The Transformers or Diffusers model. An adapter changes it in place."""
    encoder: Any = None
    """The sentence-transformers model around it, if any."""
    wrapper: Any = None
    """The PEFT model around it, if any."""
    holder: Any = None
    """The module that has the adapter's parameters."""
    merge: Callable[[], object] | None = None
    """Has the library merge the adapter into the weights."""
    trained_weights: list[torch.Tensor] = field(default_factory=list)
    """Those that came from the adapter or the trained tensors, and not from the base."""


def load(recipe: Recipe, dtype: torch.dtype, *, kind: Any = None, trust_remote_code: bool = False) -> LoadedModel:
    """Load a model on the CPU. Raises CannotLoadError if a tensor would keep a random value."""
    loaded, lacking = load_folder(recipe.folder, dtype, kind=kind, trust_remote_code=trust_remote_code)
    complete(loaded, recipe, lacking)
    return loaded


def load_folder(
    folder: str, dtype: torch.dtype, *, kind: Any = None, trust_remote_code: bool = False
) -> tuple[LoadedModel, set[str]]:
    """Load the model in a folder, and name the tensors that the folder lacks or has in another shape.

    `kind` is a Transformers class to use in place of the one that the config names.
    """
    config = json.loads(Path(folder, "config.json").read_bytes())
    options: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    if "_class_name" in config:
        kind = diffusers_class(config["_class_name"])
        options |= {"torch_dtype": dtype, "low_cpu_mem_usage": False}
    else:
        named, is_remote = transformers_class(config, trust_remote_code)
        kind = named if is_remote or kind is None else kind
        options |= {"dtype": dtype, "trust_remote_code": is_remote}
    model, info = kind.from_pretrained(folder, **options)
    lacking = {*info["missing_keys"], *(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"])}
    return LoadedModel(model.eval()), lacking


def complete(loaded: LoadedModel, recipe: Recipe, lacking: Collection[str] = ()) -> None:
    """Give a model the trained tensors and the adapter of its recipe."""
    model, supplied = loaded.model, list(recipe.adapter.replaces if recipe.adapter else ())
    if recipe.trained:
        supplied += (tensors := load_file(recipe.trained))
        if unexpected := model.load_state_dict(tensors, strict=False).unexpected_keys:
            raise CannotLoadError(f"a {type(model).__name__} has no place for {listed(unexpected)}")
    live = model.state_dict(keep_vars=True)
    filled = {id(live[name]) for name in supplied if name in live}
    if random := sorted(name for name in lacking if id(live.get(name)) not in filled):
        raise CannotLoadError(f"it has no values for {listed(random)}")
    loaded.trained_weights = [live[name] for name in supplied if name in live]
    if recipe.adapter is not None:
        own = {id(parameter) for parameter in model.parameters()}
        loaded.holder = _ATTACH[recipe.adapter.library](loaded, recipe.adapter).eval()
        loaded.trained_weights += [weight for weight in loaded.holder.parameters() if id(weight) not in own]
        model.eval()


def as_stored(name: str, tensor: torch.Tensor) -> StoredTensor:
    """Let a tensor in memory pose as a stored one."""
    shape, blob = tuple(tensor.shape), MemorySource(bytes_of(tensor)).blob(name)
    return StoredTensor(FORMAT_DTYPES[tensor.dtype], shape, [StoredChunk(Region.whole(shape), blob, 0)])


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's bytes, without a copy if they lie in order."""
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def with_sentence_encoder(loaded: LoadedModel, folder: str, *, trust_remote_code: bool) -> None:
    """Put a loaded model in the place of the first module of the folder's sentence-transformers model."""
    from sentence_transformers import SentenceTransformer

    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True}
    encoder = SentenceTransformer(folder, device="cpu", trust_remote_code=trust_remote_code, model_kwargs=options)
    first, inner = encoder[0], encoder[0].auto_model
    name = next(name for name, child in first.named_children() if child is inner)
    setattr(first, name, loaded.model if isinstance(loaded.model, type(inner)) else loaded.model.base_model)
    loaded.encoder = encoder.eval()


def transformers_class(config: dict[str, Any], trust_remote_code: bool, trust_option: str = "") -> tuple[Any, bool]:
    """Find the first of a config's classes that can be loaded, and tell whether it is the folder's own code."""
    import transformers

    names = config.get("architectures") or [""]
    own = {auto: str(target) for auto, target in config.get("auto_map", {}).items() if auto.startswith("AutoModel")}
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    if own and not known and not trust_remote_code:
        needed = trust_option or option("trust_remote_code", True)
        raise CannotLoadError(f"the model has code of its own, which runs only with {needed}")
    if own and trust_remote_code:
        fitting = (auto for name in names for auto, target in own.items() if target.endswith(f".{name}"))
        return getattr(transformers, next(fitting, next(iter(own)))), True
    name = next((name for name in names if not name or hasattr(transformers, name)), None)
    if not known or name is None:
        wanted = names[0] or config.get("model_type") or "such model"
        raise CannotLoadError(f"Transformers {transformers.__version__} has no {wanted}")
    return getattr(transformers, name or "AutoModel"), False


def diffusers_class(name: str) -> Any:
    """Find a model or a pipeline of Diffusers by its name."""
    import diffusers

    if not hasattr(diffusers, name):
        raise CannotLoadError(f"Diffusers {diffusers.__version__} has no {name}")
    return getattr(diffusers, name)


def loads_loras(pipeline: str) -> bool:
    """Tell whether the pipeline in a folder has `load_lora_weights`."""
    name = json.loads(Path(pipeline, "model_index.json").read_bytes())["_class_name"]
    return hasattr(diffusers_class(str(name)), "load_lora_weights")


def with_peft_adapter(model: Any, folder: str) -> tuple[Any, list[str], list[str]]:
    """Put the adapter in a folder on a model. Returns the PEFT model, and the missing and the unexpected tensors."""
    import peft

    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = True
    wrapper: Any = peft.get_peft_model(model, config)
    result = wrapper.load_adapter(folder, "default", torch_device="cpu")
    if config.is_prompt_learning:  # Its file holds the prompt that its tensors compute, and not those.
        return wrapper, [], []
    # With resized embeddings, PEFT writes these a second time, under names that it does not read.
    unexpected = [key for key in result.unexpected_keys if not re.search(r"\.(modules_to_save|token_adapter)\.", key)]
    return wrapper, result.missing_keys, _not_made_again(wrapper, folder, unexpected)


def _not_made_again(wrapper: Any, folder: str, passed_over: list[str]) -> list[str]:
    """Leave out the tensors that the model has anyway. PEFT 0.18 draws VeRA's projections again from their seed."""
    if not passed_over:
        return []
    from peft import load_peft_weights

    stored, live = load_peft_weights(folder, device="cpu"), wrapper.state_dict()
    pairs = {key: (stored.get(key), live.get(f"{key}.default")) for key in passed_over}
    return [key for key, (one, other) in pairs.items() if one is None or other is None or not one.equal(other.to(one))]


def _attach_peft(loaded: LoadedModel, adapter: AdapterRecipe) -> torch.nn.Module:
    wrapper, missing, unexpected = with_peft_adapter(loaded.model, adapter.path)
    for names, problem in ((missing, "lacks"), (unexpected, "has no place for")):
        if names:
            raise CannotLoadError(f"as PEFT loads it, the adapter {problem} {listed(names, 3)}")
    loaded.wrapper, loaded.merge = wrapper, lambda: wrapper.merge_adapter()
    return wrapper  # type: ignore[no-any-return]


def _attach_diffusers(loaded: LoadedModel, adapter: AdapterRecipe) -> torch.nn.Module:
    import diffusers
    from peft.tuners.tuners_utils import BaseTunerLayer

    model: Any = loaded.model
    folder, name = os.path.split(adapter.path)
    if adapter.pipeline is None or not loads_loras(adapter.pipeline):
        model.load_lora_adapter(folder, weight_name=name, prefix=adapter.component or None)
    else:
        parts = {adapter.component: model}
        pipeline = diffusers.DiffusionPipeline.from_pretrained(adapter.pipeline, **parts)
        pipeline.load_lora_weights(folder, weight_name=name)
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    if len(layers) < adapter.modules:
        raise CannotLoadError(f"Diffusers loads only {len(layers)} of the adapter's {adapter.modules} modules")
    loaded.merge = lambda: [layer.merge() for layer in layers]
    return model  # type: ignore[no-any-return]


def _attach_lycoris(loaded: LoadedModel, adapter: AdapterRecipe) -> torch.nn.Module:
    from lycoris import create_lycoris_from_weights

    with torch.no_grad():
        network, tensors = create_lycoris_from_weights(adapter.multiplier, adapter.path, loaded.model)
    if passed_over := {key.partition(".")[0] for key in tensors} - {lora.lora_name for lora in network.loras}:
        raise CannotLoadError(f"LyCORIS finds no module for {listed(sorted(passed_over), 3)}")
    network.apply_to()
    loaded.merge = lambda: (network.restore(), network.merge_to(adapter.multiplier))
    return network  # type: ignore[no-any-return]


_ATTACH = {"peft": _attach_peft, "diffusers": _attach_diffusers, "lycoris": _attach_lycoris}
