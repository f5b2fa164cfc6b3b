"""Checks that the members of an average are the same model, and puts their mean into the first one's package."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from restpoint._errors import CheckpointError, MismatchError
from restpoint._export.average.planning import PlannedMember, newest_of
from restpoint._export.mismatches import holds_adapter
from restpoint._export.package import Package, PackagedModel, PackagedWeights
from restpoint._format.computed import AnyTensor, is_castable, same_values
from restpoint._format.dtypes import DType
from restpoint._format.means import mean_of
from restpoint._format.tensorfile import read_tensor_file
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log, option
from restpoint._stores import Store, join

_Tensors = dict[str, AnyTensor]

# These change what a weight means, and leave its shape as it is.
_DECISIVE = re.compile(r"(^|\.)(model_type|_class_name|id2label|n_heads?|num_(attention_)?heads)($|\.)")
_IMMATERIAL = re.compile(r"dtype|version|use_cache|name_or_path|drop|label2id")


def combine(members: Sequence[PlannedMember]) -> None:
    """Replace each tensor of the first member's package by the mean of all. Raises if the members do not match."""
    first, package = members[0], members[0].plan.package
    own = _tensors_in(package)
    for other in members[1:]:
        _compare_configs(first, other)
    sets = [own, *(_matched(own, first, other) for other in members[1:])]
    newest = next(tensors for tensors, member in zip(sets, members, strict=True) if member is newest_of(members))
    # What every member takes from one place, such as a base or a bundle, ships as it is.
    differing = {key for key in own if not all(_is_same_place(own[key], tensors[key]) for tensors in sets[1:])}
    if holds_adapter(differing):
        raise CheckpointError(
            f"{first.source.entry.name} has an adapter's factors among its weights, and the mean of factors is not the "
            "factors of the mean. Merge the adapter into each model first. Nothing was written."
        )
    for model in package.models:
        _unpack_copies(package, model, differing)
        for weights in model.weights:
            for name in weights.tensors:
                if (key := _key(model, weights, name)) in differing:
                    terms = [(tensors[key], m.weight) for tensors, m in zip(sets, members, strict=True) if m.weight]
                    weights.tensors[name] = _combined(key, terms, newest[key], weights.dtype_of(name))
    if factors := sorted(key for key in differing if re.search(r"lora_?(a|b|up|down)\b", key, re.IGNORECASE)):
        log.warning(
            f"{listed(factors, 3)} look like the factors of a LoRA. They are averaged as they are, which is not the "
            "mean of their products."
        )
    if any(key.endswith("running_mean") for key in differing):
        log.info(
            "The batch-norm statistics are averaged too, and may not fit the averaged weights. "
            "torch.optim.swa_utils.update_bn measures them again, in one pass over the data."
        )


def _combined(key: str, terms: Sequence[tuple[AnyTensor, float]], newest: AnyTensor, dtype: DType) -> AnyTensor:
    if _has_mean(dtype):
        return mean_of(terms, dtype)
    is_counter = dtype.kind in ("int", "bool") and not re.search(r"weight(_packed)?$|_blocks$", key)
    if not is_counter and not all(same_values(newest, tensor) for tensor, _ in terms):
        raise CheckpointError(
            f"{key} differs between the checkpoints, and its {dtype.name} values cannot be averaged. "
            "Average the models before they are quantised. Nothing was written."
        )
    return newest


def _has_mean(dtype: DType) -> bool:
    return is_castable(dtype) or dtype.code in ("C64", "C128")


def _key(model: PackagedModel, weights: PackagedWeights, name: str) -> str:
    return join(model.folder, weights.prefix + name)


def _copied_weights(package: Package, model: PackagedModel) -> Iterator[PackagedWeights]:
    for key in model.copied:
        file = read_tensor_file(package.copies[key])
        yield PackagedWeights(key, dict(file.tensors), metadata=dict(file.metadata), whole=True)


def _tensors_in(package: Package) -> _Tensors:
    return {
        _key(model, weights, name): tensor
        for model in package.models
        for weights in (*model.weights, *_copied_weights(package, model))
        for name, tensor in weights.tensors.items()
    }


