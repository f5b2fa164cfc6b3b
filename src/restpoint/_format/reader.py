"""The one interface under show, verify, diff, export and restore. Each format subclasses Reader."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from restpoint._errors import CheckpointError, DamagedError, NotFoundError
from restpoint._format.blobs import Blob
from restpoint._format.integrity import Check as Check
from restpoint._format.integrity import ChecksumPass, Inspection, raise_failures, read_files_once
from restpoint._format.integrity import Depth as Depth
from restpoint._format.layouts import Layout
from restpoint._format.spans import load_spans
from restpoint._format.tensors import StoredTensor
from restpoint._log import listed, log
from restpoint._progress import ProgressCallback, no_progress

if TYPE_CHECKING:
    from restpoint._format.manifest import Summary
    from restpoint._stores import Store

Role = Literal["weights", "optimizer", "scheduler", "scaler", "data", "generator", "rng", "object", "value", "files"]

RNG_ENTRY = "restpoint.rng"
"""The name of the entry that holds the global RNGs."""

MASTERS_OF = "masters_of"
"""The detail of a set of weights that has a training engine's own copy of another set, which it names."""


def _nothing() -> None:
    return None


@dataclass
class StoredEntry:
    """One saved member of a `state` dict."""

    name: str
    role: Role
    tensors: Mapping[str, StoredTensor] = field(default_factory=dict)
    """Weights go by the bare model's names, or an adapter's on-disk ones. Other tensors go by their path in `value`."""
    value: Callable[[], Any] = _nothing
    """Reads what `state_dict()` gave, with a StoredTensor for each tensor. For weights, only the non-tensor items."""
    layout: str = ""
    """For weights, the library or kind of adapter whose names they have."""
    folder: str = ""
    """For weights, the folder within the reader's store in which their config lies."""
    details: dict[str, Any] = field(default_factory=dict)
    """Plain JSON that is particular to the role or layout: a class name, an adapter's settings, its base."""
    members: Collection[str] | None = None
    """If this is one rank's part of a split entry, the names in that part: see `Entry.members`."""
    copies: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The tensors of which a rank has a copy other than the common one, each with the ranks that held that copy."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What holds for every checkpoint of a format. Code asks these, and never which format a reader has."""

    checksummed: bool = False
    """A manifest gives the size and checksums of each of `files`, so no byte of them is handed out unchecked."""
    declares_entries: bool = False
    """The writer recorded each entry's name, role and config. Otherwise they are guessed from the files."""
    marks_buffers: bool = False
    """Weights keep the module's order, and `StoredTensor.buffer` tells buffers from parameters."""
    restores_directly: bool = False
    """The entries are those of a `state` dict, in restpoint's form. Otherwise a restore converts them first."""
    separable_state: bool = False
    """`state_files` names the training state, so that a copy can leave it out."""
    continuable: bool = False
    """A Run that finds such checkpoints in its folder may go on from the newest."""
    saves_all_it_has: bool = False
    """The tool saves each optimizer, scheduler and scaler that it has. One that is absent may then start fresh."""
    writes_weights_first: bool = False
    """A save that was killed early looks like a plain model folder."""
    bare_weights: bool = False
    """It is a model with no training state, which a folder of another format may hold as a part."""
    compiled: bool = False
    """It is a program that was made from a model, so it is opened when it is named, and is no member of a run."""
    may_head_a_run: bool = False
    """Numbered checkpoints inside such a folder make it a run, with a final model at its top."""
    nests_formats: bool = False
    """Its sub-folders look like checkpoints of other formats, and opening one opens the whole."""
    integration: str | None = None
    """The module of `restpoint.integrations` that takes the place of this tool's own checkpoints."""


def state_dicts_in(entries: Mapping[str, StoredEntry]) -> dict[str, StoredEntry]:
    """Describe as a set of weights each plain value that is a dict of nothing but named tensors."""
    found = {}
    for name, entry in entries.items():
        value = entry.value() if entry.role == "value" and entry.tensors else None
        items = value.items() if isinstance(value, dict) else ()
        if items and all(isinstance(key, str) and isinstance(item, StoredTensor) for key, item in items):
            found[name] = StoredEntry(name, "weights", dict(items), layout=Layout.MODULE)
    return found


