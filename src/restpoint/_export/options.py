"""The options of an export. Each has a flag of the same name in `restpoint export`; docs/export.md explains them."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, cast

from restpoint._errors import UsageError
from restpoint._format.blobs import is_safe_key
from restpoint._format.dtypes import BY_NAME, DType
from restpoint._format.tensorfile import SHARD_LIMIT
from restpoint._log import listed, option
from restpoint._quantities import bytes_in

if TYPE_CHECKING:
    import torch

LocationSpec = str | os.PathLike[str]
"""A path, a URL, or a Hub id as `org/name@revision:subfolder`."""

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class _Default(NamedTuple):
    """An option's default, and whether the provenance lists the option."""

    value: object
    recorded: bool = False


class ExportOptions(TypedDict, total=False):
    """The keywords of `Checkpoint.export`. After `complete_options`, every key is present."""

    base: Annotated[LocationSpec | None, _Default(None)]
    revision: Annotated[str | None, _Default(None)]
    weights: Annotated[str | None, _Default(None)]
    component: Annotated[str | None, _Default(None, recorded=True)]
    rename: Annotated[Mapping[str, str], _Default({}, recorded=True)]
    dtype: Annotated["str | torch.dtype | None", _Default(None, recorded=True)]
    max_shard_size: Annotated[int | str, _Default(SHARD_LIMIT, recorded=True)]
    merge: Annotated[bool, _Default(False, recorded=True)]
    average: Annotated[int | Sequence[LocationSpec] | None, _Default(None)]
    average_weights: Annotated[Sequence[float] | None, _Default(None)]
    hub_names: Annotated[bool, _Default(False, recorded=True)]
    processor: Annotated[LocationSpec | None, _Default(None)]
    no_processor: Annotated[bool, _Default(False, recorded=True)]
    bundle: Annotated[Mapping[str, LocationSpec], _Default({})]
    bundle_keys: Annotated[Mapping[str, Sequence[str]], _Default({}, recorded=True)]
    bundle_into: Annotated[Mapping[str, tuple[str, str]], _Default({}, recorded=True)]
    without: Annotated[Sequence[str], _Default((), recorded=True)]
    config: Annotated[LocationSpec | None, _Default(None, recorded=True)]
    set: Annotated[Mapping[str, Any], _Default({}, recorded=True)]
    config_only: Annotated[bool, _Default(False, recorded=True)]
    overwrite: Annotated[bool, _Default(False)]
    verify: Annotated[bool, _Default(False)]
    device: Annotated[str | None, _Default(None)]
    trust_remote_code: Annotated[bool, _Default(False)]


_DEFAULTS: dict[str, _Default] = {name: hint.__metadata__[0] for name, hint in ExportOptions.__annotations__.items()}


def complete_options(given: ExportOptions) -> ExportOptions:
    """Fill in the defaults. Raises UsageError or TypeError for options that cannot work with any checkpoint."""
    if unknown := sorted(given.keys() - _DEFAULTS.keys()):
        raise TypeError(f"export() has no option {unknown[0]!r}. It takes: {', '.join(_DEFAULTS)}.")
    values = {name: given.get(name, default.value) for name, default in _DEFAULTS.items()}
    for name, default in _DEFAULTS.items():
        if isinstance(default.value, Mapping) and not isinstance(values[name], Mapping):
            raise TypeError(f"{name} takes a dict, not {values[name]!r}.")
    options = cast(ExportOptions, values)
    cast_dtype(options)
    shard_limit(options)
    for names in (options["without"], *options["bundle_keys"].values(), *options["bundle_into"].values()):
        if isinstance(names, str):
            raise TypeError(f"Give a list of names, not the string {names!r}.")
    options["without"] = [name.rstrip("/") for name in options["without"]]  # As a folder is printed.
    if options["processor"] is not None and options["no_processor"]:
        raise UsageError(f"{option('processor')} and {option('no_processor', True)} contradict each other.")
    if options["config_only"] and options["verify"]:
        raise UsageError(
            f"{option('config_only', True)} writes no weights, so there is nothing for {option('verify', True)} to run."
        )
    _check_bundles(options)
    return options


def cast_dtype(options: ExportOptions) -> DType | None:
    """Return the dtype that floats are cast to, if one was asked for."""
    if (asked := options["dtype"]) is None:
        return None
    name = str(asked).lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise UsageError(f"An export cannot be cast to {asked}. Choose one of: {listed(_DTYPES.values())}.")
    return BY_NAME[name]


def shard_limit(options: ExportOptions) -> int:
    """Return the size limit of a weight file, in bytes."""
    return bytes_in(option("max_shard_size"), options["max_shard_size"])


def recorded_options(options: ExportOptions) -> dict[str, object]:
    """Return the options that the provenance lists, each in one spelling and without the config's location."""
    dtype = cast_dtype(options)
    return {name: options.get(name) for name, default in _DEFAULTS.items() if default.recorded} | {
        "dtype": dtype and dtype.name,
        "max_shard_size": shard_limit(options),
        "config": None if options["config"] is None else "<given>",
    }


def _check_bundles(options: ExportOptions) -> None:
    bundles, with_keys, inlined = {*options["bundle"]}, {*options["bundle_keys"]}, {*options["bundle_into"]}
    if unsafe := sorted(name for name in bundles if not is_safe_key(name)):
        raise UsageError(f"A bundle's name is a folder inside the export, which {unsafe[0]!r} is not.")
    if unknown := sorted((with_keys | inlined) - bundles):
        example = option("bundle", {unknown[0]: "SOURCE"})
        raise UsageError(f"There is no bundle called {listed(unknown)}. Give it as {example}.")
    if both := sorted(with_keys & inlined):
        raise UsageError(
            f"{both[0]} goes into the weights, so it has no config for {option('bundle_keys')} to complete."
        )
