"""Element types, under their safetensors names."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(msgspec.Struct, frozen=True):
    """An element type, with its safetensors code and its size in bytes."""

    code: str
    name: str
    """The name that torch and NumPy (with ml_dtypes) give it."""
    size: int
    kind: str
    """"float", "complex", "int", "bool", or "packed" for two 4-bit floats in a byte."""

    @property
    def bits(self) -> np.dtype[Any]:
        """A NumPy type of this size, to move values without reading them."""
        return np.dtype(f"u{self.size}" if self.size <= 8 else "c16")

    @property
    def numpy(self) -> np.dtype[Any]:
        """The type that gives the values; `bits` for the two that NumPy has no type for."""
        if self.code in ("C32", "F4"):
            return self.bits
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes  # Slow to import, and most commands never read a value.

            kind: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(kind)
        return np.dtype(self.name)


DTYPES = {
    row[0]: DType(*row)
    for row in (
        ("F64", "float64", 8, "float"),
        ("F32", "float32", 4, "float"),
        ("F16", "float16", 2, "float"),
        ("BF16", "bfloat16", 2, "float"),
        ("F8_E4M3", "float8_e4m3fn", 1, "float"),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz", 1, "float"),
        ("F8_E5M2", "float8_e5m2", 1, "float"),
        ("F8_E5M2FNUZ", "float8_e5m2fnuz", 1, "float"),
        ("F8_E8M0", "float8_e8m0fnu", 1, "float"),
        ("F4", "float4_e2m1fn_x2", 1, "packed"),
        ("C32", "complex32", 4, "complex"),
        ("C64", "complex64", 8, "complex"),
        ("C128", "complex128", 16, "complex"),
        ("I64", "int64", 8, "int"),
        ("I32", "int32", 4, "int"),
        ("I16", "int16", 2, "int"),
        ("I8", "int8", 1, "int"),
        ("U64", "uint64", 8, "int"),
        ("U32", "uint32", 4, "int"),
        ("U16", "uint16", 2, "int"),
        ("U8", "uint8", 1, "int"),
        ("BOOL", "bool", 1, "bool"),
    )
}
BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}

COMPONENT = {"C32": DTYPES["F16"], "C64": DTYPES["F32"], "C128": DTYPES["F64"]}
"""The type of a complex number's two halves."""

# The least bit pattern, sign aside, that is not a finite number.
_INFINITY = {"F64": 0x7FF << 52, "F32": 0xFF << 23, "BF16": 0x7F80, "F16": 0x7C00, "F8_E5M2": 0x7C, "F8_E4M3": 0x7F}
_ONLY_NAN = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}


def all_finite(data: Array, dtype: DType, *, allow_infinity: bool = False) -> bool:
    """Tell whether contiguous data holds no NaN or Inf. Two integer maxima are several times faster than isfinite."""
    dtype = COMPONENT.get(dtype.code, dtype)
    if dtype.kind != "float" or not data.size:
        return True
    bits = data.reshape(-1).view(dtype.bits)
    if dtype.code in _ONLY_NAN:
        return not (bits == _ONLY_NAN[dtype.code]).any()
    limit = _INFINITY[dtype.code] + (allow_infinity and dtype.code != "F8_E4M3")
    sign = 1 << (8 * dtype.size - 1)
    return int(bits.view(f"i{dtype.size}").max()) < limit and int(bits.max()) < sign + limit


def as_float32(bits: Array, dtype: DType) -> Array:
    """Convert an array of `dtype.bits` to float32 values."""
    if dtype.code == "BF16":  # Spares the import of ml_dtypes.
        return (bits.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        return bits.view(dtype.numpy).astype(np.float32, copy=False)
