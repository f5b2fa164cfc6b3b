"""The one interface under show, verify, diff, export and restore. Each format subclasses Reader."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from restpoint._errors import NotFoundError
from restpoint._format.blobs import Blob
from restpoint._format.tensors import StoredTensor
from restpoint._log import ProgressCallback, listed

if TYPE_CHECKING:
    from restpoint._stores import Store

Role = Literal["weights", "optimizer", "scheduler", "scaler", "data", "generator", "rng", "object", "value", "files"]

RNG_ENTRY = "restpoint.rng"
"""The entry that holds the global RNGs."""


@dataclass(frozen=True)
class Check:
    """One finding. Not checked is never shown as passed."""

    name: str
    outcome: Literal["passed", "failed", "not checked"]
    detail: str = ""


def _nothing() -> None:
    return None


@dataclass
class StoredEntry:
    """One saved member of a `state` dict."""

    name: str
    role: Role
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    """Weights: under the bare model's names, or an adapter's on-disk ones. Others: under their paths in `value`."""
    value: Callable[[], Any] = _nothing
    """Reads what `state_dict()` gave, with a StoredTensor for each tensor. Weights: only the non-tensor items."""
    layout: str = ""
    """For weights: module, transformers, diffusers, peft, diffusers-lora, lycoris, trainable or head."""
    folder: str = ""
    """For weights: the folder, from the reader's store, in which their config lies."""
    details: dict[str, Any] = field(default_factory=dict)
    """Plain JSON that is particular to the role or layout: a class name, an adapter's settings, its base."""


class Reader:
    """One checkpoint of any format. Making one reads headers at the most; values are read on demand."""

    kind: str
    """"checkpoint" and "export" for ours; else the name of the format."""
    store: "Store"
    """The folder that the files' keys start from."""
    location: str
    """The checkpoint's folder, or its one file."""
    step: int | None = None
    default_set: str | None = None
    """The set of weights that the opened path pointed at, such as `checkpoint-500/ema`."""
    native = False
    """Whether restpoint wrote it. If not, entry names are ours to guess, and optimizer state goes by position."""

    @property
    def entries(self) -> Mapping[str, StoredEntry]:
        raise NotImplementedError

    @property
    def files(self) -> Mapping[str, Blob]:
        """Every file that belongs to the checkpoint, by key."""
        raise NotImplementedError

    @property
    def metrics(self) -> Mapping[str, float]:
        return {}

    @property
    def details(self) -> Mapping[str, Any]:
        """What else the checkpoint says of itself, for `show`: an epoch, hyperparameters, a file's metadata."""
        return {}

    def check_files(self) -> None:
        """Raise DamagedError if a file is missing or has the wrong size or structure. Reads no values."""

    def check_contents(self, on_progress: ProgressCallback) -> Iterable[Check]:
        """What the format can prove of its bytes beyond reading each tensor, and, as not checked, what it cannot."""
        return ()

    def weight_sets(self) -> dict[str, StoredEntry]:
        return {name: entry for name, entry in self.entries.items() if entry.role == "weights"}

    def weight_set(self, name: str | None = None) -> StoredEntry:
        """The named set of weights; by default the only one, or the one called "model"."""
        name = name or self.default_set
        sets = self.weight_sets()
        if not sets:
            raise NotFoundError(f"{self.location} holds no weights.")
        if name is None and len(sets) == 1:
            return next(iter(sets.values()))
        if (name or "model") not in sets:
            problem = "has several sets of weights" if name is None else f"has no weights called {name!r}"
            raise NotFoundError(f"{self.location} {problem}. Choose one of: {listed(sets, 20)}.")
        return sets[name or "model"]
