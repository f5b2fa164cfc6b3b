"""Rebuilds what a pickle calls for: tensors, NumPy values and plain containers. All else becomes a Placeholder."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from restpoint._format.blobs import Blob
from restpoint._format.dtypes import BY_NAME, DType
from restpoint._format.tensorfile import is_sane_shape
from restpoint._format.tensors import LazyChunks, Region, Shape, StoredChunk, StoredTensor

_ARRAY = re.compile(r"numpy\._?core\.multiarray\._reconstruct")
_PLAIN_DTYPE = re.compile(r"[biufcSU]\d{1,6}")


class Placeholder:
    """A class, a function, or the result of calling one, as the pickle describes it. It does nothing."""

    __slots__ = ("arguments", "elements", "items", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.arguments = arguments
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        """The items, if it is a subclass of dict."""
        self.elements: list[Any] = []
        """The elements, if it is a subclass of list."""

    @property
    def fields(self) -> dict[Any, Any]:
        """The object's attributes."""
        state = self.state[0] or self.state[1] if type(self.state) is tuple and len(self.state) == 2 else self.state
        return state if type(state) is dict else {}

    @property
    def is_tensor(self) -> bool:
        """Whether it is a tensor that we do not read: sparse, quantised, nested, or a subclass that wraps others."""
        return (
            self.name.startswith(("torch._utils._rebuild_", "torch._tensor._rebuild_")) or "ShardedTensor" in self.name
        )

    @property
    def why_unread(self) -> str:
        """Why its values cannot be read, if it is a tensor."""
        return "sparse, quantised or wrapped"

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Unreadable(Placeholder):
    """Stands for a tensor that a checkpoint names, but whose values cannot be put together. The name says why."""

    __slots__ = ()

    @property
    def is_tensor(self) -> bool:
        return True

    @property
    def why_unread(self) -> str:
        return self.name


@dataclass(eq=False)
class Storage:
    """A run of bytes that tensors are views of."""

    blob: Blob
    dtype: DType
    size: int
    start: Callable[[], int]
    device: str
    views: dict[object, StoredTensor] = field(default_factory=dict)


def dtype_named(value: object) -> DType | None:
    """Give the element type that a pickled `torch.dtype` names, or None."""
    return BY_NAME.get(value.name.removeprefix("torch.")) if isinstance(value, Placeholder) else None


def check_key(key: Any) -> Any:
    """Refuse what would take unbounded time or stack to hash."""
    if type(key) is str:
        return key
    parts = [key]
    for part in parts:
        if type(part) in (tuple, frozenset):
            parts += islice(part, 256)
        if len(parts) > 256:
            raise ValueError("a key has more parts than the limit of 256")
    return key


def set_items(target: Any, items: list[Any]) -> None:
    """Carry out SETITEMS, whose keys and values alternate."""
    if isinstance(target, Placeholder):
        target = target.items
    if not isinstance(target, dict):
        raise TypeError("it sets an item of what is no dict")
    for key, value in zip(items[::2], items[1::2], strict=True):
        target[check_key(key)] = value


def add_to_set(target: Any, items: Iterable[Any]) -> None:
    """Carry out ADDITEMS."""
    set.update(target, map(check_key, items))


def with_state(target: Any, state: Any) -> Any:
    """Carry out BUILD. Attributes of what we rebuilt, such as a state dict's `_metadata`, are dropped."""
    if not isinstance(target, Placeholder):
        return target
    target.state = state
    if target.name.startswith("numpy") and _ARRAY.fullmatch(target.name):
        shape, dtype, fortran, data = state[-4:]
        if (array := _array(data, dtype, shape, "F" if fortran is True else "C")) is not None:
            return array
    return target


def call(name: str, arguments: tuple[Any, ...], spend: Callable[[int], None]) -> object:
    """Give the result of a pickled call, without making it. `spend` is told how many items are copied."""
    rebuild = _REBUILDERS.get(name)
    if rebuild is None:
        return Placeholder(name, arguments)
    if name in _COPYING and arguments and hasattr(arguments[0], "__len__"):
        spend(len(arguments[0]))
    if name in _SUBCLASS_TENSORS and _name_of(arguments[0]) not in _SUBCLASS_TENSORS:
        tensor = call(_name_of(arguments[0]), tuple(arguments[2][:8]), spend)
        if isinstance(tensor, Placeholder) and len(arguments) > 3:
            tensor.state = arguments[3]  # A wrapper has its inner tensors there.
        return tensor
    value = rebuild(*arguments)
    return Placeholder(name, arguments) if value is None else value


def _name_of(value: object) -> str:
    return value.name if isinstance(value, Placeholder) else "call"


