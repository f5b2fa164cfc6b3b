"""What an export can be asked for. Each option mirrors a flag of `restpoint export`: see docs/export.md."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

from restpoint._format.blobs import is_safe_key
from restpoint._format.dtypes import BY_NAME, DType
from restpoint._format.tensorfile import SHARD_LIMIT
from restpoint._log import listed

if TYPE_CHECKING:
    import torch

LocationSpec = str | os.PathLike[str]
"""A path, a URL, or a Hub id as `org/name@revision:subfolder`."""

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class ExportOptions(TypedDict, total=False):
    base: LocationSpec | None
    revision: str | None
    weights: str | None
    component: str | None
    rename: Mapping[str, str]
    dtype: "str | torch.dtype | None"
    max_shard_size: int | str
    merge: bool
    processor: LocationSpec | None
    no_processor: bool
    bundle: Mapping[str, LocationSpec]
    bundle_keys: Mapping[str, Sequence[str]]
    bundle_into: Mapping[str, tuple[str, str]]
    without: Sequence[str]
    config: LocationSpec | None
    set: Mapping[str, Any]
    config_only: bool
    overwrite: bool
    verify: bool
    device: str | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """ExportOptions with their defaults. Making one raises ValueError or TypeError on what can never work."""

    base: LocationSpec | None = None
    revision: str | None = None
    weights: str | None = None
    component: str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    dtype: "str | torch.dtype | None" = None
    max_shard_size: int | str = SHARD_LIMIT
    merge: bool = False
    processor: LocationSpec | None = None
    no_processor: bool = False
    bundle: Mapping[str, LocationSpec] = field(default_factory=dict)
    bundle_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    bundle_into: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    without: Sequence[str] = ()
    config: LocationSpec | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    config_only: bool = False
    overwrite: bool = False
    verify: bool = False
    device: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        _ = self.cast_to, self.shard_limit
        for name in ("rename", "bundle", "bundle_keys", "bundle_into", "set"):
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(f"{name} takes a dict, not {getattr(self, name)!r}.")
        for names in (self.without, *self.bundle_keys.values(), *self.bundle_into.values()):
            if isinstance(names, str):
                raise TypeError(f"Give a list of names, not the string {names!r}.")
        if self.processor is not None and self.no_processor:
            raise ValueError("--processor and --no-processor contradict each other.")
        if self.config_only and self.verify:
            raise ValueError("--config-only writes no weights, so there is nothing for --verify to run.")
        if unsafe := [name for name in self.bundle if not is_safe_key(name)]:
            raise ValueError(f"A bundle's name is a folder inside the export, which {unsafe[0]!r} is not.")
        if unknown := sorted({*self.bundle_keys, *self.bundle_into} - {*self.bundle}):
            raise ValueError(f"There is no bundle called {listed(unknown)}. Give it as --bundle {unknown[0]}=SOURCE.")
        if both := sorted({*self.bundle_keys} & {*self.bundle_into}):
            raise ValueError(f"{both[0]} goes into the weights, so it has no config for --bundle-keys to complete.")

    @property
    def cast_to(self) -> DType | None:
        if self.dtype is None:
            return None
        name = str(self.dtype).lower().removeprefix("torch.")
        name = _DTYPES.get(name, name)
        if name not in _DTYPES.values():
            raise ValueError(f"An export cannot be cast to {self.dtype}. Choose one of: {listed(_DTYPES.values())}.")
        return BY_NAME[name]

    @property
    def shard_limit(self) -> int:
        found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?|)b?", str(self.max_shard_size).strip().lower())
        if not found or (limit := int(float(found[1]) * _UNITS[found[2]])) < 1:
            raise ValueError(f"{self.max_shard_size!r} is no shard size. Give bytes, or a size such as 500MB or 2GiB.")
        return limit
