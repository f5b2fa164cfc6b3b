"""Tells the same tensors in another precision from tensors that were changed."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from restpoint._adapters.fingerprints.record import HALVES, OPAQUE, WIDE, Fingerprint, precisions, rounded
from restpoint._format.dtypes import DTYPES, Array

Comparison = Literal["same", "sampled", "different", "unknown"]
""""sampled": no digest applies, and the samples agree within rounding."""

# Half the gap between neighbouring values: as a share of a normal value, and among the subnormal ones.
_ROUNDING = {
    WIDE: (2.0**-24, 2.0**-149),
    "BF16": (2.0**-8, 2.0**-134),
    "F16": (2.0**-11, 2.0**-25),
    "F8_E4M3": (2.0**-4, 2.0**-10),
    "F8_E4M3FNUZ": (2.0**-4, 2.0**-11),
    "F8_E5M2": (2.0**-3, 2.0**-17),
    "F8_E5M2FNUZ": (2.0**-3, 2.0**-18),
    "F8_E8M0": (2.0**-1, 2.0**-127),
}
_EVIDENCE = 12
"""So many distinct values do not all fit a 16-bit type by chance, as a tensor of ones does."""


def is_quantised(name: str, code: str) -> bool:
    """Whether a tensor shows that its model's weights are packed or scaled."""
    dtype = DTYPES.get(code)
    coarse = dtype is not None and (dtype.kind in ("int", "packed") or (dtype.kind == "float" and dtype.size == 1))
    return coarse and "weight" in name.rpartition(".")[2]


def compare_fingerprints(
    pairs: Mapping[str, tuple[Fingerprint, Fingerprint]], *, quantised: bool = False
) -> dict[str, Comparison]:
    """How each pair compares. Which way the values were rounded shows only in a model as a whole."""
    floats = [(a, b) for a, b in pairs.values() if a.shape == b.shape and _own(a) in _ROUNDING and _own(b) in _ROUNDING]
    grains = _grains(floats)
    detour = _rounded_twice(floats)
    return {name: _compare(a, b, grains, detour, quantised) for name, (a, b) in pairs.items()}


def _own(tensor: Fingerprint) -> str:
    return next(iter(precisions(tensor.dtype)), OPAQUE)


def _compare(a: Fingerprint, b: Fingerprint, grains: tuple[str, str], detour: bool, quantised: bool) -> Comparison:
    kinds = _own(a), _own(b)
    if OPAQUE in kinds:
        return "unknown"
    if a.shape != b.shape or (kinds[0] != kinds[1] and "I32" in kinds):
        return "unknown" if quantised and a.dtype != b.dtype else "different"
    first, second = (grain if kind == WIDE else kind for kind, grain in zip(kinds, grains, strict=True))
    if kinds[0] == kinds[1] and first == second:
        shared = kinds[0]
    elif first == second or (WIDE in (first, second) and {first, second} & set(HALVES) and not detour):
        shared = second if first == WIDE else first
    else:
        types = {first, second, *(HALVES if detour else ())}
        if _within_rounding(a.values, b.values, types):
            return "sampled"
        # Eight-bit floats are mostly stored with a scale beside them.
        return "unknown" if any(kind.startswith("F8") for kind in kinds) else "different"
    return "same" if a.digests[shared] == b.digests[shared] else "different"


def _within_rounding(a: Array, b: Array, types: Iterable[str]) -> bool:
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        size = np.minimum(np.abs(a), np.abs(b))
        room = sum(np.maximum(size * _ROUNDING[kind][0], _ROUNDING[kind][1]) for kind in types)
        overflowed = (size > 65504) & (np.isinf(a) | np.isinf(b)) & (np.sign(a) == np.sign(b))
        return bool(np.all((np.abs(a - b) <= 1.01 * room) | overflowed | (np.isnan(a) & np.isnan(b))))


def _grains(pairs: list[tuple[Fingerprint, Fingerprint]]) -> tuple[str, str]:
    """For each side, the precision that its float32 tensors really have: a model may have been cast up."""
    if any(_own(a) == _own(b) == WIDE and a.samples == b.samples and _telling(a.values) for a, b in pairs):
        return WIDE, WIDE
    return _grain(a for a, _ in pairs), _grain(b for _, b in pairs)


def _grain(fingerprints: Iterable[Fingerprint]) -> str:
    values = _joined(tensor.values for tensor in fingerprints if _own(tensor) == WIDE)
    fitting = (half for half in HALVES if np.array_equal(rounded(values, half), values, equal_nan=True))
    return next(fitting, WIDE) if _telling(values) else WIDE


def _rounded_twice(pairs: list[tuple[Fingerprint, Fingerprint]]) -> bool:
    """Whether one side came to its 16-bit type by way of the other one, which changes some last bits."""
    ordered = [(a, b) if _own(a) == WIDE else (b, a) for a, b in pairs]
    for half, other in (HALVES, HALVES[::-1]):
        mixed = [(a, b) for a, b in ordered if _own(a) == WIDE and _own(b) == half]
        fine, coarse = _joined(a.values for a, _ in mixed), _joined(b.values for _, b in mixed)
        direct = np.array_equal(rounded(fine, half), coarse, equal_nan=True)
        if not direct and np.array_equal(rounded(rounded(fine, other), half), coarse, equal_nan=True):
            return True
    return False


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, np.float32), *arrays])


def _telling(values: Array) -> bool:
    return len(set(values.tolist())) >= _EVIDENCE
