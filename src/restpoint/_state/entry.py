"""One member of a `state` dict: how it is captured, and how a restore of it is planned."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from restpoint._format.reader import Role, StoredEntry

if TYPE_CHECKING:
    from restpoint._state.plan import RestorePlan

MAIN = "model"
"""The entry whose weights lie at the top of a checkpoint. Other weights lie in a folder of their entry's name."""


@dataclass
class WeightFile:
    """A safetensors file of weights, as its library loads it."""

    key: str
    """From the top of the checkpoint."""
    tensors: dict[str, str]
    """For each name in the file, the name in `Capture.tensors`."""
    metadata: dict[str, str] = field(default_factory=dict)
    whole: bool = False
    """Its library loads no shards: keep it one file, and gather its tensors if ranks share them out."""


@dataclass
class EntryState:
    """An entry at one moment. The tensors are the live ones; all else is already a copy."""

    name: str
    role: Role
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """Each goes to the weight file that names it, or else with the training state."""
    tree: Any = None
    """From `encode_tree`, referring to `tensors`. For weights: the items that are not tensors, if any."""
    weight_files: list[WeightFile] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    """Configs and the like, by key from the top of the checkpoint. They are written after the weights."""
    ties: dict[str, str] = field(default_factory=dict)
    """Names that are stored once, as another name in `tensors`."""
    buffers: set[str] = field(default_factory=set)
    """Which of a module's tensors are not parameters."""
    layout: str = ""
    folder: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """Plain JSON for the manifest. It comes back as `StoredEntry.details`."""


class Entry(ABC):
    """Made once for each object in `state`, and kept while the run lasts. Making one changes nothing."""

    role: Role

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def folder(self) -> str:
        return "" if self.name == MAIN else self.name

    def parameters(self) -> dict[str, torch.Tensor]:
        """The tensors here that an optimizer may hold, under names without wrappers."""
        return {}

    @abstractmethod
    def capture(self) -> EntryState:
        """Raises TypeError or CheckpointError, naming the value, if it cannot be saved."""

    @abstractmethod
    def plan_restore(self, saved: StoredEntry, plan: "RestorePlan") -> None:
        """Tell the plan what does not fit and what to do. Changes nothing; the plan does that later."""

    def close(self) -> None:  # noqa: B027
        """Undo any hooks: the run is over."""