class Reader:
    """One checkpoint of any format. Making one reads headers at the most, and values are read on demand."""

    kind: str
    """The format's name, to be shown. Ours are "checkpoint" and "export"."""
    traits = Traits()
    store: "Store"
    """The folder that the files' keys start from."""
    location: str
    """The checkpoint's folder, or its one file."""
    step: int | None = None
    default_set: str | None = None
    """The set of weights that the opened path pointed at, such as `checkpoint-500/ema`."""
    summary: "Summary | None" = None
    """The head of the manifest, where there is one."""
    whole_folder = True
    """Whether the checkpoint is its folder, with the configs and tokenizer files there, and not one file in it."""

    @property
    def name(self) -> str:
        """The last part of the location."""
        return self.location.rstrip("/").rpartition("/")[2]

    @property
    def entries(self) -> Mapping[str, StoredEntry]:
        """What was saved, by name. Parts are joined, and where the ranks differ under one name, rank 0's counts."""
        raise NotImplementedError

    @property
    def files(self) -> Mapping[str, Blob]:
        """Every file that belongs to the checkpoint, by key."""
        raise NotImplementedError

    @property
    def metrics(self) -> Mapping[str, float]:
        """The metrics that were recorded at this step."""
        return {}

    @property
    def details(self) -> Mapping[str, Any]:
        """What else the checkpoint says of itself, for `show`: an epoch, hyperparameters, a file's metadata."""
        return {}

    @property
    def config(self) -> dict[str, Any] | None:
        """The training script's arguments or hyperparameters, as `run_config.record_of` gives them."""
        return None

    @property
    def epoch(self) -> float | None:
        """The number of epochs done, where another tool's checkpoint says so."""
        return None

    @property
    def ranks(self) -> int:
        """The number of ranks for which `entries_of_rank` has an answer."""
        return 1

    @property
    def stripped(self) -> bool:
        """Whether retention has deleted the training state, and left the weights."""
        return False

    @property
    def damage(self) -> str | None:
        """The damage that a resume proved and recorded, if any."""
        return None

    @property
    def state_files(self) -> Collection[str]:
        """The keys of the files that hold only training state, in a format with `separable_state`."""
        return ()

    def entries_of_rank(self, rank: int) -> Mapping[str, StoredEntry]:
        """Give the entries as one rank held them."""
        return self.entries

    def all_entries(self) -> list[StoredEntry]:
        """Give rank 0's entries, and then those in which another rank differs."""
        return list(self.entries.values())

    def unread_tensors(self) -> list[str]:
        """Say, for a message, which tensors lie in the checkpoint's files and belong to none of its entries."""
        return []

    def rank_local_entries(self) -> dict[str, Role]:
        """Give the name and role of each entry in which the ranks differ."""
        return {}

    def rank_local_weights(self) -> dict[str, bool]:
        """Give the sets of weights whose parameters differ between ranks, each with whether all ranks' are stored."""
        return {}

    def is_split(self, name: str) -> bool:
        """Tell whether the ranks held different parts of an entry, as pipeline stages do."""
        return False

    def why_not_whole(self, name: str) -> str | None:
        """Say why only the layout that saved an entry can take it, if that is so."""
        return None

    def is_data_parallel(self, name: str) -> bool:
        """Tell whether each rank's own copy of a set of weights is known to be a whole model."""
        return False

    def require_whole_weights(self, name: str) -> None:
        """Raise CheckpointError if a set of weights that is about to be used as the model may be only rank 0's part."""
        if name not in self.rank_local_weights():
            return
        differ = f"The {self.ranks} ranks that saved {self.location} held different parameters in {name!r}"
        if not self.is_data_parallel(name):
            way_out = (
                "To get one model, let each stage keep the names that its layers have in the whole model."
                if self.why_not_whole(name)
                else "If rank 0's are the model that you want, restore them in one process, with Checkpoint.restore, "
                "and save that model."
            )
            raise CheckpointError(
                f"{differ}, as pipeline stages or experts do, so no one rank's are the whole model. A restore on "
                f"{self.ranks} ranks gives each rank its own. {way_out}"
            )
        log.warning("%s. They were replicas under DDP that had drifted apart, and these are rank 0's.", differ)

    def require_present(self, key: str = "") -> None:
        """Raise GoneError if the checkpoint, or its file `key`, was pruned or replaced since it was opened."""

    def manifest_bytes(self) -> bytes | None:
        """Read the manifest as it lies, for a copy to commit with. Give None for a format that has none."""
        return None

    def late_metrics_files(self) -> dict[str, bytes]:
        """Read the files of metrics that were added after the commit, by key."""
        return {}

    def places(self) -> list["Store"]:
        """Give the folder or the files that the checkpoint takes up, which nothing may write into."""
        key = self.location.removeprefix(self.store.location).lstrip("/")
        return [self.store.child(key) if key else self.store]

    def convert_state(self, role: Role, value: Any) -> Any:
        """Turn a value that this format saved for an entry other than weights into what the live object loads.

        An "rng" entry holds a list with a dict for each rank. The value is then one of those, and
        the result has the keys "python", "numpy", "torch" and
        "devices", as far as they were saved.
        """
        return value

    def weight_sets(self) -> dict[str, StoredEntry]:
        """Give the entries that are weights, by name."""
        return {name: entry for name, entry in self.entries.items() if entry.role == "weights"}

    def weight_set(self, name: str | None = None) -> StoredEntry:
        """Give the named set of weights. The default is the only one, or the one called "model"."""
        name = name or self.default_set
        sets = self.weight_sets() or (state_dicts_in(self.entries) if self.traits.declares_entries else {})
        if not sets:
            raise NotFoundError(f"{self.location} holds no weights.")
        if name is None and len(sets) == 1:
            name = next(iter(sets))
        if (name or "model") not in sets:
            problem = "has several sets of weights" if name is None else f"has no weights called {name!r}"
            raise NotFoundError(f"{self.location} {problem}. Choose one of: {listed(sets, 20)}.")
        self.require_whole_weights(name or "model")
        return sets[name or "model"]

    def integrity(
        self,
        depth: Depth,
        *,
        tensors: Iterable[StoredTensor] | None = None,
        inspection: Inspection | None = None,
        on_progress: ProgressCallback = no_progress,
    ) -> list[Check]:
        """Check the checkpoint to the given depth, and raise DamagedError if it is damaged.

        The result says what a pass over the bytes proved, and what the format gives no way to check. If that pass
        fails a check, the error is a FailedChecksError, which has the same list.

        With `tensors`, at Depth.CHECKSUMS, only what holds those tensors is checked, so that weights can be taken
        from a checkpoint whose rest is broken. An `inspection` joins the pass of Depth.CONTENTS.
        """
        if tensors is not None and depth != Depth.CHECKSUMS:
            raise ValueError(f"A selection of tensors is checked at Depth.CHECKSUMS, not at Depth.{depth.name}.")
        if depth == Depth.HEADERS:
            self._check_headers()
        elif tensors is None:
            self._check_finished()
            if depth >= Depth.FILES:
                self._check_files()
        if depth < Depth.CHECKSUMS:
            return []
        checksums = self._checksums(tensors)
        if depth == Depth.CONTENTS:
            return self._contents(checksums, inspection, on_progress)
        load_spans(checksums.spans, on_progress=on_progress)
        return raise_failures(list(checksums.results()))

    def _contents(
        self, checksums: ChecksumPass, inspection: Inspection | None, on_progress: ProgressCallback
    ) -> list[Check]:
        if failures := read_files_once(self.files.values(), checksums.spans, inspection, on_progress):
            cut_short = [inspection.check().name] if inspection else []
            unread = [Check(name, "not checked", "damaged files were not read to their end") for name in cut_short]
            return raise_failures(failures + unread)
        checks = [Check("checksums", "passed", "every byte of every file")] if self.traits.checksummed else []
        checks += checksums.results()
        try:
            if inspection:
                checks += _beside_unread(inspection.check(), self.unread_tensors())
            checks += self._check_rest()
        except DamagedError as error:
            checks.append(Check("contents", "failed", str(error)))
        return raise_failures(checks)

    # A format overrides the five methods below, and only `integrity` calls them.

    def _check_headers(self) -> None:
        """Raise DamagedError if a header of the weights is broken, where making the reader has not read them."""

    def _check_finished(self) -> None:
        """Raise DamagedError if the file that the save writes last is not there."""

    def _check_files(self) -> None:
        """Raise DamagedError if a file is missing, or has the wrong size or structure."""

    def _checksums(self, tensors: Iterable[StoredTensor] | None) -> ChecksumPass:
        """Plan the test of the checksums that reading does not test: those over `tensors`, or all of them."""
        return ChecksumPass((), lambda: ())

    def _check_rest(self) -> Iterable[Check]:
        """Check what is no tensor, and name as not checked what the reader passes over."""
        return ()


def _beside_unread(values: Check, unread: list[str]) -> list[Check]:
    """Give a check of the tensors' values, which cannot pass while some tensors were not read."""
    if not unread:
        return [values]
    if values.outcome == "passed":
        values = Check(values.name, "not checked", f"{values.detail}; the other tensors were not read")
    return [values, Check("other tensors", "not checked", f"not read: {listed(unread)}")]
