"""Finds the arguments or hyperparameters in another tool's checkpoint, and reads them as the config of a run."""

import posixpath
from collections.abc import Mapping
from typing import Any

from restpoint._foreign.pickle.rebuild import Placeholder
from restpoint._foreign.values import Deferred
from restpoint._format.reader import StoredEntry
from restpoint._format.run_config import RunConfig, record_of

_NAMES = ("hyper_parameters", "config", "cfg", "args", "hparams", "opt", "opts", "options", "model_args")
"""Under these keys, scripts keep their settings beside their weights. The fuller come first."""


def config_among(entries: Mapping[str, StoredEntry]) -> RunConfig | None:
    """Read the first entry that is named like a script's settings, and holds some."""
    named = (entries[name] for name in _NAMES if name in entries and entries[name].role in ("value", "object"))
    return next(filter(None, (config_in(entry.value()) for entry in named)), None)


def config_in(value: Any) -> RunConfig | None:
    """Read a pickled or JSON value as a config, or give None if it has no named settings."""
    return record_of(value, _unwrapped) if isinstance(_unwrapped(value), dict) else None


def _unwrapped(value: Any) -> Any:
    """Give what a pickled object stands for, as far as its description shows that."""
    if isinstance(value, Deferred):
        value = value.read()
    if not isinstance(value, Placeholder) or value.is_tensor:
        return value
    fields, arguments = value.fields, value.arguments or ()
    if value.name.startswith("omegaconf."):
        return _unwrapped(fields["_val"]) if "_val" in fields else fields.get("_content")
    if value.name.startswith("pathlib.") and all(isinstance(part, str) for part in arguments):
        return posixpath.join("", *arguments)
    if isinstance(fields.get("__dict__"), dict):  # A pydantic model.
        return fields["__dict__"]
    if content := value.items or value.elements or {k: v for k, v in fields.items() if str(k)[:1] != "_"}:
        return content
    # An enum's member is pickled as a call with its value.
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], str | int) else value