def _tensor(storage: Any, offset: int, shape: Shape, strides: Shape, dtype: DType | None, flags: Any) -> object:
    if not isinstance(storage, Storage) or dtype is None or flags:  # The flags ask for a conjugate or a negation.
        return None
    if type(shape) is not tuple or type(strides) is not tuple or not len(shape) == len(strides) <= 64:
        raise ValueError("a tensor has no valid shape")
    if not all(type(n) is int and 0 <= n < 1 << 56 for n in (offset, *shape, *strides)) or not is_sane_shape(shape):
        raise ValueError("a tensor has no valid shape")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * dtype.size > storage.size:
        raise ValueError(f"a tensor of shape {list(shape)} reaches past the {storage.size:,} bytes of its storage")
    view = (offset, shape, strides, dtype.code)
    if view not in storage.views or not all(shape):  # Equal views are tied weights.
        chunks = LazyChunks(
            lambda: [StoredChunk(Region.whole(shape), storage.blob, storage.start() + offset * dtype.size, strides)]
        )
        storage.views[view] = StoredTensor(dtype, shape, chunks, device=storage.device)
    return storage.views[view]


def _typed_tensor(storage: Any, offset: int, shape: Shape, strides: Shape, *rest: Any) -> object:
    dtype = storage.dtype if isinstance(storage, Storage) else None
    return _tensor(storage, offset, shape, strides, dtype, rest[2] if len(rest) > 2 else None)


def _untyped_tensor(storage: Any, offset: int, shape: Shape, strides: Shape, *rest: Any) -> object:
    return _tensor(storage, offset, shape, strides, dtype_named(rest[2]), rest[3] if len(rest) > 3 else None)


def _parameter(data: object, *rest: object) -> object:
    return data if isinstance(data, StoredTensor) else None


def _array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    """Rebuild a NumPy array on the pickle's own bytes. Give None for objects, records and dates."""
    if _name_of(dtype) != "numpy.dtype" or type(data) not in (bytes, bytearray):
        return None
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not _PLAIN_DTYPE.fullmatch(code) or byte_order not in ("<", ">", "|", "="):
        return None
    if not all(type(size) is int for size in shape[:65]) or not is_sane_shape(shape):
        raise ValueError("an array has no valid shape")
    kind = np.dtype(byte_order + code)
    if len(data) != math.prod(shape) * kind.itemsize or not kind.itemsize:
        raise ValueError("an array's bytes do not fit its shape")
    return np.frombuffer(data, kind).reshape(shape, order="F" if order == "F" else "C")


def _scalar(dtype: Any, data: Any = None) -> object:
    array = _array(data, dtype, ()) if type(data) is bytes and 0 < len(data) <= 1024 else None
    if array is not None and array.dtype.kind == "U":
        return data.decode("utf-32-le").rstrip("\0")
    return None if array is None else array[()]


def _mapping(items: Any = ()) -> dict[Any, Any]:
    pairs = items.items() if isinstance(items, dict) else items
    return {check_key(key): value for key, value in pairs}


def _instance(kind: object, *rest: object) -> Placeholder:
    return Placeholder(_name_of(kind), ())


def _size(sizes: Any) -> object:
    return sizes if type(sizes) is tuple else tuple(sizes[:64])


def _builtins(table: dict[str, Callable[..., object]]) -> dict[str, Callable[..., object]]:
    return {f"{module}.{name}": rebuild for module in ("builtins", "__builtin__") for name, rebuild in table.items()}


_SUBCLASS_TENSORS = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
_COPYING: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": _mapping,
    "collections.Counter": lambda items=(): Counter(_mapping(items)),
    "_codecs.encode": lambda text, codec="": str.encode(text, "latin-1") if codec in ("latin1", "latin-1") else None,
    **_builtins(
        {
            "set": lambda items=(): set(map(check_key, items)),
            "frozenset": lambda items=(): frozenset(map(check_key, items)),
            "bytes": lambda *source: None if source else b"",
            "bytearray": lambda data=b"", *rest: bytearray(data) if type(data) is bytes else None,
        }
    ),
}
_REBUILDERS: dict[str, Callable[..., object]] = {
    **_COPYING,
    **_builtins({"complex": lambda real, imaginary: complex(real + 0.0, imaginary + 0.0)}),
    **dict.fromkeys(_SUBCLASS_TENSORS, lambda *arguments: None),
    "collections.defaultdict": lambda *factory: {},
    "copyreg._reconstructor": _instance,
    "copy_reg._reconstructor": _instance,
    "torch.Size": _size,
    "torch._utils._rebuild_tensor": _typed_tensor,
    "torch._utils._rebuild_tensor_v2": _typed_tensor,
    "torch._utils._rebuild_tensor_v3": _untyped_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _parameter,
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": lambda *parts: _array(*parts[:4]) for core in ("core", "_core")},
}
