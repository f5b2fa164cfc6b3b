"""Has PEFT merge the adapters that restpoint does not stream. The whole model is then in memory."""

import contextlib
import dataclasses
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from restpoint._adapters.details import details_of
from restpoint._adapters.entries.base_check import check_shifted_weights
from restpoint._adapters.parts import Adapter
from restpoint._errors import CheckpointError
from restpoint._export.folder import ModelFolder
from restpoint._export.library.load import LoadedModel, as_stored, bytes_of, complete, load_folder
from restpoint._export.library.probes import Call, distance, made_up_call, magnitude, outputs_of
from restpoint._export.library.recipe import CannotLoadError, Recipe, Scratch
from restpoint._export.package import main_dtype
from restpoint._format.reader import StoredEntry
from restpoint._format.tensors import StoredTensor
from restpoint._hf.skeleton import Config, skeleton_of
from restpoint._log import log, number_text, size_text
from restpoint._save.staging import available_memory
from restpoint._torch.tensors import TORCH_DTYPES, read_tensor

_AGREEMENT = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
"""By what share of its largest value an output may move in a merge that is done in this dtype."""
_CONVOLUTIONS: dict[int, Any] = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


def merged_by_peft(entry: StoredEntry, adapter: Adapter, base: ModelFolder, config: Config | None) -> Adapter:
    """Return an adapter with the same effect that only replaces tensors: those that PEFT's merge changes.

    Raises CannotLoadError, with the reason, if PEFT cannot merge it or the merge changes the model's outputs.
    """
    has_class = config is not None and skeleton_of(config) is not None
    dtype = _working_dtype(adapter, base.tensors)
    with tempfile.TemporaryDirectory(prefix="restpoint-merge-") as path, _asking_peft():
        scratch = Scratch(path)
        if config is not None and has_class:
            folder = scratch.model_folder(base.tensors, base, config)
            loaded, lacking = load_folder(folder, dtype)
        else:
            model = _stand_in({**base.tensors, **adapter.replacements}, details_of(entry).transposed or (), dtype)
            folder, loaded, lacking = "", LoadedModel(model), set()
        before = {name: _digest(tensor) for name, tensor in loaded.model.state_dict().items() if name not in lacking}
        files = scratch.peft_adapter(adapter, **({} if has_class else {"task_type": None}))
        complete(loaded, Recipe(folder, scratch.trained_file(entry, adapter), files), lacking)
        if (shifted := check_shifted_weights(entry, loaded.model)).outcome == "failed":
            raise CannotLoadError(shifted.detail)
        tensors = _merge(loaded, _probes(loaded) if has_class else [], _AGREEMENT[dtype]).state_dict()
    # Each name of a tie is listed, so that none takes on the values of another.
    names = {name for name, tensor in tensors.items() if before.get(name) != _digest(tensor)}
    shared = {before[name] for name in names if name in before and tensors[name].ndim > 1}
    names |= {name for name in tensors if before.get(name) in shared}
    replacements = {name: as_stored(name, tensor) for name, tensor in tensors.items() if name in names}
    return dataclasses.replace(adapter, config=None, updates=[], replacements=replacements)


def _working_dtype(adapter: Adapter, base: Mapping[str, StoredTensor]) -> torch.dtype:
    """Choose float32 if the model fits the memory in that, or else the base's dtype. Says what that takes."""
    stored = main_dtype({name: (tensor.dtype, tensor.shape) for name, tensor in base.items()})
    counts = [tensor.count for tensor in (*base.values(), *adapter.tensors.values())]
    free, narrow = available_memory(), TORCH_DTYPES[stored] if stored and stored.size == 2 else torch.float32
    for dtype in (torch.float32, narrow):
        # A method may hold a few more matrices of the size of the one that it is working on.
        if (needed := dtype.itemsize * (sum(counts) + 3 * max(counts))) < free:
            name = str(dtype).removeprefix("torch.")
            (log.info if dtype == torch.float32 else log.warning)(
                f"restpoint does not stream this adapter ({adapter.unmergeable or adapter.kind}), so PEFT merges it. "
                f"That loads the whole model in {name}, which takes about {size_text(needed)} of memory."
            )
            return dtype
    raise CannotLoadError(
        f"PEFT must load the whole model for it, which takes about {size_text(needed)} of memory, and "
        f"{size_text(free)} is free"
    )


