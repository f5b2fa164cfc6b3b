"""The interface of one value in a `state` dict: how it is captured for a save, and how its restore is planned."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from restpoint._format.reader import Role, StoredEntry
from restpoint._format.tensors import Shape
from restpoint._format.tree import version_of
from restpoint._state.strides import stride_details
from restpoint._torch.shards import LiveTensor
from restpoint._torch.stand_ins import StandIn
from restpoint._torch.trees import encode_tree

if TYPE_CHECKING:
    from restpoint._state.plan import RestorePlan

MAIN = "model"
"""The entry whose weights lie at the top of a checkpoint. Other weights lie in a folder of their entry's name."""
MIXED_PRECISION = "mixed_precision"
"""The detail of weights of which the trained ones are master copies, and the rest have a lower precision."""


@dataclass
class WeightFile:
    """A safetensors file of weights, as its library loads it."""

    key: str
    """Its path from the top of the checkpoint."""
    tensors: dict[str, str]
    """For each name in the file, the name in `EntryState.tensors`."""
    metadata: dict[str, str] = field(default_factory=dict)
    whole: bool = False
    """Whether it must stay one file, because its library loads no shards. Sharded tensors are then gathered."""


@dataclass
class EntryState:
    """An entry at one moment. The tensors are the live ones, and everything else is already a copy."""

    name: str
    role: Role
    tensors: Mapping[str, LiveTensor] = field(default_factory=dict)
    """Each goes to the weight file that names it, or else with the training state."""
    tree: Any = None
    """The JSON from `encode_tree`, which refers to `tensors`. For weights it holds the extra state, if any."""
    weight_files: list[WeightFile] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    """Configs and the like, by key from the top of the checkpoint. They are written after the weights."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For each tied name that is not stored, the name in `tensors` that is."""
    buffers: set[str] = field(default_factory=set)
    """The names of a module's tensors that are not parameters."""
    layout: str = ""
    folder: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    """Plain JSON for the manifest. It comes back as `StoredEntry.details`."""
    optimizer_state: Collection[str] = ()
    """In an entry that is not an optimizer, the names of the tensors that are an optimizer's state all the same."""

    def __post_init__(self) -> None:
        if (version := version_of(self.tree)) > 1:
            self.details = self.details | {"format": version}

    def torch_tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that are not an engine's description of one."""
        return {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor, torch.Tensor)}


class Entry(ABC):
    """Saves and restores one value of `state`. It is made once and kept for the run, and making it changes nothing.

    Each kind of entry has a class method `bind(name, value, app_state)`, which is listed in `_binders.BINDERS`.
    """

    role: Role
    optional = False
    """Whether a checkpoint may lack it. A restore then leaves it as it is."""
    mutated_in_forward: Collection[int] = ()
    """The ids of its parameters that a forward pass changes, so that an optimizer step is not their only writer."""
    restores_together = False
    """Whether its restore has a collective, so that a rank which fails must not leave the others waiting in that."""
    takes_any_precision = False
    """Whether its floats may be restored from another dtype."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stand_ins: dict[int, StandIn] = {}
        """By the id of a module's parameter, what is saved and filled in its place. An engine's entry adds these."""

    @property
    def folder(self) -> str:
        """The folder of its weights in a checkpoint."""
        return "" if self.name == MAIN else self.name

    def brings(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return further values to save and restore with it, under names that `state` does not have."""
        return {}

    def parameters(self) -> dict[str, torch.Tensor]:
        """Return the tensors that an optimizer may hold, under their names without wrappers."""
        return {}

    def held(self) -> Mapping[str, LiveTensor]:
        """Return the live tensors under the names that a checkpoint gives them, as the object holds them now.

        After a restore, each is compared with the stored tensor of its name. So ask the object afresh, and use no
        renaming of `plan_restore`. Leave out what is only computed for a file.
        """
        return {}

    def members(self) -> Collection[str] | None:
        """Return the names that this rank holds, if other ranks may hold other names of one whole, as stages do.

        For weights they are those of the tensors and the extra state, and for an optimizer those of its parameters.
        """
        return None

    def settings(self) -> dict[str, object]:
        """Return the settings and plain values that the object holds now, as JSON values by dotted path.

        Each path starts with the entry's name. This changes nothing, but it may call a user's `state_dict`, which
        expects to be called on every rank.
        """
        return {}

    @abstractmethod
    def capture(self) -> EntryState:
        """Describe the value as it is at this moment. Raises TypeError or CheckpointError if it cannot be saved."""

    def preview(self) -> EntryState:
        """Describe the value as `capture` would, for a check that saves nothing, and so without recording a save."""
        return self.capture()

    def restoring(self) -> AbstractContextManager[None]:
        """Return the context of a whole restore, for an object that must be put in another form meanwhile."""
        return nullcontext()

    @abstractmethod
    def plan_restore(self, saved: StoredEntry, plan: "RestorePlan") -> None:
        """Tell the plan what does not fit and what to do. This changes nothing: the plan is carried out later."""

    def close(self) -> None:  # noqa: B027
        """Remove any hooks, because the run is over."""


def tree_state(
    entry: Entry,
    value: Any,
    details: Mapping[str, Any] | None = None,
    *,
    usual_strides: Mapping[int, Shape] | None = None,
    libraries: Collection[str] = (),
) -> EntryState:
    """Describe an entry whose state is a tree of values. The keywords are for `stride_details` and `encode_tree`."""
    # An optimizer's arrays stay tensors of their own type, since a save looks for NaN in them.
    tree, tensors = encode_tree(value, entry.name, libraries=libraries, may_pack=entry.role != "optimizer")
    return EntryState(
        entry.name, entry.role, tensors, tree, details={**(details or {}), **stride_details(tensors, usual_strides)}
    )
