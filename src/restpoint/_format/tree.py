"""Encodes plain data as JSON and back, with its types. Decoding builds only the types listed here, and runs no code.

JSON's own types stand for themselves. Any other value is an object with its tag under "$" and its content
under "v". Tensors and NumPy arrays are stored apart, and the tree holds their names.
"""

import base64
import datetime
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from restpoint._format.dtypes import BY_NAME, Array
from restpoint._format.spans import Span, load_spans
from restpoint._format.tensors import StoredTensor

MAX_DEPTH = 100
_SMALL_ARRAY = 4096
_LOOSE_ARRAYS = 256
"""How many small arrays of a tree are stored as tensors before the rest are packed, which version 1 cannot read."""


class Tagged(NamedTuple):
    """A value that this layer cannot build, because its type is torch's or the user's."""

    tag: str
    content: Any


_UNBUILT_TAGS = (
    "dtype",
    "device",
    "size",
    "sparse",
    "parameter",
    "enum",
    "named tuple",
    "tensor subclass",
    "object",
    "own shard",
)
_VERSION_2 = "version 2"
"""The tag at the root of a tree with a packed array or a value of a named class, for which version 1 has no tags."""


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


# tag: (type, to JSON, from JSON)
_SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, lambda x: struct.pack(">d", x).hex(), lambda text: struct.unpack(">d", bytes.fromhex(text))[0]),
    "str": (
        str,
        lambda text: _text(text.encode(errors="surrogatepass")),
        lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    ),
    "bytes": (bytes, _text, base64.b64decode),
    "bytearray": (bytearray, _text, lambda text: bytearray(base64.b64decode(text))),
    "complex": (
        complex,
        lambda x: struct.pack(">dd", x.real, x.imag).hex(),
        lambda text: complex(*struct.unpack(">dd", bytes.fromhex(text))),
    ),
    "range": (range, lambda x: [hex(x.start), hex(x.stop), hex(x.step)], lambda v: range(*(int(n, 16) for n in v))),
    "decimal": (Decimal, str, Decimal),
    "fraction": (
        Fraction,
        lambda x: [hex(n) for n in x.as_integer_ratio()],
        lambda v: Fraction(*(int(n, 16) for n in v)),
    ),
    "path": (PosixPath, str, PosixPath),
    "pure path": (PurePosixPath, str, PurePosixPath),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (
        datetime.datetime,
        lambda x: [x.isoformat(), x.fold],
        lambda v: datetime.datetime.fromisoformat(v[0]).replace(fold=v[1]),
    ),
    "timedelta": (datetime.timedelta, lambda x: [x.days, x.seconds, x.microseconds], lambda v: datetime.timedelta(*v)),
}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, bool, list, dict, set, tuple, deque)}
_FACTORIES["none"] = None
_NESTED = (list, dict)
_TAGS = {row[0]: tag for tag, row in _SCALARS.items()} | {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


class Encoder:
    """Encodes a value as a JSON tree. Subclasses say where arrays go, and add the types that it does not know."""

    def __init__(self, label: str, *, may_pack: bool = False) -> None:
        """With `may_pack`, a tree of many small arrays, as a replay buffer is, has most of them in one of bytes."""
        self.label = label
        self._names_classes = False
        self._loose = _LOOSE_ARRAYS if may_pack else math.inf
        self._pack = bytearray()
        self._arrays: dict[int, tuple[Array, Any]] = {}
        """The JSON of each array by its id. Holding the array keeps its id from being reused."""

    def encode_root(self, value: Any) -> Any:
        """Encode a whole tree."""
        tree = self.encode(value)
        if self._loose < 0:
            pack = self.keep_array(np.frombuffer(self._pack, np.uint8), "/packed arrays")
            return {"$": _VERSION_2, "v": tree, "pack": pack}
        return {"$": _VERSION_2, "v": tree} if self._names_classes else tree

    def instance(self, tag: str, value: object, *content: Any) -> Any:
        """Encode a value as the name of its class, followed by `content`, which is already encoded."""
        self._names_classes = True
        return {"$": tag, "v": {"$": "tuple", "v": [type(value).__module__, type(value).__qualname__, *content]}}

    def keep_array(self, array: Array, path: str) -> str:
        """Store an array of a type that safetensors has, and return its name."""
        raise NotImplementedError

    def encode_other(self, value: object, path: str, depth: int) -> Any:
        """Encode a value of a type that this module does not know, or refuse it."""
        raise self.refusal(
            path,
            f"a {type(value).__module__}.{type(value).__qualname__} is not plain data. Convert it to numbers, "
            "strings, tensors, lists or dicts, or wrap it in an object with state_dict() and load_state_dict()",
        )

    def refusal(self, path: str, cause: str) -> TypeError:
        """Make the error for a value that cannot be saved."""
        where = f" at {path.lstrip('/')}" if path else ""
        return TypeError(f"state[{self.label!r}] cannot be saved{where}: {cause}.")

    def encode(self, value: Any, path: str = "", depth: int = 0) -> Any:
        """Encode one value. `path` says where it lies, for names and messages."""
        kind = type(value)
        if kind is np.ndarray:
            return self._array(value, path)
        if value is None or _is_json_number(value) or (kind is str and _is_plain_text(value)):
            return value
        if depth > MAX_DEPTH:
            raise self.refusal(path[:80], f"it contains itself, or nests more than {MAX_DEPTH} levels deep")
        depth += 1
        if kind is list:
            return self._items(value, path, depth)
        if kind is dict and "$" not in value and set(map(type, value)) <= {str} and _is_plain_text("".join(value)):
            return {key: self.encode(item, f"{path}/{key}", depth) for key, item in value.items()}
        tag = _TAGS.get(kind)
        if tag in _SCALARS:
            return {"$": tag, "v": _SCALARS[tag][1](value)}
        if tag in _SEQUENCES:
            items = self._items(value, path, depth)
            return {"$": tag, "v": items if kind is tuple else sorted(items, key=repr)}
        if tag in _MAPPINGS:
            return {"$": tag, "v": self._pairs(value, path, depth)}
        if kind is deque:
            return {"$": "deque", "v": self._items(value, path, depth), "maxlen": value.maxlen}
        if kind is defaultdict:
            factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
            if factory is None:
                raise self.refusal(path, "a defaultdict's factory must be a built-in type, such as list or int")
            return {"$": "defaultdict", "v": self._pairs(value, path, depth), "factory": factory}
        if isinstance(value, np.generic):
            data = np.asarray(value)
            return {"$": "scalar", "v": _text(data.tobytes()), "dtype": self._name_of(data.dtype, path)}
        if isinstance(value, Enum):
            simple = value.value if type(value.value) in (bool, int, float, str) else None
            return self.instance("enum", value, value.name, self.encode(simple, path, depth))
        if fields := fields_of(kind):
            parts = (self.encode(part, path, depth) for part in (fields, tuple(value)))
            return self.instance("named tuple", value, *parts)
        return self.encode_other(value, path, depth)

    def _items(self, items: Any, path: str, depth: int) -> list[Any]:
        return [
            item if _is_json_number(item) else self.encode(item, f"{path}/{index}", depth)
            for index, item in enumerate(items)
        ]

    def _pairs(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[Any]:
        pairs = []
        for index, (key, item) in enumerate(mapping.items()):
            below = f"{path}/{key if _is_plain_text(key) or (type(key) is int and abs(key) < 2**63) else index}"
            pairs.append([self.encode(key, below, depth), self.encode(item, below, depth)])
        return pairs

    def _array(self, array: Array, path: str) -> Any:
        if seen := self._arrays.get(id(array)):
            return seen[1]
        dtype, is_small = self._name_of(array.dtype, path), array.nbytes <= _SMALL_ARRAY
        self._loose -= is_small
        tree: dict[str, Any]
        if is_small and self._loose < 0:
            tree = {"$": "packed", "v": [len(self._pack), dtype, *array.shape]}
            self._pack += (
                array.tobytes() or b"\0"
            )  # No two start at one byte, since that marks one array in two places.
        else:
            is_plain = dtype in BY_NAME and array.dtype.isbuiltin == 1
            stored = array if is_plain else np.frombuffer(bytearray(array.tobytes()), np.uint8)
            tree = {"$": "array", "v": self.keep_array(stored, path), "dtype": dtype, "shape": list(array.shape)}
        self._arrays[id(array)] = array, tree
        return tree

    def _name_of(self, dtype: np.dtype[Any], path: str) -> str:
        if (name := _dtype_name(dtype)) is None:
            raise self.refusal(path, "a NumPy array of objects is not plain data. Convert it to a list")
        return name


@lru_cache(maxsize=256)
def _dtype_name(dtype: np.dtype[Any]) -> str | None:
    if dtype.hasobject or dtype.kind == "T":
        return None
    return dtype.name if dtype.name in BY_NAME and dtype.isnative else repr(np.lib.format.dtype_to_descr(dtype))


def _is_json_number(value: Any) -> bool:
    kind = type(value)
    return kind is bool or (kind is int and -(2**63) <= value < 2**63) or (kind is float and math.isfinite(value))


def fields_of(kind: type) -> tuple[str, ...]:
    """Return the fields of a named tuple's class, such as torch's own results have, or nothing for another class."""
    return tuple(getattr(kind, "__match_args__", ())) if issubclass(kind, tuple) else ()


def version_of(tree: Any) -> int:
    """Return the lowest version of the format that can hold this JSON tree."""
    return 2 if isinstance(tree, dict) and tree.get("$") == _VERSION_2 else 1


def _is_plain_text(value: Any) -> bool:
    """Tell whether a value is a string that UTF-8 can hold, which rules out lone surrogates."""
    return type(value) is str and (value.isascii() or value == value.encode(errors="replace").decode())


def decode_tree(tree: Any, tensors: Mapping[str, StoredTensor]) -> Any:
    """Decode a JSON tree, with a StoredTensor for each tensor. Raises ValueError if the tree is not one of ours."""
    decoder = _Decoder(tensors)
    try:
        value = decoder.decode(tree)
    except (LookupError, TypeError, SyntaxError, ArithmeticError, RecursionError, struct.error) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    load_spans(decoder.reads)
    return value


class _Decoder:
    """Decodes one tree. Its arrays have their values once `reads` are done, so that no block is read for each one."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.reads: list[Span] = []
        self._tensors = tensors
        self._pack = memoryview(b"")
        self._arrays: dict[Any, Array] = {}
        """Each array by where it is stored, so that one that stood in two places does so again."""

    def decode(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self.decode(item) if type(item) in _NESTED else item for item in tree]
        if type(tree) is not dict:
            return tree
        if "$" not in tree:
            return {key: self.decode(item) for key, item in tree.items()}
        tag, content = tree["$"], tree["v"]
        if tag == "tensor":
            return self._tensors[content]
        if tag == "packed":
            return self._packed(*content)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.decode(content))
        if tag in _SCALARS:
            return _SCALARS[tag][2](content)
        if tag == "scalar":
            return np.ndarray((), _numpy_dtype(tree["dtype"]), base64.b64decode(content))[()]
        if tag == "array":
            return self._array(self._tensors[content], tree["dtype"], tuple(tree["shape"]))
        if tag == _VERSION_2 and "pack" in tree:
            self._pack = self._tensors[tree["pack"]].read_bits().data
        content = self.decode(content)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(content))
        if tag == "deque":
            return deque(content, tree["maxlen"])
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[tree["factory"]], content)
        if tag == _VERSION_2:
            return content
        if tag in _UNBUILT_TAGS:
            return Tagged(tag, content)
        raise ValueError(f"unknown tag {tag!r}")

    def _packed(self, start: int, dtype: str, *shape: int) -> Array:
        if (array := self._arrays.get(start)) is None:
            if start < 0 or not self._pack:  # NumPy checks neither.
                raise ValueError("a packed array lies outside its pack")
            array = self._arrays[start] = np.ndarray(shape, _numpy_dtype(dtype), self._pack, start).copy()
        return array

    def _array(self, stored: StoredTensor, dtype: str, shape: tuple[int, ...]) -> Array:
        if (array := self._arrays.get((stored, dtype, shape))) is None:
            if math.prod(shape) * _numpy_dtype(dtype).itemsize != stored.nbytes:
                raise ValueError(f"an array of {dtype} {list(shape[:8])} does not fit {stored}")
            array = self._arrays[stored, dtype, shape] = np.empty(shape, _numpy_dtype(dtype))
            if stored.nbytes:
                self.reads += stored.spans_into(
                    array.reshape(-1).view(np.uint8).view(stored.dtype.bits).reshape(stored.shape)
                )
        return array


@lru_cache(maxsize=256)
def _numpy_dtype(text: str) -> np.dtype[Any]:
    if text in BY_NAME:
        return BY_NAME[text].numpy
    import ast

    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(ast.literal_eval(text))
    if dtype.hasobject:  # Its bytes would be taken for pointers.
        raise ValueError("an array of objects")
    return dtype
