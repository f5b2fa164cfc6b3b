"""Tells the same tensors in another precision from tensors that were changed."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from restpoint._adapters.fingerprints.record import HALVES, OPAQUE, WIDE, Fingerprint, precisions, rounded
from restpoint._format.dtypes import DTYPES, Array

Agreement = Literal["same", "sampled", "different", "unknown"]
"""How two fingerprints compare. "sampled" means that no digest applies, and the samples agree within rounding."""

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
_ENOUGH_VALUES = 12
"""So many distinct values do not all fit a 16-bit type by chance, as a tensor of ones does."""


def is_quantised(name: str, code: str) -> bool:
    """Tell whether a tensor shows that its model's weights are packed or scaled."""
    dtype = DTYPES.get(code)
    coarse = dtype is not None and (dtype.kind in ("int", "packed") or (dtype.kind == "float" and dtype.size == 1))
    return coarse and "weight" in name.rpartition(".")[2]


def compare_fingerprints(
    pairs: Mapping[str, tuple[Fingerprint, Fingerprint]], *, quantised: bool = False
) -> dict[str, Agreement]:
    """Compare each pair. They come together because only a model as a whole shows how its values were rounded."""
    floats = [
        (a, b)
        for a, b in pairs.values()
        if a.shape == b.shape and _stored_precision(a) in _ROUNDING and _stored_precision(b) in _ROUNDING
    ]
    effective = _effective_precisions(floats)
    double_rounding = _has_double_rounding(floats)
    return {name: _compare(a, b, effective, double_rounding, quantised) for name, (a, b) in pairs.items()}


def _stored_precision(tensor: Fingerprint) -> str:
    return next(iter(precisions(tensor.dtype)), OPAQUE)


def _compare(
    a: Fingerprint, b: Fingerprint, effective: tuple[str, str], double_rounding: bool, quantised: bool
) -> Agreement:
    kinds = _stored_precision(a), _stored_precision(b)
    if OPAQUE in kinds:
        return "unknown"
    if a.shape != b.shape or (kinds[0] != kinds[1] and "I32" in kinds):
        return "unknown" if quantised and a.dtype != b.dtype else "different"
    first, second = (precision if kind == WIDE else kind for kind, precision in zip(kinds, effective, strict=True))
    if kinds[0] == kinds[1] and first == second:
        shared = kinds[0]
    elif first == second or (WIDE in (first, second) and {first, second} & set(HALVES) and not double_rounding):
        shared = second if first == WIDE else first
    else:
        types = {first, second, *(HALVES if double_rounding else ())}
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


def _effective_precisions(pairs: list[tuple[Fingerprint, Fingerprint]]) -> tuple[str, str]:
    """Find the precision that each side's float32 tensors really have: a model may have been cast up."""
    wide = ((a, b) for a, b in pairs if _stored_precision(a) == _stored_precision(b) == WIDE)
    if any(a.samples == b.samples and _has_enough_values(a.values) for a, b in wide):
        return WIDE, WIDE
    return _effective_precision(a for a, _ in pairs), _effective_precision(b for _, b in pairs)


def _effective_precision(fingerprints: Iterable[Fingerprint]) -> str:
    values = _joined(tensor.values for tensor in fingerprints if _stored_precision(tensor) == WIDE)
    fitting = (half for half in HALVES if np.array_equal(rounded(values, half), values, equal_nan=True))
    return next(fitting, WIDE) if _has_enough_values(values) else WIDE


def _has_double_rounding(pairs: list[tuple[Fingerprint, Fingerprint]]) -> bool:
    """Tell whether one side came to its 16-bit type by way of the other one, which changes some last bits."""
    ordered = [(a, b) if _stored_precision(a) == WIDE else (b, a) for a, b in pairs]
    for half, other in (HALVES, HALVES[::-1]):
        mixed = [(a, b) for a, b in ordered if _stored_precision(a) == WIDE and _stored_precision(b) == half]
        fine, coarse = _joined(a.values for a, _ in mixed), _joined(b.values for _, b in mixed)
        direct = np.array_equal(rounded(fine, half), coarse, equal_nan=True)
        if not direct and np.array_equal(rounded(rounded(fine, other), half), coarse, equal_nan=True):
            return True
    return False


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, np.float32), *arrays])


def _has_enough_values(values: Array) -> bool:
    return len(set(values.tolist())) >= _ENOUGH_VALUES