def _unpack_copies(package: Package, model: PackagedModel, differing: set[str]) -> None:
    """Write anew the files that one checkpoint alone would have copied, such as a pipeline's other components."""
    for weights in list(_copied_weights(package, model)):
        if any(_key(model, weights, name) in differing for name in weights.tensors):
            model.weights.append(weights)
            model.copied.remove(weights.key)
            del package.copies[weights.key]


def _is_same_place(a: AnyTensor, b: AnyTensor) -> bool:
    if not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor)) or a.dtype != b.dtype:
        return False
    # Only a store's files have a location that tells them apart.
    return len(a.chunks) == len(b.chunks) and all(
        isinstance(x.blob.source, Store)
        and (str(x.blob), x.start, x.region, x.strides) == (str(y.blob), y.start, y.region, y.strides)
        for x, y in zip(a.chunks, b.chunks, strict=True)
    )


def _matched(own: _Tensors, first: PlannedMember, other: PlannedMember) -> _Tensors:
    """Give another member's tensor for each of the first one's. Formats differ in which names of a tie they store."""
    theirs = _tensors_in(other.plan.package)
    shared = [key for key in own if key in theirs]
    twins = {key: _twin(own, key, shared) for key in own if key not in theirs}
    extra = [key for key in theirs if key not in own and _twin(theirs, key, shared) is None]
    matched = {key: theirs[key] for key in shared} | {key: theirs[twin] for key, twin in twins.items() if twin}
    faults = [f"it lacks {listed(lacking)}"] if (lacking := [key for key in own if key not in matched]) else []
    faults += [f"it alone has {listed(extra)}"] if extra else []
    unlike = [
        f"{key} is {_spec(tensor)}, and not {_spec(own[key])}"
        for key, tensor in matched.items()
        if tensor.shape != own[key].shape or not _are_alike(tensor.dtype, own[key].dtype)
    ]
    if faults or unlike:
        is_renamed = lacking and extra and not first.options["hub_names"] and first.plan.package.config_at("")
        advice = f" If one has the Hub's names for the other's, give {option('hub_names', True)}." if is_renamed else ""
        _refuse(first, other, "; ".join([*faults, *unlike[:3]]), advice)
    return matched


def _twin(tensors: _Tensors, key: str, among: Sequence[str]) -> str | None:
    """Find the tensor that another is tied to. Two vectors can be equal by chance, so they must be one object."""
    tensor = tensors[key]
    same = (name for name in among if tensors[name] is tensor)
    equal = (name for name in among if len(tensor.shape) > 1 and same_values(tensors[name], tensor))
    return next(same, None) or next(equal, None)


def _are_alike(a: DType, b: DType) -> bool:
    return a == b or (a.kind == b.kind and _has_mean(a) and _has_mean(b))


def _spec(tensor: AnyTensor) -> str:
    return f"{tensor.dtype.name} {list(tensor.shape)}"


def _compare_configs(first: PlannedMember, other: PlannedMember) -> None:
    for model in first.plan.package.models:
        ours, theirs = (member.plan.package.config_at(model.folder) for member in (first, other))
        changed = list(_changed_settings(ours, theirs)) if ours and theirs else []
        if decisive := [name for name in changed if _DECISIVE.search(name)]:
            _refuse(first, other, f"their configs differ in {listed(decisive)}")
        if notable := [name for name in changed if not _IMMATERIAL.search(name)]:
            log.warning(f"The config of {other.location} differs in {listed(notable)}. That of {first.location} ships.")


def _changed_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    """Name the settings that differ. One that a side leaves out has its default there, which is not known."""
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            yield from (f"{key}.{inner}" for inner in _changed_settings(ours[key], theirs[key]))
        else:
            yield key


def _refuse(first: PlannedMember, other: PlannedMember, cause: str, advice: str = "") -> NoReturn:
    raise MismatchError(
        f"{other.location} cannot be averaged with {first.location}: {cause}. Nothing was written.{advice}"
    )