def _merge(loaded: LoadedModel, calls: list[Call], agreement: float) -> Any:
    """Merge the adapter, and check on these inputs that the model still computes what it did."""
    if not hasattr(loaded.wrapper.base_model, "merge_and_unload"):
        raise CannotLoadError("it adds inputs or layers to the model, and PEFT has no merge for it")
    expected = outputs_of(loaded, calls) if calls else {}
    untie(loaded.model)
    merged = LoadedModel(loaded.wrapper.merge_and_unload())
    for name, output in (outputs_of(merged, calls) if calls else {}).items():
        if (moved := distance(output, expected[name])) > agreement * magnitude(expected[name]):
            raise CannotLoadError(
                f"PEFT's merge does not keep the model's outputs: {name} move by {number_text(moved)}"
            )
    return merged.model


def _probes(loaded: LoadedModel) -> list[Call]:
    """Make up an input that the model takes, if that can be done."""
    try:
        outputs_of(loaded, calls := [made_up_call(loaded)])
    except (CannotLoadError, ValueError, TypeError, RuntimeError, AttributeError, IndexError) as error:
        log.info(f"The model is not run to check PEFT's merge: {error}")
        return []
    return calls


def untie(model: nn.Module) -> None:
    """Give each layer its own copy of a tied weight. PEFT would merge one layer's adapter into both."""
    seen = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in seen and name == "weight" and parameter.ndim > 1:
                setattr(module, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))
            seen.add(id(parameter))


def _stand_in(tensors: Mapping[str, StoredTensor], transposed: Collection[str], dtype: torch.dtype) -> nn.Module:
    """Build layers that hold a base's tensors, for a model whose class is unknown. A merge needs no forward pass."""
    root = nn.Module()
    for name in sorted(tensors, key=lambda name: (name.count("."), name.rpartition(".")[2] != "weight")):
        path, _, attribute = name.rpartition(".")
        module, tensor = root, read_tensor(tensors[name])
        for depth, part in enumerate(parts := path.split(".") if path else []):
            if not hasattr(module, part):
                own = ".".join(parts[: depth + 1])
                module.add_module(
                    part, _layer(tensors.get(f"{own}.weight"), own in transposed, f"{own}.bias" in tensors)
                )
            module = getattr(module, part)
        setattr(module, attribute, nn.Parameter(tensor.to(dtype) if tensor.is_floating_point() else tensor, False))
    return root


def _layer(weight: StoredTensor | None, transposed: bool, has_bias: bool) -> nn.Module:
    """Make the empty layer that a weight of this shape most likely belongs to."""
    shape = weight.shape if weight else ()
    with torch.device("meta"):
        if len(shape) == 1:
            return nn.LayerNorm(shape[0], bias=has_bias)
        if len(shape) == 2 and transposed and has_bias:
            from transformers.pytorch_utils import Conv1D

            return Conv1D(shape[1], shape[0])  # type: ignore[no-any-return]
        if len(shape) == 2:
            return nn.Embedding(shape[0], shape[1]) if transposed else nn.Linear(shape[1], shape[0], has_bias)
        if len(shape) in _CONVOLUTIONS:
            return _CONVOLUTIONS[len(shape)](shape[1], shape[0], shape[2:], bias=has_bias)  # type: ignore[no-any-return]
    return nn.Module()


def _digest(tensor: torch.Tensor) -> tuple[torch.Size, int]:
    return tensor.shape, xxhash.xxh3_128_intdigest(bytes_of(tensor))


@contextlib.contextmanager
def _asking_peft() -> Iterator[None]:
    """Leave the caller's RNG alone, and turn what the libraries raise into the reason for a refusal."""
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (CannotLoadError, CheckpointError):
        raise
    except Exception as error:
        text = " ".join(str(error).split())[:400].rstrip(".")
        raise CannotLoadError(f"PEFT cannot merge it ({type(error).__name__}: {text})") from error
