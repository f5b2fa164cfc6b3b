"""The record of what the checkpoint and the base hold and the export does not, with the reason for each."""

import logging
from collections.abc import Iterable
from enum import Enum
from typing import Any

from restpoint._log import listed, log

NAMES_SHOWN = 20


class Supplier(Enum):
    """Where a thing comes from. Each value is what the provenance says."""

    SOURCE = "the checkpoint"
    BASE = "the base"


class Reason(Enum):
    """Why a thing is left out: what the provenance says, and the level at which that is logged."""

    ASKED = "left out on request", logging.INFO
    TRAINING_STATE = "training state", logging.INFO
    REPLACED = "the export has its own", logging.INFO
    TIED = "tied to a tensor that ships", logging.INFO
    RECOMPUTED = "the model computes these itself", logging.INFO
    OTHER_VERSION = "another version of the exported weights", logging.INFO
    OTHER_FORMAT = "a copy of weights in another format or precision", logging.INFO
    OTHER_MODEL = "the files of another of its models", logging.INFO
    MODEL_CARD = "the model card of another model", logging.INFO
    HIDDEN = "hidden files", logging.INFO
    ADAPTER_ALONE = "the adapter is exported alone", logging.INFO
    ADAPTER_FILES = "the files of an adapter, which a loader would apply to the exported model", logging.INFO
    OTHER_WEIGHTS = "other weights, which need an export of their own", logging.WARNING
    NOT_MERGED = "further adapters, of which a merge takes none", logging.INFO
    TRAINED_APART = "trained, but not part of the exported module", logging.WARNING
    NOT_A_TENSOR = "extra state that is not a tensor", logging.WARNING
    NO_PLACE = "the exported model has no place for these", logging.WARNING
    LIKELY_COPY = "taken for another copy of the model's weights", logging.WARNING
    OVERRULED = "the export takes these from elsewhere, or does not use them", logging.WARNING
    PRIVATE = "these hold what looks like a secret or a local path", logging.WARNING
    UNREADABLE = "these could not be read", logging.WARNING
    BESIDE = "these lie beside the file that was given, and ship only if its folder is given", logging.WARNING

    def __init__(self, text: str, level: int) -> None:
        self.text = text
        self.level = level


class LeftOut:
    """Collects the names of tensors, entries, files and folders. A folder's name ends with a slash."""

    def __init__(self) -> None:
        self._names: dict[tuple[Supplier, Reason], dict[str, None]] = {}

    def add(self, place: Supplier, reason: Reason, names: Iterable[str]) -> None:
        for name in names:
            self._names.setdefault((place, reason), {})[name] = None

    def report(self) -> None:
        """Log one line for each place and reason."""
        for (place, reason), names in self._names.items():
            log.log(reason.level, f"Not exported from {place.value} ({reason.text}): {listed(names, NAMES_SHOWN)}.")

    def to_json(self) -> list[dict[str, Any]]:
        """Return the record as the provenance has it, with every name."""
        return [
            {"from": place.value, "reason": reason.text, "names": list(names)}
            for (place, reason), names in self._names.items()
        ]
