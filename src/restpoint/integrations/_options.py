"""Sorts the options of `Run`, as a framework's user gives them, by the part of a Checkpointer that takes each."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from restpoint._api import skip_patterns
from restpoint._format.run_config import RunConfig, record_of
from restpoint._log import listed
from restpoint._native.retention import as_keep
from restpoint._quantities import bytes_in, seconds_in
from restpoint._run.checkpointer import Checkpointer
from restpoint._run.resume import ResumeOptions


def _keywords(function: Callable[..., object]) -> list[str]:
    return [name for name, one in inspect.signature(function).parameters.items() if one.kind is one.KEYWORD_ONLY]


_CONVERTERS: dict[str, Callable[[Any], Any]] = {"keep": as_keep, "skip": skip_patterns, "grow": skip_patterns}
CHECKPOINTER_KEYWORDS = [name for name in _keywords(Checkpointer) if name != "display"]
RUN_KEYWORDS = [
    *CHECKPOINTER_KEYWORDS,
    *(name for name in ("init", "resume_from", "skip", "grow", "apply_edits") if name in ResumeOptions._fields),
    *("every", "overlap", "trackers", "signals", "snapshot_memory", "timeout"),
]
"""All options of `Run` but `progress`, since a framework shows its own."""


class RunOptions:
    """Checked options of `Run`. They go by name, so an option that the Checkpointer gains needs no change here.

    `where` names the caller's argument in messages, and `accepted` lists the options that mean something to it.
    """

    def __init__(self, given: Mapping[str, Any], where: str, accepted: Collection[str]) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"{where} must be a dict; got a {type(given).__name__}.")
        if unknown := [name for name in given if name not in accepted]:
            raise TypeError(f"{where} does not take {listed(map(repr, unknown))}. It takes {listed(accepted, 30)}.")
        values = self.values = dict(given)
        if values.get("init") is not None and values.get("resume_from") is not None:
            raise ValueError(f"Give {where} either init (starting weights) or resume_from, not both.")
        if values.get("on_commit") is not None and not callable(values["on_commit"]):
            raise TypeError(f"on_commit must be a function; got {values['on_commit']!r}.")
        for name, convert in _CONVERTERS.items():
            if name in values:
                values[name] = convert(values[name])
        self.for_checkpointer = {name: values[name] for name in CHECKPOINTER_KEYWORDS if name in values}
        self.for_resume_options = {name: values[name] for name in ResumeOptions._fields if name in values}
        self.for_resume = {name: values[name] for name in _keywords(Checkpointer.resume) if name in values}
        if "timeout" in values:
            self.for_resume["timeout"] = seconds_in("timeout", values["timeout"])
        memory = values.get("snapshot_memory")
        self.staging_memory = None if memory is None else bytes_in("snapshot_memory", memory)

    def config_with(self, own: object) -> RunConfig:
        """Make the record of a framework's own settings, with those of the `config` option over them."""
        given = self.values.get("config")
        return record_of(own) | ({} if given is None else record_of(given))
