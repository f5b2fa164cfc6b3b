"""Finds the weights that an adapter changed as it was made, as PiSSA does when it takes their principal part.

The recorded fingerprints are then those of the changed weights. The base's files do not hold these, and each start of
a script computes them anew, with last bits that depend on the machine.
"""

from collections.abc import Iterable

import numpy as np

from restpoint._adapters.details import AdapterDetails, Settings
from restpoint._adapters.fingerprints.record import WIDE, Fingerprint
from restpoint._adapters.names import name_in_base
from restpoint._adapters.parts import Adapter, read_adapters
from restpoint._format.reader import StoredEntry

_TOLERANCE, _TOLERANCE_OF_HALVES = 1e-3, 3e-2
"""As a share of a weight's typical value. A decomposition magnifies rounding where singular values lie close."""


def shifted_weights(entry: StoredEntry, details: AdapterDetails, names: Iterable[str]) -> dict[str, str]:
    """Map each of a base's `names` that an adapter of the entry has changed to the setting that made it do so."""
    if not any(map(_shifting_setting, (details.config, *(details.adapters or {}).values()))):
        return {}
    changed = {
        f"{update.module}.weight": setting
        for adapter in read_adapters(entry)
        if (setting := _shifting_setting(adapter.config))
        for update in adapter.updates
    }
    return {name: changed[name_in_base(name)] for name in names if name_in_base(name) in changed}


def computed_alike(a: Fingerprint, b: Fingerprint) -> bool:
    """Tell whether the samples of two weights agree as closely as two decompositions of one matrix do."""
    if a.shape != b.shape or len(a.samples) != len(b.samples) or not a.samples:
        return False
    tolerance = _TOLERANCE if WIDE in a.digests and WIDE in b.digests else _TOLERANCE_OF_HALVES
    first, second = a.values.astype(np.float64), b.values.astype(np.float64)
    return bool(np.abs(first - second).max() <= tolerance * np.sqrt(np.mean(first**2)))


def _shifting_setting(settings: Settings | None) -> str | None:
    if start := Adapter("", "", settings).shifts_base:
        return f"init_lora_weights={start!r}"
    return "kasa_config" if (settings or {}).get("kasa_config") else None
