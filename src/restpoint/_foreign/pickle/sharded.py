"""Joins the DTensors and ShardedTensors that several ranks have each pickled into a file of their own."""

from collections.abc import Iterable, Sequence
from typing import Any

from restpoint._foreign.pickle.rebuild import Placeholder, Unreadable
from restpoint._format.tensorfile import is_sane_shape
from restpoint._format.tensors import LazyChunks, Region, Shape, StoredTensor, covers_exactly

_Part = tuple[Region, StoredTensor]


class MisfitError(Exception):
    """The ranks' values are not the parts of one. The message goes on from the value's name."""


def local_tensors(value: object) -> list[StoredTensor] | None:
    """Give one rank's parts of a sharded tensor, or None for any other value."""
    if not isinstance(value, Placeholder) or not value.is_tensor:
        return None
    if "_spec" in (attributes := _attributes(value)):
        tensors = [attributes.get("_local_tensor")]
    elif type(value.state) is tuple and len(value.state) > 2 and type(value.state[0]) is list:
        tensors = [_attributes(shard).get("tensor") for shard in value.state[0]]
    else:
        return None
    return tensors if all(isinstance(tensor, StoredTensor) for tensor in tensors) else None  # type: ignore[return-value]


def mesh_tensors(values: Iterable[Placeholder]) -> list[StoredTensor]:
    """Find the tensors in which the meshes of DTensors list their ranks. They are no state of the model."""
    waiting: list[Any] = [_attributes(_attributes(value).get("_spec")).get("mesh") for value in values]
    seen: dict[int, Any] = {}
    while waiting:
        if isinstance(item := waiting.pop(), Placeholder | StoredTensor | dict) and id(item) not in seen:
            seen[id(item)] = item
            waiting += (item if isinstance(item, dict) else _attributes(item)).values()
    return [item for item in seen.values() if isinstance(item, StoredTensor)]


def joined(values: Sequence[Placeholder]) -> StoredTensor | Unreadable:
    """Make the whole tensor from each rank's value, for all of which `local_tensors` has an answer."""
    try:
        shapes = {_shape(value.arguments[2]) for value in values if value.arguments}
        if len(shapes) != 1:
            raise MisfitError("has another shape on another rank")
        shape = shapes.pop()
        is_dtensor = "_spec" in _attributes(values[0])
        if is_dtensor and (placement := _unknown_placement(values[0])):
            return Unreadable(f"a DTensor with the placement {placement}")
        parts = _dtensor_parts(values, shape) if is_dtensor else _sharded_tensor_parts(values)
        distinct = {region: tensor for region, tensor in reversed(parts) if tensor.count}  # Replicas count once.
        is_whole = covers_exactly(distinct, shape)
        dtype, device = parts[0][1].dtype, parts[0][1].device
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        return Unreadable(f"a sharded tensor in a form that restpoint does not know: {str(error)[:100]}")
    if not is_whole or any((part.dtype, part.shape) != (dtype, region.shape) for region, part in distinct.items()):
        raise MisfitError("has parts that do not make up the whole")
    chunks = LazyChunks(lambda: [part.chunks[0]._replace(region=region) for region, part in distinct.items()])
    return StoredTensor(dtype, shape, chunks, device=device)


def _attributes(value: Any) -> dict[Any, Any]:
    """Give a pickled object's attributes, from its `__dict__` and its slots."""
    state = value.state if isinstance(value, Placeholder) else None
    halves = state if type(state) is tuple and len(state) == 2 else (state,)
    return {key: item for half in halves if type(half) is dict for key, item in half.items()}


def _shape(sizes: Any) -> Shape:
    if not all(type(size) is int for size in sizes) or not is_sane_shape(tuple(sizes)):
        raise ValueError("a shape is not valid")
    return tuple(sizes)


def _spec(value: Placeholder) -> dict[Any, Any]:
    return _attributes(_attributes(value)["_spec"])


def _unknown_placement(value: Placeholder) -> str | None:
    kinds = (placement.name.rpartition(".")[2] for placement in _spec(value)["placements"])
    return next((kind for kind in kinds if kind not in ("Shard", "Replicate")), None)


def _split_axis(placement: Placeholder) -> int | None:
    """Give the axis of a Shard, which newer versions of torch pickle as a bare number."""
    if placement.name.endswith(".Replicate"):
        return None
    return int(_attributes(placement)["dim"] if type(placement.state) is dict else placement.state)


def _dtensor_parts(values: Sequence[Placeholder], shape: Shape) -> list[_Part]:
    """Place each rank's part as DTensor does: along each axis of the mesh in turn, as `torch.chunk` would split it."""
    places = [_attributes(_spec(value)["mesh"])["_coordinate_on_dim"] for value in values]
    mesh = [1 + max(numbers) for numbers in zip(*map(_shape, places), strict=True)]
    parts = []
    for value, place in zip(values, places, strict=True):
        offsets, sizes = [0] * len(shape), list(shape)
        for placement, number, count in zip(_spec(value)["placements"], place, mesh, strict=True):
            if (axis := _split_axis(placement)) is not None:
                share = -(-sizes[axis] // count)
                first = min(number * share, sizes[axis])
                offsets[axis], sizes[axis] = offsets[axis] + first, min(share, sizes[axis] - first)
        parts.append((Region(tuple(offsets), tuple(sizes)), _attributes(value)["_local_tensor"]))
    return parts


def _sharded_tensor_parts(values: Sequence[Placeholder]) -> list[_Part]:
    shards = [_attributes(shard) for value in values for shard in value.state[0]]
    offsets = (_shape(_attributes(shard["metadata"])["shard_offsets"]) for shard in shards)
    return [(Region(at, shard["tensor"].shape), shard["tensor"]) for at, shard in zip(offsets, shards, strict=True)]
